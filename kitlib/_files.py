"""Writing so that a reader sees the old content or the new, locking a folder, and JSON with a version."""

import errno
import fcntl
import hashlib
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar

import pandas as pd

from kitlib._errors import KitError, setting

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"
LOCK = ".lock"
PACKAGE = Path(__file__).resolve().parent
T = TypeVar("T")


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


def write_bytes(path: PathLike, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_csv(frame: pd.DataFrame, path: PathLike) -> None:
    write_bytes(path, frame.to_csv(index=False, lineterminator="\n").encode())


def file_checksum(path: PathLike) -> str:
    status = os.stat(path)
    return _checksum(os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _checksum(path: str, *state: int) -> str:
    """`state` is only part of the cache's key, so that a file which has changed is read again."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def write_json(path: PathLike, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """Store `content` under the name and version of its format."""
    write_bytes(path, json_bytes(kind, version, content))


def json_bytes(kind: str, version: int, content: Mapping[str, Any]) -> bytes:
    document = {"format": f"kitlib.{kind}", "version": version, **content}
    return (json.dumps(document, indent=1) + "\n").encode()


def read_json(
    path: PathLike,
    kind: str,
    version: int,
    parse: Callable[[dict[str, Any]], T],
    remedy: str = "Restore it from a copy, or make it again.",
) -> T:
    """What `parse` makes of a file that `write_json` stored, in format `version` or an older one."""
    try:
        document = json.loads(Path(path).read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise KitError(f"'{path}' cannot be read ({error}). {remedy}") from error
    if not isinstance(document, dict) or document.get("format") != f"kitlib.{kind}":
        raise KitError(f"'{path}' is not a kitlib {kind} file. Check the path.")
    check_version(document.get("version"), version, f"'{path}' has {kind}")
    try:
        return parse(document)
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise KitError(f"'{path}' is damaged ({error!r}). {remedy}") from error


def check_version(found: object, newest: int, whose: str) -> None:
    if not isinstance(found, int) or found > newest:
        raise KitError(f"{whose} format {found!r}, and this kitlib reads up to {newest}. Use a newer kitlib.")


def lock(folder: Path) -> IO[str]:
    """Be the folder's one writer until the returned file is closed.

    The lock belongs to the process and not to the file, so a dead machine or a copied folder holds none.
    """
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            return _hold(folder / LOCK, folder)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        # Some mounted drives have no locks. This still keeps out the machine's other notebooks.
        name = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
        return _hold(Path(tempfile.gettempdir()) / f"kitlib-{name}.lock", folder)


def _hold(path: Path, folder: Path) -> IO[str]:
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise KitError(
                f"Another running process is writing to '{folder}'. Wait for it, stop it, or choose another "
                f"{setting('out')}."
            ) from None
        raise
    return file
