"""Building a backbone by name."""

from kitlib._optional import prefer_jax_backend

prefer_jax_backend()

import keras  # noqa: E402

from kitlib.training.backbones.catalog import check_size, family  # noqa: E402
from kitlib.training.backbones.convnext import convnext  # noqa: E402
from kitlib.training.backbones.efficientnet import efficientnet  # noqa: E402
from kitlib.training.backbones.layers import InputScaling, Normal, PiecewiseModel, Tensor, conv  # noqa: E402
from kitlib.training.backbones.resnet import resnet  # noqa: E402


def build_backbone(name: str, size: int) -> keras.Model:
    """A model from images [batch, size, size, 3] in 0-255 to features [batch, channels], with random weights.

    It computes in Keras's global precision. The order and shapes of its weights depend on `name` alone.

    >>> build_backbone("tiny", 32).output_shape
    (None, 128)
    """
    check_size(name, size)
    images = keras.Input((size, size, 3), name="images")
    features = _NETWORKS[family(name)](InputScaling(name="scaling")(images), name)
    model = PiecewiseModel if family(name) == "efficientnet" else keras.Model
    return model(images, features, name=name)


def _tiny(x: Tensor, name: str) -> Tensor:
    for number, channels in enumerate((16, 32, 64, 128), start=1):
        # Batch norm cancels a kernel's scale, and small kernels learn faster in a short run.
        x = conv(x, channels, 3, 2, kernel_initializer=Normal(0.03), name=f"conv{number}")
        x = keras.layers.BatchNormalization(momentum=0.9, name=f"bn{number}")(x)
        x = keras.layers.ReLU(name=f"act{number}")(x)
    return keras.layers.GlobalAveragePooling2D(name="pool")(x)


_NETWORKS = {
    "tiny": _tiny,
    "efficientnet": efficientnet,
    "efficientnet_v2": efficientnet,
    "convnext": convnext,
    "resnet": resnet,
}
