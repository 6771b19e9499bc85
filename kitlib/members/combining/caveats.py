"""Giving a member caveats that only its maker knows of."""

from collections.abc import Sequence
from dataclasses import replace

from kitlib.members.base import Member
from kitlib.members.combining.blend import blend
from kitlib.members.combining.combined import Combined


def with_caveats(member: Member, caveats: Sequence[str]) -> Member:
    """It predicts the same. A run or a probe becomes a blend of itself, since a blend stores its caveats."""
    if not caveats:
        return member
    combined = member if isinstance(member, Combined) else blend([member], method="mean", weights="equal")
    return replace(combined, _caveats=(*caveats, *member.caveats))
