"""The manifest of a records folder: where each id's image lies, and the journal of an unfinished write."""

import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kitlib._files import read_json, write_json
from kitlib.data.images.decoding import Preprocessing
from kitlib.data.tables.storing import pack, unpack

VERSION = 3
MANIFEST = "manifest.json"
TABLE = "table.json"
MASKS = "kitlib-masks"  # The folder of the masks' own records.
DRAFT = "kitlib-draft"  # A write in progress. Earlier records beside it are untouched.
UNFINISHED = "kitlib-unfinished"  # While the draft is moved into place, the folder is neither old nor new.


def checksum(image: bytes) -> int:
    """63 bits, so that equal checksums mean equal images. Reading checks only the quick CRC half."""
    return (zlib.adler32(image) & 0x7FFFFFFF) << 32 | zlib.crc32(image)


@dataclass
class Shard:
    """One TFRecord file. `places` has the offset, the size and the checksum of each id's image."""

    name: str
    bytes: int
    ids: list[str]
    places: np.ndarray
    crc32: int = 0
    signature: str = ""
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Shard":
        name = stored["name"]
        ids = stored["ids"]
        size = stored["bytes"]
        if Path(name).name != name or not name.endswith(".tfrec"):
            raise ValueError(f"{name!r} is not the name of a shard")
        places = unpack(stored["places"]).reshape(len(ids), 3)
        if len(ids) != stored["count"] or (places < 0).any() or (places[:, :2].sum(axis=1) > size).any():
            raise ValueError(f"the index of {name} does not fit the file")
        return cls(name, size, ids, places, stored["crc32"], stored["signature"], stored["skipped"])


@dataclass
class RecordIndex:
    """What `manifest.json` holds. A journal entry is a manifest of one shard."""

    preprocessing: Preprocessing
    shards: list[Shard]

    def save(self, path: Path) -> None:
        shards = [
            {**vars(shard), "count": len(shard.ids), "places": pack(shard.places)} for shard in self.shards
        ]
        count = sum(len(shard.ids) for shard in self.shards)
        content = {"preprocessing": asdict(self.preprocessing), "count": count, "shards": shards}
        write_json(path, "records", VERSION, content)

    @classmethod
    def load(cls, path: Path) -> "RecordIndex":
        def parse(stored: dict[str, Any]) -> RecordIndex:
            shards = [Shard.from_json(shard) for shard in stored["shards"]]
            return cls(Preprocessing(**stored["preprocessing"]), shards)

        remedy = "Restore it from a copy, or write the records to a new folder."
        return read_json(path, "records", VERSION, parse, remedy)


def has_manifest(folder: Path) -> bool:
    """Whether the folder has the kit's own manifest. Other programs write files of that name too."""
    with suppress(OSError), (folder / MANIFEST).open("rb") as file:
        return b"kitlib.records" in file.read(200) or (folder / TABLE).is_file()
    return False
