"""One live writer to a folder.

The lock belongs to the process and not to the file, so a dead machine or a copied folder holds none.
"""

import errno
import fcntl
import hashlib
import tempfile
from pathlib import Path
from typing import IO

from kitlib._errors import KitError
from kitlib._files import explaining_write_errors

LOCK = ".lock"


def lock(folder: Path) -> IO[str]:
    """Hold the folder until the returned file is closed."""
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
                "`out`."
            ) from None
        raise
    return file
