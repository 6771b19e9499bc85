"""The whole audit on many synthetic pictures: time, memory, and whether the planted copies are found.

    python -m benchmarks.duplicates [images, by default 400000]

The pictures are 128 px JPEGs of a dark spot on faintly textured skin, so they all look alike. Of them,
1% are the same file, 1% are blank with noise, 1% are one picture with noise, and 0.5% are copies at 96 px
and JPEG quality 75, half of them flipped. They lie in one file that is read as records are read.
"""

import io
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks import WORK
from kitlib.data import duplicates
from kitlib.data.audit import audit
from kitlib.data.folds import make_folds
from kitlib.data.manifest import Shard, checksum
from kitlib.data.reading import read_table
from kitlib.data.records import Records

SIZE = 128
PLANE = np.add.outer(1j * np.linspace(-1, 1, 48), np.linspace(-1, 1, 48)).astype("complex64")


def lesion(seed: int) -> Image.Image:
    rng = np.random.default_rng(seed)
    place = (PLANE - complex(*rng.normal(0, 0.07, 2))) * np.exp(1j * rng.uniform(0, np.pi))
    coarse = Image.fromarray(rng.standard_normal((12, 12), dtype="float32"))
    mottle = np.asarray(coarse.resize(PLANE.shape, Image.Resampling.BICUBIC))
    distance = np.hypot(place.real, place.imag * rng.uniform(1, 1.4)) / rng.uniform(0.15, 0.6) + 0.1 * mottle
    spot = 0.5 + 0.5 * np.tanh(5 * (1 - distance))
    grey = rng.uniform(170, 220) - rng.uniform(40, 110) * spot + 2 * mottle + rng.normal(0, 2, PLANE.shape)
    return Image.fromarray((grey[..., None] * (1, 0.8, 0.7)).clip(0, 255).astype("uint8"))


def jpeg(picture: Image.Image, size: int = SIZE, quality: int = 94) -> bytes:
    encoded = io.BytesIO()
    picture.resize((size, size), Image.Resampling.BILINEAR).save(encoded, "JPEG", quality=quality)
    return encoded.getvalue()


def pictures(count: int) -> Iterator[tuple[str, bytes]]:
    """Ids are "<family>-<number>", and only pictures of one family are copies of each other."""
    rng, crowd, copies = np.random.default_rng(0), count // 100, count // 200
    for number in range(count - 3 * crowd - copies):
        yield f"{number}-0", jpeg(lesion(number))
    for number in range(copies):
        small = Image.open(io.BytesIO(jpeg(Image.open(io.BytesIO(jpeg(lesion(number)))), 96, 75)))
        yield f"{number}-1", jpeg(small.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if number % 2 else small)
    same, placeholder = jpeg(lesion(count)), np.asarray(lesion(count + 1))
    for number in range(crowd):
        noise = rng.integers(0, 3, placeholder.shape, "uint8")
        yield f"same-{number}", same
        yield f"blank-{number}", jpeg(Image.fromarray(noise))
        yield f"placeholder-{number}", jpeg(Image.fromarray(placeholder + noise))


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


def timed(title: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        wall, cpu = time.perf_counter(), time.process_time()
        result = function(*args)
        print(
            f"{title}: {time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} CPU s", flush=True
        )
        return result

    return run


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
