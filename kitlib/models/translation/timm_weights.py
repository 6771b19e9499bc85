"""Making timm load a network's weights whole, from safetensors alone.

timm's loader adapts weights to the network, as by resampling position embeddings. But it also reads pickles,
and does not say what it left random. So it is handed the tensors, and PyTorch's hooks report on the loading.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.nn.modules.module import register_module_module_registration_hook

from kitlib._errors import KitError, some

_HEAD = re.compile(r"\w*(head|fc|classif|logits|last_linear|mask_token)", re.IGNORECASE)
_REMEDY = "Name the network that they were saved from, and keep its config.json beside them."
_USUAL_FILE = "model.safetensors"


def loaded_whole(create: Callable[..., Any], title: str, published: bool) -> torch.nn.Module:
    """`create(pretrained, **overlay)` calls timm. The files that it has `published` may hold other towers."""
    untrained = create(False)
    pretrained_cfg = untrained.pretrained_cfg
    names = () if published else set(untrained.state_dict())
    del untrained
    if published and _is_numpy_archive(pretrained_cfg):  # The network reads it itself, and it is no pickle.
        return create(True)
    tensors = safetensors.torch.load_file(_file_of(pretrained_cfg, title))
    prefix = _prefix(tensors, names, title)
    tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}

    with _noting_misfits() as (missing, unexpected):
        network = create(True, state_dict=tensors, source="", custom_load=False)
    network.pretrained_cfg.pop("state_dict", None)
    if missing:
        raise KitError(f"The weights for {title} lack {some(missing, 3)}. {_REMEDY}")
    computed = dict(network.named_buffers())
    spare = [key for key in unexpected if not _HEAD.match(key) and key not in computed]
    if spare and not published:
        raise KitError(f"{title} has no place for the weights {some(spare, 3)}. {_REMEDY}")
    return network


def _is_numpy_archive(pretrained_cfg: Mapping[str, Any]) -> bool:
    name = pretrained_cfg.get("hf_hub_filename" if pretrained_cfg.get("hf_hub_id") else "url") or ""
    return bool(pretrained_cfg.get("custom_load")) and name.endswith(".npz")


def _file_of(pretrained_cfg: Mapping[str, Any], title: str) -> Path:
    """The safetensors file that is named, or that lies in the named folder or on the Hugging Face hub."""
    file = None
    if local := pretrained_cfg.get("file"):
        file = _file_in(Path(local)) if Path(local).is_dir() else Path(local)
    elif repository := pretrained_cfg.get("hf_hub_id"):
        file = _downloaded(repository, pretrained_cfg.get("hf_hub_filename") or _USUAL_FILE)
    if file is None or file.suffix != ".safetensors":
        raise KitError(
            f"There is no safetensors file of weights for {title}, and pickles are never loaded. Save the "
            "weights as safetensors and pass that file as `weights`, or pass weights=None."
        )
    return file


def _file_in(folder: Path) -> Path | None:
    return min(folder.glob("*.safetensors"), key=lambda file: (file.name != _USUAL_FILE, file), default=None)


def _downloaded(repository: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, revision = repository.partition("@")
    # timm names a pickle, such as open_clip_pytorch_model.bin. Beside it lies open_clip_model.safetensors.
    name = re.sub(r"(pytorch_)?model\.bin$", _USUAL_FILE, name).replace(".bin", ".safetensors")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except LocalEntryNotFoundError:  # The hub was not reached, so the file may well be there.
        raise
    except EntryNotFoundError:
        return None


@contextmanager
def _noting_misfits() -> Iterator[tuple[list[str], list[str]]]:
    """The missing and the unexpected keys of what is loaded into the networks that the block builds."""
    missing: list[str] = []
    unexpected: list[str] = []

    def note(module: torch.nn.Module, report: Any) -> None:
        missing.extend(report.missing_keys)
        unexpected.extend(report.unexpected_keys)
        # Emptied, so that the module above does not report them again, and a strict load does not fail.
        report.missing_keys.clear()
        report.unexpected_keys.clear()

    def listen_to(parent: torch.nn.Module, *_: object) -> None:
        hooks.enter_context(parent.register_load_state_dict_post_hook(note))

    with ExitStack() as hooks:
        hooks.enter_context(register_module_module_registration_hook(listen_to))
        yield missing, unexpected


def _prefix(keys: Collection[str], names: Collection[str], title: str) -> str:
    """What a larger model, or training on several GPUs, has put before most of the network's names."""
    found: Counter[str] = Counter()
    for key in keys:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        found.update(key[:start] for start in starts if key[start:] in names)
    most = max(found.values(), default=0)
    prefixes = sorted(prefix for prefix, count in found.items() if count == most and 2 * count > len(names))
    if len(prefixes) > 1:
        raise KitError(f"The file holds {title} under each of {prefixes}. Save one of them by itself.")
    return prefixes[0] if prefixes else ""
