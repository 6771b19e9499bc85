"""Every setting of a run."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kitlib._arguments import check_choice, check_type, real_number, whole_number
from kitlib._errors import KitError
from kitlib._files import check_version
from kitlib._functions import argument_count
from kitlib.config.augment import Augment
from kitlib.config.catalog import (
    HUB,
    TOKEN_POOLS,
    as_shape,
    check_size,
    check_weights,
    family,
    is_translated,
    no_class_token,
)
from kitlib.config.settings import Settings, restore_function
from kitlib.data.images.decoding import image_size
from kitlib.hardware.devices import Hardware
from kitlib.scoring.ensemble import ENSEMBLES
from kitlib.tasks.kinds import LOSSES
from kitlib.tasks.metrics import Metric, as_metric

_VERSION = 3
_FUNCTIONS = ("backbone", "optimizer", "schedule", "loss", "augment", "head")
MOST_EPOCHS = 100_000
_MOST = {"batch_size": 65_536, "epochs": MOST_EPOCHS, "epoch_size": 50_000_000, "tta": 1000}
_MOST |= {"micro_batch_size": _MOST["batch_size"], "images_per_case": 10_000}
_WAITS = ("validate_every", "plateau_patience", "early_stopping")
_MOST |= dict.fromkeys(_WAITS, _MOST["epochs"])
Size = int | tuple[int, int]
# docs/settings.md says where each departs from its original.
PRESETS: dict[str, dict[str, Any]] = {
    # Chris Deotte's "Triple Stratified KFold with TFRecords".
    "reference": {
        "backbone": "efficientnet_b6",
        "weights": "imagenet",
        "size": 384,
        "batch_size": 32,
        "epochs": 12,
        "schedule": "reference",
        "label_smoothing": 0.05,
        "augment": "reference",
        "tta": 11,
        "tta_views": "augment",
    },
    # One member of the ensemble that won SIIM-ISIC 2020 (Ha, Liu and Liu).
    "winner": {
        "backbone": "efficientnet_b3",
        "weights": "noisy-student",
        "size": 512,
        "dropout": 0.5,
        "metadata": ("sex", "age_approx", "anatom_site_general_challenge"),
        "train_target": "diagnosis",
        "positive_class": "melanoma",
        "batch_size": 16,
        "epochs": 15,
        "schedule": "cosine",
        "warmup_epochs": 1,
        "augment": "winner",
        "tta": 8,
        "ensemble": "rank",
    },
    # The EVA02 image model of the solution that won ISIC 2024 (ilyanovo/isic-2024).
    "winner_2024": {
        "backbone": "timm:eva02_small_patch14_336.mim_in22k_ft_in1k",
        "size": 336,
        "batch_size": 8,
        "epochs": 100,
        "learning_rate": 1e-4,
        "warmup_epochs": 0,
        "validate_every": 5,
        "positive_share": 0.5,
        "augment": "winner",
        "metric": "pauc",
    },
}
_CHOICES: dict[str, Sequence[str | None]] = {
    "pool": (None, "avg", "max", "gem", "none", *TOKEN_POOLS),
    "fuse": (None, "concat", "mean", "max", "attention"),
    "precision": ("auto", "float32", "bfloat16"),
    "optimizer": ("adam", "adamw", "sgd"),
    "schedule": ("cosine", "reference", "plateau", "constant"),
    "monitor": ("val_score", "val_loss"),
    "loss": LOSSES,
    "resample": ("down", "up"),
    "tta_views": ("flips", "augment"),
    "ensemble": ENSEMBLES,
    "case_pool": ("mean", "max"),
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Config(Settings):
    """A recipe: every setting of a run. It is frozen, and checked when it is made.

    Model:
        backbone: A built-in network's name, such as "efficientnet_b4"; "timm:<name>";
            "transformers:<repo or folder>"; or your own function, which gives a Keras model or a PyTorch
            module.
        weights: "auto" is ImageNet, those that timm or transformers has under the name, or none for "tiny".
            Also "imagenet", "noisy-student", "hf:<owner>/<repo>", a path, an earlier run, or None. With a
            linear probe, each fold's head starts from the same fold's.
        size: The side of the model's input in pixels, or (height, width). Records of another size are
            resized.
        crop_from: Decode at this larger size, and crop `size` from it: at random in training, and at the
            centre in prediction.
        pool: How the last feature map becomes features: "avg", "max" or "gem". None is the backbone's own.
            "none" hands the map to your `head`, as (batch, height, width, channels). "token_and_mean" joins
            a transformer's class token with the mean of its patches, and "token_and_layers" adds that mean
            after a quarter, a half and three quarters of its blocks.
        head: Your own function from the number of outputs to a Keras layer, which turns features into logits.
            If its `call` has a `labels` parameter, it gets them in training, and otherwise None.
        fuse: How the model takes all images of a case at once. "concat" joins their features slot by slot;
            "mean", "max" and "attention" pool a bag of any size. None trains image by image.
        images_per_case: How many of a bag's images a training example holds, drawn anew each epoch. None is
            the largest case's. Prediction uses them all.
        drop_path: Stochastic depth: the share of images for which the last residual block is left out.
            Earlier blocks have less. None is the backbone's own.
        dropout: Dropout before the output layer.
        metadata: Table columns to feed beside the image.
        train_target, positive_class: Learn this column's classes, and score the probability of one of them
            against the table's binary target.
        precision: "auto" is "bfloat16" on a TPU, and else "float32". Weights and the output layer are always
            float32.

    Length and batch:
        batch_size: Images per replica, or with `fuse` cases. The global batch is this times REPLICAS.
        micro_batch_size: Images per replica in one pass. The passes' gradients add up to one update of
            `batch_size`, which this must divide. Batch norm sees one pass at a time.
        remat: Recompute activations in the backward pass, which saves memory and costs time.
        shard: Spread the weights, optimizer and moving average over the devices, which saves memory.
        epochs: How many epochs each fold trains for. "auto" is as much as ends within `hours`, with every
            fold's predictions. The run stores the number, and a shorter `epoch_size` if it needed one.
        epoch_size: Examples in an epoch. None is one pass over the (resampled) rows.
        seed: For the first weights, the order, augmentation and dropout.

    Optimizer:
        optimizer: "adam", "adamw", "sgd", or a function that gives a Keras optimizer. Its rate is set by
            `learning_rate` and `schedule`.
        learning_rate: The literal peak. None is 1.25e-6 × the global batch.
        backbone_lr: The backbone's rate, as a factor of the head's. 0 freezes it.
        layer_decay: A further factor for each of the backbone's blocks, from the top down.
        freeze_epochs: Train the head alone for so many epochs. A frozen backbone runs in evaluation mode.
        freeze_blocks: The share of the backbone's blocks, from the bottom, that never trains. Their batch
            norm keeps its statistics.
        weight_decay: Decoupled decay of kernels and embedding tables. Norms, biases, tokens and position
            embeddings are spared. None is 0.01 for AdamW, and none for SGD.
        momentum: For SGD.
        clip_norm: The largest norm of all gradients together.
        clip_weight_min, clip_weight_max: Bounds on trainable kernels and embedding tables, applied after
            every update. Biases and norm layers stay free.
        ema: The decay of a moving average of the weights, which is then validated and kept. Early on, the
            decay is at most (1 + step) / (10 + step).

    Schedule and stopping:
        schedule: "cosine" is a linear warm-up and then a cosine to 0, set each step. "reference" goes from
            5e-6 to the peak, and then its distance to 1e-6 shrinks ×0.8, set each epoch. Also "plateau" and
            "constant", or your own function from the epoch (from 0, with a fraction) to the rate, which then
            stands in for `learning_rate`.
        warmup_epochs: None is 1 for cosine (at most a quarter of the run), 5 for reference, and otherwise 0.
        plateau_factor, plateau_patience: Multiply the rate by the factor after that many validations without
            progress.
        validate_every: Validate every so many epochs, and after the last.
        monitor: What counts as progress: "val_score" or "val_loss".
        early_stopping: End a fold after this many validations without progress.
        best_epoch: Keep the best epoch's weights, and not the last.

    Loss and sampling:
        loss: "cross_entropy" or "focal" for classes; "mse", "mae" or "huber" for numbers and grades, where
            the default stands for "mse". Or your own function of (labels, probabilities). Numbers reach a
            loss standardised.
        label_smoothing: The share of each label that is spread over all classes.
        focal_gamma: How strongly the focal loss discounts easy examples.
        class_weights: "balanced", or a dict from class to weight.
        positive_share: Resample each epoch so that this share of it is positive.
        resample: "down" draws new negatives each epoch, and "up" repeats the positives.
        augment: "none", "flips", "light", "reference", "winner", an `Augment`, your own function, or an
            albumentations `Compose`.
        aux_targets: Further heads, as a dict from a table column to the weight of its loss. Text and columns
            of two values are classes, and other numbers are regressed. Missing values are masked.

    Prediction and score:
        tta: Views to average in the out-of-fold and test predictions. Each epoch's validation uses one.
        tta_views: "flips" is the image and then up to 7 flips and transposes (3 flips, if it is not square).
            "augment" is random draws from `augment`, without mixing or your function.
        metric: "auc", "pauc", "accuracy", "macro_f1", "log_loss", "balanced_accuracy", "average_precision",
            "f1", "f2", "micro_f1", "pf1", "map@<k>", "kl", "qwk", "rmse", "mae", "r2", or a `Metric` of your
            own. For numbers and grades, the default stands for the task's own.
        ensemble: How the folds' test predictions combine: "mean", "rank" or "logit".
        case_pool: How the images of a case combine: "mean" or "max".

    >>> config = Config(backbone="efficientnet_b4", size=384).replace(epochs=15)
    >>> Config.from_json(config.to_json())
    Config(backbone='efficientnet_b4', size=384, epochs=15)
    """

    backbone: str | Callable[..., Any] = "efficientnet_b0"
    weights: Any = "auto"
    size: Size = 256
    crop_from: Size | None = None
    dropout: float = 0.0
    metadata: Sequence[str] = ()
    train_target: str | None = None
    positive_class: str | None = None

    batch_size: int = 32
    epochs: Any = 12
    epoch_size: int | None = None
    seed: int = 42
    precision: str = "auto"

    optimizer: str | Callable[[], Any] = "adam"
    learning_rate: float | None = None
    weight_decay: float | None = None
    momentum: float = 0.9
    clip_norm: float | None = None
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None
    ema: float | None = None

    schedule: str | Callable[[float], float] = "cosine"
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
    metric: str | Metric = "auc"
    ensemble: str = "mean"

    aux_targets: Mapping[str, float] | None = None
    case_pool: str = "mean"

    pool: str | None = None
    drop_path: float | None = None
    backbone_lr: float = 1.0
    layer_decay: float = 1.0
    freeze_epochs: int = 0
    micro_batch_size: int | None = None
    remat: bool = False

    fuse: str | None = None
    images_per_case: int | None = None
    head: Callable[[int], Any] | None = None
    freeze_blocks: float = 0.0
    shard: bool = False

    def __post_init__(self) -> None:
        self._normalise()
        if not callable(self.backbone):
            family(self.backbone)
        for name, choices in _CHOICES.items():
            if not (name in _FUNCTIONS and callable(getattr(self, name))):
                check_choice(name, getattr(self, name), choices)
        for name, most in _MOST.items():
            if not (name == "epochs" and isinstance(self.epochs, str) and self.epochs == "auto"):
                self._check_numbers(name, whole_number, 1, most)
        self._check_numbers("freeze_epochs", whole_number, 0)
        self._check_numbers("layer_decay", real_number, "(0, 1]")
        self._check_numbers("freeze_blocks", real_number, "[0, 1]")
        self._check_numbers("size crop_from", image_size)
        self._check_numbers("seed", whole_number, 0, 2**31 - 1)
        self._check_numbers("learning_rate clip_norm", real_number, "(0, inf)")
        self._check_numbers("weight_decay warmup_epochs focal_gamma backbone_lr", real_number, "[0, inf)")
        self._check_numbers("clip_weight_min clip_weight_max", real_number, "(-inf, inf)")
        self._check_numbers("dropout drop_path momentum label_smoothing", real_number, "[0, 1)")
        self._check_numbers("ema positive_share plateau_factor", real_number, "(0, 1)")
        as_metric(self.metric)
        self._check_switches("best_epoch remat shard")
        if isinstance(self.backbone, str):
            check_size(self.backbone, self.size)
            check_weights(self.backbone, self.weights)
            if self.pool in TOKEN_POOLS and not is_translated(self.backbone):
                raise no_class_token()
        self._check_contradictions()

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Config":
        """A well-known recipe.

        Args:
            name: "reference" is the reference notebook's, "winner" is that of 2020's winners, and
                "winner_2024" that of 2024's.
            changes: Settings to change in it.

        Returns:
            The Config.

        >>> Config.preset("reference", epochs=5).backbone
        'efficientnet_b6'
        """
        check_choice("preset", name, PRESETS)
        return cls(**{**PRESETS[name], **changes})

    def to_json(self) -> str:
        """This recipe as text, for `from_json`.

        Returns:
            JSON with every setting and the format's version. A function is stored as its name and a
            digest of what it does.

        >>> json.loads(Config(size=384).to_json())["size"]
        384
        """
        return json.dumps({"version": _VERSION, **self.to_dict()}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> "Config":
        """Read a stored recipe.

        Args:
            text: What `to_json` gave.

        Returns:
            The Config. To train with it, pass any function of your own again, with `replace`.

        >>> Config.from_json('{"epochs": 3}')
        Config(epochs=3)
        """
        try:
            settings = dict(json.loads(text))
        except (TypeError, ValueError) as error:
            raise KitError(f"This is not the text that Config.to_json() gives: {error}") from error
        check_version(settings.pop("version", _VERSION), _VERSION, "This config has")
        return cls(**with_waits_limited(settings))

    def _normalise(self) -> None:
        for name in _FUNCTIONS:
            self._set(name, restore_function(name, getattr(self, name)))
        if self.head is not None:
            argument_count("head", self.head)
        if isinstance(self.metric, Mapping):
            self._set("metric", Metric.from_dict(self.metric))
        if isinstance(self.augment, Mapping):
            self._set("augment", Augment(**self.augment))
        weights = getattr(self.weights, "folder", self.weights)  # An earlier Run.
        if not isinstance(weights, str | os.PathLike | None):
            raise KitError(f"weights={weights!r} is not valid. Give a name, a path, an earlier Run or None.")
        self._set("weights", os.path.abspath(weights) if isinstance(weights, os.PathLike) else weights)
        columns = [self.metadata] if isinstance(self.metadata, str) else self.metadata
        if not isinstance(columns, list | tuple) or not all(isinstance(name, str) for name in columns):
            raise KitError(f"metadata={self.metadata!r} is not valid. Give a list of column names.")
        self._set("metadata", tuple(dict.fromkeys(columns)))
        if self.aux_targets is not None:
            check_type("aux_targets", self.aux_targets, dict, "a dict", 'Give one such as {"dx": 0.3}.')
            self._set("aux_targets", self._weights_by_name("aux_targets", "(0, inf)") or None)
        if self.positive_class is not None:
            self._set("positive_class", str(self.positive_class))
        if isinstance(self.class_weights, Mapping):
            self._set("class_weights", self._weights_by_name("class_weights", "[0, inf)"))
        elif self.class_weights not in (None, "balanced"):
            raise KitError(
                f"class_weights={self.class_weights!r} is not valid. "
                'Choose from: None, "balanced", or a dict such as {0: 1, 1: 5}.'
            )

    def _weights_by_name(self, setting: str, interval: str) -> dict[str, float]:
        given = getattr(self, setting)
        return {str(name): real_number(setting, weight, interval) for name, weight in given.items()}

    def _check_contradictions(self) -> None:
        low, high = self.clip_weight_min, self.clip_weight_max
        of_views = augment_of(self).replace(mixup=0, cutmix=0, function=None, interpolation="nearest")
        shared, of_views = of_views.same_in_case, of_views.replace(same_in_case=False)
        spare, flips = np.subtract(source_shape(self), shape_of(self)), 8 if isinstance(self.size, int) else 4
        published = str(self.weights).startswith(HUB) or self.weights in ("imagenet", "noisy-student")
        epochs = MOST_EPOCHS if self.epochs == "auto" else self.epochs
        contradictions = {
            f"clip_weight_min={low} must be below clip_weight_max={high}.": (
                low is not None and high is not None and low >= high
            ),
            f"crop_from={self.crop_from} must be larger than size={self.size}, or None.": (
                self.crop_from is not None and (spare.min() < 0 or spare.max() == 0)
            ),
            "train_target and positive_class go together: the column to learn, and its class to score.": (
                (self.train_target is None) != (self.positive_class is None)
            ),
            f"{self.train_target!r} is the training target, so it cannot be metadata too.": (
                self.train_target in self.metadata
            ),
            'pool="none" leaves a feature map, which needs a `head` of your own.': (
                self.pool == "none" and self.head is None
            ),
            "same_in_case needs `fuse`: image by image, a case is not in one batch.": shared
            and not self.fuse,
            'weight_decay needs optimizer="adamw" or "sgd".': self.optimizer == "adam" and self.weight_decay,
            "Your `optimizer` function sets its own weight decay. Leave weight_decay as None.": (
                callable(self.optimizer) and self.weight_decay
            ),
            "Your `schedule` function gives every rate. Write the warm-up into it, and drop warmup_epochs.": (
                callable(self.schedule) and self.warmup_epochs
            ),
            "A column cannot be both metadata and one of aux_targets. Choose one use for it.": (
                set(self.metadata) & set(self.aux_targets or ())
            ),
            f"micro_batch_size={self.micro_batch_size} must divide batch_size={self.batch_size}.": (
                self.batch_size % (self.micro_batch_size or 1)
            ),
            f"freeze_epochs={self.freeze_epochs} must be below epochs={self.epochs}. To train the head "
            "alone, use backbone_lr=0.": self.freeze_epochs >= epochs,
            "backbone_lr=0 freezes the backbone throughout. Drop freeze_epochs, layer_decay and drop_path.": (
                self.backbone_lr == 0 and (self.freeze_epochs or self.layer_decay != 1 or self.drop_path)
            ),
            'drop_path does not reach "tiny" or a function of your own. Set it in your function.': (
                self.drop_path is not None and (callable(self.backbone) or self.backbone == "tiny")
            ),
            f"warmup_epochs={self.warmup_epochs} must be below epochs={self.epochs}.": (
                (self.warmup_epochs or 0) >= epochs
            ),
            f'This shape has only {flips} flips. Use tta={flips} or less, or tta_views="augment".': (
                self.tta_views == "flips" and self.tta > flips
            ),
            'tta_views="augment" draws its views from `augment`, which changes nothing. Use "flips".': (
                self.tta_views == "augment" and self.tta > 1 and of_views == Augment() and not self.crop_from
            ),
            'Your backbone function loads its own weights. Use weights="auto", None or an earlier run.': (
                callable(self.backbone) and published
            ),
        }
        for name, (need, met) in self._needs().items():
            contradictions[f"{name} needs {need}."] = not met and getattr(self, name) != getattr(Config, name)
        for message, found in contradictions.items():
            if found:
                raise KitError(message)

    def _needs(self) -> dict[str, tuple[str, object]]:
        """For each setting that has no effect without another: what it needs, and whether it has that."""
        plateau = 'schedule="plateau"', self.schedule == "plateau"
        return {
            "momentum": ('optimizer="sgd"', self.optimizer == "sgd"),
            "focal_gamma": ('loss="focal"', self.loss == "focal"),
            "plateau_factor": plateau,
            "plateau_patience": plateau,
            "monitor": ('schedule="plateau", early_stopping or best_epoch', is_steered(self)),
            "resample": ("positive_share", self.positive_share),
            "images_per_case": ('fuse="mean", "max" or "attention"', self.fuse not in (None, "concat")),
        }


def check_config(config: object, *, auto: bool = False) -> None:
    """`auto` says that the caller can do without a number of epochs."""
    checked = check_type("config", config, Config, "a kit.Config(...)", "Check the arguments' order.")
    if checked.epochs == "auto" and not auto:
        raise KitError('Only training works out epochs="auto". Give a number here, or use a run\'s .config.')


def with_waits_limited(stored: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 took any wait. One that is longer than the longest run means the same as that."""
    longer = [name for name in _WAITS if isinstance(stored.get(name), int) and stored[name] > _MOST[name]]
    return stored | {name: _MOST[name] for name in longer}


def augment_of(config: Config) -> Augment:
    if isinstance(config.augment, Augment):
        return config.augment
    return Augment(function=config.augment) if callable(config.augment) else Augment.named(config.augment)


def shape_of(config: Config) -> tuple[int, int]:
    """The height and the width of the model's input."""
    return as_shape(config.size)


def source_shape(config: Config) -> tuple[int, int]:
    """The same of the decoded image, before any crop."""
    return as_shape(config.crop_from or config.size)


def passes_of(config: Config) -> int:
    """How many micro-batches make one update."""
    return config.batch_size // (config.micro_batch_size or config.batch_size)


def is_steered(config: Config) -> bool:
    """Whether validation has a say in the weights."""
    return bool(config.schedule == "plateau" or config.early_stopping or config.best_epoch)


def precision_on(config: Config, hardware: Hardware) -> str:
    return hardware.precision if config.precision == "auto" else config.precision


def views_of(config: Config, tta: int | None) -> int:
    return config.tta if tta is None else config.replace(tta=tta).tta
