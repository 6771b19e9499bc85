"""What can be known of the steps on a GPU without one. The exit status is 1 if a bound is missed.

    python -m benchmarks.gpu_steps              both checks
    python -m benchmarks.gpu_steps precision    lowered for a T4, the large products are in float16
    python -m benchmarks.gpu_steps memory       DINOv2-base's temporaries, by the CPU compiler's count

The networks are built from shapes alone, and nothing is downloaded.
"""

import math
import re
import sys
from unittest.mock import patch

import kitlib as kit
from benchmarks.gpu import CASES
from kitlib.config.blueprint import Blueprint
from kitlib.config.catalog import TIMM, is_translated
from kitlib.hardware import devices, memory
from kitlib.hardware.memory import GIB
from kitlib.tasks.kinds import Binary

_T4 = 7  # Its compute capability.
_PRODUCT = re.compile(
    r"stablehlo\.(?:convolution|dot_general).*: \(tensor<(\w+)>, tensor<(\w+)>\) -> tensor<(\w+)>"
)
_LARGE = 100_000  # Numbers in an operand or the result. The output layer has fewer.
_DINOV2_BASE = "transformers:facebook/dinov2-base"
_LIMIT = 11 * GIB  # What JAX has of a T4.
_MOST_TEMPORARIES = 69 * GIB / 5  # With whole attention maps and no remat, they were 69 GiB.
_MOST_GROWTH = 4.6


def blueprint_of(backbone: str, size: int, **settings: object) -> Blueprint:
    graph = graph_of(backbone, size) if is_translated(backbone) else None
    config = kit.Config(backbone=backbone, weights=None, size=size).replace(**settings)
    return Blueprint(config, Binary(("0", "1")), {}, graph)


def graph_of(backbone: str, size: int) -> str:
    """Unchecked, and of weights that are never filled in."""
    import timm
    import torch
    import transformers

    from kitlib.models.translation.exporting import Features, export

    with torch.device("meta"):
        if backbone == _DINOV2_BASE:  # From its class, so that no config is fetched.
            network = transformers.Dinov2Model(transformers.Dinov2Config(image_size=518))
        else:
            network = timm.create_model(backbone.removeprefix(TIMM), num_classes=0, img_size=size)
    return export(Features(network.to_empty(device="cpu")), (size, size), backbone)[0].to_json()


def large_operands(text: str) -> list[str]:
    """The type of each operand of each large product."""
    types = []
    for tensors in _PRODUCT.findall(text):
        sizes = [math.prod(map(int, tensor.split("x")[:-1])) for tensor in tensors]
        if max(sizes) >= _LARGE:
            types += [tensor.rpartition("x")[2] for tensor in tensors[:2]]
    return types


def check_precision() -> bool:
    hardware = kit.setup(simulate=1)
    from kitlib.engine.step import TrainingStep
    from kitlib.hardware.mesh import Placement

    holds = True
    for name, case in CASES.items():
        blueprint = blueprint_of(case.backbone, case.size, augment="none")
        with patch.object(devices, "compute_capability", return_value=_T4):
            step = TrainingStep.of_shapes(blueprint, hardware.precision, Placement(hardware))
        for work, lower in (("training", step.lower), ("prediction", step.prediction.lower)):
            types = large_operands(lower(platform="cuda").as_text())
            holds &= set(types) == {"f16"}
            print(
                f"{name}, {work}: {types.count('f16')} of {len(types)} large operands are float16", flush=True
            )
    return holds


def check_memory() -> bool:
    hardware = kit.setup(simulate=1)
    from kitlib.engine.step import TrainingStep
    from kitlib.hardware.mesh import Placement

    def temporaries(size: int, **settings: object) -> int:
        blueprint = blueprint_of(_DINOV2_BASE, size, **settings)
        step = TrainingStep.of_shapes(blueprint, hardware.precision, Placement(hardware))
        with patch.object(memory, "device_memory", return_value=_LIMIT):
            found = step.compiled.memory_analysis().temp_size_in_bytes
        print(f"DINOv2-base at {size} px with 32 images: {found / GIB:.2f} GiB of temporaries", flush=True)
        return found

    large = temporaries(448)
    growth = large / temporaries(224, remat=True)  # Like for like, whether or not that size needs remat.
    print(f"From 224 to 448 px, they grow {growth:.2f} times.")
    return large <= _MOST_TEMPORARIES and growth <= _MOST_GROWTH


if __name__ == "__main__":
    checks = {"precision": check_precision, "memory": check_memory}
    missed = [name for name in sys.argv[1:] or checks if not checks[name]()]
    sys.exit(f"Missed: {', '.join(missed)}." if missed else 0)
