"""The warp, on the host: a gather on a TPU would move as many bytes as the whole training step."""

from collections.abc import Callable
from functools import cache
from typing import Any

from kitlib._optional import tensorflow
from kitlib.inputs.augmentation.draws import FRACTION_BITS


@cache
def warper(source_size: int) -> Callable[[Any, Any], Any]:
    """A function of a uint8 image and its `draw_warps` tables: nearest pixel, edges clamped."""
    tf = tensorflow()

    # XLA fuses these into one loop. Its gather is left out: on some CPUs it is five times slower.
    @tf.function(jit_compile=True, autograph=False)
    def source_pixels(tables: Any) -> Any:
        row, column = (
            tf.clip_by_value(
                tf.bitwise.right_shift(down[:, None] + across, FRACTION_BITS), 0, source_size - 1
            )
            for down, across in ((tables[0], tables[1]), (tables[2], tables[3]))
        )
        return (row * source_size + column)[..., None]

    return lambda image, tables: tf.gather_nd(tf.reshape(image, [-1, 3]), source_pixels(tables))
