"""What is stored in place of a function, and when two such digests mean the same function.

A digest has three parts, with "/" between them:

1. The hash of the function's `Description`, which is all that format 2 stored.
2. The hash of all that the function reaches.
3. The rest. This is the user's `kit_version`, marked "v", if there is one. Otherwise it is what the kit
   cannot see, marked "?", or else the content of the files that the function names.
"""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kitlib._errors import some
from kitlib._files import file_checksum
from kitlib.identity.description import Description
from kitlib.identity.reach import Reach

_THIS_PROCESS = uuid.uuid4().hex[:8]
_LARGEST_FILE = 2**31


def function_digest(function: Callable[..., Any]) -> str:
    """The text that is stored in place of a function. Compare two of them with `same_function`.

    >>> from functools import partial
    >>> function_digest(partial(round, ndigits=1)) == function_digest(partial(round, ndigits=2))
    False
    """
    reach = Reach(function)
    earlier = ""
    with suppress(Exception):  # What format 2 could not describe, it has not stored.
        earlier = _hash(Description().of(function))
    unseen = reach.unseen | {file for file in reach.files if os.path.getsize(file) > _LARGEST_FILE}
    if reach.versions:
        rest = f"v{_hash(sorted(map(repr, reach.versions.values())))}"
    elif unseen:
        rest = f"?{_THIS_PROCESS} {some(sorted(unseen), 3)}"
    elif reach.files:
        rest = _hash(sorted(map(file_checksum, reach.files)))
    else:
        rest = ""
    return f"{earlier}/{_hash(reach.description)}/{rest}"


def same_function(stored: str | None, given: str | None) -> bool:
    """Whether two digests stand for the same function.

    A function that reads unseen things equals itself only within a process, until the user vouches for it.

    >>> same_function("1a/2b/?f00d environ", "1a/2b/v3c"), same_function("1a/2b/v3c", "1a/2b/v4d")
    (True, False)
    """
    if not (stored and given):
        return stored == given
    before = stored.split("/", 2)
    after = given.split("/", 2)
    if len(before) == 1 or len(after) == 1:  # A digest of format 2 has only the first part.
        return before[0] == after[0]
    vouched_since = after[2].startswith("v") and not before[2].startswith("v")
    return before[1] == after[1] and (before[2] == after[2] or vouched_since)


def doubt_about(name: str, digest: str | None) -> str:
    """Why work that was made with this function cannot be taken for its work now. Empty if it can."""
    rest = (digest or "").partition("/?")[2]
    unseen = rest.partition(" ")[2]  # What follows the mark of the process.
    if not unseen:
        return ""
    return (
        f"{name} reads what the kit cannot see ({unseen}), so it counts as changed. If it is not, vouch for "
        f"it with {name}.kit_version = 1, and raise that number whenever what it reads changes."
    )


def _hash(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]
