"""The examples that a run can train on: the competition's rows, then the external ones."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import as_list
from kitlib._errors import KitError, some, warn
from kitlib._functions import comes_from
from kitlib.config.blueprint import Blueprint
from kitlib.config.config import Config, augment_of, corrected_columns, source_shape
from kitlib.data.ids import bare_ids
from kitlib.data.records.records import (
    Records,
    check_records,
    check_records_suit,
    stored_images,
    stored_masks,
    unrecorded_rows,
)
from kitlib.data.tables.corrected import corrected_labels
from kitlib.data.tables.labels import check_grade_order, class_positions
from kitlib.data.tables.table import (
    FOLD,
    Table,
    fold_numbers,
    group_keys,
    label_matrix,
    row_weights,
    target_columns,
    task_of,
)
from kitlib.inputs.ancestry import ALL_ROWS, Ancestry
from kitlib.inputs.example_index import index_of, slots_of
from kitlib.inputs.external import External, external_classes, external_labels, renamed_frame
from kitlib.inputs.metadata import Encoder, as_numbers, as_word, column_sizes, require_columns
from kitlib.inputs.targets import auxiliary_labels
from kitlib.leaks.columns import values_in
from kitlib.tasks.kinds import Multiclass, Task
from kitlib.tasks.metrics import metric_for


class Examples:
    def __init__(
        self,
        config: Config,
        train: Records,
        external: Sequence[Records | External] = (),
        *,
        all_rows: bool = False,
    ) -> None:
        check_records(train, "train")
        external = as_list(external, Records | External)
        self.external = [part if isinstance(part, External) else External(part) for part in external]
        self.records = [train, *(part.records for part in self.external)]
        self.table = table = train.table
        self.metric = metric_for(config.metric, task_of(table))
        check_grade_order(table, self.metric)
        _check_task(config, table)
        self.task, own_labels = _own_task(config, table, self.external)
        finer_classes = None if config.positive_class is None else str(config.train_target)
        theirs = [external_labels(part, self.task, finer_classes) for part in self.external]
        # Validation goes by the original labels, and not by corrected ones.
        self.held_out_labels = own_labels if finer_classes else label_matrix(table)
        self.masks = _mask_checksums(config, self.records) if config.mask_loss else None
        self.labels = np.concatenate([own_labels, *theirs])
        self.ids = np.concatenate([bare_ids(records.ids) for records in self.records])
        self.source = np.repeat(np.arange(len(self.records)), [len(records) for records in self.records])
        self.groups = np.concatenate([group_keys(records.table) for records in self.records])
        # By id, because other people's records may hold the same patient under another code.
        whole = filter(None, [table, unrecorded_rows(train)])
        listed = [pd.Series(group_keys(rows), bare_ids(rows.ids)) for rows in whole]
        self._groups_in_table = pd.Index(pd.concat(listed).reindex(self.ids))
        self.folds = (
            fold_numbers(table) if FOLD in table.frame and not all_rows else np.full(len(table), ALL_ROWS)
        )
        self.metadata = self._metadata(config.metadata)
        self.metadata_sizes = column_sizes(self.metadata, config.metadata)
        self.auxiliary = {name: self._auxiliary(name) for name in config.aux_targets or ()}
        tables = {"the training table": table}
        tables |= {f"external[{number}]": part.records.table for number, part in enumerate(self.external)}
        self.slots = slots_of(config, table)
        self.index = index_of(config, tables, self.slots)
        largest = int(self.index.sizes.max())
        self.width = len(self.slots) or min(config.images_per_case or largest, largest)
        self.weights = np.concatenate(list(map(row_weights, tables.values())))
        self.weights *= np.array([1, *(part.weight for part in self.external)])[self.source]
        self.teachers = {n: part.teacher for n, part in enumerate(self.external, 1) if part.teacher}
        for number, teacher in self.teachers.items():
            teacher.check(self.records[number], self.ancestry, self.task)
        # Sorted, so that the order of a table's rows or of its shards changes nothing.
        self.by_id = np.lexsort((self.ids.astype(str), self.source))
        trained_on = stored_images(train).preprocessing
        for records in self.records:
            check_records_suit(records, trained_on, "The external records", scored=False)
            stored = stored_images(records).preprocessing
            if np.less(stored.shape, source_shape(config)).any():
                warn(
                    f"Records of {stored.size} px are enlarged to {config.crop_from or config.size} px, "
                    "which adds no detail. Write larger records, or lower the size."
                )

    @cached_property
    def ancestry(self) -> Ancestry:
        """Of the run that is to train on these, as the heir of its teachers and its starting weights."""
        images = stored_images(self.records[0]).checksums
        return Ancestry.of_table("this run", self.table, images, self.folds)

    def blueprint(self, config: Config, architecture: str | None = None, **own_layers: Any) -> Blueprint:
        """`own_layers` are the architectures of the user's `head` and `fusion`."""
        heads = {name: classes for name, (classes, _) in self.auxiliary.items()}
        return Blueprint(
            config, self.task, self.metadata_sizes, architecture, heads, self.slots, self.width, **own_layers
        )

    def check_test(self, config: Config, test: Records | None) -> None:
        """So that what the test set lacks fails now, and not in an hour."""
        if test is not None:
            trained_on = stored_images(self.records[0]).preprocessing
            check_records_suit(check_records(test, "test"), trained_on, "The test records")
            Encoder.fit(self.metadata, self.metadata_sizes).encode(test.table.frame)
            self._check_coverage(test.table)
            index_of(config, {"the test table": test.table}, self.slots)

    def labels_for(self, fold: int) -> list[np.ndarray]:
        """What this fold trains on: for each head, [row, output]."""
        main = self.labels.copy() if self.teachers else self.labels
        for number, teacher in self.teachers.items():
            main[self.source == number] = teacher.lesson(fold, self.task)[0]
        return list(map(self.index.averaged, [main, *(labels for _, labels in self.auxiliary.values())]))

    def weights_for(self, fold: int) -> np.ndarray:
        weights = self.weights.copy()
        for number, teacher in self.teachers.items():
            weights[self.source == number] *= teacher.lesson(fold, self.task)[1]
        return self.index.averaged(weights)

    def fold_numbers(self) -> list[int]:
        return sorted(set(self.folds.tolist()) - {ALL_ROWS}) or [ALL_ROWS]

    def validation_rows(self, fold: int) -> np.ndarray:
        return np.flatnonzero((self.folds == fold) & (fold != ALL_ROWS))

    def training_rows(self, fold: int) -> np.ndarray:
        """All rows that have a weight, and share neither an id nor a group with the validation fold."""
        held_out = self.validation_rows(fold)
        shared = self._groups_in_table.isin(self.groups[held_out])
        groups = pd.Index(self.groups)
        shared |= groups.isin(self.groups[held_out]) | (groups.isin(self.groups[shared]) & (self.source > 0))
        kept = ~shared & (self.weights_for(fold) > 0)
        if not kept.any():
            raise KitError(
                f"No row with a weight above 0 is left to train {fold_name(fold)} on. Weigh more rows."
            )
        return self.by_id[kept[self.by_id]]

    def describe_external(self, rows: np.ndarray) -> list[str]:
        unweighted = ", or for their weight or confidence" if self.teachers or not self.weights.all() else ""
        used = np.bincount(self.source[rows], minlength=len(self.records))
        return [
            f"external[{index}]: {used[index + 1]:,} rows used, {len(records) - used[index + 1]:,} left out "
            f"for sharing an id or a group with the validation fold{unweighted}"
            for index, records in enumerate(self.records[1:])
        ]

    def _check_coverage(self, test: Table) -> None:
        units = pd.factorize(self.groups)[0]
        for name, values in values_in(self.metadata, test, self.table.group).items():
            if shortfall := values.shortfall(units):
                fault = f"The column {name!r} {shortfall.reason}, so the submission"
                if shortfall.severe:
                    raise KitError(
                        f"{fault} would not reach the score. Take it out of `metadata`, or correct the test "
                        "table. If it says which rows belong together, read the table with it as `group`."
                    )
                warn(f"{fault} may not reach the score. Consider taking it out of `metadata`.")

    def _auxiliary(self, name: str) -> tuple[int, np.ndarray]:
        """It is unknown where an external table lacks it."""
        require_columns(self.table.frame, [name], "The training table", "Correct `aux_targets`.")
        theirs = [renamed_frame(part).reindex(columns=[name])[name] for part in self.external]
        return auxiliary_labels(self.table.frame[name], theirs)

    def _metadata(self, columns: Sequence[str]) -> pd.DataFrame:
        own = self.table.frame
        require_columns(own, columns, "The training table", "Correct `metadata`.")
        frames = [own[list(columns)]]
        for part in self.external:
            frame = renamed_frame(part)
            remedy = "Map one to it with kit.External(records, columns={...}), or add it empty."
            require_columns(frame, columns, "The external table", remedy)
            numeric = [name for name in columns if pd.api.types.is_numeric_dtype(own[name])]
            numbers = {name: as_numbers(frame[name]) for name in numeric}
            frames.append(frame[list(columns)].assign(**numbers))
        return pd.concat(frames, ignore_index=True)


def fold_name(fold: int) -> str:
    return "all rows" if fold == ALL_ROWS else f"fold {fold}"


def chosen_folds(folds: Iterable[int] | None, known: list[int]) -> list[int]:
    if folds is None:
        return known
    chosen = list(folds) if isinstance(folds, Iterable) else []
    if not chosen or any(fold not in known for fold in chosen):
        raise KitError(f"folds={folds!r} is not valid. Give a list of some of these: {known}.")
    return sorted({int(fold) for fold in chosen})


def _check_task(config: Config, table: Table) -> None:
    if leaked := [name for name in config.metadata if name in (*target_columns(table), FOLD, table.id)]:
        raise KitError(f"{some(leaked)} cannot be metadata: it is the label, id or fold. Remove it.")
    task = task_of(table)
    if not callable(config.loss):
        task.loss_named(config.loss)
    if task.scaled and config.ensemble != "mean":
        raise KitError(
            f'ensemble={config.ensemble!r} would lose the units of a {task.name} target. Use "mean".'
        )
    for name in ("label_smoothing", "class_weights"):
        if task.scaled and getattr(config, name):
            raise KitError(f"{name} is for classes, but this table's task is {table.task}. Leave it out.")
    for name in ("positive_class", "positive_share"):
        if getattr(config, name) is not None and table.task != "binary":
            raise KitError(f"{name} needs a binary target, but this one is {table.task}. Leave it as None.")


def _mask_checksums(config: Config, sets: Sequence[Records]) -> np.ndarray:
    """For each row, with 0 where it has no mask."""
    checksums = np.concatenate([stored_masks(records).checksums for records in sets])
    if not checksums.any():
        raise KitError(
            "mask_loss needs masks, but these records have none. Write them with "
            'write_records(..., masks="masks/{id}.png"), or set mask_loss=0.'
        )
    function = augment_of(config).function
    if function is not None and not comes_from(function, "albumentations"):
        raise KitError(
            "A mask cannot follow your `augment` function, which may move the picture. With mask_loss, use "
            "the settings of kit.Augment, or an albumentations Compose."
        )
    return checksums


def _own_task(config: Config, table: Table, external: Sequence[External]) -> tuple[Task, np.ndarray]:
    if config.train_target is None:
        return task_of(table), label_matrix(table)
    if config.positive_class is None:
        return task_of(table), corrected_labels(table, corrected_columns(config))
    name = str(config.train_target)
    require_columns(table.frame, [name], "The training table", "Correct `train_target`.")
    if (empty := table.frame[name].isna().to_numpy()).any():
        raise KitError(f"{name!r} is empty for {some(table.ids[empty])}. Fill it in, as with 'unknown'.")
    words = table.frame[name].map(as_word).to_numpy(object)
    if config.positive_class not in words:
        found = some(sorted(set(words)), 12)
        raise KitError(f"positive_class={config.positive_class!r} is not in {name!r}: {found}.")
    if (differ := (words == config.positive_class) != (label_matrix(table)[:, 0] > 0.5)).any():
        raise KitError(
            f"{name} = {config.positive_class!r} must mark exactly the positive rows, but it disagrees with "
            f"{table.target!r} for {some(table.ids[differ])}. Give all positives that one class."
        )
    # An external set adds a class only where the user's map names it.
    named = {as_word(ours) for part in external for ours in part.labels.values()}
    mapped = [part for part in external if part.labels]
    added = sorted(named & {word for part in mapped for word in external_classes(part, name)[0]})
    classes = tuple(sorted({*words, *compress(added, class_positions(added, list(set(words))) < 0)}))
    task = Multiclass(classes, config.positive_class)
    return task, task.labels(pd.DataFrame(words))
