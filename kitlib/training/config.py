"""Every setting of a run."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kitlib._errors import KitError, check_choice
from kitlib.runtime.hardware import Hardware
from kitlib.scoring.ensemble import ENSEMBLES
from kitlib.scoring.metrics import METRICS
from kitlib.training.augment.options import Augment
from kitlib.training.backbones.catalog import BACKBONES, HUB, check_size, check_weights
from kitlib.training.presets import PRESETS
from kitlib.training.settings import Settings, checked_number, restore_function

_VERSION = 1
_CHOICES: dict[str, Sequence[str]] = {
    "backbone": BACKBONES,
    "precision": ("auto", "float32", "bfloat16"),
    "optimizer": ("adam", "adamw", "sgd"),
    "schedule": ("cosine", "reference", "plateau", "constant"),
    "monitor": ("val_score", "val_loss"),
    "loss": ("cross_entropy", "focal"),
    "resample": ("down", "up"),
    "tta_views": ("flips", "augment"),
    "metric": METRICS,
    "ensemble": ENSEMBLES,
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Config(Settings):
    """A recipe, checked when it is made. docs/settings.md describes each setting.

    `batch_size` is per replica. `learning_rate` is the literal peak; None means 1.25e-6 × the global batch.

    >>> config = Config(backbone="efficientnet_b4", size=384).replace(epochs=15)
    >>> Config.from_json(config.to_json())
    Config(backbone='efficientnet_b4', size=384, epochs=15)
    """

    backbone: str | Callable[..., Any] = "efficientnet_b0"
    weights: Any = "auto"
    size: int = 256
    crop_from: int | None = None
    dropout: float = 0.0
    metadata: Sequence[str] = ()
    train_target: str | None = None
    positive_class: str | None = None

    batch_size: int = 32
    epochs: int = 12
    epoch_size: int | None = None
    seed: int = 42
    precision: str = "auto"

    optimizer: str = "adam"
    learning_rate: float | None = None
    weight_decay: float | None = None
    momentum: float = 0.9
    clip_norm: float | None = None
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None
    ema: float | None = None

    schedule: str = "cosine"
    warmup_epochs: float | None = None
    plateau_factor: float = 0.5
    plateau_patience: int = 2
    validate_every: int = 1
    monitor: str = "val_score"
    early_stopping: int | None = None
    best_epoch: bool = False

    loss: str | Callable[..., Any] = "cross_entropy"
    label_smoothing: float = 0.0
    focal_gamma: float = 2.0
    class_weights: str | Mapping[Any, float] | None = None
    positive_share: float | None = None
    resample: str = "down"
    augment: str | Augment | Callable[..., Any] = "reference"

    tta: int = 1
    tta_views: str = "flips"
    metric: str = "auc"
    ensemble: str = "mean"

    def __post_init__(self) -> None:
        self._normalise()
        for name, choices in _CHOICES.items():
            if not (name in ("backbone", "loss") and callable(getattr(self, name))):
                check_choice(name, getattr(self, name), choices)
        self._check_numbers("batch_size epochs validate_every plateau_patience tta", "[1, inf)", whole=True)
        self._check_numbers("epoch_size crop_from early_stopping", "[1, inf)", whole=True, optional=True)
        self._check_numbers("size", "[1, inf)", whole=True)
        self._check_numbers("seed", f"[0, {2**31})", whole=True)
        self._check_numbers("learning_rate clip_norm", "(0, inf)", optional=True)
        self._check_numbers("weight_decay warmup_epochs", "[0, inf)", optional=True)
        self._check_numbers("clip_weight_min clip_weight_max", "(-inf, inf)", optional=True)
        self._check_numbers("dropout momentum label_smoothing", "[0, 1)")
        self._check_numbers("ema positive_share", "(0, 1)", optional=True)
        self._check_numbers("plateau_factor", "(0, 1)")
        self._check_numbers("focal_gamma", "[0, inf)")
        self._check_switches("best_epoch")
        if isinstance(self.backbone, str):
            check_size(self.backbone, self.size)
            check_weights(self.backbone, self.weights)
        self._check_contradictions()

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Config":
        """The "reference" notebook's recipe, or the 2020 "winner"'s, with any settings changed."""
        check_choice("preset", name, PRESETS)
        return cls(**{**PRESETS[name], **changes})

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **self.to_dict()}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> "Config":
        try:
            settings = dict(json.loads(text))
        except (TypeError, ValueError) as error:
            raise KitError(f"This is not the text that Config.to_json() gives: {error}") from error
        if (version := settings.pop("version", _VERSION)) != _VERSION:
            raise KitError(
                f"This config has format {version}, and this kitlib reads {_VERSION}. Use a newer one."
            )
        return cls(**settings)

    @property
    def _augment(self) -> Augment:
        if isinstance(self.augment, Augment):
            return self.augment
        return Augment(function=self.augment) if callable(self.augment) else Augment.named(self.augment)

    @property
    def _source_size(self) -> int:
        return self.crop_from or self.size

    def _precision_on(self, hardware: Hardware) -> str:
        return hardware.precision if self.precision == "auto" else self.precision

    def _normalise(self) -> None:
        for name in ("backbone", "loss", "augment"):
            self._set(name, restore_function(getattr(self, name)))
        if isinstance(self.augment, Mapping):
            self._set("augment", Augment(**self.augment))
        weights = getattr(self.weights, "path", self.weights)  # An earlier Run.
        if not isinstance(weights, str | os.PathLike | None):
            raise KitError(f"weights={weights!r} is not valid. Give a name, a path, an earlier Run or None.")
        self._set("weights", os.path.abspath(weights) if isinstance(weights, os.PathLike) else weights)
        columns = [self.metadata] if isinstance(self.metadata, str) else self.metadata
        if not isinstance(columns, list | tuple) or not all(isinstance(name, str) for name in columns):
            raise KitError(f"metadata={self.metadata!r} is not valid. Give a list of column names.")
        self._set("metadata", tuple(dict.fromkeys(columns)))
        if self.positive_class is not None:
            self._set("positive_class", str(self.positive_class))
        if isinstance(self.class_weights, Mapping):
            weighted = self.class_weights.items()
            self._set(
                "class_weights", {str(k): checked_number("class_weights", w, "[0, inf)") for k, w in weighted}
            )
        elif self.class_weights not in (None, "balanced"):
            raise KitError(
                f"class_weights={self.class_weights!r} is not valid. "
                'Choose from: None, "balanced", or a dict such as {0: 1, 1: 5}.'
            )

    def _check_contradictions(self) -> None:
        low, high = self.clip_weight_min, self.clip_weight_max
        plain = self._augment.replace(mixup=0, cutmix=0, function=None) == Augment() and not self.crop_from
        watches = self.schedule == "plateau" or self.early_stopping or self.best_epoch
        published = str(self.weights).startswith(HUB) or self.weights in ("imagenet", "noisy-student")
        contradictions = {
            f"clip_weight_min={low} must be below clip_weight_max={high}.": (
                low is not None and high is not None and low >= high
            ),
            f"crop_from={self.crop_from} must be larger than size={self.size}, or None.": (
                self.crop_from is not None and self.crop_from <= self.size
            ),
            "train_target and positive_class go together: the column to learn, and its class to score.": (
                (self.train_target is None) != (self.positive_class is None)
            ),
            f"{self.train_target!r} is the training target, so it cannot be metadata too.": (
                self.train_target in self.metadata
            ),
            'weight_decay needs optimizer="adamw" or "sgd".': self.optimizer == "adam" and self.weight_decay,
            'momentum needs optimizer="sgd".': self.optimizer != "sgd" and self.momentum != Config.momentum,
            'focal_gamma needs loss="focal".': self.loss != "focal"
            and self.focal_gamma != Config.focal_gamma,
            'plateau_factor and plateau_patience need schedule="plateau".': (
                self.schedule != "plateau"
                and (self.plateau_factor, self.plateau_patience)
                != (Config.plateau_factor, Config.plateau_patience)
            ),
            'monitor needs schedule="plateau", early_stopping or best_epoch.': (
                self.monitor != Config.monitor and not watches
            ),
            "resample needs positive_share.": self.positive_share is None
            and self.resample != Config.resample,
            f"warmup_epochs={self.warmup_epochs} must be below epochs={self.epochs}.": (
                (self.warmup_epochs or 0) >= self.epochs
            ),
            f'An image has only 8 flips. Use tta=8 or less, or tta_views="augment" for tta={self.tta}.': (
                self.tta_views == "flips" and self.tta > 8
            ),
            'tta_views="augment" draws its views from `augment`, which changes nothing. Use "flips".': (
                self.tta_views == "augment" and self.tta > 1 and plain
            ),
            'Your backbone function loads its own weights. Use weights="auto", None or an earlier run.': (
                callable(self.backbone) and published
            ),
        }
        for message, found in contradictions.items():
            if found:
                raise KitError(message)


def check_config(config: object) -> None:
    if not isinstance(config, Config):
        raise KitError(
            f"`config` must be a kit.Config(...), but is a {type(config).__name__}. "
            "Check the arguments' order."
        )
