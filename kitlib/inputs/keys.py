"""Random numbers as pure functions of keys.

NumPy's generators may change between versions, and a run resumes on other machines.
This hash (SplitMix64's finaliser) gives the same numbers everywhere, in any order.
"""

import zlib
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np


def key(*parts: int | str | np.ndarray) -> np.ndarray:
    """Hash the parts into 64-bit keys. Arrays among them broadcast."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        number = zlib.crc32(part.encode()) if isinstance(part, str) else part
        state = (state ^ np.asarray(number).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state


def id_keys(ids: Iterable[str]) -> np.ndarray:
    digests = (blake2b(name.encode(), digest_size=8).digest() for name in ids)
    return np.frombuffer(b"".join(digests), "<u8")


def uniform(keys: np.ndarray, purpose: str, count: int) -> np.ndarray:
    """`count` numbers for each key, strictly between 0 and 1."""
    bits = key(keys[:, None], purpose, np.arange(count)) >> np.uint64(12)
    return (bits.astype(np.float64) + 0.5) / 2**52


def shuffled(rows: np.ndarray, *parts: int | str) -> np.ndarray:
    return rows[np.argsort(key(*parts, np.arange(len(rows))), kind="stable")]
