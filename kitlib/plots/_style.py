"""What all plots share: colours, figures that show once, and text that is taken literally."""

import io
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
GREY = "#777777"
MOST_PICTURES = 600
MOST_ROWS = 60  # Where each image is shown several times.


def new_figure(width: float, height: float, rows: int = 1, columns: int = 1) -> tuple["Figure", list[Any]]:
    """A figure of this many inches, and its axes row by row.

    pyplot does not know of it, so a notebook shows it once, as a cell's value, and it needs no closing.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=100, layout="constrained")
    # IPython only learns how to draw figures when pyplot is first used.
    figure._repr_png_ = partial(_png, figure)  # type: ignore[attr-defined]
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plain(text: object, limit: int = 32) -> str:
    """A user's text on one line of at most `limit` characters, with dollar signs that start no formula.

    >>> plain("efficientnet_b4_384", limit=9)
    'effi…_384'
    """
    line = " ".join(str(text).split())
    if len(line) > limit:
        start = line[: limit // 2]
        end = line[-((limit - 1) // 2) :]
        line = f"{start}…{end}"
    return line.replace("$", r"\$")


def picture_grid(pictures: Sequence[Any], captions: Sequence[str], title: str, columns: int = 6) -> "Figure":
    """Pictures (PIL images or uint8 arrays) under their captions. Each line of text is made `plain` here."""
    columns = max(1, min(columns, len(pictures)))
    rows = max(1, math.ceil(len(pictures) / columns))
    lines = max((len(caption.splitlines()) for caption in captions), default=0)
    width = max(1.7 * columns, 5)
    figure, axes = new_figure(width, rows * (1.65 + 0.16 * lines) + 0.4, rows, columns)
    for axis in axes:
        axis.set_axis_off()
    for axis, picture, caption in zip(axes[: len(pictures)], pictures, captions, strict=True):
        axis.imshow(picture)
        axis.set_title("\n".join(plain(line, 22) for line in caption.splitlines()), fontsize=8)
    figure.suptitle(plain(title, int(9 * width)), wrap=True)
    return figure


def lines_of_pictures(lines: Sequence[Sequence[tuple[Any, str]]], title: str) -> "Figure":
    """Each line holds pictures with their captions. Short lines are filled up with white."""
    columns = max(map(len, lines))
    white = ([[[255, 255, 255]]], "")
    cells: list[tuple[Any, str]] = []
    for line in lines:
        cells += line
        cells += [white] * (columns - len(line))
    pictures, captions = zip(*cells, strict=True)
    return picture_grid(pictures, captions, title, columns)


def _png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
