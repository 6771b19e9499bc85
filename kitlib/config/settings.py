"""Checks and JSON forms shared by the frozen settings classes."""

import difflib
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from kitlib._errors import KitError
from kitlib._functions import argument_count, comes_from, function_name
from kitlib.identity.digests import function_digest, same_function
from kitlib.tasks.metrics import Metric

# For each setting, the names that other libraries give it.
_USUAL_GUESSES = {
    "learning_rate": "lr max_lr lr_max base_lr init_lr",
    "size": "image_size img_size input_size dim resolution",
    "batch_size": "bs batch",
    "backbone": "model model_name arch architecture network net encoder",
    "weights": "pretrained checkpoint",
    "weight_decay": "wd",
    "schedule": "scheduler lr_schedule lr_scheduler",
    "augment": "aug augs transform transforms",
    "loss": "criterion loss_fn",
    "precision": "amp mixed_precision fp16 dtype",
    "clip_norm": "max_grad_norm grad_clip clipnorm",
    "early_stopping": "patience",
    "drop_path": "drop_path_rate stochastic_depth",
    "micro_batch_size": "accumulate n_accumulate grad_accum gradient_accumulation_steps",
    "remat": "grad_checkpointing gradient_checkpointing",
    "pool": "global_pool pooling",
    "flip_horizontal": "hflip",
    "flip_vertical": "vflip",
}


@dataclass(frozen=True)
class StoredFunction:
    """What a stored Config keeps of a user's function. Format 1 has no digest."""

    name: str
    digest: str | None = None

    def __call__(self, *args: Any) -> Any:
        raise KitError(
            f"This Config came from a file, which keeps only the name of your function '{self.name}'. "
            f"Pass it again, as in config.replace(backbone={self.name}), or whichever setting it was."
        )


def same(a: Any, b: Any) -> bool:
    """Whether a stored JSON form of a setting, and a later one, agree.

    A function that has no digest is known by its name.
    """
    if not (isinstance(a, dict) and isinstance(b, dict)):
        return bool(a == b)
    digests = [form["digest"] for form in (a, b) if isinstance(form.get("digest"), str)]
    if len(digests) == 2 and not same_function(*digests):
        return False
    keys = {*a, *b}
    if digests:
        keys.remove("digest")
    return all(key in a and key in b and same(a[key], b[key]) for key in keys)


def functions_in(value: Any) -> Iterator[tuple[str, str | None]]:
    """The name and the digest of each function within a JSON form."""
    if isinstance(value, dict):
        is_metric = "higher_is_better" in value
        name = value.get("name" if is_metric else "function")
        if isinstance(name, str):
            yield name, value.get("digest")
        for inner in value.values():
            yield from functions_in(inner)


def in_words(value: Any) -> str:
    """A setting's JSON form, for a message."""
    if isinstance(value, dict) and isinstance(value.get("function"), str):
        if "digest" not in value:
            return value["function"]
        version = hashlib.sha256(value["digest"].encode()).hexdigest()[:6]
        return f"{value['function']} (version {version})"
    return repr(value)


class Settings:
    """The base of a frozen dataclass that validates itself in `__post_init__`."""

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        names = list(cls.__dataclass_fields__)  # type: ignore[attr-defined]
        unknown = next((name for name in settings if name not in names), None)
        if unknown is not None:
            close = [name for name in names if unknown.lower() in _USUAL_GUESSES.get(name, "").split()]
            close = close or difflib.get_close_matches(unknown.lower(), names, 1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise KitError(f"{cls.__name__} has no setting {unknown!r}. {hint}It has: {', '.join(names)}.")
        return super().__new__(cls)

    def replace(self, **changes: Any) -> Self:
        """Change some settings.

        Args:
            changes: The new values, by name.

        Returns:
            A copy, which is checked anew.

        >>> kit.Config().replace(epochs=3)
        Config(epochs=3)
        """
        return type(self)(**{**self._values(), **changes})

    def to_dict(self) -> dict[str, Any]:
        """Every setting.

        Returns:
            A dict of JSON values. A function becomes its name and a digest of what it does.

        >>> kit.Config().to_dict()["epochs"]
        12
        """
        return {name: _plain(value) for name, value in self._values().items()}

    def __repr__(self) -> str:
        defaults = {field.name: field.default for field in fields(self)}  # type: ignore[arg-type]
        changed = []
        for name, value in self._values().items():
            if value != defaults[name]:
                shown = _name(value) if callable(value) else repr(value)
                changed.append(f"{name}={shown}")
        return f"{type(self).__name__}({', '.join(changed)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and same(self.to_dict(), other.to_dict())

    def __hash__(self) -> int:
        return hash(tuple(value for value in self.to_dict().values() if not isinstance(value, dict | list)))

    def _values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_numbers(self, names: str, check: Callable[..., Any], *bounds: object) -> None:
        """Check and convert the settings that `names` lists, with spaces between them.

        None is accepted where it is the default.
        """
        for name in names.split():
            value = getattr(self, name)
            default = getattr(type(self), name)
            if value is not None or default is not None:
                self._set(name, check(name, value, *bounds))

    def _check_switches(self, names: str) -> None:
        for name in names.split():
            if not isinstance(getattr(self, name), bool):
                raise KitError(f"{name}={getattr(self, name)!r} is not valid. Choose from: True, False.")


def restore_function(setting: str, value: Any) -> Any:
    """The setting's value. A function's JSON form becomes a StoredFunction, and a real one is checked."""
    if isinstance(value, Mapping) and isinstance(value.get("function"), str):
        return StoredFunction(value["function"], value.get("digest"))
    ready_made = comes_from(value, "keras", "torch")
    if (callable(value) or ready_made) and not comes_from(value, "albumentations"):
        argument_count(setting, value)
    return value


def _name(function: Callable[..., Any]) -> str:
    return function.name if isinstance(function, StoredFunction) else function_name(function)


def _plain(value: Any) -> Any:
    if isinstance(value, Settings | Metric):
        return value.to_dict()
    if callable(value):
        digest = value.digest if isinstance(value, StoredFunction) else function_digest(value)
        stored = {"function": _name(value)}
        if digest:
            stored["digest"] = digest
        return stored
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, tuple) else value
