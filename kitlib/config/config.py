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
from kitlib.config.presets import PRESETS
from kitlib.config.settings import Settings, restore_function
from kitlib.data.images.decoding import image_size
from kitlib.hardware.devices import Hardware
from kitlib.scoring.ensemble import ENSEMBLES
from kitlib.tasks.kinds import LOSSES
from kitlib.tasks.metrics import Metric, as_metric

VERSION = 4
_FUNCTIONS = ("backbone", "optimizer", "schedule", "loss", "augment", "head", "fuse")
MOST_EPOCHS = 100_000
_MOST_BATCH_SIZE = 65_536
_WAITS = ("validate_every", "plateau_patience", "early_stopping")
# The settings that are whole numbers from 1 up, and the largest value of each.
_MOST = {
    "batch_size": _MOST_BATCH_SIZE,
    "epochs": MOST_EPOCHS,
    "epoch_size": 50_000_000,
    "tta": 1000,
    "micro_batch_size": _MOST_BATCH_SIZE,
    "images_per_case": 10_000,
    **dict.fromkeys(_WAITS, MOST_EPOCHS),
}
Size = int | tuple[int, int]
_CHOICES: dict[str, Sequence[str | None]] = {
    "pool": (None, "avg", "max", "gem", "none", *TOKEN_POOLS),
    "fuse": (None, "concat", "mean", "max", "attention"),
    "precision": ("auto", "float32", "bfloat16", "float16"),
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
        backbone: The network that turns an image into features. Give a built-in name such as
            "efficientnet_b4", "timm:<name>", "transformers:<repo or folder>", or your own function that
            returns a Keras model or a PyTorch module.
        weights: The weights that training starts from. "auto" gives a built-in network its ImageNet weights,
            and a network of timm or transformers those that are published under its name; "tiny" has none.
            You can also give "imagenet", "noisy-student", "hf:<owner>/<repo>", a path, an earlier run, or
            None for random weights. If you give a linear probe, each fold's head starts from the probe's head
            of the same fold.
        size: The size of the model's input in pixels, as one side or as (height, width). Records of another
            size are resized.
        crop_from: Images are decoded at this larger size, and a part of `size` is cropped from them. The crop
            is random in training, and at the centre in prediction.
        pool: How the backbone's last feature map becomes a vector of features: "avg", "max" or "gem"
            (a generalised mean). None uses the backbone's own way. "none" hands the whole map to your `head`,
            as (batch, height, width, channels). For a transformer, "token_and_mean" joins its class token
            with the mean of its patches, and "token_and_layers" also adds that mean as it is after a quarter,
            a half and three quarters of the blocks. "token_and_centre" adds to those the same four means
            with more weight on the middle of the picture.
        head: Your own function that takes the number of outputs and returns a Keras layer, which turns
            features into logits. If the layer's `call` has a `labels` parameter, it gets the labels in
            training, and None at other times.
        fuse: How the model takes all the images of a case at once. "concat" joins their features slot by
            slot. "mean", "max" and "attention" pool the features of any number of images. You can also give
            your own function that returns a Keras layer from (batch, images, features), with a `mask`, to
            (batch, features); images then come in the order of their slots. With None, the model trains on
            one image at a time.
        images_per_case: Where `fuse` pools, this is how many of a case's images one training example holds.
            They are drawn anew each epoch. None means as many as the largest case has. Prediction always
            uses all of them.
        drop_path: The rate of stochastic depth, which is the share of images for which the last residual
            block is left out. Earlier blocks are left out less often. None keeps the backbone's own rate.
        dropout: The rate of dropout before the output layer.
        metadata: The table's columns that the model gets as inputs beside the image.
        train_target: A column for the model to learn in place of the target, which is still what is scored.
            It holds corrected or softened labels of the target's own kind. Where the model has several
            outputs, you can give a list with a column for each.
        positive_class: With this, `train_target` holds finer classes of a binary target, and the probability
            of this one is what is scored.
        precision: The type of number that the model computes in: "float32", "bfloat16" or "float16". "auto"
            is the device's quickest: "bfloat16" on a TPU and on GPUs from compute capability 8, "float16" on
            those of 7 such as the T4, and "float32" elsewhere. The weights and the output layer are always
            float32.

    Length and batch:
        batch_size: The number of images that each replica takes in one update, or with `fuse` the number of
            cases. The global batch is this times REPLICAS.
        micro_batch_size: The number of images that each replica takes in one pass. The gradients of several
            passes add up to one update of `batch_size`, so this must divide `batch_size`. Batch norm sees one
            pass at a time.
        remat: Whether to compute activations again in the backward pass instead of keeping them. This saves
            memory and costs time. "auto" does so where the compiler says that the step would not fit.
        shard: Whether to spread the weights, the optimizer's state and the moving average over the devices,
            which saves memory on each.
        epochs: How many epochs each fold trains for. "auto" trains as much as can end within `hours`,
            counting every fold's predictions. The run stores the number that it chose, and a shorter
            `epoch_size` if it needed one.
        epoch_size: The number of examples in an epoch. None makes one pass over the rows, after any
            resampling.
        seed: The seed of the first weights, the order of the examples, augmentation and dropout.

    Optimizer:
        optimizer: Choose "adam", "adamw" or "sgd", or give a function that returns a Keras optimizer. In
            either case, `learning_rate` and `schedule` set its rate.
        learning_rate: The highest rate of the schedule. A number is used as it is, whatever the batch. None
            means 1.25e-6 × the global batch.
        backbone_lr: The backbone's learning rate is the head's times this factor. 0 freezes the backbone.
        layer_decay: Going down from the top of the backbone, the rate is multiplied by this factor once more
            for each block.
        freeze_epochs: For this many epochs at the start, only the head trains. While the backbone is frozen,
            it runs in evaluation mode.
        freeze_blocks: The share of the backbone's blocks that never trains, counted from the bottom. Batch
            norm in those blocks keeps its statistics.
        weight_decay: The strength of decoupled weight decay. It applies to kernels and embedding tables, and
            not to norm layers, biases, tokens or position embeddings. None means 0.01 for AdamW, and no decay
            for SGD.
        momentum: The momentum of SGD.
        clip_norm: If the norm of all gradients together is larger than this, they are scaled down to it.
        clip_weight_min, clip_weight_max: After every update, trainable kernels and embedding tables are
            clipped to these bounds. Biases and norm layers are not clipped.
        ema: The decay of a moving average of the weights. If it is set, the average is what gets validated
            and kept. Early in training, the decay is at most (1 + step) / (10 + step).

    Schedule and stopping:
        schedule: How the learning rate changes. "cosine" warms up linearly and then falls along a cosine to
            0, changing at every step. "reference" rises from 5e-6 to the peak, and then its distance to 1e-6
            shrinks by a factor of 0.8, changing once an epoch. "plateau" lowers the rate when progress stops,
            and "constant" keeps it. You can also give your own function, which takes the epoch (counted from
            0, with a fraction) and returns the rate. It then takes the place of `learning_rate`.
        warmup_epochs: The number of epochs over which the rate rises to its peak. None means 1 for "cosine"
            (but at most a quarter of the run), 5 for "reference", and 0 for the other schedules.
        plateau_factor, plateau_patience: The "plateau" schedule multiplies the rate by `plateau_factor` after
            `plateau_patience` validations without progress.
        validate_every: The number of epochs between validations. The last epoch is always validated.
        monitor: The value that must improve for a validation to count as progress: "val_score" or "val_loss".
        early_stopping: A fold ends after this many validations without progress.
        best_epoch: Whether to keep the weights of the best epoch instead of those of the last.

    Loss and sampling:
        loss: For classes, choose "cross_entropy" or "focal". For numbers and grades, choose "mse", "mae" or
            "huber"; there the default stands for "mse". You can also give your own function of (labels,
            probabilities). Numbers are standardised before they reach any loss.
        label_smoothing: The share of each label that is spread over all classes.
        focal_gamma: How strongly the focal loss discounts easy examples.
        class_weights: How much each class weighs in the loss. Give a dict from class to weight, or "balanced"
            to make all classes weigh the same in total.
        positive_share: Each epoch is resampled so that this share of its examples is positive.
        resample: How `positive_share` is reached. "down" draws new negatives each epoch, and "up" repeats the
            positives.
        augment: How training images are changed at random. Choose "none", "flips", "light", "reference" or
            "winner", or give an `Augment`, your own function or an albumentations `Compose`.
        aux_targets: Further columns for the model to learn, each with a head of its own. Give a dict from a
            column's name to the weight of its loss. A column of text, or with only two values, is learnt as
            classes, and any other as a number. Missing values are left out of the loss.
        mask_loss: The weight of an auxiliary loss that teaches the backbone's last feature map where the
            object is. It needs records that were written with `masks`, and rows without one are left out of
            it. Prediction needs no masks.

    Prediction and score:
        tta: The number of views of each image that are averaged in the out-of-fold and test predictions
            (test-time augmentation). The validation during training uses a single view.
        tta_views: Which views `tta` takes. "flips" takes the image itself and then up to 7 flips and
            transposes, or up to 3 flips if it is not square. "augment" takes random draws from `augment`,
            without its mixing and without your own function.
        metric: How predictions are scored. Choose "auc", "pauc", "accuracy", "macro_f1", "log_loss",
            "balanced_accuracy", "average_precision", "f1", "f2", "micro_f1", "pf1", "map@<k>", "kl", "qwk",
            "mcc", "rmse", "rmsle", "mae", "r2" or "spearman", or give a `Metric` of your own. The default
            stands for "rmse" where the target is a number, and for "qwk" where it is a grade.
        ensemble: How the folds' test predictions are combined into one: "mean", "rank" or "logit".
        case_pool: How the predictions for a case's images are combined into one: "mean" or "max".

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
    train_target: str | Sequence[str] | None = None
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
    remat: bool | str = "auto"

    fuse: str | Callable[[], Any] | None = None
    images_per_case: int | None = None
    head: Callable[[int], Any] | None = None
    freeze_blocks: float = 0.0
    shard: bool = False

    mask_loss: float = 0.0

    def __post_init__(self) -> None:
        self._normalise()
        if not callable(self.backbone):
            family(self.backbone)
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            is_users_own = name in _FUNCTIONS and callable(value)
            if not is_users_own:
                check_choice(name, value, choices)
        epochs_are_auto = isinstance(self.epochs, str) and self.epochs == "auto"
        for name, most in _MOST.items():
            if name != "epochs" or not epochs_are_auto:
                self._check_numbers(name, whole_number, 1, most)
        self._check_numbers("freeze_epochs", whole_number, 0)
        self._check_numbers("layer_decay", real_number, "(0, 1]")
        self._check_numbers("freeze_blocks", real_number, "[0, 1]")
        self._check_numbers("size crop_from", image_size)
        self._check_numbers("seed", whole_number, 0, 2**31 - 1)
        self._check_numbers("learning_rate clip_norm", real_number, "(0, inf)")
        self._check_numbers("weight_decay warmup_epochs focal_gamma backbone_lr", real_number, "[0, inf)")
        self._check_numbers("mask_loss", real_number, "[0, inf)")
        self._check_numbers("clip_weight_min clip_weight_max", real_number, "(-inf, inf)")
        self._check_numbers("dropout drop_path momentum label_smoothing", real_number, "[0, 1)")
        self._check_numbers("ema positive_share plateau_factor", real_number, "(0, 1)")
        as_metric(self.metric)
        self._check_switches("best_epoch shard")
        if not (isinstance(self.remat, bool | str) and self.remat in ("auto", True, False)):
            raise KitError(f"remat={self.remat!r} is not valid. Choose from: 'auto', True, False.")
        if isinstance(self.backbone, str):
            check_size(self.backbone, self.size)
            check_weights(self.backbone, self.weights)
            if self.pool in TOKEN_POOLS and not is_translated(self.backbone):
                raise no_class_token()
        self._check_contradictions()
        self._check_unused()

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
        return json.dumps({"version": VERSION, **self.to_dict()}, indent=1)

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
        return stored_config(settings, settings.pop("version", VERSION))

    def _normalise(self) -> None:
        """Bring the settings that can be given in several forms into one."""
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
        if isinstance(self.train_target, list):
            self._set("train_target", tuple(self.train_target))
        if self.train_target == () or not all(isinstance(name, str) for name in train_columns(self)):
            raise KitError(
                f"train_target={self.train_target!r} is not valid. Give a column's name, or a list."
            )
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
        """Refuse settings that are each valid, but that cannot hold together."""
        augment = augment_of(self)
        epochs = MOST_EPOCHS if self.epochs == "auto" else self.epochs

        low = self.clip_weight_min
        high = self.clip_weight_max
        if low is not None and high is not None and low >= high:
            raise KitError(f"clip_weight_min={low} must be below clip_weight_max={high}.")
        margins = np.subtract(source_shape(self), shape_of(self))
        if self.crop_from is not None and (margins.min() < 0 or margins.max() == 0):
            raise KitError(f"crop_from={self.crop_from} must be larger than size={self.size}, or None.")
        if self.positive_class is not None and not isinstance(self.train_target, str):
            raise KitError("positive_class needs train_target: the one column that holds that class.")
        for name in set(train_columns(self)) & set(self.metadata):
            raise KitError(f"{name!r} is the training target, so it cannot be metadata too.")
        if self.pool == "none" and self.head is None:
            raise KitError('pool="none" leaves a feature map, which needs a `head` of your own.')
        if augment.same_in_case and not self.fuse:
            raise KitError("same_in_case needs `fuse`: image by image, a case is not in one batch.")

        if self.optimizer == "adam" and self.weight_decay:
            raise KitError('weight_decay needs optimizer="adamw" or "sgd".')
        if callable(self.optimizer) and self.weight_decay:
            raise KitError("Your `optimizer` function sets its own weight decay. Leave weight_decay as None.")
        if callable(self.schedule) and self.warmup_epochs:
            raise KitError(
                "Your `schedule` function gives every rate. Write the warm-up into it, and drop "
                "warmup_epochs."
            )
        if set(self.metadata) & set(self.aux_targets or ()):
            raise KitError("A column cannot be both metadata and one of aux_targets. Choose one use for it.")
        if self.micro_batch_size and self.batch_size % self.micro_batch_size != 0:
            raise KitError(
                f"micro_batch_size={self.micro_batch_size} must divide batch_size={self.batch_size}."
            )

        if self.freeze_epochs >= epochs:
            raise KitError(
                f"freeze_epochs={self.freeze_epochs} must be below epochs={self.epochs}. To train the head "
                "alone, use backbone_lr=0."
            )
        if self.backbone_lr == 0 and (self.freeze_epochs or self.layer_decay != 1 or self.drop_path):
            raise KitError(
                "backbone_lr=0 freezes the backbone throughout. Drop freeze_epochs, layer_decay and "
                "drop_path."
            )
        if self.drop_path is not None and (callable(self.backbone) or self.backbone == "tiny"):
            raise KitError(
                'drop_path does not reach "tiny" or a function of your own. Set it in your function.'
            )
        if (self.warmup_epochs or 0) >= epochs:
            raise KitError(f"warmup_epochs={self.warmup_epochs} must be below epochs={self.epochs}.")

        self._check_views(augment)
        published = str(self.weights).startswith(HUB) or self.weights in ("imagenet", "noisy-student")
        if callable(self.backbone) and published:
            raise KitError(
                'Your backbone function loads its own weights. Use weights="auto", None or an earlier run.'
            )

    def _check_views(self, augment: Augment) -> None:
        """Refuse a `tta` that asks for more different views than there are."""
        flips = 8 if isinstance(self.size, int) else 4
        if self.tta_views == "flips" and self.tta > flips:
            raise KitError(
                f'This shape has only {flips} flips. Use tta={flips} or less, or tta_views="augment".'
            )
        # These settings make no new view of an image.
        of_views = augment.replace(
            mixup=0, cutmix=0, function=None, interpolation="nearest", same_in_case=False
        )
        if self.tta_views == "augment" and self.tta > 1 and of_views == Augment() and not self.crop_from:
            raise KitError(
                'tta_views="augment" draws its views from `augment`, which changes nothing. Use "flips".'
            )

    def _check_unused(self) -> None:
        """Refuse a setting that was changed from its default, but that would have no effect."""
        for name, (need, met) in self._needs().items():
            if not met and getattr(self, name) != getattr(Config, name):
                raise KitError(f"{name} needs {need}.")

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
            "images_per_case": (
                'fuse="mean", "max" or "attention", or a layer of your own',
                self.fuse not in (None, "concat"),
            ),
        }


def check_config(config: object, *, auto: bool = False) -> None:
    """`auto` says that the caller can do without a number of epochs."""
    checked = check_type("config", config, Config, "a kit.Config(...)", "Check the arguments' order.")
    if checked.epochs == "auto" and not auto:
        raise KitError('Only training works out epochs="auto". Give a number here, or use a run\'s .config.')


def stored_config(settings: dict[str, Any], version: Any) -> Config:
    """From the settings as that version of the format stored them."""
    check_version(version, VERSION, "This config has")
    if version < 4 and settings.get("remat") is False:  # It was the default, and it changes no result.
        settings = settings | {"remat": "auto"}
    return Config(**with_waits_limited(settings))


def with_waits_limited(stored: dict[str, Any]) -> dict[str, Any]:
    """Stored settings, with each wait cut to the length of the longest run.

    Formats 1 and 2 took any number for a wait. A longer one has the same effect, but would now be refused.
    """
    longer = [name for name in _WAITS if isinstance(stored.get(name), int) and stored[name] > _MOST[name]]
    return stored | {name: _MOST[name] for name in longer}


def augment_of(config: Config) -> Augment:
    if isinstance(config.augment, Augment):
        return config.augment
    if callable(config.augment):
        return Augment(function=config.augment)
    return Augment.named(config.augment)


def train_columns(config: Config) -> list[str]:
    """The columns that `train_target` names."""
    given = config.train_target
    if given is None:
        return []
    return list(given) if isinstance(given, tuple) else [given]  # type: ignore[list-item]


def corrected_columns(config: Config) -> list[str]:
    """Those of them that hold labels of the target's own kind."""
    return train_columns(config) if config.positive_class is None else []


def shape_of(config: Config) -> tuple[int, int]:
    """The height and the width of the model's input."""
    return as_shape(config.size)


def source_shape(config: Config) -> tuple[int, int]:
    """The height and the width of the decoded image, before any crop."""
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
