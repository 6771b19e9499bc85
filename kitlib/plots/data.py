"""Plots of the data before any training: pictures, folds and duplicates."""

from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kitlib._arguments import whole_number
from kitlib._errors import KitError, warn
from kitlib.data.images.decoding import decode_image
from kitlib.data.images.sources import Images, ImageSource, open_images
from kitlib.data.records.records import Records, stored_images
from kitlib.data.tables.table import (
    Table,
    check_table,
    class_numbers,
    fold_numbers,
    group_keys,
    hard_labels,
    label_matrix,
    take,
)
from kitlib.leaks.report import Audit
from kitlib.plots._style import BLUE, GREEN, MOST_PICTURES, ORANGE, new_figure, picture_grid, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from PIL.Image import Image

_MOST_CLASSES = 10
_SYNTHETIC_ID = "SYNTH_"


def samples(
    table: Table | Records, images: Images | None = None, *, count: int = 12, seed: int = 0
) -> "Figure":
    """Some of the pictures. The classes take turns, so that a rare one shows. Numbers run from high to low.

    Args:
        table: Records, or a Table.
        images: For a Table, where its images are.
        count: How many to show.
        seed: Another seed shows others.

    Returns:
        The figure.

    >>> figure = kit.plots.samples(train, count=6)
    """
    if isinstance(table, Records):
        records = table
        table = records.table
    else:
        records = None
        table = check_table(table)
    count = whole_number("count", count, 1, MOST_PICTURES)
    seed = whole_number("seed", seed, 0)
    rows = sample_rows(table, count, seed)
    pictures: list[Image | np.ndarray]
    title = f"{len(rows)} of {len(table):,} {pictures_of(table)}"
    if records is not None and images is None:
        pictures = [decode_image(data) for data in stored_images(records).read(rows)]
        title += f", stored at {stored_images(records).preprocessing.size} px"
    elif records is None and images is not None:
        with open_images(images, take(table, rows)) as source:
            pictures = [_thumbnail(source, id) for id in table.ids[rows]]
    else:
        raise KitError("Pass Records alone, or a Table from read_table(...) and the place of its images.")
    labels = zip(table.ids[rows], _labels(table, rows), strict=True)
    return picture_grid(pictures, [f"{id}\n{label}".strip() for id, label in labels], title)


def folds(table: Table) -> "Figure":
    """Each fold's rows, groups and positives. With several classes, each class's share of each fold.

    For a regression, the spread of its first target.

    Args:
        table: A table with folds.

    Returns:
        The figure.

    >>> figure = kit.plots.folds(table)
    """
    numbers = fold_numbers(check_table(table))
    counts = {"Rows": pd.Series(numbers).groupby(numbers).size()}
    if table.group is not None:
        counts[f"Groups ({plain(table.group, 18)})"] = pd.Series(group_keys(table)).groupby(numbers).nunique()
    regression = table.task == "regression"
    by_class = _class_counts(table, numbers)
    if by_class is not None and table.task == "binary":
        counts["Positives"] = by_class[0]
        by_class = None
    panels = len(counts)
    if regression or by_class is not None:
        panels += 1
    names = [str(fold) for fold in counts["Rows"].index]
    figure, axes = new_figure(max(3.4 * panels, 5), 3, 1, panels)
    for axis, colour, (title, values) in zip(axes, (BLUE, GREEN, ORANGE), counts.items(), strict=False):
        bars = axis.bar(names, values, color=colour)
        axis.bar_label(bars, fmt="{:,.0f}", fontsize=8, padding=2, rotation=0 if len(names) <= 6 else 90)
        axis.set(title=title, xlabel="Fold", yticks=[], ylim=(0, 1.25 * max(values.max(), 1)))
        axis.spines["left"].set_visible(False)
    if regression:
        values = label_matrix(table)[:, 0]
        by_fold = [values[numbers == fold] for fold in counts["Rows"].index]
        axes[-1].boxplot(by_fold, tick_labels=names, flierprops={"markersize": 2})
        axes[-1].set(title=plain(table.classes[0], 24), xlabel="Fold")
    if by_class is not None:
        _draw_class_shares(axes[-1], table, by_class, names)
    return figure


def _class_counts(table: Table, numbers: np.ndarray) -> pd.DataFrame | None:
    """The rows of each class, as [fold, class]. None if the table has no classes."""
    if table.task in ("multiclass", "ordinal"):
        counts = pd.DataFrame({"fold": numbers, "class": class_numbers(table)}).value_counts()
        return counts.unstack(fill_value=0).sort_index().sort_index(axis=1)
    if table.task and table.task != "regression":
        return pd.DataFrame(hard_labels(table)).groupby(numbers).sum()
    return None


def _draw_class_shares(axis: "Axes", table: Table, by_class: pd.DataFrame, fold_names: list[str]) -> None:
    totals = by_class.sum()
    rarest = totals[totals > 0].nsmallest(_MOST_CLASSES).index
    for column in rarest:
        shares = 100 * by_class[column] / by_class[column].sum()
        axis.plot(fold_names, shares, "o-", markersize=3, linewidth=1)
    title = "Classes" if len(rarest) == len(table.classes) else f"The {len(rarest)} rarest classes"
    axis.set(title=title, xlabel="Fold", ylabel="% of the class")
    labels = [plain(table.classes[column], 14) for column in rarest]
    axis.legend(axis.lines, labels, loc="lower center", ncols=2, fontsize=7, frameon=False)
    axis.set_ylim(0, 1.2 * axis.get_ylim()[1])


def duplicates(
    report: Audit, train: Records, test: Records | None = None, external: Sequence = (), *, count: int = 6
) -> "Figure":
    """Pairs of duplicates side by side: first leaks, then conflicting labels, then the least alike.

    Args:
        report: What `audit` returned.
        train, test, external: The records that it was given.
        count: How many pairs to show.

    Returns:
        The figure.

    >>> figure = kit.plots.duplicates(kit.audit(train), train)
    """
    if not isinstance(report, Audit):
        raise KitError(f"duplicates plots what audit(...) returns, not a {type(report).__name__}.")
    count = whole_number("count", count, 1, MOST_PICTURES // 2)
    sets = {"train": train, "test": test}
    for number, external_set in enumerate(external):
        sets[f"external {number}"] = getattr(external_set, "records", external_set)
    order = ["crosses", "conflict", "similarity"]
    pairs = report.duplicates.sort_values(order, ascending=[False, False, True])
    if pairs.empty:
        figure, (axis,) = new_figure(5, 0.5)
        axis.set_axis_off()
        axis.text(0, 0.5, "The audit found no duplicate pictures to show.", va="center")
        return figure
    shown = pairs.head(count)
    pictures = []
    captions = []
    for number, pair in enumerate(shown.itertuples(), 1):
        notes = ["same bytes" if pair.exact else f"similarity {pair.similarity:.3f}"]
        if pair.conflict:
            notes.append("labels conflict")
        else:
            notes.append("a leak" if pair.crosses else "")
        for id, name, note in zip((pair.id_a, pair.id_b), (pair.set_a, pair.set_b), notes, strict=True):
            pictures.append(_picture(sets.get(name), name, id))
            captions.append(f"pair {number}: {name}\n{id}\n{note or ' '}")
    return picture_grid(pictures, captions, f"{len(shown)} of {len(pairs):,} pairs of duplicates")


def sample_rows(table: Table, count: int, seed: int) -> np.ndarray:
    """Random rows, taken from each kind in turn. A kind is a class, a set of labels or a range of numbers."""
    order = np.random.default_rng(seed).permutation(len(table))
    if table.task is None:
        return order[:count]
    if table.task == "regression":
        ranks = pd.Series(label_matrix(table)[:, 0]).rank().to_numpy("int64") - 1
        kinds = ranks * count // len(table)
    elif table.task in ("multiclass", "ordinal"):
        kinds = class_numbers(table)
    else:
        kinds = np.unique(hard_labels(table), axis=0, return_inverse=True)[1].ravel()
    highest_kinds = np.unique(kinds)[::-1][:count]
    by_kind = (order[kinds[order] == kind][:count] for kind in highest_kinds)
    turns = (row for row in chain(*zip_longest(*by_kind)) if row is not None)
    rows = np.array(list(islice(turns, count)))
    return rows[np.argsort(-kinds[rows], kind="stable")]


def pictures_of(table: Table) -> str:
    """What a title calls the pictures. The demo's say that they are made up, since figures get copied."""
    return "synthetic pictures" if table.ids[0].startswith(_SYNTHETIC_ID) else "pictures"


def _labels(table: Table, rows: np.ndarray) -> list[str]:
    if table.task is None:
        return [""] * len(rows)
    table = take(table, rows)
    if table.task == "regression":
        return [f"{table.classes[0]}: {value:.4g}" for value in label_matrix(table)[:, 0]]
    if table.task == "ordinal":
        return [f"{table.target}: {table.classes[number]}" for number in class_numbers(table)]
    labels = hard_labels(table)
    if table.task == "binary":
        return [f"{table.target}: {table.classes[int(label[0])]}" for label in labels]
    return [", ".join(np.array(table.classes)[label]) or "no label" for label in labels]


def _picture(records: Records | None, name: str, id: str) -> "Image":
    if not isinstance(records, Records) or id not in records.ids:
        raise KitError(f"{id} is not in the records given for '{name}'. Pass the same records as to audit.")
    rows = np.flatnonzero(records.ids == id)
    return decode_image(stored_images(records).read(rows)[0])


def _thumbnail(source: ImageSource, id: str) -> "Image | np.ndarray":
    try:
        picture = decode_image(source.read(id))
    except KitError as error:  # One bad file is for write_records to report, together with all the others.
        warn(f"{source.label(id)} in '{source.path}' cannot be shown: {error}.")
        return np.full((8, 8, 3), 230, np.uint8)
    picture.thumbnail((256, 256))
    return picture
