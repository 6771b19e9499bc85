"""Making timm load a network's weights whole, from safetensors alone.

timm's loader adapts a file to the network, as by resampling position embeddings. But it also reads pickles,
and does not say what it left random. It has no hooks, so the three calls that it makes are replaced.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch

from kitlib._errors import KitError, some

_HEAD = re.compile(r"\w*(head|fc|classif|logits|last_linear|mask_token)", re.IGNORECASE)
_REMEDY = "Name the network that they were saved from, and keep its config.json beside them."


def loaded_whole(create: Callable[[bool], Any], title: str, published: bool) -> torch.nn.Module:
    """`create(pretrained)` calls timm. The files that timm itself has `published` may hold other towers."""
    names = () if published else create(False).state_dict().keys()
    read, fill = safetensors.torch.load_file, torch.nn.Module.load_state_dict

    def read_unwrapped(*arguments: Any, **options: Any) -> dict[str, torch.Tensor]:
        tensors = read(*arguments, **options)
        prefix = _prefix(tensors, names, title)
        return {key.removeprefix(prefix): one for key, one in tensors.items() if key.startswith(prefix)}

    def fill_whole(network: torch.nn.Module, tensors: dict[str, torch.Tensor], **_: Any) -> Any:
        report = fill(network, tensors, strict=False)
        if report.missing_keys:
            raise KitError(f"The weights for {title} lack {some(report.missing_keys, 3)}. {_REMEDY}")
        computed = dict(network.named_buffers())
        spare = [key for key in report.unexpected_keys if not _HEAD.match(key) and key not in computed]
        if spare and not published:
            raise KitError(f"{title} has no place for the weights {some(spare, 3)}. {_REMEDY}")
        return report

    pickled = KitError(f"The weights for {title} are pickled, and pickles are never loaded. Use safetensors.")
    with (
        patch.object(torch, "load", side_effect=pickled),
        patch.object(safetensors.torch, "load_file", read_unwrapped),
        patch.object(torch.nn.Module, "load_state_dict", fill_whole),
    ):
        return create(True)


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
