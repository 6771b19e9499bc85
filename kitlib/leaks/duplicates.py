"""Finding copies of a picture: the same bytes, or resized, recompressed, flipped or turned.

Every picture becomes a small grey thumbnail, and that a short signature which flips and turns leave
unchanged. All signatures are compared by matrix products. The few close pairs are then checked on
their thumbnails. Where many pictures look alike, as parts from one production line do, a pair must also be
much closer than those are.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pandas as pd
from PIL import Image

from kitlib._display import progress
from kitlib._errors import KitError
from kitlib.data.images.decoding import Preprocessing, resize_image
from kitlib.data.records.records import Records, stored_images
from kitlib.hardware.clock import keep_time

_SIDE = 32
_BATCH = 256
# The shape of the block of similarities that exists at one time.
_ROWS = 512
_COLUMNS = 4096
# Thousands of copies would make millions of pairs. A few links from each keep them all connected.
_LINKS = 4
# Chosen on dermoscopy pictures: copies at 96 px and JPEG quality 75 clear each with room to spare.
_LEAST_SIGNATURE = 0.94
_LEAST_SIMILARITY = 0.8
_CROWD = 3  # A picture that resembles so many others has look-alikes, or is copied many times.
_COPYING_GAP = 0.6  # What resizing and recompressing leave, which tells those two apart.
_SHARE_OF_USUAL_GAP = 1 / 3


def find_duplicates(sets: Sequence[Records]) -> pd.DataFrame:
    """Pairs `a` < `b` of rows, counted through all the sets, with their `similarity` and whether `exact`."""
    picture_of = pd.factorize(np.concatenate([stored_images(records).checksums for records in sets]))[0]
    rows = pd.DataFrame({"row": np.arange(len(picture_of)), "picture": picture_of})
    is_first = ~rows["picture"].duplicated().to_numpy()
    has_few_copies = np.bincount(picture_of)[picture_of] <= _LINKS
    linked = rows[is_first | has_few_copies]
    exact = linked.merge(rows, on="picture").query("row_x < row_y").assign(similarity=1.0, exact=True)

    near = _near_pairs(_thumbnails(sets, is_first)).assign(exact=False)
    near = near.merge(linked, left_on="earlier", right_on="picture")
    near = near.merge(linked, left_on="later", right_on="picture")

    pairs = pd.concat([part[["row_x", "row_y", "similarity", "exact"]] for part in (exact, near)])
    a, b = np.sort(pairs[["row_x", "row_y"]].to_numpy(dtype="int64"), axis=1).T
    pairs = pairs.assign(a=a, b=b).sort_values(["a", "b"], ignore_index=True)
    return pairs[["a", "b", "similarity", "exact"]]


def _thumbnails(sets: Sequence[Records], wanted: np.ndarray) -> np.ndarray:
    batches = []
    boundaries = np.cumsum([len(records) for records in sets])[:-1]
    for records, mask in zip(sets, np.split(wanted, boundaries), strict=True):
        rows = np.flatnonzero(mask)
        batches += [(records, rows[start : start + _BATCH]) for start in range(0, len(rows), _BATCH)]
    thumbnails = np.empty((wanted.sum(), _SIDE, _SIDE), "uint8")
    done = 0
    bar = progress("Reading pictures", len(thumbnails), "images")
    # If the time runs out, dropping the results of `map` cancels the batches that still wait.
    with bar, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for batch in pool.map(lambda batch: _read_thumbnails(*batch), batches):
            keep_time("the audit")
            thumbnails[done : done + len(batch)] = batch
            done += len(batch)
            bar.update(len(batch))
    return thumbnails


def _read_thumbnails(records: Records, rows: np.ndarray) -> list[np.ndarray]:
    # In two steps, so that the last filter is the same whatever size the record has.
    first_step = Preprocessing(2 * _SIDE)
    thumbnails = []
    for row, data in zip(rows, stored_images(records).read(rows), strict=True):
        try:
            grey = resize_image(data, first_step).convert("L")
        except KitError as error:
            raise KitError(
                f"The image of {records.ids[row]} in '{stored_images(records).file_of(row)}' cannot be read "
                f"({error}). Write the records again, or open them with a table that leaves this row out."
            ) from error
        thumbnails.append(np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)))
    return thumbnails


def _near_pairs(thumbnails: np.ndarray) -> pd.DataFrame:
    count = len(thumbnails)
    batches = (thumbnails[start : start + _BATCH] for start in range(0, count, _BATCH))
    signatures = np.concatenate([_signatures(batch) for batch in batches])
    found = []
    starts = range(0, count, _ROWS)
    with progress("Comparing pictures", len(starts), "blocks") as bar:
        for start in starts:
            keep_time("the audit")
            earlier, later = _candidates(signatures, start, min(start + _ROWS, count))
            found.append((earlier, later, *_compared(thumbnails[earlier], thumbnails[later])))
            bar.update()
    columns = map(np.concatenate, zip(*found, strict=True))
    pairs = pd.DataFrame(dict(zip(("earlier", "later", "similarity", "gap"), columns, strict=True)))
    are_look_alikes = (pairs["gap"] > _COPYING_GAP) & (
        pairs["gap"] > _SHARE_OF_USUAL_GAP * _usual_gaps(pairs)
    )
    return pairs[(pairs["similarity"] >= _LEAST_SIMILARITY) & ~are_look_alikes]


def _usual_gaps(pairs: pd.DataFrame) -> pd.Series:
    """For each pair, how far its pictures are from others that resemble them. NaN if few do."""
    ends = pairs.melt("gap", ["earlier", "later"], value_name="picture").groupby("picture")["gap"]
    usual = ends.median()[ends.size() >= _CROWD]
    return np.fmax(pairs["earlier"].map(usual), pairs["later"].map(usual))


def _candidates(signatures: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of the rows from `start` to `stop`, the few earlier rows with the closest signatures."""
    scores = np.full((stop - start, _LINKS), _LEAST_SIGNATURE, "float32")
    partners = np.full(scores.shape, -1)
    for left in range(0, stop, _COLUMNS):
        block = signatures[start:stop] @ signatures[left : min(left + _COLUMNS, stop)].T
        if left + _COLUMNS > start:
            not_earlier = np.arange(start, stop)[:, None] <= np.arange(left, left + block.shape[1])
            block[not_earlier] = 0
        rows = np.flatnonzero(block.max(axis=1) > scores.min(axis=1))
        while len(rows):  # Each round, a row's best remaining column replaces its weakest partner.
            best = block[rows].argmax(axis=1)
            weakest = scores[rows].argmin(axis=1)
            better = block[rows, best] > scores[rows, weakest]
            rows = rows[better]
            best = best[better]
            weakest = weakest[better]
            scores[rows, weakest] = block[rows, best]
            partners[rows, weakest] = left + best
            block[rows, best] = 0
    return partners[partners >= 0], start + np.nonzero(partners >= 0)[0]


def _signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Unit vectors whose product is at least that of the coarse patterns, however one is flipped or turned.

    A flip changes only the signs of the cosine coefficients, and a transposition swaps them in pairs.
    """
    waves = _cosines(8)
    sizes = np.abs(waves @ _pattern(thumbnails) @ waves.T)
    swapped = sizes.swapaxes(1, 2)
    return _unit(np.where(np.tri(8, dtype=bool), np.maximum(sizes, swapped), np.minimum(sizes, swapped)))


def _compared(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The similarity and the gap of each pair of thumbnails, in the orientation that fits best.

    The similarity, up to 1, is the lower of their agreement overall and their agreement in the worst tiles.
    The gap is how far their detail differs in the very worst tile, in levels of grey.
    """
    smooth = _cosines(16).T @ _cosines(16)
    a, b = (_unit(smooth @ _pattern(images) @ smooth).reshape(first.shape) for images in (first, second))
    overall = np.array([np.einsum("nij,nij->n", a, turned) for turned in _orientations(b)])
    aligned = np.array(list(_orientations(second)))[overall.argmax(axis=0), np.arange(len(second))]

    # A lens's black rim or padding makes different pictures agree overall, but not in every tile.
    a, b = (_blur(images, 0.6) - _blur(images, 1.2) for images in (first, aligned))
    difference = _tile_means((a - b) ** 2)
    energy = _tile_means(a**2 + b**2)
    tiles = 1 - difference / (energy + 0.6)  # The constant forgives JPEG noise in flat tiles.
    worst = np.sort(tiles.reshape(-1, 64), axis=1)[:, :8].mean(axis=1)
    similarity = np.minimum(overall.max(axis=0), worst).astype("float64")
    return similarity, np.sqrt(difference.max(axis=(1, 2)))


def _tile_means(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, 8, 4, 8, 4).mean(axis=(2, 4))


def _orientations(images: np.ndarray) -> Iterator[np.ndarray]:
    for turned in (images, images.swapaxes(1, 2)):
        yield from (turned, turned[:, ::-1], turned[:, :, ::-1], turned[:, ::-1, ::-1])


def _pattern(thumbnails: np.ndarray) -> np.ndarray:
    """Detail divided by its local strength. Otherwise every dark spot on pale skin resembles every other."""
    detail = thumbnails - _blur(thumbnails, 1.0)
    return detail / (np.sqrt(_blur(detail**2, 2.0)) + 0.5)


def _unit(images: np.ndarray) -> np.ndarray:
    """Flattened to length 1, or to zero for a blank picture, which then resembles nothing."""
    flat = images.reshape(len(images), images.shape[1] * images.shape[2])
    lengths = np.linalg.norm(flat, axis=1, keepdims=True)
    return flat / np.where(lengths > 0.5, lengths, np.inf)


def _blur(images: np.ndarray, sigma: float) -> np.ndarray:
    return _gaussian(sigma) @ images @ _gaussian(sigma).T


@cache
def _gaussian(sigma: float) -> np.ndarray:
    distance = np.arange(_SIDE)[:, None] - np.arange(_SIDE)
    # The far tails would be denormal numbers, which multiply very slowly.
    weights = np.exp(-0.5 * (distance / sigma) ** 2) * (abs(distance) <= 4 * sigma)
    return (weights / weights.sum(axis=1, keepdims=True)).astype("float32")


@cache
def _cosines(count: int) -> np.ndarray:
    """The first rows of the orthonormal discrete cosine transform."""
    waves = np.cos(np.pi / _SIDE * np.arange(count)[:, None] * (np.arange(_SIDE) + 0.5))
    return (waves / np.linalg.norm(waves, axis=1, keepdims=True)).astype("float32")
