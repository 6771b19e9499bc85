"""Each device computes in the quickest precision that it has."""

from types import SimpleNamespace

import pytest

from kitlib.hardware.devices import arrange, precisions_of


def hardware_of(platform, *capabilities):
    devices = [
        SimpleNamespace(id=number, process_index=0, platform=platform, compute_capability=capability)
        for number, capability in enumerate(capabilities)
    ]
    return arrange(devices, 1)


@pytest.mark.parametrize(
    ("hardware", "precisions"),
    [
        (("tpu", None), ("bfloat16", "float32")),
        (("gpu", "7.5", "7.5"), ("float16", "float32")),
        (("gpu", "8.0"), ("bfloat16", "float16", "float32")),
        (("gpu", "12.0"), ("bfloat16", "float16", "float32")),
        (("gpu", "8.9", "7.5"), ("float16", "float32")),
        (("gpu", "6.0"), ("float32",)),
        (("gpu", "gfx90a"), ("float32",)),
        (("cpu", None), ("float32",)),
    ],
)
def test_the_quickest_comes_first(hardware, precisions):
    assert precisions_of(hardware_of(*hardware)) == precisions
    assert hardware_of(*hardware).precision == precisions[0]
