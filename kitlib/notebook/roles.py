"""What the sample, the two tables and the files say: the id, the targets, the case, the task and the metric.

Nothing here depends on how many test rows there are, so a stub and the hidden test set are read alike.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._arguments import as_list
from kitlib._errors import KitError, SeveralReadings, setting, some
from kitlib.data.ids import bare_ids, has_image_extension
from kitlib.data.images.sources import holds_images
from kitlib.data.records.foreign import SHARD_COLUMN
from kitlib.data.tables.cells import parse_number
from kitlib.data.tables.labels import class_positions, meaning_of
from kitlib.data.tables.reading import Roles
from kitlib.data.tables.table import FOLD, Table, column_key, task_of
from kitlib.data.tables.unpacking import COCO_LABEL
from kitlib.members.submission import are_guesses, listed_words
from kitlib.notebook.settings import COLUMNS, Layout, values_of
from kitlib.tasks.formulas import Formula
from kitlib.tasks.metrics import as_metric, formula_of

_LOOKED_FOR = 20  # Images, to tell whether a column names them.
_JOINERS = ("_", "-", "__", "/", " ", "")
_MARKS = ";|, "
# It makes no difference to these which of two classes is the positive one.
_SYMMETRIC = (None, "accuracy", "balanced_accuracy", "macro_f1", "micro_f1", "mcc")


@dataclass(frozen=True)
class Sample:
    """The first rows of the sample submission, as text: its `ids`, and its `fillers` under their names."""

    ids: pd.Series
    fillers: pd.DataFrame

    @classmethod
    def of(cls, head: pd.DataFrame) -> "Sample":
        key = next((name for name in head if head[name].is_unique), head.columns[0])
        return cls(head[key], head.drop(columns=key))

    @property
    def key(self) -> str:
        return str(self.ids.name)

    @property
    def columns(self) -> list[str]:
        return list(self.fillers)

    @property
    def cells(self) -> list[str]:
        """The different fillers of its one value column."""
        return self.fillers.iloc[:, 0].dropna().unique().tolist() if len(self.columns) == 1 else []

    def has_columns_for(self, labels: pd.Series) -> bool:
        """Whether it has a column for each of these classes, or for each label in these cells."""
        cells = labels.dropna().unique().tolist()
        words = {word for cell in cells for word in re.split(f"[{_MARKS}]+", cell)}
        return len(self.columns) > 1 and (_are_among(cells, self.columns) or _are_among(words, self.columns))


@dataclass(frozen=True)
class Heads:
    """The first rows of the tables, as text, and the places where each set's images may be."""

    train: pd.DataFrame
    test: pd.DataFrame | None
    sample: Sample | None
    places: Mapping[str, list[Path]]


def with_roles(layout: Layout, heads: Heads) -> Layout:
    """The layout, with the roles of the columns and the places of the images that the user has not given."""
    key = _key_column(heads)
    if layout.id is None:
        layout = _decided(layout, "names the images", id=_id_column(heads, key))
    id = _named(heads.train, layout.id)
    if id is None:
        return layout  # Reading the table says which columns there are.
    if layout.target_name is None and (target_name := _target_name(heads, id, key)):
        layout = _decided(layout, "names each row's target", target_name=target_name)
    if layout.case is None and layout.target_name is None and key and not _names_the_same(heads, id, key):
        layout = _decided(layout, "has the sample's rows", case=key)
    if layout.case and not _named(heads.train, layout.case) and heads.test is not None:
        layout = replace(layout, case_parts=_case_parts(heads.train, heads.test, layout.case))
    if layout.target is None:
        layout = _with_target(layout, heads, id, key)
    images: dict[str, Any] = {
        f"{part}_images": _place(heads, part, id, layout.folder) for part in heads.places
    }
    layout = replace(layout, **images, spellings=tuple(heads.train))
    return replace(layout, **_plain_labels(layout, heads))


def _decided(layout: Layout, reason: str, **settings: Any) -> Layout:
    return replace(layout, **settings, reasons=layout.reasons | dict.fromkeys(settings, reason))


def _named(frame: pd.DataFrame | None, name: str) -> str | None:
    """The frame's own spelling of a column."""
    names = [] if frame is None else list(frame)
    return (
        name if name in names else next((own for own in names if column_key(own) == column_key(name)), None)
    )


def _are_among(cells: Any, names: Sequence[str]) -> bool:
    return bool((class_positions(cells, names) >= 0).all())


def _key_column(heads: Heads) -> str | None:
    """The tables' column that holds the sample's ids: by its name, or else by its values."""
    if heads.sample is None:
        return None
    listed = heads.train if heads.test is None else heads.test
    name = _named(listed, heads.sample.key)
    if name is None and heads.test is not None:
        wanted = set(bare_ids(heads.sample.ids.dropna()))
        shared = {own: len(wanted.intersection(bare_ids(listed[own].dropna()))) for own in listed}
        name = max(shared, key=shared.__getitem__) if any(shared.values()) else None
    return name and (_named(heads.train, name) or name)


def _ids_of(heads: Heads, part: str, column: str) -> list[str]:
    head = heads.train if part == "train" else heads.test
    cells = heads.sample.ids if head is None and heads.sample else None
    if head is not None and (name := _named(head, column)):
        cells = head[name]
    return [] if cells is None else cells.dropna().unique()[:_LOOKED_FOR].tolist()


def _holder(heads: Heads, part: str, column: str, root: Path | None = None) -> Path | None:
    """The first place with the images that this column names. Paths may start from `root`."""
    ids = _ids_of(heads, part, column)
    places = list(heads.places[part])
    if places and any("/" in id.replace("\\", "/") for id in ids):
        places.append(root or places[0].parent)
    return next((place for place in places if ids and holds_images(place, ids)), None)


def _place(heads: Heads, part: str, id: str, root: Path) -> Path | None:
    places = heads.places[part]
    is_plain = len(places) == 1 and not any("/" in name for name in _ids_of(heads, part, id))
    return places[0] if is_plain else _holder(heads, part, id, root) or next(iter(places), None)


def _id_column(heads: Heads, key: str | None) -> str:
    train = heads.train
    shared = [name for name in train if heads.test is None or _named(heads.test, name)]
    # Reading the table names any gap in the sample's own id.
    filled = [name for name in shared if name == key or train[name].notna().all()]
    filled = [name for name in filled if name == key or not _has_fractions(train[name])]
    unique = [name for name in filled if train[name].dropna().is_unique]
    files = [name for name in filled if has_image_extension(str(train[name].iloc[0]))]
    candidates = list(dict.fromkeys([*unique, *files]))
    part = "train" if heads.test is None else "test"
    if key and key in unique and (candidates == [key] or _holder(heads, part, key)):
        return key
    found = [name for name in candidates if name != key and _holder(heads, part, name)]
    if not found and key in filled:  # In a long table, the sample's ids start with those of the images.
        starts = (
            name for name in filled if all(map(str.startswith, train[key].fillna(""), train[name].fillna("")))
        )
        found = [name for name in starts if _holder(heads, part, name)]
    found = found or ([key] if key in unique else unique)
    if found and all(_stems(train[name]) == _stems(train[found[0]]) for name in found):
        return found[0]
    columns = f"The training table has the columns {some(train, 20)}"
    if found:
        raise SeveralReadings(
            f"{columns}, and several may name the images.", [{"id": name} for name in found]
        )
    in_both = (
        "" if heads.test is None else f" and to be in the test table too, which has {some(heads.test, 20)}"
    )
    raise KitError(f"{columns}, and none seems to name the images{in_both}. Name it with {setting('id')}.")


def _stems(cells: pd.Series) -> list[str]:
    return [name.rpartition("/")[2] for name in bare_ids(cells.fillna(""))]


def _has_fractions(cells: pd.Series) -> bool:
    numbers = _numbers(cells)
    return any(number % 1 for number in numbers)


def _numbers(cells: Any) -> list[float]:
    """The different values, if all are numbers."""
    numbers = [parse_number(cell) for cell in pd.Series(cells, dtype=object).dropna().unique()]
    return [] if None in numbers else [number for number in numbers if number is not None]


def _names_the_same(heads: Heads, id: str, key: str) -> bool:
    """Whether the sample has a row for each image, under its id."""
    listed = heads.train if heads.test is None else heads.test
    own, theirs = (_named(listed, name) for name in (id, key))
    return not (own and theirs) or list(bare_ids(listed[own].fillna(""))) == list(
        bare_ids(listed[theirs].fillna(""))
    )


def _target_name(heads: Heads, id: str, key: str | None) -> str | None:
    """In a long table, images repeat, and the sample's ids end in the name of a target."""
    for head in (heads.train, heads.test):
        if head is None or key not in head or not (image := _named(head, id)) or head[image].is_unique:
            continue
        cells = head.fillna("")
        for name in cells.columns.difference([key, image], sort=False):
            is_ending = cells[name].ne("").all() and all(map(str.endswith, cells[key], cells[name]))
            if is_ending and cells[key].is_unique and cells[name].nunique() > 1:
                return str(name)
    return None


def _case_parts(train: pd.DataFrame, test: pd.DataFrame, case: str) -> tuple[str, ...]:
    """How the test table's case is put together from columns that training has too."""
    own = _named(test, case)
    if own is None:
        return ()
    cells = test.fillna("")
    wanted = cells[own].tolist()
    shared = (name for name in cells if name in train and cells[name].ne("").all())
    parts = [name for name in shared if all(map(str.__contains__, wanted, cells[name]))]
    for count in (1, 2, 3):
        for names in permutations(parts, count):
            rows = cells[list(names)].to_numpy().tolist()
            for joiner in _JOINERS:
                if all(joiner.join(row) == name for row, name in zip(rows, wanted, strict=True)):
                    return joiner, *names
    raise KitError(
        f"The sample has a row for each {case!r}, which the training table lacks, so no score would be of "
        f"what is submitted. Add that column to the training table."
    )


def _with_target(layout: Layout, heads: Heads, id: str, key: str | None) -> Layout:
    train = heads.train
    sample = heads.sample
    roles = (id, key, layout.case, layout.slot, layout.group, layout.weight, layout.target_name)
    taken = {column_key(name) for name in (*roles, FOLD, SHARD_COLUMN) if name}
    free = [name for name in train if column_key(name) not in taken]
    asked = [] if sample is None else sample.columns
    spellings = {column_key(name): name for name in free}
    named = [spellings[column_key(name)] for name in asked if column_key(name) in spellings]
    if layout.label_pattern is not None:
        return _decided(
            layout, "comes from the files' names", target=asked[0] if len(asked) == 1 else "label"
        )
    if 2 * len(named) > len(asked):
        return _decided(layout, "is what the sample asks for", target=named if len(named) > 1 else named[0])
    test = heads.test
    found = [
        name for name in free if not (own := _named(test, name)) or test is None or test[own].isna().all()
    ]
    reason = "is the one column that only training has"
    if sample and len(asked) > 1:
        found = [name for name in found if train[name].notna().any() and sample.has_columns_for(train[name])]
        reason = "holds the classes that the sample has columns for"
    elif COCO_LABEL in found and layout.train and ".json" in layout.train.suffixes:
        found = [COCO_LABEL]
        reason = "is the label of COCO's annotations"
    elif sample and len(found) > 1 and sample.cells and not _numbers(sample.cells):
        found = [name for name in found if train[name].isin(sample.cells).any()] or found
        reason = "holds the sample's labels"
    if len(found) == 1:
        return _decided(layout, reason, target=found[0])
    columns = f"The training table has the columns {some(train, 20)}"
    if found:
        readings = [{"target": name} for name in found[:12]]
        raise SeveralReadings(f"{columns}, and several may be the target.", readings)
    of_sample = f" of a sample with {some(asked, 12)}" if asked else ""
    raise KitError(
        f"{columns}, and none seems to be the target{of_sample}. Name it with {setting('target')}."
    )


def _formula(layout: Layout) -> Formula | None:
    return None if layout.metric is None else formula_of(as_metric(layout.metric))


def _is_told(layout: Layout) -> bool:
    return bool(values_of(layout, ("task", "positive", "classes", "separator")))


def with_task_of_metric(layout: Layout) -> Layout:
    """A metric of amounts says that the target is one."""
    formula = _formula(layout)
    is_amount = formula is not None and formula.reads == "values"
    return replace(layout, task="regression") if is_amount and not _is_told(layout) else layout


def _plain_labels(layout: Layout, heads: Heads) -> dict[str, Any]:
    """What the first rows already show of the labels."""
    names = [_named(heads.train, name) for name in as_list(layout.target or ())]
    if _is_told(layout) or None in names:
        return {}
    cells = pd.unique(heads.train[names].to_numpy(object).ravel())
    labels = [cell for cell in cells if isinstance(cell, str)]
    formula = _formula(layout)
    sample = heads.sample
    if (numbers := _numbers(labels)) and formula is None:
        fillers = _numbers(sample.cells) if sample and len(numbers) > 2 else []
        is_share = all(0 <= number <= 1 for number in numbers)
        if not is_share and (layout.target_name or any(number % 1 for number in (*numbers, *fillers))):
            return {"task": "regression"}
    if len(names) > 1 or numbers or len(labels) < 3:
        return {}
    if sample and len(sample.columns) == 1 and _are_among(sample.columns, labels):
        return {"positive": sample.columns[0]}
    mark = next((mark for mark in _MARKS if any(mark in label for label in labels)), None)
    if mark is None or any(label.startswith(("[", "(", "{")) for label in labels):
        return {}
    are_numbers = mark != "," and all(re.fullmatch(rf"\d+([{mark}]+\d+)*", label) for label in labels)
    needs_lists = formula is not None and "multiclass" not in formula.tasks and "multilabel" in formula.tasks
    return {"separator": mark} if are_numbers or needs_lists else {}


def training_table(
    layout: Layout, source: Path | pd.DataFrame, sample: Sample | None
) -> tuple[Table, Layout]:
    """The table, and the layout with what its labels turned out to be. The source is read once."""
    roles = Roles(**values_of(layout, COLUMNS))
    frame, where = roles.cells(source)
    try:
        return roles.table(frame, where), layout
    except SeveralReadings as doubt:
        is_single = len(roles.targets) == 1 and layout.target_name is None
        chosen = _settled(doubt.readings, frame[roles.targets[0]], layout, sample) if is_single else None
        if chosen is None:
            raise
    return replace(roles, **chosen).table(frame, where), replace(layout, **chosen)


def _settled(
    readings: Sequence[Mapping[str, Any]], labels: pd.Series, layout: Layout, sample: Sample | None
) -> dict[str, Any] | None:
    """The reading of the labels that the metric and the sample leave, if they leave one."""
    cells = labels.dropna().unique().tolist()
    formula = _formula(layout)
    first = readings[0]
    if "positive" in first:
        positive = _positive([reading["positive"] for reading in readings], layout, sample)
        is_pair = len(set(map(meaning_of, cells))) == 2
        return {"positive": positive} if is_pair and positive else None
    is_folder = layout.train is not None and layout.train == layout.train_images
    if is_folder or (sample and len(sample.columns) > 1 and _are_among(cells, sample.columns)):
        return {"task": "multiclass"}
    if mark := first.get("separator"):
        if formula and ("multilabel" not in formula.tasks or formula.reads == "ranking"):
            return {"task": "multiclass"}
        alone = set(cells)
        are_lists = mark in ";|" or any(mark in cell and alone.issuperset(cell.split(mark)) for cell in cells)
        return dict(first) if are_lists or (sample and sample.has_columns_for(labels)) else None
    if formula:
        return {"task": "ordinal" if formula.tasks[0] == "ordinal" else "multiclass"}
    return {"task": "multiclass"} if _ranked_guesses(sample, cells) > 1 else None


def _positive(pair: list[str], layout: Layout, sample: Sample | None) -> str | None:
    """Of two classes. Where the submission is the same either way, it is the later in their order."""
    if sample and _are_among(sample.columns, pair):
        return pair[class_positions(sample.columns, pair)[-1]]
    numbers = _numbers(pair)
    later = max(pair, key=lambda name: (parse_number(name) or 0, name))
    has_names = sample is not None and bool(sample.cells) and _are_among(sample.cells, pair)
    return later if sorted(numbers) == [-1, 1] or (has_names and layout.metric in _SYMMETRIC) else None


def _ranked_guesses(sample: Sample | None, classes: Sequence[str]) -> int:
    """How many classes the sample lists in a cell."""
    lists, _ = listed_words(sample.cells if sample else [], classes)
    return max((len(words) for words in lists if are_guesses(words, classes)), default=1)


def suited_metric(table: Table, sample: Sample | None) -> tuple[str, str]:
    """A metric that scores what the sample asks for, and the reason."""
    task = task_of(table)
    if sample is None or task.scaled:
        return task.default_metric, f"it is usual for a target that is {task.name}"
    if len(sample.columns) > 1:
        metric = "auc" if task.name == "multilabel" else "log_loss"
        return metric, "the sample has a column for each class"
    if task.name == "multilabel":
        return "f1", "the sample has several labels in a cell"
    if task.exclusive and (guesses := _ranked_guesses(sample, task.classes)) > 1:
        with suppress(KitError):
            return as_metric(f"map@{guesses}").name, f"the sample ranks {guesses} classes in a cell"
    has_names = task.classes != ("0", "1") and bool(sample.cells) and _are_among(sample.cells, task.classes)
    if task.exclusive or has_names:
        return "accuracy", "the sample has a class in each row"
    return "auc", "the sample has one number in each row"
