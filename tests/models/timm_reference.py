"""timm's ResNet in NumPy, in PyTorch's layout, written apart from the kit's."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.models.write_keras_files import DEVIATION, MEAN


def random_state(repeats=(2, 2, 2, 2), bottleneck=False):
    """A `state_dict` with random values."""
    random, state = np.random.default_rng(0), {}

    def add(conv, norm, inputs, outputs, side):
        kernel = random.random((outputs, inputs, side, side), "float32") - 0.5
        state[f"{conv}.weight"] = kernel * float(np.sqrt(12 / inputs) / side)
        for part, low in {"weight": 0.7, "bias": -0.3, "running_mean": -0.3, "running_var": 0.7}.items():
            state[f"{norm}.{part}"] = random.uniform(low, low + 0.6, outputs).astype("float32")
        state[f"{norm}.num_batches_tracked"] = np.array(1000)

    add("conv1", "bn1", 3, channels := 64, 7)
    for stage, count in enumerate(repeats):
        width = 64 << stage
        for block in (f"layer{stage + 1}.{repeat}" for repeat in range(count)):
            incoming = channels
            convs = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3)] * 2
            for number, (outputs, side) in enumerate(convs, start=1):
                add(f"{block}.conv{number}", f"{block}.bn{number}", channels, outputs, side)
                channels = outputs
            if incoming != channels:
                add(f"{block}.downsample.0", f"{block}.downsample.1", incoming, channels, 1)
    return {**state, "fc.weight": np.ones((10, channels), "float32"), "fc.bias": np.ones(10, "float32")}


def features(state, images, mean=MEAN, deviation=DEVIATION):
    def windows(x, side, stride, fill=0.0):
        x = np.pad(x, [(0, 0), (0, 0), *[(side // 2, side // 2)] * 2], constant_values=fill)
        return sliding_window_view(x, (side, side), (2, 3))[:, :, ::stride, ::stride]

    def conv_norm(x, conv, norm, stride):
        kernel = state[f"{conv}.weight"]
        x = np.tensordot(windows(x, kernel.shape[-1], stride), kernel, [(1, 4, 5), (1, 2, 3)])
        x = (x - state[f"{norm}.running_mean"]) / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
        return (x * state[f"{norm}.weight"] + state[f"{norm}.bias"]).transpose(0, 3, 1, 2)

    x = ((images / 255 - mean) / deviation).astype("float32").transpose(0, 3, 1, 2)
    x = windows(conv_norm(x, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max((4, 5))
    for block in sorted(key.removesuffix(".conv1.weight") for key in state if key.endswith(".conv1.weight")):
        stride = 2 if block in ("layer2.0", "layer3.0", "layer4.0") else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in state else (stride, 1)
        branch = x
        for number, step in enumerate(strides, start=1):
            branch = branch.clip(0) if number > 1 else branch
            branch = conv_norm(branch, f"{block}.conv{number}", f"{block}.bn{number}", step)
        if f"{block}.downsample.0.weight" in state:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + branch).clip(0)
    return x.mean((2, 3))
