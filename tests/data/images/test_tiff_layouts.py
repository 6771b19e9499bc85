"""However a TIFF lays its samples out, it gives the pixels that the same array gives."""

from itertools import product

import numpy as np
import pytest

from kitlib.data.images.decoding import Preprocessing, resize_image
from kitlib.data.images.levels import DECODER
from tests.data.images.test_decoding import npy, tiff

NOISE = np.random.default_rng(0).random((40, 40, 3))
SAMPLES = {
    "8 bits": ((NOISE * 255).astype("uint8"), {}),
    "16 bits": ((NOISE * 65535).astype("uint16"), {"bits": 16}),
    "10 bits in 16": ((NOISE * 1023).astype("uint16"), {"bits": 10}),
    "10 bits in 16, unstated": ((NOISE * 1023).astype("uint16"), {}),
    "signed": ((NOISE * 2000 - 1000).astype("int16"), {"value_range": (-1000, 1000)}),
    "32 bits": ((NOISE * 100_000).astype("uint32"), {"value_range": (0, 100_000)}),
    "float16": (NOISE.astype("float16"), {"value_range": (0, 1)}),
    "float32": (NOISE.astype("float32"), {"value_range": (0, 1)}),
    "float64": (NOISE, {"value_range": (0, 1)}),
}
PIECES = [{}, {"rowsperstrip": 7}, {"tile": (16, 16)}]
COMPRESSIONS = [{}, {"compression": "zlib"}, {"compression": "zlib", "predictor": True}]


def layouts(pixels, colours):
    opaque = np.full((40, 40), np.iinfo(pixels.dtype).max if pixels.dtype.kind != "f" else 1, pixels.dtype)
    options = {"photometric": "minisblack" if "grey" in colours else "rgb"}
    if "alpha" in colours:
        pixels = np.dstack([pixels, opaque])
        options["extrasamples"] = ["unassalpha"]
    for planar, pieces, compression, order in product(["contig", "separate"], PIECES, COMPRESSIONS, "<>"):
        if "predictor" in compression and pixels.dtype.kind == "f":  # Writing it needs imagecodecs.
            continue
        layout = {"planarconfig": planar, "byteorder": order, **pieces, **compression}
        if pixels.ndim == 2:
            yield layout, tiff(pixels, **options, **layout | {"planarconfig": None})
        else:
            stored = np.moveaxis(pixels, 2, 0) if planar == "separate" else pixels
            yield layout, tiff(stored, **options, **layout)


@pytest.mark.parametrize("colours", ["grey", "grey and alpha", "RGB", "RGB and alpha"])
@pytest.mark.parametrize("samples", SAMPLES)
def test_every_layout_gives_the_same_pixels(samples, colours):
    pixels, scale = SAMPLES[samples]
    pixels = pixels[..., 0] if "grey" in colours else pixels
    stored = Preprocessing(40, decoder=DECODER, **scale)
    expected = resize_image(npy(pixels), stored).tobytes()
    assert [
        layout
        for layout, file in layouts(pixels, colours)
        if resize_image(file, stored).tobytes() != expected
    ] == []
