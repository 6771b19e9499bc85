"""The user's own functions: the form that each must have, and what is said when one fails."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kitlib._errors import KitError

# For each setting that takes a function: the numbers of arguments that it may take, and its form.
_FORMS = {
    "backbone": ((1, 0), "def backbone(size): return a keras.Model from images in 0-255 to features"),
    "optimizer": ((0,), "def optimizer(): return keras.optimizers.Lion()"),
    "schedule": ((1,), "def schedule(epoch): return 1e-3 * 0.8**epoch"),
    "loss": ((2,), "def loss(labels, probabilities): return a JAX array with one loss per example"),
    "augment": (
        (2, 1),
        "def augment(image, seed): return a uint8 image of the same shape, in TensorFlow; "
        "or a function of the image alone, or an albumentations Compose",
    ),
    "head": ((1,), "def head(outputs): return keras.layers.Dense(outputs)"),
    "fuse": ((0,), "def fuse(): return keras.layers.Bidirectional(keras.layers.GRU(128))"),
    "features": (
        (1,),
        'def features(frame): return pd.DataFrame({"area": frame["width"] * frame["height"]})',
    ),
    "callbacks": ((1,), 'def callback(row): print(row["epoch"], row["val_score"])'),
}


def mistake(setting: str, problem: str) -> KitError:
    """The error for a function of the user's that does not work, with the form that it should have."""
    return KitError(f"Your `{setting}` {problem.rstrip('.')}. The expected form is: {_FORMS[setting][1]}")


def comes_from(value: object, *packages: str) -> bool:
    """Whether it is an object of one of these libraries, which need not be loaded to tell."""
    return any(kind.__module__.partition(".")[0] in packages for kind in type(value).__mro__)


def argument_count(setting: str, function: Any) -> int:
    """How many arguments to call the function with. What cannot be called so is refused."""
    if comes_from(function, "keras", "torch") and setting not in ("loss", "augment"):
        raise mistake(setting, f"is a ready-made {type(function).__name__}, where a function is needed")
    if not callable(function):
        raise mistake(setting, f"is {function!r}, which is not a function")
    counts = _FORMS[setting][0]
    try:
        signature = inspect.signature(function.call if comes_from(function, "keras") else function)
    except ValueError:  # Some built-in functions state none.
        return counts[0]
    if comes_from(function, "keras") and setting == "augment":  # A layer's second argument is no seed.
        return 1
    for count in counts:
        with suppress(TypeError):
            signature.bind(*range(count))
            return count
    raise mistake(setting, f"function takes {signature}")


@contextmanager
def calling(
    setting: str, errors: type[Exception] | tuple[type[Exception], ...] = Exception
) -> Iterator[None]:
    """Put this around a call of the user's function. It turns `errors` into a KitError that names it."""
    try:
        yield
    except KitError:
        raise
    except errors as error:
        said = str(error).strip()[-600:]
        raise mistake(setting, f"function failed with {type(error).__name__}: {said}") from error


def function_name(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)  # A functools.partial holds its function there.
    return getattr(inner, "__name__", type(function).__name__)
