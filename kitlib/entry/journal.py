"""What `baseline` leaves in its folder: the stages begun, the best entry, and the calls behind it."""

import hashlib
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._files import read_json, write_bytes, write_csv, write_json
from kitlib._functions import function_name
from kitlib.config.augment import Augment
from kitlib.config.config import Config
from kitlib.data.records.records import Records, stored_images
from kitlib.data.tables.storing import table_bytes
from kitlib.entry.combining import Entry
from kitlib.entry.probing import Probe
from kitlib.scoring.submission import write_submission
from kitlib.tasks.metrics import Metric

_VERSION = 1
_STAGES, SCRIPT, ENTRY, SUBMISSION = "baseline.json", "recipe.py", "entry", "submission.csv"
FINE_TUNED = "fine_tuned"
_HEADER = '''"""The calls behind this entry. Edit them and run this file: kept features are used again."""

from pathlib import Path

import kitlib as kit

out = Path({out!r})
'''


def name_of(config: Config) -> str:
    size = config.size if isinstance(config.size, int) else "x".join(map(str, config.size))
    return f"probe_{size}px" + (f"_{config.tta}views" if config.tta > 1 else "")


class Journal:
    """Its `finished` and `begun` probes and its `tuning` are of calls with the same data and first config."""

    def __init__(self, out: Path, first: Config, train: Records, test: Records | None, sample: Any) -> None:
        self.out, self._sample = out.absolute(), sample
        self._sets = {"train": train} if test is None else {"train": train, "test": test}
        digest = hashlib.sha256(first.to_json().encode())
        for name, records in self._sets.items():
            write_bytes(out / f"{name}_table.json", content := table_bytes(records.table))
            digest.update(content + stored_images(records).checksums.tobytes())
        self._key = digest.hexdigest()[:16]
        self.finished: list[Config] = []
        self.begun: list[Config] = []
        self.tuning: dict[str, Any] = {}

        def parse(stored: dict[str, Any]) -> None:
            if stored["key"] == self._key:
                self.finished = [first.replace(**one) for one in stored["finished"]]
                self.begun = [first.replace(**one) for one in stored["begun"]]
                self.tuning = stored["tuning"]

        if (out / _STAGES).is_file():
            read_json(out / _STAGES, "baseline", _VERSION, parse)

    def begin(self, config: Config) -> None:
        self.begun = [config]
        self._write()

    def end(self, *, finished: bool) -> None:
        self.finished += self.begun if finished else []
        self.begun = []
        self._write()

    def tune(self, **facts: Any) -> None:
        self.tuning |= facts
        self._write()

    def publish(self, entry: Entry, probes: list[Probe]) -> None:
        if self._sample is not None:
            write_submission(entry.member, self._sample, self.out / SUBMISSION)
        entry.member.save(self.out / ENTRY)
        write_bytes(self.out / SCRIPT, self._script(entry, probes).encode())

    def _write(self) -> None:
        stages = {"finished": self.finished, "begun": self.begun}
        listed = {name: [{"size": one.size, "tta": one.tta} for one in part] for name, part in stages.items()}
        content = {"key": self._key, **listed, "tuning": self.tuning}
        write_json(self.out / _STAGES, "baseline", _VERSION, content)

    def _script(self, entry: Entry, probes: list[Probe]) -> str:
        lines = [_HEADER.format(out=str(self.out))]
        for name, records in self._sets.items():
            files = "".join(f"    {str(Path(file).absolute())!r},\n" for file in records.files)
            lines += [
                f"files = [\n{files}]",
                f"{name} = kit.open_records(files, out / '{name}_table.json')\n",
            ]
        used, start = entry.used, self.tuning.get("start")
        runs = [one for one in used if one not in probes]
        for one in [*(one for one in probes if one in used or (runs and one.name == start)), *runs]:
            settings = {field.name: getattr(one.config, field.name) for field in fields(Config)}
            own = {name: _code(value) for name, value in settings.items() if value != getattr(Config, name)}
            own |= {"weights": str(start)} if one in runs else {}
            lines += ["config = kit.Config(", *(f"    {name}={code}," for name, code in own.items()), ")"]
            call, arguments = "probe", f"config, {', '.join(self._sets)}, out=out / {one.name!r}"
            if one in runs:
                call, arguments = (
                    "cross_validate",
                    f"{arguments}, folds={self.tuning['folds']}, overwrite=True",
                )
            lines.append(f"{one.name} = kit.{call}({arguments})\n")
        lines += [*entry.calls, "print(entry)", f"entry.save(out / {ENTRY!r})"]
        if (sample := self._sample) is not None:
            if isinstance(sample, pd.DataFrame):
                write_csv(sample, sample := self.out / "sample.csv")
            place = str(Path(sample).expanduser().absolute())
            lines.append(f"kit.write_submission(entry, {place!r}, out / {SUBMISSION!r})")
        return "\n".join(lines) + "\n"


def _code(value: Any) -> str:
    """The user's own function goes by its name, for them to define or import."""
    if isinstance(value, Metric):
        return f"kit.Metric({value.name}, higher_is_better={value.higher_is_better})"
    if isinstance(value, Augment):
        return f"kit.{value!r}"
    return function_name(value) if callable(value) else repr(value)
