"""What makes a run that run, and how two differ."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.config.blueprint import Blueprint, is_graph
from kitlib.config.recipe import Config, augment_of, passes_of, steered_by_metric
from kitlib.config.settings import in_words, same
from kitlib.data.ids import bare_ids
from kitlib.data.images.decoding import Preprocessing
from kitlib.data.records.records import Records, stored_images
from kitlib.inputs.examples import Examples
from kitlib.inputs.keys import id_keys, key
from kitlib.inputs.metadata import as_word
from kitlib.store.fold import Arrays

_PLAIN = ("global_batch", "precision", "folds", "test_id", "weights_digest")
_ADDED = ("test_case", "asked", "other_metric")  # In format 2.
_VIEWS = {"tta", "tta_views"}
_MEMORY = {"micro_batch_size", "remat"}  # The results depend only on the number of passes.


@dataclass(frozen=True, kw_only=True)
class Manifest(Blueprint):
    global_batch: int
    precision: str
    folds: list[int]
    preprocessing: Preprocessing
    test_id: str | None
    weights_digest: str | None  # Of local starting weights, whose path differs from notebook to notebook.
    test_case: str | None = None
    asked: list[int] | None = None  # The folds that the last call was limited to.
    other_metric: dict[str, int] = field(
        default_factory=dict
    )  # Each fold's epochs that an earlier metric scored.

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Taken once, before training can change anything that a function of the user's reads."""
        return self.config.to_dict()

    @property
    def stamp(self) -> str:
        """The same for all parts and copies of a run. A setting at its default has no share in it."""
        defaults, free = (
            Config().to_dict(),
            {"batch_size", "weights", "metric", "case_pool", "ensemble", *_VIEWS, *_MEMORY},
        )
        chosen = {
            name: value
            for name, value in self.settings.items()
            if name not in free and value != defaults[name]
        }
        plain = {name: value for name, value in chosen.items() if not isinstance(value, dict)}
        return hashlib.sha256(
            json.dumps([plain, sorted(chosen), self.global_batch], sort_keys=True).encode()
        ).hexdigest()[:16]

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*_PLAIN, *_ADDED)}
        return {
            **super().to_dict(),
            "config": self.settings,
            **own,
            "preprocessing": asdict(self.preprocessing),
        }

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> "Manifest":
        own = {name: stored[name] for name in (*_PLAIN, *stored.keys() & _ADDED)}
        return cls.from_dict(stored, preprocessing=Preprocessing(**stored["preprocessing"]), **own)

    def continuing(self, stored: "Manifest", replicas: int, say: Callable[[str], object] = str) -> "Manifest":
        """On other hardware, keep the run's global batch and precision, since its results depend on them."""
        kept = replace(self, other_metric=stored.other_metric)
        if is_graph(self.architecture) and is_graph(stored.architecture):  # Another PyTorch exports another.
            kept = replace(kept, architecture=stored.architecture)
        spellings = [pd.to_numeric(pd.Series(one.task.classes), errors="coerce") for one in (self, stored)]
        if (
            self.task.name == stored.task.name
            and spellings[0].notna().all()
            and spellings[0].equals(spellings[1])
        ):
            kept = replace(kept, task=stored.task)  # The release wrote the class 01 as 1.
        if self.config.precision == stored.config.precision and self.precision != stored.precision:
            say(f"Keeping this run's precision, {stored.precision}.")
            kept = replace(kept, precision=stored.precision)
        if self.config.batch_size != stored.config.batch_size or self.global_batch == stored.global_batch:
            return kept
        batch_size, remainder = divmod(stored.global_batch, replicas)
        passes = passes_of(self.config)
        if remainder or batch_size % passes:
            raise KitError(
                f"This run has a global batch of {stored.global_batch}, which {replicas} replicas cannot "
                f"share{f' in {passes} passes' * (passes > 1)}. Resume it on a number of replicas that "
                "divides it, or start a new run in another `out`."
            )
        say(
            f"Keeping this run's global batch of {stored.global_batch}: "
            f"{batch_size} for each of {replicas} replica(s)."
        )
        micro = self.config.micro_batch_size and batch_size // passes
        config = self.config.replace(batch_size=batch_size, micro_batch_size=micro)
        return replace(kept, config=config, global_batch=stored.global_batch)

    def differences(self, new: "Manifest", *, in_training: bool = False) -> list[str]:
        """`in_training` leaves out the settings that the stored weights do not depend on."""
        before, after = self._compared(), new._compared()
        free = _MEMORY | ({"weights"} if self.weights_digest and new.weights_digest else set())
        if self.global_batch == new.global_batch:
            free.add("batch_size")
        if in_training:
            free |= {
                "ensemble",
                *_VIEWS,
                *(() if steered_by_metric(self.config) else ("metric", "case_pool")),
            }
        return [
            f"{name}: {in_words(before[name])} -> {in_words(after[name])}"
            for name in before
            if name not in free and not same(before[name], after[name])
        ]

    def predicts_as(self, other: "Manifest") -> bool:
        """Whether the two give the same predictions from the same weights."""
        views = all(self.settings[name] == other.settings[name] for name in _VIEWS)
        return views and bool(self.test_id) == bool(other.test_id)

    def functions_known_by_name(self) -> list[str]:
        values = [*self.settings.values(), augment_of(self.config).to_dict()["function"]]
        stored = [
            value for value in values if isinstance(value, dict) and isinstance(value.get("function"), str)
        ]
        return sorted({value["function"] for value in stored if "digest" not in value})

    def _compared(self) -> dict[str, Any]:
        return {
            **self.settings,
            "the global batch": self.global_batch,
            "the passes in a step (batch_size / micro_batch_size)": passes_of(self.config),
            "the precision in use": self.precision,
            "the folds": self.folds,
            "the task": self.task.name,
            "the classes": self.task.classes,
            "the content of the starting weights": self.weights_digest,
        }


def fingerprint(examples: Examples, test: Records | None) -> Arrays:
    """For every row of every set, a number for each thing about it that the results depend on."""
    rows = {
        "labels": key(*examples.labels.view(np.uint32).T),
        "groups": id_keys(examples.groups),
        "metadata": _row_keys(examples.metadata),
        "images": np.concatenate(
            [np.asarray(stored_images(records).checksums, np.uint64) for records in examples.records]
        ),
    }
    if examples.auxiliary:
        rows["auxiliary targets"] = _row_keys(
            pd.DataFrame({name: one[1] for name, one in examples.auxiliary.items()})
        )
    arrays = {"train/folds": examples.folds}
    if examples.table.case:
        arrays["train/cases"] = _row_keys(examples.table.frame[[examples.table.case]])
    for index in range(len(examples.records)):
        name, own = f"external[{index - 1}]" if index else "train", examples.source == index
        arrays[f"{name}/ids"] = np.char.encode(examples.ids[own].astype(str))
        arrays |= {f"{name}/{aspect}": values[own] for aspect, values in rows.items()}
    if test is not None:
        arrays["test/ids"] = np.char.encode(bare_ids(test.ids).astype(str))
        arrays["test/images"] = np.asarray(stored_images(test).checksums, np.uint64)
        arrays["test/metadata"] = _row_keys(test.table.frame[list(examples.metadata)])
        if test.table.case:
            arrays["test/cases"] = _row_keys(test.table.frame[[test.table.case]])
    return arrays


def ids_in(fingerprint: Arrays, name: str) -> pd.Index:
    """Of the set or sets whose name starts so."""
    found = (ids for entry, ids in fingerprint.items() if entry.startswith(name) and entry.endswith("/ids"))
    return pd.Index([id.decode() for ids in found for id in ids.tolist()], dtype=object)


def _row_keys(frame: pd.DataFrame) -> np.ndarray:
    words = (frame[name].astype(object).map(as_word, na_action="ignore").fillna("") for name in frame)
    return key(np.zeros(len(frame), np.uint64), *map(id_keys, words))


def data_differences(before: Arrays, after: Arrays) -> list[str]:
    lines = []
    for name in sorted({entry.partition("/")[0] for entry in (*before, *after)}):
        if f"{name}/ids" not in before or f"{name}/ids" not in after:
            lines.append(f"{name}: {'added' if f'{name}/ids' in after else 'left out'}")
            continue
        old, new = ids_in(before, name), ids_in(after, name)
        changes = {"ids are gone": old.difference(new), "ids are new": new.difference(old)}
        shared = old.intersection(new)
        for entry in sorted({*before, *after} - {f"{name}/ids"}):
            if not entry.startswith(f"{name}/"):
                continue
            differ = np.ones(len(shared), bool)
            if entry in before and entry in after:
                differ = before[entry][old.get_indexer(shared)] != after[entry][new.get_indexer(shared)]
            changes[f"rows have other {entry.partition('/')[2]}"] = shared[differ]
        lines += [
            f"{name}: {len(ids):,} {what} ({some(ids, 3)})" for what, ids in changes.items() if len(ids)
        ]
    return lines
