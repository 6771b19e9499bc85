"""Getting a backbone's translation: from the cache, or else by exporting it. Only checked ones are kept."""

import hashlib
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kitlib._bootstrap import install_what_is_missing, pinned
from kitlib._errors import KitError, some
from kitlib._files import file_checksum
from kitlib._optional import require
from kitlib.hardware import machine
from kitlib.hardware.clock import keep_time, seconds_left
from kitlib.hardware.hosts import say
from kitlib.identity.digests import function_digest
from kitlib.models.translation.exchange import Request, Translation

if TYPE_CHECKING:
    import torch

_TORCH = ("torch", "torchvision")  # A platform's own builds, which an install must not replace.
_LIBRARIES = (*_TORCH, "timm", "transformers")
_ANNOUNCEMENT = "Translating {} from PyTorch, and checking it. This is done once, and can take minutes."


def local_folder(backbone: str) -> Path | None:
    """The folder that a name such as "transformers:<folder>" or "timm:local-dir:<folder>" stands for."""
    named = re.fullmatch(r"(?:transformers|timm:local-dir):(.+)", backbone, re.IGNORECASE)
    return Path(named[1]) if named and os.path.isdir(named[1]) else None


def of_name(request: Request) -> Translation:
    """The translation of a named backbone. A child process exports it, so this one never loads PyTorch."""
    _require_libraries(request)
    folder = local_folder(request.backbone)
    files = [*folder.glob("*.json"), *folder.glob("*.safetensors")] if folder else []
    if request.file:
        files += [Path(request.file), *Path(request.file).parent.glob("config.json")]
    checksums = [(file.name, file_checksum(file)) for file in sorted(set(files))]
    path = _cache_file(request, checksums)
    if found := Translation.cached(path):
        return found
    say(_ANNOUNCEMENT.format(request.backbone))
    _in_a_child(request, path)
    return Translation.load(path)


def save_for_pytorch(request: Request, trained: dict[str, np.ndarray], path: Path) -> None:
    """Write the library's whole state_dict, which also has entries that no feature depends on."""
    _require_libraries(request)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "trained.npz"
        Translation("", trained, [], None).save(source)
        _in_a_child(request, path, str(source))


def _require_libraries(request: Request) -> None:
    library = request.backbone.partition(":")[0]
    needed = dict.fromkeys(("torch", "torchvision", library))
    install_what_is_missing({name: name for name in needed}, keeping=_TORCH)
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise KitError(
            f"backbone={request.backbone!r} needs {some(missing)}, to be translated. Install that with: "
            f"pip install {' '.join([*missing, *pinned(_TORCH)])}"
        )


def _in_a_child(request: Request, target: Path, *trained: str) -> None:
    environment = machine.child_environment(USE_TF="0")
    # Only the notebook's own process can read Colab's secrets.
    if not local_folder(request.backbone):
        token = require("huggingface_hub", "Fetching a backbone").get_token()
        if token:
            environment["HF_TOKEN"] = token
    with tempfile.TemporaryDirectory() as scratch:
        complaint = Path(scratch) / "error.txt"
        arguments = [json.dumps(request), str(target), str(complaint), *trained]
        command = [sys.executable, "-m", f"{__package__}.libraries", *arguments]
        limit = None if math.isinf(seconds_left()) else seconds_left()
        try:
            child = subprocess.run(command, env=environment, capture_output=True, check=False, timeout=limit)
        except subprocess.TimeoutExpired:
            keep_time(f"translating '{request.backbone}'")
            raise
        if complaint.exists():
            raise KitError(complaint.read_text(encoding="utf-8"))
    if child.returncode or not target.exists():
        raise KitError(f"The process that translates '{request.backbone}' {machine.how_it_ended(child)}")


def of_function(
    function: Callable[..., Any], build: Callable[[], "torch.nn.Module"], shape: tuple[int, int], seed: int
) -> Translation:
    """`build` calls the user's function, which has loaded PyTorch already."""
    import torch

    from kitlib.models.translation.libraries import of_module

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = build().float().cpu()
        # The function may read a file, which its own digest does not cover.
        tensors = module.state_dict().values()
        digests = [hashlib.sha256(tensor.numpy().tobytes()).digest() for tensor in tensors]
        path = _cache_file(function_digest(function), repr(module), digests, shape)
        found = Translation.cached(path)
        if found is None:
            say(_ANNOUNCEMENT.format("your backbone"))
            found = of_module(module).translated(shape, "Your backbone")
            found.save(path)
    return found


def _cache_file(*identity: object) -> Path:
    """A file beside Keras's downloads. Another version of a library, or of this code, gives another file."""
    versions = [found.version for name in _LIBRARIES for found in metadata.distributions(name=name)]
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    name = hashlib.sha256(repr((identity, versions, code)).encode()).hexdigest()[:24]
    home = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser().absolute()
    return home / "translations" / f"{name}.npz"
