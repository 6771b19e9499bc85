"""Downloading and unpacking. The client's own calls neither check the disk nor keep a file's folders."""

import hashlib
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from kitlib._errors import KitError
from kitlib._files import explaining_write_errors, read_json, write_json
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


def check_disk(folder: Path, needed: int, purpose: str, remedy: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise KitError(
            f"{purpose} needs about {_size(needed)}, and the disk of '{folder}' has {_size(free)} free. "
            f"Free some space, or {remedy}."
        )


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _download(api: Any, source: str, name: str, out: Path, what: str) -> list[str]:
    remedy = "choose another folder, or fewer files with files=[...]"
    with api.build_kaggle_client() as client, _request(client, source, name) as response:
        # Kaggle wraps a large single file in a zip of its own.
        served = unquote(urlsplit(response.url).path)
        zipped = name == WHOLE or served.endswith(f"/{PurePosixPath(name).name}.zip")
        # Named by the remote version, so that an interrupted download resumes only from the same bytes.
        headers = [response.headers.get(key) for key in ("Content-Length", "ETag", "Last-Modified")]
        staging = out / f"{_STAGING}-{_digest(source, name)}"
        partial = staging / _digest(*headers)
        with explaining_write_errors(out):
            staging.mkdir(parents=True, exist_ok=True)
            for stale in staging.iterdir():
                if not stale.name.startswith(partial.name):
                    shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
        needed = int(headers[0] or 0) * (2 if zipped else 1)  # The archive, and at least as much unpacked.
        have = partial.stat().st_size if partial.exists() else 0
        check_disk(out, needed - have, f"Downloading {what}", remedy)
        api.download_file(response, str(partial), client.http_client(), quiet=False, resume=True)

    with explaining_write_errors(out):
        arrived = {name: partial}
        if zipped:
            try:
                with zipfile.ZipFile(partial) as archive:
                    members = [member for member in archive.infolist() if not member.is_dir()]
                    check_disk(out, sum(member.file_size for member in members), f"Unpacking {what}", remedy)
                    unpacked = staging / "unpacked"  # `extract` keeps a path with '..' inside it.
                    paths = [Path(archive.extract(member, unpacked)) for member in members]
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                shutil.rmtree(staging)
                raise KitError(f"{what} arrived damaged ({error}). Run the same call again.") from None
            arrived = {name or path.relative_to(unpacked).as_posix(): path for path in paths}
        for relative, path in arrived.items():
            (out / relative).parent.mkdir(parents=True, exist_ok=True)
            path.replace(out / relative)
        shutil.rmtree(staging)
    return list(arrived)


def _digest(*parts: str | None) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _request(client: Any, source: str, name: str) -> Any:
    """The HTTP response, with its body still unread."""
    from kagglesdk.competitions.types import competition_api_service as competitions
    from kagglesdk.datasets.types import dataset_api_service as datasets

    if "/" in source:
        fields = dict(zip(("ownerSlug", "datasetSlug"), source.split("/"), strict=True))
        request = datasets.ApiDownloadDatasetRequest.from_dict({**fields, "fileName": name or None})
        return client.datasets.dataset_api_client.download_dataset(request)
    service = client.competitions.competition_api_client
    fields = {"competitionName": source, "fileName": name}
    if name == WHOLE:
        return service.download_data_files(competitions.ApiDownloadDataFilesRequest.from_dict(fields))
    return service.download_data_file(competitions.ApiDownloadDataFileRequest.from_dict(fields))
