"""Finding the file that a `weights` setting means: published, on the Hugging Face hub, or on disk."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from kitlib._errors import KitError, some
from kitlib._optional import require
from kitlib.training.backbones.catalog import HUB, family
from kitlib.training.backbones.checksums import CHECKSUMS

_RELEASES = {
    "efficientnet": "https://storage.googleapis.com/keras-applications/",
    "efficientnet_v2": "https://storage.googleapis.com/tensorflow/keras-applications/efficientnet_v2/",
    "convnext": "https://storage.googleapis.com/tensorflow/keras-applications/convnext/",
    "noisy-student": "https://github.com/qubvel/efficientnet/releases/download/v0.0.1/",
}
HUB_FILE, HUB_CONFIG = "model.safetensors", "config.json"
_SUFFIXES = (".h5", ".hdf5", ".keras", ".safetensors")
_OFFLINE = (
    "Turn the internet on, or fetch {what} elsewhere, attach it as a Kaggle dataset and pass "
    "weights='/kaggle/input/<dataset>'."
)


def find_weights(name: str, weights: str) -> Path:
    """The file on disk, downloaded first where need be."""
    if weights.startswith(HUB):
        return _from_hub(weights.removeprefix(HUB), with_config=True)
    if weights in ("auto", "imagenet", "noisy-student"):
        return _download(published_url(name, weights)) if family(name) != "resnet" else _from_hub(_timm(name))
    path = Path(weights).expanduser()
    if os.path.isdir(path):
        return _in_folder(path, name)
    if not os.path.isfile(path):
        raise KitError(f"The weights '{weights}' do not exist. Check the path. {how_to_get(name)}")
    return path


def published_url(name: str, weights: str = "imagenet") -> str:
    if weights == "noisy-student":
        return f"{_RELEASES[weights]}{name.replace('_', '-')}_noisy-student_notop.h5"
    stem = name.replace("_v2_", "v2-").replace("efficientnet_", "efficientnet")
    return f"{_RELEASES[family(name)]}{stem}_notop.h5"


def how_to_get(name: str) -> str:
    if name == "tiny":
        return "No weights are published for 'tiny': use weights=None."
    source = _hub_page(_timm(name)) if family(name) == "resnet" else published_url(name)
    return (
        f"weights='imagenet' downloads those of {name}; with the internet off, attach {source} as a dataset."
    )


def _timm(name: str) -> str:
    return f"timm/{name}.a1_in1k"


def _hub_page(repo: str) -> str:
    return f"{HUB_FILE} from https://huggingface.co/{repo}"


def _download(url: str) -> Path:
    import keras

    file = url.rpartition("/")[2]
    try:
        cache = os.environ.get("KERAS_HOME")
        return Path(
            keras.utils.get_file(file, url, file_hash=CHECKSUMS[file], cache_subdir="models", cache_dir=cache)
        )
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise KitError(f"'{file}' could not be downloaded: {error}\n{_OFFLINE.format(what=url)}") from error


def _from_hub(repo: str, with_config: bool = False) -> Path:
    hub = require("huggingface_hub", f"Downloading {repo}")
    try:
        path = Path(hub.hf_hub_download(repo, HUB_FILE))
        if with_config:
            _fetch_config(hub, repo, revision=path.parent.name)
    except Exception as error:  # The hub's errors share no base, and change with its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise KitError(
            f"'{repo}' could not be downloaded from the Hugging Face hub: {reason}\n"
            f"Check the name. {_OFFLINE.format(what=_hub_page(repo))}"
        ) from error
    return path


def _fetch_config(hub: Any, repo: str, revision: str) -> None:
    """A repository may have none. But it gives the input scaling, so one that is out of reach is an error."""
    try:
        hub.hf_hub_download(repo, HUB_CONFIG, revision=revision)
    except hub.errors.EntryNotFoundError as error:
        if isinstance(error, hub.errors.LocalEntryNotFoundError):
            raise


def _in_folder(folder: Path, name: str) -> Path:
    """The file named after the backbone, else one in a folder named after it, else the only one."""
    files = _weight_files(folder)
    pattern = re.compile(r"[\W_]*".join(re.findall(r"[a-z]+|\d+", name)) + r"(?!\d)", re.IGNORECASE)
    named = [file for file in files if pattern.search(file.name)]
    named = named or [file for file in files if pattern.search(str(file.relative_to(folder)))]
    # The files with and without the classifier hold the same backbone.
    distinct = list({str(file).replace("_notop", ""): file for file in named or files}.values())
    if len(distinct) == 1:
        return distinct[0]
    listing = some(file.relative_to(folder) for file in distinct)
    if named:
        raise KitError(f"'{folder}' holds several files for {name}: {listing}. Pass the path of one of them.")
    found = f"only {listing}" if files else f"no {', '.join(_SUFFIXES)} file"
    raise KitError(f"'{folder}' has no weights named after {name}: it holds {found}. {how_to_get(name)}")


def _weight_files(folder: Path) -> list[Path]:
    """The search is bounded, because Kaggle's inputs are on a network disk and may hold a million images."""
    files: list[Path] = []
    level = [folder]
    for _ in range(5):
        entries: list[os.DirEntry[str]] = []
        for parent in level[:64]:
            with suppress(OSError), os.scandir(parent) as scan:
                entries += (entry for entry in islice(scan, 1000) if not entry.name.startswith("."))
        files += (
            Path(entry) for entry in entries if entry.name.lower().endswith(_SUFFIXES) and entry.is_file()
        )
        level = sorted(Path(entry) for entry in entries if entry.is_dir())
    return sorted(files)
