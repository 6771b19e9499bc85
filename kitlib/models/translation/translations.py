"""Getting a backbone's translation: from the cache, or else by exporting it. Only checked ones are kept."""

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from kitlib._bootstrap import install_what_is_missing, pinned
from kitlib._errors import KitError, some
from kitlib._files import PACKAGE
from kitlib._functions import function_digest
from kitlib.config.catalog import TRANSFORMERS
from kitlib.hardware.hosts import say
from kitlib.models.translation.exchange import Request, Translation

_TORCH = ("torch", "torchvision")  # A platform's own builds, which an install must not replace.
_LIBRARIES = (*_TORCH, "timm", "transformers")
_ANNOUNCEMENT = "Translating {} from PyTorch, and checking it. This is done once, and can take minutes."


def of_name(request: Request) -> Translation:
    """A child process exports it, so this one never loads PyTorch."""
    library = request.backbone.partition(":")[0]
    needed = dict.fromkeys(("torch", "torchvision", library))
    install_what_is_missing({name: name for name in needed}, keeping=_TORCH)
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise KitError(
            f"backbone={request.backbone!r} needs {some(missing)}, to be translated. Install that with: "
            f"pip install {' '.join([*missing, *pinned(_TORCH)])}"
        )
    folder = request.backbone.removeprefix(TRANSFORMERS) if library != "timm" else None
    folder = os.path.dirname(request.file) if request.file else folder
    files = sorted(Path(folder).iterdir()) if folder and os.path.isdir(folder) else []
    models = [file for file in files if file.suffix in (".safetensors", ".json")]
    path = _cache_file(
        request, [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in models]
    )
    if found := Translation.cached(path):
        return found
    say(_ANNOUNCEMENT.format(request.backbone))
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(PACKAGE.parent), *filter(None, sys.path)]),
        "JAX_PLATFORMS": "cpu",  # This process holds the chips.
        "USE_TF": "0",
    }
    with tempfile.TemporaryDirectory() as scratch:
        complaint = Path(scratch) / "error.txt"
        command = [
            sys.executable,
            "-m",
            f"{__package__}.libraries",
            json.dumps(request),
            str(path),
            str(complaint),
        ]
        child = subprocess.run(command, env=environment, capture_output=True, check=False)
        if complaint.exists():
            raise KitError(complaint.read_text(encoding="utf-8"))
    if found := Translation.cached(path):
        return found
    last_words = " ".join(child.stderr.decode(errors="replace").strip().splitlines()[-3:])[-600:]
    cause = "It was killed, most likely for this machine's memory." if child.returncode == -9 else last_words
    raise KitError(
        f"The process that translates '{request.backbone}' ended with code {child.returncode}. {cause}"
    )


def of_function(
    function: Callable[..., Any], build: Callable[[], Any], shape: tuple[int, int], seed: int
) -> Translation:
    """`build` calls the user's function, which has loaded PyTorch already."""
    import torch

    from kitlib.models.translation.libraries import of_module

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = build().float().cpu()
        # The function may read a file, which its own digest does not cover.
        values = [hashlib.sha256(one.numpy().tobytes()).digest() for one in module.state_dict().values()]
        path = _cache_file(function_digest(function), repr(module), values, shape)
        if not (found := Translation.cached(path)):
            say(_ANNOUNCEMENT.format("your backbone"))
            found = of_module(module).translated(shape, "Your backbone")
            found.save(path)
    return found


def _cache_file(*identity: object) -> Path:
    """Beside Keras's downloads. Other versions of the libraries, or of this code, translate anew."""
    versions = [found.version for name in _LIBRARIES for found in metadata.distributions(name=name)]
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    name = hashlib.sha256(repr((identity, versions, code)).encode()).hexdigest()[:24]
    return (
        Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser().absolute()
        / "translations"
        / f"{name}.npz"
    )
