"""Records whose colours show a problem's labels."""

from dataclasses import replace

import numpy as np
from PIL import Image

import kitlib as kit
from tests.support import SIZE


def boxed(image, row):
    return image.crop((row["left"], 0, row["left"] + SIZE, SIZE))


def drawn(problem, table, folder, shown=None, crop=None):
    """Records whose colours show the labels of `shown`, which is row for row with the table.

    With `crop`, only the half that the row names does.
    """
    folder.mkdir(parents=True)
    lefts = np.random.default_rng(len(folder.name)).integers(2, size=len(table)) * SIZE * bool(crop)
    for id, signal, left in zip(table.ids, problem.signal(shown or table), lefts, strict=True):
        shade = 6 * (folder.name == "unlabelled")  # Copies of training pictures get no pseudo-labels.
        colour = tuple(np.resize(40 + 170 * signal, 3).astype(int) + shade)
        picture = Image.new("RGB", (SIZE * (2 if crop else 1), SIZE))
        picture.paste(colour, (left, 0, left + SIZE, SIZE))
        picture.save(folder / f"{id}.png")
    table = replace(table, frame=table.frame.assign(left=lefts))
    return kit.write_records(table, folder, folder / "records", SIZE, preprocess=crop)


def other_rows(problem, folder, name, crop=None):
    """Rows like the training rows, under other ids and in another order, read as they are."""
    own = replace(problem.train, frame=problem.train.frame.drop(columns="fold").iloc[::-1])
    frame = own.frame.assign(id=name + own.frame["id"], case=name + own.frame["case"])
    return drawn(problem, replace(own, frame=frame), folder / name, own, crop)


def both_sets(problem, folder, crop=None):
    return (drawn(problem, getattr(problem, part), folder / part, crop=crop) for part in ("train", "test"))
