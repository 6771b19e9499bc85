"""A training step and embedding on one GPU, beside PyTorch with autocast, both eager and compiled.

    python -m benchmarks.gpu                       the three networks below
    python -m benchmarks.gpu convnext_tiny         only those named
    python -m benchmarks.gpu --together            compile all at once, and then time them one by one

It needs JAX and PyTorch for CUDA, Keras and timm, but no TensorFlow and no data. The weights are random, and
a batch of random pixels waits on the device. Each contestant has a process of its own. PyTorch gets timm's
network, channels last, cuDNN's autotuning and the fused Adam.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import kitlib as kit
from kitlib.hardware.clock import seconds_of
from kitlib.hardware.memory import GIB


class Case(NamedTuple):
    backbone: str
    in_timm: str
    size: int


CASES = {
    "efficientnet_b0": Case("efficientnet_b0", "efficientnet_b0", 256),
    "convnext_tiny": Case("convnext_tiny", "convnext_tiny", 224),
    "dinov2_small": Case("timm:vit_small_patch14_dinov2", "vit_small_patch14_dinov2", 448),
}
_CONTESTANTS = ("kitlib", "eager", "compiled")
_CALLS = 20  # Sent one after another, before the device is waited for.
_READY = "ready"
_FIGURES = "figures "


class Contestant(NamedTuple):
    """`train` and `embed` start one call. `wait` takes its result, and returns when the device has it."""

    train: Callable[[], Any]
    embed: Callable[[], Any]
    wait: Callable[[Any], object]
    peak_bytes: Callable[[], int]
    description: str


def in_kitlib(case: Case, batch_size: int, precision: str) -> Contestant:
    hardware = kit.setup(require="gpu")
    import jax

    from kitlib.config.blueprint import Blueprint
    from kitlib.engine.step import PredictionStep, TrainingStep
    from kitlib.hardware.devices import device_kind
    from kitlib.models.backbones import backbone_of
    from kitlib.tasks.kinds import Binary

    settings = {"size": case.size, "batch_size": batch_size, "precision": precision, "augment": "none"}
    config = kit.Config(backbone=case.backbone, weights=None, **settings)
    family = backbone_of(config)
    step = TrainingStep.on_this_machine(Blueprint(config, Binary(("0", "1")), {}, family.architecture))
    family.load_weights(step.network.backbone, None)
    embedding = PredictionStep.of(step.network, step.placement, features=True)
    random = np.random.default_rng(0)

    def filled(shape: jax.ShapeDtypeStruct) -> np.ndarray:
        return random.integers(0, 256 if shape.dtype == np.uint8 else 2, shape.shape).astype(shape.dtype)

    labelled = step.placement.split(jax.tree.map(filled, step.prediction.batch_shapes(step.heads)))
    unlabelled = step.placement.split(jax.tree.map(filled, embedding.batch_shapes()))
    state = step.prediction.place(step.initial_state())
    rate = step.placement.place(np.array(1e-4, np.float32))

    def train() -> jax.Array:
        nonlocal state
        state, loss = step.compiled(state, labelled, rate)
        return loss

    weights = embedding.place(embedding.weights())
    return Contestant(
        train,
        embed=lambda: embedding.compiled(weights, unlabelled),
        wait=jax.block_until_ready,
        peak_bytes=lambda: jax.local_devices()[0].memory_stats()["peak_bytes_in_use"],
        description=f"{device_kind(hardware)}, {embedding.precision}, JAX {jax.__version__}",
    )


def in_pytorch(case: Case, batch_size: int, precision: str, compiled: bool) -> Contestant:
    import timm
    import torch

    torch.backends.cudnn.benchmark = True
    if precision == "auto":
        precision = "bfloat16" if torch.cuda.get_device_capability()[0] >= 8 else "float16"
    sized = {"img_size": case.size} if case.in_timm.startswith("vit") else {}
    backbone = timm.create_model(case.in_timm, num_classes=0, **sized)
    model = torch.nn.Sequential(backbone, torch.nn.Linear(backbone.num_features, 1))
    model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    scaler = torch.amp.GradScaler(enabled=precision == "float16")
    pixels = torch.randint(0, 256, (batch_size, case.size, case.size, 3), dtype=torch.uint8, device="cuda")
    labels = torch.randint(0, 2, (batch_size, 1), device="cuda").float()

    def outputs_of(network: torch.nn.Module) -> torch.Tensor:
        with torch.autocast("cuda", getattr(torch, precision)):
            return network((pixels.permute(0, 3, 1, 2).float() - 128) / 64).float()

    def loss_of() -> torch.Tensor:
        return torch.nn.functional.binary_cross_entropy_with_logits(outputs_of(model), labels)

    find_loss = torch.compile(loss_of) if compiled else loss_of
    find_features = torch.compile(outputs_of) if compiled else outputs_of

    def train() -> None:
        if not backbone.training:
            model.train()
        optimizer.zero_grad()
        scaler.scale(find_loss()).backward()
        scaler.step(optimizer)
        scaler.update()

    @torch.no_grad()
    def embed() -> torch.Tensor:
        if backbone.training:
            model.eval()
        return find_features(backbone)

    description = f"{torch.cuda.get_device_name()}, {precision}, PyTorch {torch.__version__}"
    return Contestant(
        train, embed, lambda _: torch.cuda.synchronize(), torch.cuda.max_memory_allocated, description
    )


def compete(name: str, who: str, batch_size: int, precision: str) -> None:
    """As a child: compile, wait for a line that says that the GPU is free, and print the figures."""
    began = time.perf_counter()
    if who == "kitlib":
        contestant = in_kitlib(CASES[name], batch_size, precision)
    else:
        contestant = in_pytorch(CASES[name], batch_size, precision, who == "compiled")
    contestant.wait(contestant.train())
    first_step = time.perf_counter() - began
    contestant.wait(contestant.embed())
    print(_READY, flush=True)
    input()

    def speed_of(call: Callable[[], Any]) -> float:
        def several() -> None:
            contestant.wait([call() for _ in range(_CALLS)][-1])

        return batch_size * _CALLS / seconds_of(several, most=5)

    figures = {
        "training": speed_of(contestant.train),
        "embedding": speed_of(contestant.embed),
        "peak": contestant.peak_bytes() / GIB,
        "first_step": first_step,
        "description": contestant.description,
    }
    print(_FIGURES + json.dumps(figures), flush=True)


def started(name: str, who: str, options: argparse.Namespace) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "benchmarks.gpu", name, "--child", who]
    command += ["--batch-size", str(options.batch_size), "--precision", options.precision]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    # JAX would take three quarters of the GPU at once, and leave PyTorch too little.
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": first_gpu, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    )


def line_from(child: subprocess.Popen[str], start: str) -> str:
    for line in child.stdout or ():
        if line.startswith(start):
            return line.removeprefix(start)
    raise SystemExit(f"A contestant ended with code {child.wait()}. Its error is above.")


def measured(entries: list[tuple[str, str]], options: argparse.Namespace) -> dict[tuple[str, str], Any]:
    children = {entry: started(*entry, options) for entry in entries}
    for child in children.values():
        line_from(child, _READY)
    figures = {}
    for entry, child in children.items():
        print(file=child.stdin, flush=True)
        figures[entry] = json.loads(line_from(child, _FIGURES))
        child.wait()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="network", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--precision", choices=("auto", "bfloat16", "float16"), default="auto")
    parser.add_argument("--together", action="store_true", help="needs many cores and about 60 GB of the GPU")
    parser.add_argument("--child", choices=_CONTESTANTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"there is no network {sorted(unknown)}")
    if options.child:
        compete(options.names[0], options.child, options.batch_size, options.precision)
        return
    entries = [(name, who) for name in options.names or CASES for who in _CONTESTANTS]
    figures = {}
    for group in [entries] if options.together else [[entry] for entry in entries]:
        figures |= measured(group, options)
    print(*dict.fromkeys(own["description"] for own in figures.values()), sep="\n")
    print(f"Images/s at a batch of {options.batch_size}. In brackets is the kit's speed over that one.")
    for (name, who), own in figures.items():
        ours = figures[name, "kitlib"]
        works = (
            f"{work} {own[work]:6,.0f} ({ours[work] / own[work]:.2f})" for work in ("training", "embedding")
        )
        costs = f"peak {own['peak']:.1f} GiB, first step after {own['first_step']:.0f} s"
        print(f"{name:16} {who:9} {', '.join(works)}, {costs}")


if __name__ == "__main__":
    main()
