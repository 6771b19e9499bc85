"""Finding the file that a `weights` setting means: published, on the Hugging Face hub, or on disk."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import ModuleType

import keras

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._optional import require
from kitlib.config.catalog import HUB
from kitlib.models.weights.checksums import CHECKSUMS

RELEASES = {
    "efficientnet": "https://storage.googleapis.com/keras-applications/",
    "efficientnet_v2": "https://storage.googleapis.com/tensorflow/keras-applications/efficientnet_v2/",
    "convnext": "https://storage.googleapis.com/tensorflow/keras-applications/convnext/",
    "noisy-student": "https://github.com/qubvel/efficientnet/releases/download/v0.0.1/",
}
HUB_FILE = "model.safetensors"
HUB_CONFIG = "config.json"
_SUFFIXES = (".h5", ".hdf5", ".keras", ".safetensors")
_MOST_LEVELS = 5
_MOST_FOLDERS_A_LEVEL = 64
_MOST_ENTRIES_A_FOLDER = 1000
_OFFLINE = (
    "Turn the internet on, or fetch {what} elsewhere, attach it as a Kaggle dataset and pass "
    "weights='/kaggle/input/<dataset>'."
)


def from_disk(weights: str, name: str, remedy: str) -> Path:
    path = local_path("weights", weights)
    if os.path.isdir(path):
        return _in_folder(path, name, remedy)
    if not os.path.isfile(path):
        raise KitError(f"The weights '{weights}' do not exist. Check the path. {remedy}")
    return path


def source_in_words(source: str) -> str:
    on_hub = source.startswith(HUB)
    return f"{HUB_FILE} from https://huggingface.co/{source.removeprefix(HUB)}" if on_hub else source


def download(url: str) -> Path:
    file = url.rpartition("/")[2]
    place = {"cache_dir": os.environ.get("KERAS_HOME"), "cache_subdir": "models"}
    try:
        return Path(keras.utils.get_file(file, url, file_hash=CHECKSUMS[file], **place))
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise KitError(f"'{file}' could not be downloaded: {error}\n{_OFFLINE.format(what=url)}") from error


def from_hub(source: str, with_config: bool = False) -> Path:
    repo = source.removeprefix(HUB)
    hub = require("huggingface_hub", f"Downloading {repo}")
    try:
        path = Path(hub.hf_hub_download(repo, HUB_FILE))
        if with_config:
            _fetch_config(hub, repo, revision=path.parent.name)
    except Exception as error:  # The hub's errors share no base, and change with its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise KitError(
            f"'{repo}' could not be downloaded from the Hugging Face hub: {reason}\n"
            f"Check the name. {_OFFLINE.format(what=source_in_words(source))}"
        ) from error
    return path


def _fetch_config(hub: ModuleType, repo: str, revision: str) -> None:
    """A repository need not have a config. One that cannot be reached is an error: it gives the scaling."""
    try:
        hub.hf_hub_download(repo, HUB_CONFIG, revision=revision)
    except hub.errors.EntryNotFoundError as error:
        if isinstance(error, hub.errors.LocalEntryNotFoundError):
            raise


def _in_folder(folder: Path, name: str, remedy: str) -> Path:
    """The file named after the backbone, else one in a folder named after it, else the only one."""
    files = _weight_files(folder)
    words = re.findall(r"[a-z]+|\d+", name)
    pattern = re.compile(r"[\W_]*".join(words) + r"(?!\d)", re.IGNORECASE)
    named = [file for file in files if pattern.search(file.name)]
    named = named or [file for file in files if pattern.search(str(file.relative_to(folder)))]
    # The files with and without the classifier hold the same backbone.
    by_backbone = {str(file).replace("_notop", ""): file for file in named or files}
    distinct = list(by_backbone.values())
    if len(distinct) == 1:
        return distinct[0]
    listing = some(file.relative_to(folder) for file in distinct)
    if named:
        raise KitError(f"'{folder}' holds several files for {name}: {listing}. Pass the path of one of them.")
    found = f"only {listing}" if files else f"no {', '.join(_SUFFIXES)} file"
    raise KitError(f"'{folder}' has no weights named after {name}: it holds {found}. {remedy}")


def _weight_files(folder: Path) -> list[Path]:
    """The search is bounded, because Kaggle's inputs are on a network disk and may hold a million images."""
    files: list[Path] = []
    level = [folder]
    for _ in range(_MOST_LEVELS):
        entries: list[os.DirEntry[str]] = []
        for parent in level[:_MOST_FOLDERS_A_LEVEL]:
            with suppress(OSError), os.scandir(parent) as scan:
                first_entries = islice(scan, _MOST_ENTRIES_A_FOLDER)
                entries += (entry for entry in first_entries if not entry.name.startswith("."))
        named = (entry for entry in entries if entry.name.lower().endswith(_SUFFIXES))
        files += (Path(entry) for entry in named if entry.is_file())
        level = sorted(Path(entry) for entry in entries if entry.is_dir())
    return sorted(files)
