"""Publishing files as a private dataset."""

import json
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kitlib._errors import KitError
from kitlib._files import explaining_write_errors
from kitlib.kaggle.checks import check_disk
from kitlib.kaggle.session import full_name, http_status, session

_CREDENTIAL_FILES = ("kaggle.json", "access_token", "access_token.txt")


def files_under(folder: Path) -> dict[str, Path]:
    """The files to publish, by their path inside the folder. Links are followed, hidden names left out."""
    if not folder.is_dir():
        raise KitError(f"'{folder}' is not a folder. Pass the folder of the records or the run.")
    try:
        files = {path.relative_to(folder).as_posix(): path for path in _walk(folder, ())}
    except OSError as error:
        raise KitError(f"'{error.filename}' cannot be read: {error.strerror}. Fix or remove it.") from error
    if not files:
        raise KitError(f"'{folder}' holds no files, so there is nothing to publish. Check the path.")
    for path in files.values():
        if path.name in _CREDENTIAL_FILES:
            raise KitError(f"'{path}' looks like your Kaggle credentials. Move it out, then publish again.")
    return files


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in above:  # A link back up would never end.
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk(path, (*above, folder.resolve()))
        else:
            path.open("rb").close()  # An unreadable file is reported before anything is sent.
            yield path


def upload(files: Mapping[str, Path], name: str, notes: str) -> str:
    """Create the private dataset `name`, or add a version to it, and return its full name."""
    with session(f"publish {name}") as api, tempfile.TemporaryDirectory(prefix="kitlib-") as staging:
        ref = full_name(api, name)
        existing = _find_dataset(api, ref)
        if existing is not None and not existing.is_private:
            raise KitError(f"{ref} is public, and kitlib publishes only privately. Choose another name.")
        _stage(files, ref, Path(staging))
        if existing is None:
            answer = api.dataset_create_new(staging, public=False, convert_to_csv=False)
        else:
            answer = api.dataset_create_version(staging, notes or "New version", convert_to_csv=False)
        if answer.error or (answer.status or "").lower() != "ok":
            raise KitError(
                f"Could not publish {ref}: Kaggle refused it ({answer.error or 'no reason given'}). "
                "Correct that and run the same call again."
            )
    return ref


def _find_dataset(api: Any, ref: str) -> Any:
    from kagglesdk.datasets.types.dataset_api_service import ApiGetDatasetRequest

    request = ApiGetDatasetRequest()
    request.owner_slug, request.dataset_slug = ref.split("/")
    try:
        with api.build_kaggle_client() as client:
            return client.datasets.dataset_api_client.get_dataset(request)
    except OSError as error:
        if http_status(error) in (403, 404):  # Kaggle does not tell "absent" from "not yours".
            return None
        raise


def _stage(files: Mapping[str, Path], ref: str, staging: Path) -> None:
    """One archive, which Kaggle unpacks. Given the folder, the client would skip or repack subfolders."""
    needed = sum(path.stat().st_size for path in files.values())
    check_disk(staging, needed, f"Packing {ref}", "set TMPDIR to a larger disk and restart Python")
    metadata = {"id": ref, "title": ref.partition("/")[2], "licenses": [{"name": "unknown"}]}
    with explaining_write_errors(staging):
        (staging / "dataset-metadata.json").write_text(json.dumps(metadata))
        # Not compressed: JPEGs and weights hardly shrink.
        with zipfile.ZipFile(staging / "files.zip", "w", strict_timestamps=False) as archive:
            for name, path in files.items():
                archive.write(path, name)
