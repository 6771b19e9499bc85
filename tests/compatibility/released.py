"""What the release and today's code must do alike: the fixtures' recipes, and two descriptions."""

import hashlib
import inspect
from pathlib import Path

import kitlib as kit

RELEASE = Path(__file__).parent / "release_1"
SIZE = 16
METADATA = ("sex", "age_approx", "anatom_site_general_challenge")


def small_net(size):
    import keras

    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((size, size, 3)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(6, 3, 2, use_bias=False),
            layers.BatchNormalization(momentum=0.5),
            layers.ReLU(),
            layers.Dense(5),
        ]
    )


BASE = kit.Config(backbone=small_net, size=SIZE, batch_size=4, epochs=2, learning_rate=0.02, augment="light")
CONFIGS = {
    "metadata": BASE.replace(backbone="tiny", learning_rate=3e-3, metadata=METADATA, ema=0.9, tta=4),
    "classes": BASE.replace(metric="accuracy", class_weights="balanced"),
    "own_backbone": BASE.replace(train_target="diagnosis", positive_class="melanoma", ensemble="rank"),
    # Every kind of state that a checkpoint carries.
    "stopped": BASE.replace(
        epochs=3,
        metadata=METADATA,
        dropout=0.2,
        ema=0.9,
        best_epoch=True,
        optimizer="adamw",
        augment=kit.Augment.named("light").replace(mixup=0.4, dropout=0.5),
    ),
}


def records(folder):
    return tuple(kit.open_records(folder / "records" / part) for part in ("train", "test"))


def public_api():
    """The parameters of everything that can be called, and the attributes of every class, by name."""
    found = {}
    for prefix, module in (("", kit), ("kaggle.", kit.kaggle), ("plots.", kit.plots)):
        found |= {prefix + name: getattr(module, name) for name in module.__all__}
    # These are not exported, but public functions return them.
    for function in (kit.audit, kit.compare, kit.preflight):
        result = inspect.signature(function).return_annotation
        found[result.__name__] = result
    for name, owner in list(found.items()):
        if inspect.isclass(owner) and not issubclass(owner, Exception):
            fields = getattr(owner, "__dataclass_fields__", ())
            members = (member for member in {*dir(owner), *fields} if not member.startswith("_"))
            found |= {f"{name}.{member}": _method(owner, member) for member in sorted(members)}
    return found


def _method(owner, name):
    return member if inspect.isroutine(member := getattr(owner, name, None)) else None


def parameters(item):
    """Each public parameter as text, with its kind and its default. None for what is not called."""
    if not callable(item) or (inspect.isclass(item) and issubclass(item, Exception)):
        return None
    listed = inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters.values()
    return [
        ("keyword " if one.kind is one.KEYWORD_ONLY else "") + str(one.replace(annotation=one.empty))
        for one in listed
        if not one.name.startswith("_") and one.name != "self"
    ]


def weight_layout(model):
    """Runs store weights by position, in the first order. Checkpoints use the other two."""
    orders = (model.weights, model.trainable_variables, model.non_trainable_variables)
    text = repr([[(variable.name, tuple(variable.shape)) for variable in order] for order in orders])
    owners = repr([layer.name for layer in model.layers if layer.weights])
    return [len(model.weights), hashlib.sha256((text + owners).encode()).hexdigest()[:16]]
