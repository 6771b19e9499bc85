"""Finding each id's image in a folder, class subfolders, a path column, a zip or an HDF5 file."""

import os
import re
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import numpy as np

from kitlib._arguments import local_path
from kitlib._errors import KitError
from kitlib._files import PathLike
from kitlib.data import limits
from kitlib.data.ids import bare_id, has_image_extension, list_folder, walk_down
from kitlib.data.tables.table import Table, check_table, find_column

Images = PathLike | list[PathLike] | tuple[PathLike | list[PathLike], str]
# It starts with a letter, because the file 1.2.826.7 is not the image of the id 1.2.826.
_OTHER_EXTENSION = re.compile(r"\.[a-zA-Z]\w*$")


class ImageSource:
    """The image files of a table's ids. Thread-safe. A KitError from it is a short reason."""

    def __init__(self, path: Path, names: dict[str, str]) -> None:
        self.path = path
        self._names = names
        self._listing = _Listing()
        self._root = Path()

    def read(self, id: str) -> bytes:
        with _explaining_read_errors():
            return self._read(self._find(self._names.get(id, id)))

    def stamp(self, id: str) -> str:
        """Text that changes when the image does, and is cheap to get."""
        with _explaining_read_errors():
            return self._stamp(self._find(self._names.get(id, id)))

    def label(self, id: str) -> str:
        """What to call this id's file in a report."""
        name = self._names.get(id, id)
        with suppress(KitError):
            return self._find(name)
        return name or id

    def _find(self, name: str) -> str:
        return self._listing.find(name)

    def _read(self, entry: str) -> bytes:
        file = self._root / entry
        if not file.is_file():
            raise KitError("missing")
        _check_bytes(file.stat().st_size)
        return file.read_bytes()

    def _stamp(self, entry: str) -> str:
        status = (self._root / entry).stat()
        return f"{entry} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def close(self) -> None:
        """Only archives hold a file open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_images(images: Images, table: Table) -> ImageSource:
    """Open a folder, a zip, a folder in a zip or an HDF5 file; a list of those; or a column of paths.

    `(source, column)` takes the names within the source from that column and not from the ids.
    """
    check_table(table)
    names: dict[str, str] = {}
    if isinstance(images, tuple) and len(images) == 2 and not isinstance(images[1], os.PathLike):
        images, column = images
        names = _column(table, find_column(table.frame.columns, column, "the table"))
    elif isinstance(images, str) and images in table.frame and not os.path.exists(images):
        return _Paths(Path(images), _column(table, images))
    wanted = list(names.values() or table.ids)
    if not isinstance(images, list | tuple):
        return _open(local_path("images", images), names, wanted)
    if not images:
        raise KitError("`images` is an empty list. Check the pattern that made it.")
    with ExitStack() as opened:
        paths = dict.fromkeys(local_path("images", part) for part in images)
        sources = [opened.enter_context(_open(path, names, wanted)) for path in paths]
        return _Several(sources, opened.pop_all())


def holds_images(path: Path, names: list[str]) -> bool:
    """Whether most of these names are those of images in this folder, zip or HDF5 file. None is read."""

    def are_most(found: Iterable[object]) -> bool:
        return 2 * sum(map(bool, found)) > len(names)

    # Listing a large folder is slow, so first look for the files themselves.
    inside = [name for name in names if not _leaves_source(name)]
    for suffix in ("", ".jpg", ".png", ".jpeg", ".tif", ".dcm"):
        if are_most(os.path.isfile(path / f"{name}{suffix}") for name in inside):
            return True
    with _open(path, {}, names) as source:
        return are_most(map(source._listing.matches, names))


def _open(path: Path, names: dict[str, str], wanted: list[str]) -> ImageSource:
    try:
        if path.is_dir():
            return _Folder(path, names, wanted)
        file = next((part for part in (path, *path.parents) if part.is_file()), None)
        if file is None:
            raise KitError(f"The images '{path}' do not exist, and are no table column. Check the path.")
        if zipfile.is_zipfile(file):
            return _Zip(path, names, file)
        return _Hdf5(path, names)
    except (OSError, zipfile.BadZipFile) as error:
        raise KitError(
            f"'{path}' cannot be opened as a folder, a zip or an HDF5 file of images ({error}). "
            "Check the path, or download it again."
        ) from error


def _column(table: Table, column: str) -> dict[str, str]:
    paths = table.frame[column].astype(object).where(table.frame[column].notna(), "")
    return dict(zip(table.ids, map(str, paths), strict=True))


@contextmanager
def _explaining_read_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise KitError("missing") from error
    except OSError as error:
        raise KitError(error.strerror or str(error)) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise KitError(f"unreadable: {error}") from error


def _check_bytes(size: int) -> None:
    if size > limits.MAX_IMAGE_BYTES:
        raise KitError(f"{size:,} bytes is over the limit of {limits.MAX_IMAGE_BYTES:,} an image")


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def _leaves_source(name: str) -> bool:
    return name.startswith(("/", "\\")) or ".." in _parts(name)


class _Listing:
    """Matches names to listed entries. No path is ever built from an id, so no id can leave the source."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self.add(entries)

    def add(self, entries: Iterable[str]) -> None:
        for entry in entries:
            file = entry.replace("\\", "/").rpartition("/")[2]
            stem = bare_id(file)
            self._by_stem[stem].append(entry)
            other = _OTHER_EXTENSION.search(stem)
            if other and len(stem) == len(unicodedata.normalize("NFC", file)):
                self._by_stem[stem[: other.start()]].append(entry)

    def matches(self, name: str) -> list[str]:
        """Entries of that very name; or else with an image extension or none; or else with any other."""
        *folders, file = _parts(name) or [""]
        stem = bare_id(file)
        found = self._by_stem.get(stem, [])
        if folders:
            found = [entry for entry in found if _parts(entry)[-len(folders) - 1 : -1] == folders]
        if len(found) < 2:
            return found
        exact = [entry for entry in found if _parts(entry)[-1] == file]
        usual = [entry for entry in found if bare_id(_parts(entry)[-1]) == stem]
        return exact or usual or list(filter(has_image_extension, found)) or found

    def find(self, name: str) -> str:
        if _leaves_source(name):
            raise KitError("points outside the image source")
        found = self.matches(name)
        if len(found) > 1:
            raise KitError(f"ambiguous: {' or '.join(sorted(found)[:3])}")
        if not found:
            raise KitError("missing")
        return found[0]


class _Paths(ImageSource):
    """A column of paths, absolute or from the working directory."""

    def _find(self, name: str) -> str:
        if not os.path.isfile(name):
            raise KitError("missing")
        return name


class _Folder(ImageSource):
    def __init__(self, path: Path, names: dict[str, str], wanted: Iterable[str]) -> None:
        root = f"{path.absolute()}/"
        super().__init__(path, {id: name.removeprefix(root) for id, name in names.items()})
        self._root = path.absolute()
        files, subfolders = list_folder(path)
        self._listing = _Listing(files)
        # Kaggle's inputs are on a slow network disk: list only the folders that the names call for.
        wanted = [name for name in (name.removeprefix(root) for name in wanted) if not _leaves_source(name)]
        named = {"/".join(_parts(name)[:-1]) for name in wanted}
        # Beside a flat set of images, a subfolder holds masks or the like, which must not stand in for one.
        if "" in named and not any(map(self._listing.matches, wanted)):
            for level, _ in walk_down(path, subfolders):
                self._listing.add(file for file in level if file.rpartition("/")[0] not in named)
                if not (wanted := [name for name in wanted if not self._listing.matches(name)]):
                    break
        for folder in named - {""}:
            if os.path.isdir(path / folder) and os.access(path / folder, os.R_OK):
                self._listing.add(list_folder(path, folder)[0])


class _Several(ImageSource):
    """A set in parts, each id in one of them."""

    def __init__(self, sources: Sequence[ImageSource], opened: ExitStack) -> None:
        super().__init__(Path(os.path.commonpath([source.path.absolute() for source in sources])), {})
        self._sources = sources
        self._opened = opened

    def read(self, id: str) -> bytes:
        return self._holder(id).read(id)

    def stamp(self, id: str) -> str:
        return self._holder(id).stamp(id)

    def label(self, id: str) -> str:
        with suppress(KitError):
            return self._holder(id).label(id)
        return id

    def _holder(self, id: str) -> ImageSource:
        holders = [source for source in self._sources if source._listing.matches(source._names.get(id, id))]
        if len(holders) > 1:
            raise KitError(f"ambiguous: in {' and in '.join(str(holder.path) for holder in holders[:3])}")
        return (holders or self._sources)[0]

    def close(self) -> None:
        self._opened.close()


class _Zip(ImageSource):
    def __init__(self, path: Path, names: dict[str, str], file: Path) -> None:
        super().__init__(path, names)
        self._zip = zipfile.ZipFile(file)
        within = "".join(f"{part}/" for part in path.relative_to(file).parts)
        self._listing = _Listing(name for name in self._zip.namelist() if name.startswith(within))

    def _read(self, entry: str) -> bytes:
        size = self._zip.getinfo(entry).file_size
        _check_bytes(size)
        with self._zip.open(entry) as member:
            return member.read(size + 1)  # Bounded, in case the stated size is false.

    def _stamp(self, entry: str) -> str:
        member = self._zip.getinfo(entry)
        return f"{member.file_size} {member.CRC}"

    def close(self) -> None:
        self._zip.close()


class _Hdf5(ImageSource):
    """ISIC 2024's layout: a dataset for each id, which holds the bytes of an image file."""

    def __init__(self, path: Path, names: dict[str, str]) -> None:
        import h5py

        super().__init__(path, names)
        self._h5py = h5py
        self._file = h5py.File(path, "r", locking=False)  # Network disks refuse locks.
        self._listing = _Listing(self._file)

    def _read(self, entry: str) -> bytes:
        if not isinstance(self._file.get(entry, getlink=True), self._h5py.HardLink):
            raise KitError("a link, which can point outside the image source")
        dataset = self._file[entry]
        if not isinstance(dataset, self._h5py.Dataset) or dataset.ndim > 1:
            raise KitError("not the bytes of an image file")
        if dataset.external or dataset.is_virtual:
            raise KitError("points outside the image source")
        _check_bytes(dataset.nbytes)
        # Through an array, because numpy's strings drop the zeros that a file may end with.
        value = dataset[...]
        return np.asarray(value.item()).tobytes() if value.dtype == object else value.tobytes()

    def _stamp(self, entry: str) -> str:
        data = self._read(entry)
        return f"{len(data)} {zlib.crc32(data)}"

    def close(self) -> None:
        self._file.close()
