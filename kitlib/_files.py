"""Writing files so that a reader sees the old content or the new, and never a part."""

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kitlib._errors import KitError

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


@contextmanager
def explaining_write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise KitError(
                f"The disk is full: '{path}' could not be written. What was saved before is intact. "
                "Free some space and run the same call again."
            ) from error
        raise KitError(
            f"'{path}' could not be written: {error.strerror or error}. "
            "Choose a folder that you can write to (on Kaggle, one under /kaggle/working)."
        ) from error


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to, and rename it to `path` if the block succeeds."""
    path = Path(path)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with explaining_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: PathLike, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """Store `content` under the name and version of its format."""
    with atomic(path) as partial:
        document = {"format": f"kitlib.{kind}", "version": version, **content}
        partial.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def read_json(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """Read what `write_json` stored, in format `version` or an older one."""
    try:
        document = json.loads(Path(path).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise KitError(
            f"'{path}' cannot be read ({error}). Restore it from a copy, or make it again."
        ) from error
    if not isinstance(document, dict) or document.get("format") != f"kitlib.{kind}":
        raise KitError(f"'{path}' is not a kitlib {kind} file. Check the path.")
    if not isinstance(document.get("version"), int) or document["version"] > version:
        raise KitError(
            f"'{path}' has {kind} format {document.get('version')!r}, and this kitlib reads up to {version}. "
            "Use a newer kitlib."
        )
    return document
