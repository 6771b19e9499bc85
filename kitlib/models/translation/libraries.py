"""Networks through timm's and transformers' own loaders. As a program, this is the child that exports one."""

import inspect
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kitlib._errors import KitError, some
from kitlib.config.catalog import IMAGENET_SCALING, TIMM, TRANSFORMERS
from kitlib.models.translation.exchange import Request, Translation
from kitlib.models.translation.exporting import Features, translate


class Loaded(NamedTuple):
    model: Features
    described: Mapping[str, Any]  # Its "mean", "std" and "license", where they are stated.

    def translated(self, shape: tuple[int, int], title: str) -> Translation:
        graph, arrays = translate(self.model, shape, title)
        scaling = np.array(IMAGENET_SCALING)
        if self.described.get("mean") is not None:
            scaling = 255 * np.array([np.broadcast_to(self.described[name], 3) for name in ("mean", "std")])
        return Translation(graph.to_json(), arrays, scaling.tolist(), self.described.get("license"))


def of_module(module: torch.nn.Module) -> Loaded:
    return Loaded(Features(module), getattr(module, "pretrained_cfg", {}))


def load(request: Request) -> Loaded:
    torch.manual_seed(request.seed)
    from_timm = request.backbone.startswith(TIMM)
    try:
        return _from_timm(request) if from_timm else _from_transformers(request)
    except KitError:
        raise
    except Exception as error:  # Three libraries, the disk and the network.
        offline = "pass its folder as `weights`" if from_timm else f"use backbone='{TRANSFORMERS}<folder>'"
        raise KitError(
            f"'{request.backbone}' could not be loaded ({type(error).__name__}: {str(error).strip()[:400]})\n"
            f"Check the name. With the internet off, attach the model as a dataset and {offline}."
        ) from error


def _from_timm(request: Request) -> Loaded:
    import timm

    name, (height, width) = request.backbone.removeprefix(TIMM), request.shape
    options: dict[str, Any] = {"pretrained": request.pretrained, "num_classes": 0}
    if request.drop_path is not None:
        options["drop_path_rate"] = request.drop_path
    if request.file:
        config = Path(request.file).with_name("config.json")
        beside = json.loads(config.read_bytes()) if config.is_file() else {}
        beside = beside.get("pretrained_cfg", beside)
        stated = {key: beside[key] for key in ("mean", "std", "license") if key in beside}
        options["pretrained_cfg_overlay"] = {"file": request.file, "custom_load": False, **stated}
    try:  # timm resamples position embeddings to this size as it loads them.
        network = timm.create_model(name, img_size=height if height == width else (height, width), **options)
    except TypeError as error:
        if "img_size" not in str(error):
            raise
        network = timm.create_model(name, **options)
    return of_module(network)


def _from_transformers(request: Request) -> Loaded:
    import transformers

    name = request.backbone.removeprefix(TRANSFORMERS)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if request.drop_path is not None:
        if not hasattr(config, "drop_path_rate"):
            raise KitError(f"'{request.backbone}' has no stochastic depth. Leave drop_path as None.")
        config.drop_path_rate = request.drop_path
    described, missing = {}, []
    if request.pretrained:
        network, report = transformers.AutoModel.from_pretrained(
            name, config=config, use_safetensors=True, output_loading_info=True, trust_remote_code=False
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        scales = getattr(processor, "do_normalize", False)
        mean, deviation = (processor.image_mean, processor.image_std) if scales else (0, 1)
        described, missing = (
            {"mean": mean, "std": deviation, "license": _licence(name)},
            report["missing_keys"],
        )
    else:
        network = transformers.AutoModel.from_config(config, trust_remote_code=False)
    if any(key.startswith("pooler.") for key in missing):  # A classifier's file has none: it would be random.
        network.pooler = None
    if lacking := sorted(key for key in missing if not key.startswith("pooler.")):
        raise KitError(f"The weights of '{request.backbone}' lack {some(lacking, 3)}. Use a whole model.")
    network = getattr(network, "vision_model", network)
    resamples = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
    return Loaded(Features(network, **{"interpolate_pos_encoding": True} if resamples else {}), described)


def _licence(name: str) -> str | None:
    from huggingface_hub import ModelCard

    with suppress(Exception):  # A model need not have a card, and the card is not needed.
        return ModelCard.load(Path(name) / "README.md" if Path(name).is_dir() else name).data.get("license")
    return None


if __name__ == "__main__":
    asked, target, complaint = Request(*json.loads(sys.argv[1])), Path(sys.argv[2]), Path(sys.argv[3])
    try:
        load(asked).translated(asked.shape, f"'{asked.backbone}'").save(target)
    except KitError as error:
        complaint.write_text(str(error), encoding="utf-8")
