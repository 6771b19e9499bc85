"""Opening a saved member, and the members within it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kitlib._errors import KitError
from kitlib.members.base import Member

Saved = dict[str, Any]  # A member's entry in the manifest.


class NeedsOwnPart(KitError):
    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting


@dataclass(frozen=True)
class Opener:
    """What each kind of member is opened with.

    Attributes:
        folder: The one that was saved.
        kinds: The function that opens each kind.
        own: The user's "estimator" and "features". None opens members for their scores alone.
        name: What the member that is being opened goes by.
    """

    folder: Path
    kinds: Mapping[str, Callable[[Saved, "Opener"], Member]]
    own: Mapping[str, Any] | None
    name: str = ""

    def open(self, saved: Saved, name: str | None = None) -> Member:
        name = name or str(saved.get("name", saved["kind"]))
        return self.kinds[saved["kind"]](saved, replace(self, name=name))

    def own_part(self, setting: str, saved: Saved) -> Any:
        """The estimator or the function that this member was made with, since no code is stored."""
        part = (self.own or {}).get(setting)
        if isinstance(part, Mapping):
            part = part.get(self.name, part.get(saved.get("name")))
        if part is None:
            raise NeedsOwnPart(
                f"The {saved['kind']} '{self.name}' was made with `{setting}` of your own, which is not "
                f"stored. Pass the same again, as in load_blend(folder, {setting}=...). If members differ in "
                f"it, pass {setting}={{{self.name!r}: ...}}, with an entry for each.",
                setting,
            )
        return part
