"""The weights that each fold starts from."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import file_checksum
from kitlib.config.catalog import HUB, NAMED_WEIGHTS, TIMM, is_translated
from kitlib.config.config import Config
from kitlib.engine.step import TrainingStep, Weights
from kitlib.hardware.hosts import on_leader
from kitlib.inputs.examples import ALL_ROWS, Examples, fold_name
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.targets import Scale
from kitlib.models.backbones import backbone_of
from kitlib.models.own_head import capture_head
from kitlib.models.weights.finding import HUB_CONFIG, from_disk
from kitlib.store import released
from kitlib.store.fold import Arrays, FoldFolder
from kitlib.store.folder import RunFolder
from kitlib.store.probe_heads import ProbeHeads
from kitlib.store.recipe import marks_in

_INHERITED = "inherited"  # In a fingerprint: the marks of rows that only its starting run knew.


class StartingWeights:
    """Pretrained weights, the user's backbone's own, or the same fold of an earlier run or of a probe."""

    def __init__(self, config: Config, examples: Examples) -> None:
        self._config, self._examples, self._loaded = config, examples, False
        named = config.weights in (None, *NAMED_WEIGHTS) or config.weights.startswith(HUB)
        self._path = None if named else local_path("weights", config.weights)
        is_run = on_leader(lambda: not named and RunFolder(config.weights).exists)
        self.earlier = RunFolder(config.weights) if is_run else None
        self.head, self._head_weights = capture_head(config, examples.task.outputs)
        built_as = on_leader(lambda: self.earlier.manifest().architecture if self.earlier else None)
        self._probe = None if self._path is None or is_run else ProbeHeads.of(self._path)
        if self._probe:
            self._probe.check(config, examples)
            config = config.replace(weights=self._probe.blueprint.config.weights)
        self.backbone = backbone_of(config.replace(weights=None) if is_run else config, earlier=built_as)

    def checksums(self) -> dict[str, Any]:
        """For the Manifest. Local weights count by their content, so a run knows them under another path."""
        start: dict[str, str] = {}
        backbone = str(self._config.backbone)
        for number, teacher in self._examples.teachers.items():
            start |= {
                f"the teacher of external[{number - 1}]: {k}": one for k, one in teacher.checksums.items()
            }
        folder = Path(re.sub(r"^\w+:(local-dir:)?", "", backbone)).expanduser()
        if is_translated(backbone) and folder.is_dir():
            start["backbone"] = _checksum([*folder.glob("*.safetensors"), *folder.glob("*config.json")])
        if self.earlier:
            manifest = self.earlier.manifest()
            trained = (one for one in self.earlier.folds(manifest).values() if one.trained)
            start |= {fold_name(one.fold): str(one.result().checksum) for one in trained}
            start["weights"] = manifest.stamps[0]
            return {"start": start, "weights_digest": released.weights_digest(manifest.config)}
        if self._probe:
            return {"start": start | {"weights": self._probe.checksum}, "weights_digest": None}
        if self._path:
            with suppress(KitError):  # Loading them says why they are not found.
                file = from_disk(str(self._path), backbone.removeprefix(TIMM).partition(".")[0], "")
                scaling = file.parent.glob(HUB_CONFIG) if file.suffix == ".safetensors" else ()
                start["weights"] = _checksum([file, *scaling])
        return {"start": start, "weights_digest": self._path and released.weights_digest(self._path)}

    def inherited(self, rows: Arrays) -> Arrays:
        """What to add to this run's fingerprint, so that a run which starts from it knows all it has seen."""
        if self.earlier is None:
            return {}
        before = self._earlier_marks()[0]
        return {_INHERITED: before[~np.isin(before[:, 0], marks_in(rows)[:, 0])]}

    def check(self, folds: list[int], rows: Arrays) -> None:
        """Refuse an earlier run whose models have trained on the rows that these folds score."""
        if self.earlier is None:
            return
        name, examples, earlier = f"The run in '{self.earlier.path}'", self._examples, self.earlier.manifest()
        (before, their_folds), now = self._earlier_marks(), marks_in(rows)
        for fold in folds:
            held_out, scored = (their_folds == fold) & (fold != ALL_ROWS), examples.validation_rows(fold)
            new = scored[~np.isin(now[scored, 0], before[held_out, 0])]
            if len(seen := examples.ids[new[np.isin(now[new], before[~held_out]).any(axis=1)]]):
                raise KitError(
                    f"{name} has other folds. Its models have seen the id, the group or the image of "
                    f"{len(seen):,} rows that fold {fold} would now score ({some(seen, 3)}). Use its table, "
                    "load_run(...).table, or other weights. If only the names coincide, rename these."
                )
        if missing := [fold for fold in folds if not self._model_for(fold)]:
            raise KitError(f"{name} has no finished model for fold {some(missing)}. Finish it first.")
        if any(
            getattr(earlier, one) != getattr(examples, one) for one in ("task", "metadata_sizes", "slots")
        ):
            raise KitError(
                f"{name} has other classes or metadata, or other slots. Use the same, or other weights."
            )

    def of_fold(self, step: TrainingStep, fold: int, rows: np.ndarray) -> tuple[Weights | None, Encoder]:
        """The fold's own weights, if it has any, and the metadata encoder that goes with them."""
        if earlier := on_leader(lambda: self._model_for(fold)):
            weights = step.weights_from(on_leader(earlier.weights), earlier.path)
            return weights, on_leader(earlier.result).encoder
        if not self._loaded:
            self._load_backbone(step.network.backbone)
            if self._head_weights:
                step.network.logits.get_layer("logits").set_weights(self._head_weights)
            self._loaded = True
        if self._probe:
            examples, layer = self._examples, step.network.logits.get_layer("logits")
            labels = examples.labels_for(fold)[0][examples.index.examples(rows)]
            scale = Scale.fit(labels) if examples.task.scaled else Scale()
            layer.set_weights(self._probe.head(fold, tuple(layer.kernel.shape), scale))
        return None, Encoder.fit(self._examples.metadata.iloc[rows], self._examples.metadata_sizes)

    def _load_backbone(self, model: Any) -> None:
        if self._probe is None:
            self.backbone.load_weights(model, self._config.weights)
        elif self._probe.blueprint.architecture != self.backbone.architecture:  # As at another size.
            self.backbone.load_weights(model, self._probe.blueprint.config.weights)
        else:
            with np.load(self._probe.frozen, allow_pickle=False) as arrays:
                model.set_weights(list(arrays.values()))

    def _model_for(self, fold: int) -> FoldFolder | None:
        """The earlier run's same fold, or its one model if it is a fit on all rows."""
        models = self.earlier.folds(self.earlier.manifest()) if self.earlier else {}
        model = models.get(fold) or models.get(ALL_ROWS)
        return model if model and model.trained else None

    def _earlier_marks(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each row that the earlier run or its own start knew, and the fold that held the row out."""
        assert self.earlier is not None
        rows = self.earlier.recipe().rows
        marks, own = marks_in(rows), rows["train/folds"]
        marks = np.vstack([marks, rows.get(_INHERITED, marks[:0])])
        return marks, np.pad(own, (0, len(marks) - len(own)), constant_values=ALL_ROWS)


def _checksum(files: list[Path]) -> str:
    return "+".join(sorted(map(file_checksum, files)))
