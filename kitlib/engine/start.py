"""The weights that each fold starts from."""

import hashlib
import json

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib.config.catalog import HUB, NAMED_WEIGHTS
from kitlib.config.recipe import Config
from kitlib.engine.step import TrainingStep, Weights
from kitlib.hardware.hosts import on_leader
from kitlib.inputs.examples import Examples
from kitlib.inputs.metadata import Encoder
from kitlib.models.backbones import backbone_of
from kitlib.models.network import Network
from kitlib.store.folder import RunFolder


class StartingWeights:
    """Pretrained weights, the user's backbone's own, or the same fold of an earlier run."""

    def __init__(self, config: Config, examples: Examples) -> None:
        self._weights, self._examples = config.weights, examples
        named = config.weights in (None, *NAMED_WEIGHTS) or config.weights.startswith(HUB)
        self._path = None if named else local_path("weights", config.weights)
        is_run = on_leader(lambda: not named and RunFolder(config.weights).exists)
        self._earlier = RunFolder(config.weights) if is_run else None
        self.backbone = backbone_of(config.replace(weights=None) if is_run else config)

    def lies_in(self, folder: RunFolder) -> bool:
        return self._earlier is not None and self._earlier.path.resolve() == folder.path.resolve()

    def digest(self) -> str | None:
        """Of local weights, so that a run knows them under another path."""
        digest = hashlib.sha256()
        if self._earlier is not None:
            digest.update(_as_format_1(self._earlier.manifest().config.replace(weights=None)).encode())
        elif self._path is not None and self._path.is_file():
            with self._path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
        elif self._path is not None:
            digest.update(self._path.name.encode())
        else:
            return None
        return digest.hexdigest()[:16]

    def check(self, folds: list[int]) -> None:
        """An earlier run with other folds has trained on the rows that these folds score."""
        if self._earlier is None:
            return
        name, examples, stored = (
            f"The run in '{self._earlier.path}'",
            self._examples,
            self._earlier.fingerprint(),
        )
        before = pd.Series(stored["train/folds"], np.char.decode(stored["train/ids"]).astype(object))
        now = pd.Series(examples.folds, examples.ids[: len(examples.folds)])
        if len(moved := now.index[before.reindex(now.index) != now]):
            raise KitError(
                f"{name} has other folds: {len(moved):,} ids differ ({some(moved, 3)}). "
                "Its models have seen rows that would now be scored. Use its table, load_run(...).table, or "
                "other weights."
            )
        earlier = self._earlier.manifest()
        if missing := [fold for fold in folds if not self._earlier.folds(earlier)[fold].trained]:
            raise KitError(f"{name} has no finished model for fold {some(missing)}. Finish it first.")
        if (earlier.task, earlier.metadata_sizes) != (examples.task, examples.metadata_sizes):
            raise KitError(f"{name} has other classes or metadata. Use the same, or other weights.")

    def load_shared(self, network: Network) -> None:
        if self._earlier is None:
            self.backbone.load_weights(network.backbone, self._weights)

    def of_fold(self, step: TrainingStep, fold: int, rows: np.ndarray) -> tuple[Weights | None, Encoder]:
        """The fold's own weights, if it has any, and the metadata encoder that goes with them."""
        if (folder := self._earlier) is None:
            return None, Encoder.fit(self._examples.metadata.iloc[rows], self._examples.metadata_sizes)
        earlier = on_leader(lambda: folder.folds(folder.manifest())[fold])
        return step.weights_from(on_leader(earlier.weights), earlier.path), on_leader(earlier.result).encoder


def _as_format_1(config: Config) -> str:
    """The text whose digest released runs hold, without what a config has gained since."""
    later = (
        *("aux_targets", "case_pool", "interpolation", "digest", "pool", "drop_path", "backbone_lr"),
        *("layer_decay", "freeze_epochs", "micro_batch_size", "remat"),
    )
    settings = json.loads(
        config.to_json(), object_hook=lambda one: {k: one[k] for k in one if k not in later}
    )
    return json.dumps({**settings, "version": 1}, indent=1)
