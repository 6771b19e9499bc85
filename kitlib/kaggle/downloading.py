"""Downloading with the client, and unpacking into place only what has arrived whole."""

import hashlib
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from kitlib._errors import KitError
from kitlib._files import explaining_write_errors, read_json, write_json
from kitlib.kaggle.checks import FEWER_FILES, check_disk
from kitlib.kaggle.session import session

_LEDGER = ".kitlib-downloads.json"
_STAGING = ".kitlib-downloading"
WHOLE = ""


def download_missing(source: str, names: Sequence[str], out: Path, refresh: bool) -> None:
    """Fetch each of the named files, or the `WHOLE` set, that an earlier call has not left in `out`."""
    ledger: dict[str, dict[str, list[str]]] = {}
    if (out / _LEDGER).exists():
        ledger = read_json(out / _LEDGER, "downloads", 1, lambda stored: stored["sources"])
    done = ledger.setdefault(source, {})

    def present(name: str) -> bool:
        files = [name] if name in done.get(WHOLE, ()) else done.get(name)
        return files is not None and all((out / file).is_file() for file in files)

    missing = [name for name in names if refresh or not present(name)]
    if not missing:
        print(f"'{out}' already holds this download from {source}. Pass refresh=True to fetch it again.")
        return
    competition = None if "/" in source else source
    for name in missing:
        what = f"{name} of {source}" if name else source
        with session(f"download {what}", competition=competition, anonymous=not competition) as api:
            done[name] = _download(api, source, name, out, what)
        replaced = set(done[name])
        for other in ledger.keys() - {source}:
            ledger[other] = {key: files for key, files in ledger[other].items() if replaced.isdisjoint(files)}
        write_json(out / _LEDGER, "downloads", 1, {"sources": ledger})


def _download(api: Any, source: str, name: str, out: Path, what: str) -> list[str]:
    """The paths of the new files, inside `out`."""
    staging = out / f"{_STAGING}-{hashlib.sha256(repr((source, name)).encode()).hexdigest()[:16]}"
    with explaining_write_errors(out):
        staging.mkdir(parents=True, exist_ok=True)
    try:
        fetched = _fetch(api, source, name, staging / "fetched")
    finally:
        if not any(staging.iterdir()):  # A refusal leaves nothing to resume from.
            staging.rmdir()

    with explaining_write_errors(out):
        # Kaggle wraps a large single file in a zip of its own.
        if name == WHOLE or unquote(fetched.name) == f"{PurePosixPath(name).name}.zip":
            unpacked = staging / "unpacked"
            try:
                paths = _unpack(fetched, unpacked, what)
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                shutil.rmtree(staging)
                raise KitError(f"{what} arrived damaged ({error}). Run the same call again.") from None
            arrived = {name or path.relative_to(unpacked).as_posix(): path for path in paths}
        else:
            arrived = {name: fetched}
        for relative, path in arrived.items():
            (out / relative).parent.mkdir(parents=True, exist_ok=True)
            path.replace(out / relative)
        shutil.rmtree(staging)
    return list(arrived)


def _fetch(api: Any, source: str, name: str, folder: Path) -> Path:
    is_dataset = "/" in source
    if name == WHOLE:
        download = api.dataset_download_files if is_dataset else api.competition_download_files
        download(source, path=str(folder), quiet=False)
    else:
        download = api.dataset_download_file if is_dataset else api.competition_download_file
        download(source, name, path=str(folder), quiet=False)
    return api.downloaded


def _unpack(file: Path, folder: Path, what: str) -> list[Path]:
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        check_disk(file.parent, sum(member.file_size for member in members), f"Unpacking {what}", FEWER_FILES)
        return [Path(archive.extract(member, folder)) for member in members]  # It keeps '..' inside.
