"""The recipe: all that a fold's weights depend on, and how two recipes differ."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import some
from kitlib.config.blueprint import Blueprint
from kitlib.config.config import Config, is_steered, passes_of
from kitlib.config.settings import functions_in, in_words, same
from kitlib.data.ids import bare_ids
from kitlib.data.records.records import Records, stored_images
from kitlib.data.tables.table import Table
from kitlib.identity.digests import doubt_about
from kitlib.inputs.ancestry import ALL_ROWS, ID, Ancestry
from kitlib.inputs.examples import Examples
from kitlib.inputs.keys import id_keys, key
from kitlib.inputs.metadata import as_word
from kitlib.store.fold import Arrays
from kitlib.store.manifest import Manifest
from kitlib.store.released import config_text

# Every other setting counts, and so will a new one.
VIEWS = ("tta", "tta_views")
SCORING = ("metric", "case_pool")
PREDICTION = (*VIEWS, "ensemble", *SCORING)
_MEMORY = ("remat", "shard")
_BY_THEIR_EFFECT = ("batch_size", "micro_batch_size", "precision")
_INHERITED = "inherited"  # In a fingerprint: the marks of the rows that only its ancestors knew.


@dataclass(frozen=True, eq=False)
class Recipe:
    manifest: Manifest
    rows: Arrays  # See `fingerprint`.

    @property
    def settings(self) -> dict[str, Any]:
        run = self.manifest
        left_out = {*PREDICTION, *_MEMORY, *_BY_THEIR_EFFECT}
        if is_steered(run.config) and run.config.monitor == "val_score":
            left_out -= set(SCORING)
        return {
            **{name: value for name, value in run.settings.items() if name not in left_out},
            "the global batch": run.global_batch,
            "the passes in a step (batch_size / micro_batch_size)": passes_of(run.config),
            "the precision in use": run.precision,
            "the folds": run.folds,
            "the task": run.task.name,
            "the classes": run.task.classes,
            "the slots": run.slots,
            "the metadata": _kinds(run.metadata_sizes),
            "the auxiliary targets": _kinds(run.auxiliary_sizes),
        }

    @property
    def stamp(self) -> str:
        """The same for all parts of a run, whatever the order of the rows and the place of the files."""
        start = {name: value for name, value in (self.manifest.start or {}).items() if name in self.settings}
        totals = {
            entry: int(key(id_keys(ids_in(self.rows, entry.partition("/")[0])), values).sum())
            for entry, values in self.rows.items()
            if entry.startswith(("train/", "external")) and not entry.endswith("/ids")
        }
        settings = self.settings | start
        if not settings["mask_loss"]:  # Format 3 lacks it, and its stamps must still hold.
            del settings["mask_loss"]
        text = json.dumps([settings, totals], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def caveats(self) -> tuple[str, ...]:
        """Why the run's score may be too high."""
        config = self.manifest.config
        choices = {
            "best_epoch kept each fold's best epoch": config.best_epoch,
            "early_stopping ended each fold": config.early_stopping,
            'schedule="plateau" set the learning rate': config.schedule == "plateau",
        }
        flattered = "by the rows that are scored, so the score is optimistic."
        caveats = [f"{choice} {flattered}" for choice, is_made in choices.items() if is_made]
        if self.manifest.folds != [ALL_ROWS] and self._has_untaught_test_rows():
            caveats.append(
                "It trained on pseudo-labels of its own test set. If models of all folds made them, they "
                "carry something of each validation fold, so the score is optimistic. Use run.pseudo_labels."
            )
        return (*caveats, *self.manifest.inherited_caveats)

    def _has_untaught_test_rows(self) -> bool:
        sets = [entry.removesuffix("/ids") for entry in self.rows if re.fullmatch("external.*/ids", entry)]
        taught = " ".join(self.manifest.start or ())
        untaught = [ids_in(self.rows, name) for name in sets if name not in taught]
        return any(ids.isin(ids_in(self.rows, "test")).any() for ids in untaught)

    def ancestry(self, name: str, table: Table) -> Ancestry:
        marks = _marks_in(self.rows)
        marks = np.vstack([marks, self.rows.get(_INHERITED, marks[:0])])
        folds = self.rows["train/folds"]
        held_out_by = np.pad(folds, (0, len(marks) - len(folds)), constant_values=ALL_ROWS)
        return Ancestry(name, table, marks, held_out_by, self.caveats)

    def differences(self, new: "Recipe") -> list[str]:
        """Why this run's weights, or its test set, would be wrong for the new one. Empty if they are not."""
        before = self.settings
        after = new.settings
        checksums = _checksums(self.manifest, new.manifest)
        lines = setting_differences({name: before[name] for name in before if name not in checksums}, after)
        for name, (old, now) in checksums.items():
            if old != now:
                lines.append(name if "teacher" in name else "the content of the starting weights")
        if self.manifest.start is not None:  # A released run is compared by what it stored.
            lines += filter(None, (doubt_about(*function) for function in functions_in(after)))
        return lines + _data_differences(self.rows, new.rows)


@dataclass(frozen=True, eq=False)
class FeatureRecipe:
    """All that a frozen backbone's features depend on. `weights` is their checksum."""

    config: Config
    architecture: str | None
    precision: str
    weights: str

    @cached_property
    def _network(self) -> str:
        config = self.config
        views = config_text(config.replace(backbone="tiny", weights=None, pool=None, batch_size=1))
        parts = [views, config.pool, self.architecture or config.backbone, self.precision, self.weights]
        if callable(config.backbone):  # An architecture names the user's own layers, but not their code.
            parts.append(config.to_dict()["backbone"])
        return repr(tuple(parts))

    @cached_property
    def is_doubtful(self) -> bool:
        """Whether a function of the user's reads what the kit cannot see, so that nothing kept can serve."""
        return any(doubt_about(*function) for function in functions_in(self.config.to_dict()))

    def name_for(self, ids: np.ndarray, images: np.ndarray, view: int) -> str:
        """Of the features of the images with these ids and checksums, from this view on."""
        text = repr((self._network, (ids.tolist(), images.tolist()))) + (f" view {view}" if view else "")
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def setting_differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    changed = (name for name in before if name in after and not same(before[name], after[name]))
    return [f"{name}: {in_words(before[name])} -> {in_words(after[name])}" for name in changed]


def _checksums(stored: Manifest, new: Manifest) -> dict[str, tuple[object, object]]:
    """Of both runs' teachers and local starting weights. Those named as a setting stand in for its path."""
    if stored.start is None or new.start is None:
        pair = stored.weights_digest, new.weights_digest
        return {"weights": pair} if all(pair) else {}
    shared = {name: (stored.start[name], new.start[name]) for name in stored.start.keys() & new.start.keys()}
    if any(name.startswith(("fold", "all")) for name in shared):  # An earlier run counts fold by fold.
        shared["weights"] = "", ""
    return dict(sorted(shared.items()))


def _kinds(sizes: Mapping[str, int]) -> list[str]:
    return [f"{name} as {'categories' if size else 'numbers'}" for name, size in sizes.items()]


def fingerprint(examples: Examples, test: Records | None, parents: Sequence[Ancestry] = ()) -> Arrays:
    """For every row of every set, a number for each thing about it that the results depend on.

    It also keeps what only its `parents` knew, for the members that will build on this run.
    """
    rows = {
        "labels": key(*examples.labels.view(np.uint32).T),
        "groups": id_keys(examples.groups),
        "metadata": _row_keys(examples.metadata),
        "images": np.concatenate(list(map(_images, examples.records))),
    }
    if examples.auxiliary:
        values = {
            name: labels @ np.arange(classes) if classes else labels[:, 0]
            for name, (classes, labels) in examples.auxiliary.items()
        }
        rows["auxiliary targets"] = _row_keys(pd.DataFrame(values))
    if examples.masks is not None:
        rows["masks"] = examples.masks
    if (examples.weights != 1).any():
        rows["weights"] = examples.weights.view(np.uint64)
    if len((cases := examples.index).sizes) < len(examples.ids) or examples.slots:
        rows["fellow images or slots"] = key(
            cases.keys[cases.first], 0 if cases.order is None else cases.order
        )
    arrays = {"train/folds": examples.folds}
    for index in range(len(examples.records)):
        name = f"external[{index - 1}]" if index else "train"
        own = examples.source == index
        arrays[f"{name}/ids"] = np.char.encode(examples.ids[own].astype(str))
        arrays |= {f"{name}/{aspect}": values[own] for aspect, values in rows.items()}
    if test is not None:
        arrays |= fingerprint_of_test(test.table, _images(test), list(examples.metadata), examples.slots)
    if examples.table.case:
        arrays["train/cases"] = _row_keys(examples.table.frame[[examples.table.case]])
    if parents:
        known = np.vstack([ancestor.marks for parent in parents for ancestor in parent.lineage()])
        arrays[_INHERITED] = np.unique(known[~np.isin(known[:, ID], _marks_in(arrays)[:, ID])], axis=0)
    return arrays


def fingerprint_of_test(table: Table, images: np.ndarray, metadata: list[str], slots: list[str]) -> Arrays:
    arrays = {
        "test/ids": np.char.encode(bare_ids(table.ids).astype(str)),
        "test/images": np.asarray(images, np.uint64),
        "test/metadata": _row_keys(table.frame[metadata]),
    }
    if slots:
        arrays["test/slots"] = _row_keys(table.frame[[table.slot]])
    if table.case:
        arrays["test/cases"] = _row_keys(table.frame[[table.case]])
    return arrays


def checksums_expected(fingerprint: Arrays, table: Table, blueprint: Blueprint) -> np.ndarray | None:
    """Of the images of the test set in the fingerprint, row for row with the table.

    None if the table is of another test set, or differs in anything else that predictions depend on.
    """
    stored = {entry: values for entry, values in fingerprint.items() if entry.startswith("test/")}
    places = ids_in(stored, "test").get_indexer(bare_ids(table.ids))
    needed = [*blueprint.metadata_sizes, *([table.slot] if blueprint.slots else [])]
    if (places < 0).any() or not set(needed) <= set(table.frame):
        return None
    images = stored["test/images"][places]
    given = fingerprint_of_test(table, images, list(blueprint.metadata_sizes), blueprint.slots)
    return None if _data_differences(stored, given) else images


def ids_in(fingerprint: Arrays, name: str) -> pd.Index:
    """Of the set or sets whose name starts so."""
    found = (ids for entry, ids in fingerprint.items() if entry.startswith(name) and entry.endswith("/ids"))
    return pd.Index([id.decode() for ids in found for id in ids.tolist()], dtype=object)


def _marks_in(fingerprint: Arrays) -> np.ndarray:
    """[row, (id, group, image)] of the training rows and then the external ones: what a row is known by."""
    sets = [entry.removesuffix("/groups") for entry in fingerprint if entry.endswith("/groups")]
    marks = [
        [id_keys(ids_in(fingerprint, name)), fingerprint[f"{name}/groups"], fingerprint[f"{name}/images"]]
        for name in sets
    ]
    return np.hstack(marks).T


def _images(records: Records) -> np.ndarray:
    return np.asarray(stored_images(records).checksums, np.uint64)


def _row_keys(frame: pd.DataFrame) -> np.ndarray:
    words = (frame[name].astype(object).map(as_word, na_action="ignore").fillna("") for name in frame)
    return key(np.zeros(len(frame), np.uint64), *map(id_keys, words))


def _data_differences(before: Arrays, after: Arrays) -> list[str]:
    lines = []
    for name in sorted({entry.removesuffix("/ids") for entry in (*before, *after) if entry.endswith("/ids")}):
        if f"{name}/ids" not in before or f"{name}/ids" not in after:
            lines.append(f"{name}: {'added' if f'{name}/ids' in after else 'left out'}")
            continue
        old = ids_in(before, name)
        new = ids_in(after, name)
        changes = {"ids are gone": old.difference(new), "ids are new": new.difference(old)}
        shared = old.intersection(new)
        for entry in sorted({*before, *after} - {f"{name}/ids"}):
            if not entry.startswith(f"{name}/"):
                continue
            differ = np.ones(len(shared), bool)
            if entry in before and entry in after:
                differ = before[entry][old.get_indexer(shared)] != after[entry][new.get_indexer(shared)]
            changes[f"rows have other {entry.partition('/')[2]}"] = shared[differ]
        found = {what: ids for what, ids in changes.items() if len(ids)}
        lines += [f"{name}: {len(ids):,} {what} ({some(ids, 3)})" for what, ids in found.items()]
    return lines
