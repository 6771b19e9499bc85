"""What makes a run that run, and how two differ."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.config.blueprint import Blueprint
from kitlib.data.ids import bare_ids
from kitlib.data.images.decoding import Preprocessing
from kitlib.data.records.records import Records, stored_images
from kitlib.hardware.hosts import say
from kitlib.inputs.examples import Examples
from kitlib.inputs.keys import id_keys, key
from kitlib.inputs.metadata import as_word
from kitlib.store.fold import Arrays

_PLAIN = ("global_batch", "precision", "folds", "test_id", "weights_digest")


@dataclass(frozen=True, kw_only=True)
class Manifest(Blueprint):
    global_batch: int
    precision: str
    folds: list[int]
    preprocessing: Preprocessing
    test_id: str | None
    weights_digest: str | None  # Of local starting weights, whose path differs from notebook to notebook.

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _PLAIN}
        return {**super().to_dict(), **own, "preprocessing": asdict(self.preprocessing)}

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> "Manifest":
        own = {name: stored[name] for name in _PLAIN}
        return cls.from_dict(stored, preprocessing=Preprocessing(**stored["preprocessing"]), **own)

    def continuing(self, stored: "Manifest", replicas: int) -> "Manifest":
        """On other hardware, keep the run's global batch and precision, since its results depend on them."""
        kept = self
        if self.config.precision == stored.config.precision and self.precision != stored.precision:
            say(f"Keeping this run's precision, {stored.precision}.")
            kept = replace(kept, precision=stored.precision)
        if self.config.batch_size != stored.config.batch_size or self.global_batch == stored.global_batch:
            return kept
        batch_size, remainder = divmod(stored.global_batch, replicas)
        if remainder:
            raise KitError(
                f"This run has a global batch of {stored.global_batch}, which {replicas} replicas cannot "
                "share. Resume it on a number of replicas that divides it, or start a new run in another "
                "`out`."
            )
        say(
            f"Keeping this run's global batch of {stored.global_batch}: "
            f"{batch_size} for each of {replicas} replica(s)."
        )
        return replace(
            kept, config=self.config.replace(batch_size=batch_size), global_batch=stored.global_batch
        )

    def differences(self, new: "Manifest") -> list[str]:
        before, after = self._settings(), new._settings()
        if self.weights_digest and new.weights_digest:
            del before["weights"], after["weights"]
        if self.global_batch == new.global_batch:
            del before["batch_size"], after["batch_size"]
        return [
            f"{name}: {before[name]!r} -> {after[name]!r}" for name in before if before[name] != after[name]
        ]

    def _settings(self) -> dict[str, Any]:
        return {
            **self.config.to_dict(),
            "the global batch": self.global_batch,
            "the precision in use": self.precision,
            "the folds": self.folds,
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
    arrays = {"train/folds": examples.folds}
    for index in range(len(examples.records)):
        name, own = f"external[{index - 1}]" if index else "train", examples.source == index
        arrays[f"{name}/ids"] = np.char.encode(examples.ids[own].astype(str))
        arrays |= {f"{name}/{aspect}": values[own] for aspect, values in rows.items()}
    if test is not None:
        arrays["test/ids"] = np.char.encode(bare_ids(test.ids).astype(str))
        arrays["test/images"] = np.asarray(stored_images(test).checksums, np.uint64)
        arrays["test/metadata"] = _row_keys(test.table.frame[list(examples.metadata)])
    return arrays


def _row_keys(frame: pd.DataFrame) -> np.ndarray:
    words = (frame[name].astype(object).map(as_word, na_action="ignore").fillna("") for name in frame)
    return key(np.zeros(len(frame), np.uint64), *map(id_keys, words))


def data_differences(before: Arrays, after: Arrays) -> list[str]:
    lines = []
    for name in sorted({entry.partition("/")[0] for entry in (*before, *after)}):
        if f"{name}/ids" not in before or f"{name}/ids" not in after:
            lines.append(f"{name}: {'added' if f'{name}/ids' in after else 'left out'}")
            continue
        old, new = (
            pd.Index(np.char.decode(arrays[f"{name}/ids"]).astype(object)) for arrays in (before, after)
        )
        changes = {"ids are gone": old.difference(new), "ids are new": new.difference(old)}
        shared = old.intersection(new)
        for entry in (entry for entry in before if entry.startswith(f"{name}/") and entry != f"{name}/ids"):
            differ = before[entry][old.get_indexer(shared)] != after[entry][new.get_indexer(shared)]
            changes[f"rows have other {entry.partition('/')[2]}"] = shared[differ]
        lines += [
            f"{name}: {len(ids):,} {what} ({some(ids, 3)})" for what, ids in changes.items() if len(ids)
        ]
    return lines
