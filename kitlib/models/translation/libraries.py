"""Networks through timm's and transformers' own loaders. As a program, this is the child that exports one."""

import inspect
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from kitlib._errors import KitError, some
from kitlib._files import atomic
from kitlib.config.catalog import IMAGENET_SCALING, TIMM, TRANSFORMERS
from kitlib.models.translation.exchange import Request, Translation
from kitlib.models.translation.exporting import Features, translate

if TYPE_CHECKING:
    from transformers import BaseImageProcessor


class Loaded(NamedTuple):
    model: Features
    described: Mapping[str, Any]  # Its "mean", "std" and "license", where they are stated.
    built_with: dict[str, Any]
    whole: Any = None  # The model from transformers, of which the network may be only the image tower.

    def translated(self, shape: tuple[int, int], title: str) -> Translation:
        graph, arrays = translate(self.model, shape, title)
        graph = replace(graph, built_with=self.built_with)
        scaling = np.array(IMAGENET_SCALING)
        if self.described.get("mean") is not None:
            scaling = 255 * np.array([np.broadcast_to(self.described[name], 3) for name in ("mean", "std")])
        return Translation(graph.to_json(), arrays, scaling.tolist(), self.described.get("license"))

    def save_with(self, trained: Mapping[str, np.ndarray], path: Path) -> None:
        from safetensors.torch import save_file

        network = self.model.network
        tensors: dict[str, torch.Tensor] = dict(network.named_parameters(remove_duplicate=False))
        tensors.update(network.named_buffers(remove_duplicate=False))
        odd = [name for name in trained if name not in tensors or tensors[name].shape != trained[name].shape]
        if odd:
            raise KitError(
                f"The backbone that PyTorch gives here differs from this run's in {some(odd, 3)}. Install "
                "the version of timm or transformers that it was trained with."
            )
        network.float().load_state_dict(
            {name: torch.tensor(array) for name, array in trained.items()}, strict=False
        )
        state = network.state_dict() if self.whole is None else self._as_in_its_files()
        with atomic(path) as draft:
            save_file(
                {name: tensor.contiguous().clone() for name, tensor in state.items()}, draft, {"format": "pt"}
            )

    def _as_in_its_files(self) -> dict[str, torch.Tensor]:
        """transformers renames weights in memory, and only the names in its files load in every version."""
        from safetensors.torch import load

        with tempfile.TemporaryDirectory() as folder:
            self.whole.save_pretrained(folder, max_shard_size="1000GB")
            state = load(Path(folder, "model.safetensors").read_bytes())
        # A text tower was never loaded, and so is random.
        tower = {name: tensor for name, tensor in state.items() if name.startswith("vision_model.")}
        return tower or state


def of_module(module: torch.nn.Module) -> Loaded:
    return Loaded(Features(module), getattr(module, "pretrained_cfg", {}), {})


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
            "Check the name. A gated model needs your token in HF_TOKEN, a variable or a secret on Colab. "
            f"With the internet off, attach the model as a dataset and {offline}."
        ) from error


def _from_timm(request: Request) -> Loaded:
    import timm

    from kitlib.models.translation.timm_weights import loaded_whole

    name = request.backbone.removeprefix(TIMM)
    height, width = request.shape
    model_args = (request.built_with or {}).get("model_args", {})
    overlay = {}
    if request.file:
        config = Path(request.file).with_name("config.json")
        beside = json.loads(config.read_bytes()) if config.is_file() else {}
        model_args = beside.get("model_args") or {}
        beside = beside.get("pretrained_cfg", beside)
        stated = {key: beside[key] for key in ("mean", "std") if key in beside}
        # Or it would stay that of the architecture's default weights.
        stated["license"] = beside.get("license") or _licence(str(config.parent))
        # With a source, timm would take the weights of an hf-hub: or local-dir: name and not this file's.
        overlay = {"file": request.file, "source": "", "custom_load": False, **stated}
    options = {**model_args, "num_classes": 0}
    if request.drop_path is not None:
        options["drop_path_rate"] = request.drop_path
    sized = {**options, "img_size": height if height == width else (height, width)}

    def create(pretrained: bool, **more_overlay: Any) -> torch.nn.Module:
        build = partial(timm.create_model, name, pretrained, pretrained_cfg_overlay=overlay | more_overlay)
        try:  # timm resamples position embeddings to this size as it loads them.
            return build(**sized)
        except TypeError as error:
            if "img_size" not in str(error):
                raise
            return build(**options)

    if request.pretrained:
        published = not request.file and ":" not in name
        network = loaded_whole(create, f"'{request.backbone}'", published)
    else:
        network = create(False)
    return of_module(network)._replace(built_with={"model_args": model_args})


def _from_transformers(request: Request) -> Loaded:
    import transformers

    name = request.backbone.removeprefix(TRANSFORMERS)
    if request.pretrained:
        _refuse_pickles(name)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if request.drop_path is not None:
        if not hasattr(config, "drop_path_rate"):
            raise KitError(f"'{request.backbone}' has no stochastic depth. Leave drop_path as None.")
        config.drop_path_rate = request.drop_path
    built_with = {"bgr": False, "pooler": True, **(request.built_with or {})}
    described = {}
    missing = []
    if request.pretrained:
        network, report = transformers.AutoModel.from_pretrained(
            name, config=config, use_safetensors=True, output_loading_info=True, trust_remote_code=False
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        mean, deviation, built_with["bgr"] = _scaling_of(processor)
        described = {"mean": mean, "std": deviation, "license": _licence(name)}
        missing = report["missing_keys"]
    else:
        network = transformers.AutoModel.from_config(config, trust_remote_code=False)
    whole = network
    if hasattr(network, "vision_model"):  # A fine-tuned classifier's file has this tower alone.
        network = network.vision_model
        missing = [key.removeprefix("vision_model.") for key in missing if key.startswith("vision_model.")]
    pooler = {key for key in network.state_dict() if key.startswith("pooler.")}
    if lacking := sorted(set(missing) - pooler):
        raise KitError(f"The weights of '{request.backbone}' lack {some(lacking, 3)}. Use a whole model.")
    if pooler and (missing or not built_with["pooler"]):  # A classifier's file has none: it would be random.
        network.pooler = None
    resamples = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
    options = {"interpolate_pos_encoding": True} if resamples else {}
    return Loaded(
        Features(network, built_with["bgr"], **options), described, {"bgr": built_with["bgr"]}, whole
    )


def _refuse_pickles(name: str) -> None:
    """A pickle can run any code as it loads. transformers would ask a service on the hub to convert one."""
    from huggingface_hub import list_repo_files

    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    files = []
    with suppress(Exception):  # Offline, the cache may still have the weights.
        files = os.listdir(name) if Path(name).is_dir() else list_repo_files(name)
    if any(file.endswith(".bin") for file in files) and not any(
        file.endswith(".safetensors") for file in files
    ):
        raise KitError(
            f"'{name}' has only pickled weights, which can run code as they load, so the kit does not open "
            "them. If you trust them, convert them once, and use backbone='transformers:converted':\n"
            f"    transformers.AutoModel.from_pretrained({name!r}).save_pretrained('converted')\n"
            f"    transformers.AutoImageProcessor.from_pretrained({name!r}).save_pretrained('converted')"
        )


def _scaling_of(processor: "BaseImageProcessor") -> tuple[np.ndarray, np.ndarray, bool]:
    """The mean and the deviation as shares of 255, and whether blue comes first.

    Each family has switches of its own, so these are measured on pictures of one colour.
    """

    def processed(colour: tuple[int, int, int]) -> np.ndarray:
        pixels = processor(Image.new("RGB", (224, 224), colour), return_tensors="pt")["pixel_values"]
        return pixels[0, :, pixels.shape[2] // 2, pixels.shape[3] // 2].double().numpy()

    colour = (40, 110, 230)
    black = processed((0, 0, 0))
    white = processed((255, 255, 255))
    found = processed(colour)
    for bgr in (False, True):
        order = slice(None, None, -1 if bgr else 1)
        span = (white - black)[order]
        if np.allclose(255 * (found - black)[order] / span, colour, atol=0.01):
            return -black[order] / span, 1 / span, bgr
    raise KitError(f"{type(processor).__name__} does more than scale each colour. Choose another backbone.")


def _licence(name: str) -> str | None:
    from huggingface_hub import ModelCard

    with suppress(Exception):  # A model need not have a card, and the card is not needed.
        card = Path(name) / "README.md" if Path(name).is_dir() else name
        return ModelCard.load(card).data.get("license")
    return None


if __name__ == "__main__":
    asked = Request(*json.loads(sys.argv[1]))
    target = Path(sys.argv[2])
    complaint = Path(sys.argv[3])
    try:
        if sys.argv[4:]:
            loaded = load(asked)
            trained = Translation.load(Path(sys.argv[4]))
            loaded.save_with(trained.arrays, target)
        else:
            load(asked).translated(asked.shape, f"'{asked.backbone}'").save(target)
    except KitError as error:
        complaint.write_text(str(error), encoding="utf-8")
