"""Named arrays in a .npz file, whose zip checksums reveal damage."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from kitlib._errors import KitError
from kitlib._files import atomic

Arrays = dict[str, np.ndarray]


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with atomic(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_arrays(path: Path, remedy: str, only: Sequence[str] = ()) -> Arrays:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in only or archive.files}
    except MemoryError:
        raise
    except Exception as error:  # Damage surfaces as almost any error of zipfile, zlib or NumPy.
        raise KitError(f"'{path}' is missing or damaged ({error}). {remedy}") from error


def numbered(prefix: str, arrays: Sequence[np.ndarray]) -> Arrays:
    return {f"{prefix}{index}": array for index, array in enumerate(arrays)}


def in_order(prefix: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [arrays[f"{prefix}{index}"] for index in range(sum(name.startswith(prefix) for name in arrays))]
