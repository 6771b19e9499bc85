"""The weights that each fold starts from."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import file_checksum
from kitlib.config.blueprint import Blueprint
from kitlib.config.catalog import HUB, NAMED_WEIGHTS, TIMM, is_translated
from kitlib.config.config import Config
from kitlib.engine.step import TrainingStep, Weights
from kitlib.hardware.hosts import on_leader
from kitlib.inputs.ancestry import ALL_ROWS, Ancestry
from kitlib.inputs.examples import Examples, fold_name
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.targets import Scale
from kitlib.members import saving
from kitlib.models.backbones import backbone_of
from kitlib.models.own_layers import OwnLayers
from kitlib.models.weights.finding import HUB_CONFIG, from_disk
from kitlib.store import released
from kitlib.store.fold import FoldFolder
from kitlib.store.folder import RunFolder
from kitlib.store.probe_heads import ProbeHeads

if TYPE_CHECKING:
    import keras

_ROLE = "The starting weights come from"


class StartingWeights:
    """Pretrained weights, the user's backbone's own, or the same fold of an earlier run or of a probe."""

    def __init__(self, config: Config, examples: Examples) -> None:
        self._config = config
        self._examples = examples
        self._loaded = False
        is_named = config.weights in (None, *NAMED_WEIGHTS) or config.weights.startswith(HUB)
        self._path = None if is_named else local_path("weights", config.weights)
        self.earlier = on_leader(lambda: _run_in(self._path) if self._path else None)
        self._own_layers = OwnLayers(config, examples.task.outputs)
        built_as = on_leader(lambda: self.earlier.manifest().architecture if self.earlier else None)
        self._probe = ProbeHeads.of(self._path) if self._path and not self.earlier else None
        if self._probe:
            self._probe.check(config, examples)
            config = config.replace(weights=self._probe.blueprint.config.weights)
        elif self.earlier:
            config = config.replace(weights=None)
        self.backbone = backbone_of(config, earlier=built_as)

    def blueprint(self, config: Config) -> Blueprint:
        """Of the model that these weights are for."""
        return self._examples.blueprint(config, self.backbone.architecture, **self._own_layers.architectures)

    @cached_property
    def ancestry(self) -> Ancestry | None:
        """Of the run or the probe that it starts from."""
        if self.earlier:
            return self.earlier.recipe().ancestry(self.earlier.home.name, self.earlier.table())
        return self._probe.ancestry if self._probe else None

    def checksums(self) -> tuple[dict[str, str], str | None]:
        """The manifest's `start` and `weights_digest`.

        Local weights count by their content, so a run knows them under another path.
        """
        start: dict[str, str] = {}
        backbone = str(self._config.backbone)
        for number, teacher in self._examples.teachers.items():
            for part, checksum in teacher.checksums.items():
                start[f"the teacher of external[{number - 1}]: {part}"] = checksum
        folder = Path(re.sub(r"^\w+:(local-dir:)?", "", backbone)).expanduser()
        if is_translated(backbone) and folder.is_dir():
            start["backbone"] = _checksum([*folder.glob("*.safetensors"), *folder.glob("*config.json")])
        if self.earlier:
            manifest = self.earlier.manifest()
            for fold, stored in self.earlier.folds(manifest).items():
                if stored.trained:
                    start[fold_name(fold)] = str(stored.result().checksum)
            return start | {"weights": manifest.stamps[0]}, released.weights_digest(manifest.config)
        if self._probe:
            return start | {"weights": self._probe.checksum}, None
        if self._path is None:
            return start, None
        with suppress(KitError):  # Loading them says why they are not found.
            file = from_disk(str(self._path), backbone.removeprefix(TIMM).partition(".")[0], "")
            scaling = file.parent.glob(HUB_CONFIG) if file.suffix == ".safetensors" else ()
            start["weights"] = _checksum([file, *scaling])
        return start, released.weights_digest(self._path)

    def check(self, folds: list[int]) -> None:
        """Refuse an earlier run or probe that these folds cannot start from."""
        if self.ancestry is None:
            return
        examples = self._examples
        name = f"{_ROLE} '{self.ancestry.name}', which has"
        self.ancestry.check_folds(examples.ancestry, folds, _ROLE)
        if self._probe:
            self.ancestry.check_target(examples.ancestry, _ROLE)
            missing = [fold for fold in folds if fold not in (*self._probe.folds, ALL_ROWS)]
        else:
            missing = [fold for fold in folds if not self._model_for(fold)]
        if missing:
            raise KitError(f"{name} no finished model for fold {some(missing)}. Finish it first.")
        if self.earlier:
            earlier = self.earlier.manifest()
            parts = ("task", "metadata_sizes", "slots")
            if any(getattr(earlier, part) != getattr(examples, part) for part in parts):
                raise KitError(
                    f"{name} other classes or metadata, or other slots. Use the same, or other weights."
                )

    def of_fold(self, step: TrainingStep, fold: int, rows: np.ndarray) -> tuple[Weights | None, Encoder]:
        """The fold's own weights, if it has any, and the metadata encoder that goes with them."""
        if earlier := on_leader(lambda: self._model_for(fold)):
            weights = step.weights_from(on_leader(earlier.weights), earlier.path)
            return weights, on_leader(earlier.result).encoder
        if not self._loaded:
            self._load_backbone(step.network.backbone)
            self._own_layers.load_weights(step.network.logits)
            self._loaded = True
        if self._probe:
            examples = self._examples
            layer = step.network.logits.get_layer("logits")
            labels = examples.labels_for(fold)[0][examples.index.examples(rows)]
            scale = Scale.fit(labels) if examples.task.scaled else Scale()
            layer.set_weights(self._probe.head(fold, tuple(layer.kernel.shape), scale))
        return None, Encoder.fit(self._examples.metadata.iloc[rows], self._examples.metadata_sizes)

    def _load_backbone(self, model: "keras.Model") -> None:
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


def _run_in(folder: Path) -> RunFolder | None:
    """That of a run's own folder, or of one that `run.save` wrote."""
    if RunFolder(folder).exists:
        return RunFolder(folder)
    kind = saving.kind_in(folder)
    if kind not in (None, "run", "probe"):
        raise KitError(
            f"`weights` is a {kind}, which has no one network to start from. Give a run or a probe."
        )
    return RunFolder(folder / saving.read(folder, lambda saved: saved["folder"])) if kind == "run" else None


def _checksum(files: list[Path]) -> str:
    return "+".join(sorted(map(file_checksum, files)))
