"""The checks that the `kaggle` client lacks: of the disk, of what it resumes from, and of an upload."""

import shutil
from pathlib import Path
from typing import Any

from kitlib._errors import KitError

FEWER_FILES = "choose another folder, or fewer files with files=[...]"


class Checks:
    """Mixed into `KaggleApi`, around its public methods."""

    def download_needed(self, *_: object, **__: object) -> bool:
        """The client would judge a partial file by its date. What is complete is never asked for."""
        return True

    def download_file(self, response: Any, outfile: str, *arguments: Any, **options: Any) -> None:
        file = Path(outfile)
        file.parent.mkdir(parents=True, exist_ok=True)
        # Client 2.0.2 would resume from the bytes of another version of the data.
        version = repr([response.headers.get(key) for key in ("Content-Length", "ETag", "Last-Modified")])
        note = file.with_name(f"{file.name}.version")
        if not note.exists() or note.read_text() != version:
            file.unlink(missing_ok=True)
        size = int(response.headers.get("Content-Length") or 0)
        needed = 2 * size if file.suffix == ".zip" else size  # An archive, and at least as much unpacked.
        present = file.stat().st_size if file.exists() else 0
        check_disk(file.parent, needed - present, f"Downloading {file.name}", FEWER_FILES)
        note.write_text(version)
        super().download_file(response, outfile, *arguments, **options)  # type: ignore[misc]
        self.downloaded = file  # Its name and folder differ between the client's versions.

    def upload_files(self, request: Any, *arguments: Any, **options: Any) -> None:
        super().upload_files(request, *arguments, **options)  # type: ignore[misc]
        if not request.files:  # Client 2.0.2 would go on to create an empty version.
            raise ValueError("Upload unsuccessful")


def check_disk(folder: Path, needed: int, purpose: str, remedy: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise KitError(
            f"{purpose} needs about {_size(needed)}, and the disk of '{folder}' has {_size(free)} free. "
            f"Free some space, or {remedy}."
        )


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
