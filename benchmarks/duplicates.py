"""The whole audit on many synthetic pictures: time, memory, and whether the planted copies are found.

    python -m benchmarks.duplicates [images, by default 400000]

The pictures are 128 px JPEGs of a dark spot on faintly textured skin, so they all look alike. Of them,
1% are the same file, 1% are blank with noise, 1% are one picture with noise, and 0.5% are copies at 96 px
and JPEG quality 75, half of them flipped. They lie in one file that is read as records are read.
"""

import io
import math
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks import WORK
from benchmarks.timing import timed
from kitlib.data.folds import make_folds
from kitlib.data.records.index import Shard, checksum
from kitlib.data.records.records import Records
from kitlib.data.tables.reading import read_table
from kitlib.leaks import duplicates
from kitlib.leaks.report import audit

SIZE = 128
X, Y = np.meshgrid(*[np.linspace(-1, 1, 48, dtype="float32")] * 2)
ENLARGE = np.asarray(Image.fromarray(np.eye(12, dtype="float32")).resize((12, 48), Image.Resampling.BICUBIC))
SKIN_TONE = [Image.new("L", (SIZE, SIZE), chroma) for chroma in (112, 150)]


def lesion(seed: int) -> np.ndarray:
    """Grey, and in float32 throughout: drawing must not take longer than the audit."""
    rng = np.random.default_rng(seed)
    turn, stretch, radius, skin, depth = rng.random(5).tolist()
    left, top = rng.normal(0, 0.07, 2).tolist()
    x, y, cos, sin = X - left, Y - top, math.cos(math.pi * turn), math.sin(math.pi * turn)
    mottle = ENLARGE @ rng.standard_normal((12, 12), "float32") @ ENLARGE.T
    distance = np.sqrt((cos * x - sin * y) ** 2 + ((sin * x + cos * y) * (1 + 0.4 * stretch)) ** 2)
    spot = 0.5 + 0.5 * np.tanh(5 * (1 - distance / (0.15 + 0.45 * radius) - 0.1 * mottle))
    grey = 145 + 40 * skin - (35 + 60 * depth) * spot + 1.7 * mottle + 6 * rng.random(X.shape, "float32")
    return grey.astype("uint8")


def jpeg(picture: Image.Image | np.ndarray, size: int = SIZE, quality: int = 94) -> bytes:
    if isinstance(picture, np.ndarray):
        grey = Image.fromarray(picture).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        picture = Image.merge("YCbCr", [grey, *SKIN_TONE])
    encoded = io.BytesIO()
    picture.resize((size, size), Image.Resampling.BILINEAR).save(encoded, "JPEG", quality=quality)
    return encoded.getvalue()


def original(number: int) -> tuple[str, bytes]:
    return f"{number}-0", jpeg(lesion(number))


def pictures(count: int) -> Iterator[tuple[str, bytes]]:
    """Ids are "<family>-<number>", and only pictures of one family are copies of each other."""
    rng, crowd, copies = np.random.default_rng(0), count // 100, count // 200
    with multiprocessing.Pool() as pool:
        yield from pool.imap(original, range(count - 3 * crowd - copies), 500)
    for number in range(copies):
        small = Image.open(io.BytesIO(jpeg(Image.open(io.BytesIO(jpeg(lesion(number)))), 96, 75)))
        yield f"{number}-1", jpeg(small.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if number % 2 else small)
    same, placeholder = jpeg(lesion(count)), lesion(count + 1)
    for number in range(crowd):
        noise = rng.integers(0, 3, placeholder.shape, "uint8")
        yield f"same-{number}", same
        yield f"blank-{number}", jpeg(noise)
        yield f"placeholder-{number}", jpeg(placeholder + noise)


def make_records(file: Path, count: int) -> Records:
    ids, places = [], []
    with file.open("wb") as stream:
        for id, image in pictures(count):
            ids.append(id)
            places.append((stream.tell(), len(image), checksum(image)))
            stream.write(image)
    rng = np.random.default_rng(1)
    columns = {"id": ids, "target": rng.random(count) < 0.01, "patient": rng.integers(0, count // 400, count)}
    frame = pd.DataFrame({**columns, **{f"x{n}": rng.normal(size=count) for n in range(10)}})
    table = read_table(frame.sample(frac=1, random_state=0), id="id", target="target", group="patient")
    return Records(make_folds(table), {file: Shard(file.name, file.stat().st_size, ids, np.array(places))})


def main(count: int) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        records = timed("Making the pictures (not part of the audit)", make_records)(
            Path(folder, "all"), count
        )
        duplicates._thumbnails = timed("  reading and decoding", duplicates._thumbnails)
        duplicates._near_pairs = timed("  signatures, search and checks", duplicates._near_pairs)
        pairs = timed(f"Audit of {count:,} images", audit)(records).duplicates
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Peak memory of the process: {peak / 1e9:.2f} GB")

    first, second = (pairs[side].str.partition("-")[0] for side in ("id_a", "id_b"))
    true = first == second
    print(f"Pairs: {len(pairs):,}, of which false: {(~true).sum():,}")
    print(f"Planted copies found: {(true & first.str.isdigit()).sum():,} of {count // 200:,}")
    for family in ("same", "placeholder"):
        linked = pd.unique(pairs.loc[true & (first == family), ["id_a", "id_b"]].to_numpy().ravel())
        print(f"'{family}' pictures linked: {len(linked):,} of {count // 100:,}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400_000)
