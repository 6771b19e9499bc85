"""Translated networks against PyTorch in float64: features and gradients, in training and in evaluation mode.

    python -m benchmarks.translated                  the 25 architectures below
    python -m benchmarks.translated --families       and the smallest member of every other family in timm
    python -m benchmarks.translated timm:resnet26    only those named

Nothing is downloaded. The weights are random, and stirred so that no branch starts at zero. Each network is
compared once, and the exit status is 1 if any differs or is refused.
"""

import argparse
import sys
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import numpy as np
import timm
import torch

from kitlib import KitError
from kitlib.models.translation.exchange import Request
from kitlib.models.translation.exporting import Features, Steady, difference, export
from kitlib.models.translation.graph import Graph
from kitlib.models.translation.libraries import load

DINOV2 = "transformers:dinov2"  # Built from its class, so that no config is fetched.
TIMM = """
    resnet18 vit_tiny_patch16_224 convnext_atto efficientnet_b0 eva02_tiny_patch14_224 edgenext_xx_small
    swin_tiny_patch4_window7_224 convnextv2_atto deit3_small_patch16_224 vit_small_patch14_dinov2
    vit_small_patch16_dinov3 beitv2_base_patch16_224 swinv2_tiny_window8_256 seresnext26d_32x4d resnest14d
    regnety_002 mobilenetv4_conv_small tiny_vit_5m_224 caformer_s18 dm_nfnet_f0 tf_efficientnetv2_b0
    maxvit_pico_rw_256 coatnet_nano_rw_224 densenet121
"""
ARCHITECTURES = [DINOV2, *(f"timm:{name}" for name in TIMM.split())]
# In float32, a deep stack of batch norms and ReLUs magnifies rounding until it would hide a mistake.
TOLERANCE, BATCH = 1e-6, 4


class Errors(NamedTuple):
    """Each over the largest of PyTorch's values."""

    features: float
    gradients: float

    def are_small(self) -> bool:
        return self.features <= TOLERANCE and self.gradients <= TOLERANCE


def build(name: str) -> tuple[Features, int]:
    """Near 128 px, where batch norm still sees 64 values, or else at the only size that the network takes."""
    torch.manual_seed(0)
    if name == DINOV2:
        import transformers

        config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, drop_path_rate=0.1)
        return Features(transformers.Dinov2Model(config)), 112
    described = timm.get_pretrained_cfg(name.removeprefix("timm:"))
    own = described.input_size[-1] if described else 224
    for size in dict.fromkeys((112 if "patch14" in name else 128, 126, own)):
        for drop_path in (0.1, None):
            try:
                model = load(Request(name, (size, size), False, drop_path=drop_path)).model
                with torch.no_grad():
                    model.eval()(torch.zeros(1, 3, size, size))
                return model, size
            except (KitError, AssertionError, RuntimeError, ValueError) as error:
                failure = error
    raise KitError(str(failure))


def in_pytorch(model: Features, images: np.ndarray, direction: np.ndarray, names: Collection[str]) -> tuple:
    """The features, and the named weights' gradients along `direction`, in the model's precision."""
    parameters, dtype = dict(model.named_parameters(remove_duplicate=False)), next(model.parameters()).dtype
    with Steady():
        features = model(torch.tensor(images, dtype=dtype).permute(0, 3, 1, 2).contiguous())["features"]
    wanted, along = [parameters[name] for name in names], torch.tensor(direction, dtype=dtype)
    gradients = torch.autograd.grad(features, wanted, along, materialize_grads=True)
    return features.detach().numpy(), {name: one.numpy() for name, one in zip(names, gradients, strict=True)}


def gradient_error(found: dict, expected: dict) -> float:
    """One weight at a time, since the largest networks have gigabytes of them."""
    furthest = np.max([np.abs(np.asarray(found[name]) - one).max() for name, one in expected.items()])
    return float(furthest / max(np.abs(one).max() for one in expected.values()))


def compare(name: str) -> tuple[int, dict[str, Errors]]:
    """The size, and the errors in each mode."""
    model, size = build(name)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(std=0.1)
    graph, arrays = export(model, (size, size), name)
    graph = Graph.from_json(graph.to_json().replace('"float32"', '"float64"'))
    arrays = {key: one.astype(float) if one.dtype.kind == "f" else one for key, one in arrays.items()}
    model.double()
    trained = {weight.name: arrays[weight.name] for weight in graph.weights if weight.kind != "buffer"}
    buffers = {key: array for key, array in arrays.items() if key not in trained}

    def product(
        trained: dict, buffers: dict, images: jax.Array, direction: jax.Array, training: bool
    ) -> tuple:
        features = graph.run(buffers | trained, images, training).features
        return (features * direction).sum(), features

    differentiated = jax.jit(jax.grad(product, has_aux=True), static_argnames="training")

    images = np.random.default_rng(0).standard_normal((BATCH, size, size, 3))
    direction = np.random.default_rng(1).standard_normal((BATCH, graph.channels))
    errors = {}
    for mode in ("evaluation", "training"):  # Evaluation first, since training moves the statistics.
        training = mode == "training"
        gradients, features = differentiated(trained, buffers, images, direction, training=training)
        jax.block_until_ready(gradients)  # Or both libraries would hold their activations at once.
        expected, wanted = in_pytorch(model.train(training), images, direction, trained)
        errors[mode] = Errors(difference(features, expected), gradient_error(gradients, wanted))
    return size, errors


def smallest_of_other_families() -> Iterator[str]:
    def parameters(name: str) -> float:
        try:
            with torch.device("meta"):
                return sum(one.numel() for one in timm.create_model(name).parameters())
        except (RuntimeError, NotImplementedError):  # It cannot be built without its values.
            return float("inf")

    for family in timm.models.list_modules():
        members = timm.list_models(module=family)
        if members and not set(members) & set(TIMM.split()):
            yield f"timm:{min(members, key=parameters)}"


def matches(name: str) -> bool:
    began = time.process_time()
    try:
        size, errors = compare(name)
    except KitError as error:
        print(f"{name}: refused. {error}", flush=True)
        return False
    good = all(one.are_small() for one in errors.values())
    figures = "; ".join(
        f"{mode} {one.features:.1e}, gradients {one.gradients:.1e}" for mode, one in errors.items()
    )
    verdict = "matches" if good else "DIFFERS"
    print(f"{name} at {size} px: {verdict}. {figures} ({time.process_time() - began:.0f} s)", flush=True)
    jax.clear_caches()
    return good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=ARCHITECTURES)
    parser.add_argument("--families", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    groups = {"architectures": arguments.names}
    if arguments.families:
        groups["other families"] = smallest_of_other_families()
    failures = 0
    for title, names in groups.items():
        results = [matches(name) for name in names]
        print(f"== {sum(results)} of {len(results)} {title} match")
        failures += results.count(False)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
