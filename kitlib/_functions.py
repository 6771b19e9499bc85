"""The user's own functions: the form that each must have, and recognising one by what it does.

What it does, in any process and under any version of Python, is its source without comments and layout, and
the values that it reads from its defaults, its closure and its globals. What a library defines is known by
its name alone, since platforms have other versions.
"""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError

_OWN_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parent))
_MUTATORS = ("append", "extend", "add", "update", "setdefault")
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
    "callbacks": ((1,), 'def callback(row): print(row["epoch"], row["val_score"])'),
}


def mistake(setting: str, problem: str) -> KitError:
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
def calling(setting: str, errors: Any = Exception) -> Iterator[None]:
    """Around a call of the user's function."""
    try:
        yield
    except KitError:
        raise
    except errors as error:
        raise mistake(
            setting, f"function failed with {type(error).__name__}: {str(error).strip()[-600:]}"
        ) from error


def function_name(function: Callable[..., Any]) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def function_digest(function: Callable[..., Any]) -> str:
    """
    >>> function_digest(partial(round, ndigits=1)) == function_digest(partial(round, ndigits=2))
    False
    """
    return hashlib.sha256(repr(_describe(function, frozenset(), ())).encode()).hexdigest()[:16]


def _describe(value: Any, used: frozenset[str], within: tuple[int, ...]) -> Any:
    """`used` is the names that the code around it mentions: a class of settings counts only by those."""
    if isinstance(value, str | bytes | int | float | complex | range | slice | None):
        return value.item() if isinstance(value, np.generic) else value
    if id(value) in within:
        return "itself"
    inner = partial(_describe, used=used, within=(*within, id(value)))
    if isinstance(value, Mapping):
        return sorted(repr((inner(key), inner(item))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(item)) for item in value)
    if isinstance(value, PurePath):
        return value.name
    if isinstance(value, pd.Series | pd.DataFrame):
        return inner(pd.util.hash_pandas_object(value).to_numpy())
    if hasattr(type(value), "__array__") and not inspect.isclass(value):
        array = np.asarray(value)
        return array.shape, inner(array.tolist()) if array.dtype == object else array.tobytes()
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return inner([value.__func__, value.__self__])
    if isinstance(value, FunctionType) and not _from_a_library(value.__code__.co_filename):
        return _describe_function(value, (*within, id(value)))
    if callable(value) and (wrapped := getattr(value, "__wrapped__", None)):  # By jax.jit or tf.function.
        return inner(wrapped)
    return _describe_object(value, used, inner)


def _describe_function(function: FunctionType, within: tuple[int, ...]) -> Any:
    code, node = function.__code__, _syntax(function.__code__)
    used = frozenset(name for part in _parts(code) for name in part.co_names)
    mentioned = {one.id for one in ast.walk(node) if isinstance(one, ast.Name)} if node else used
    values = {name: function.__globals__[name] for name in used & mentioned & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            values[name] = cell.cell_contents
    for name in _written(node) if node else ():  # A log or a counter would differ at every call.
        values.pop(name, None)
    if node:
        body: Any = [ast.unparse(one) for one in (node.body if isinstance(node.body, list) else [node.body])]
    else:  # As at a bare prompt. This holds within one version of Python.
        body = [
            (part.co_code, [one for one in part.co_consts if not inspect.iscode(one)])
            for part in _parts(code)
        ]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return _describe(
        [
            body,
            arguments,
            function.__defaults__,
            function.__kwdefaults__,
            values,
            sorted(() if node else used),
        ],
        used,
        within,
    )


def _describe_object(value: Any, used: frozenset[str], inner: Callable[[Any], Any]) -> Any:
    named = isinstance(value, type | ModuleType) or inspect.isroutine(value)
    kind = value if named else type(value)
    module = (
        kind.__name__ if isinstance(kind, ModuleType) else getattr(kind, "__module__", None) or "builtins"
    )
    library = module != "__main__" and _from_a_library(getattr(sys.modules.get(module), "__file__", None))
    if named and library:
        return module.partition(".")[0], kind.__name__.rpartition(".")[2]
    if isinstance(value, ModuleType):
        return inner({name: item for name, item in vars(value).items() if name in used})
    if isinstance(value, type):
        members = {
            name: getattr(item, "__func__", getattr(item, "fget", item)) for name, item in vars(value).items()
        }
        methods = {name: item for name, item in members.items() if isinstance(item, FunctionType)}
        used = used.union(*(part.co_names for method in methods.values() for part in _parts(method.__code__)))
        return inner([value.__bases__, methods, {name: members[name] for name in used & members.keys()}])
    # Keras and albumentations say what their objects' settings are. Keras numbers names as it goes.
    for settings in ("get_config", "to_dict"):
        if library and hasattr(value, settings):
            with suppress(NotImplementedError):
                return inner([kind, _without_names(getattr(value, settings)())])
    state = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return inner([kind, state if callable(value) else {name: state[name] for name in used & state.keys()}])


def _without_names(settings: Any) -> Any:
    if isinstance(settings, Mapping):
        return {
            key: _without_names(item) for key, item in settings.items() if key not in ("name", "__version__")
        }
    return list(map(_without_names, settings)) if isinstance(settings, list | tuple) else settings


@cache
def _from_a_library(file: str | None) -> bool:
    if file is None or "-packages" in file or file.startswith(("<frozen", *_OWN_FOLDERS)):
        return True
    # After `pip install --target`, only pip's own list tells a library from the user's files beside it.
    return any(
        f"{Path(file).relative_to(folder).as_posix()}," in record.read_text(encoding="utf-8")
        for folder in set(map(Path, sys.path)).intersection(Path(file).parents)
        for record in folder.glob("*.dist-info/RECORD")
    )


def _parts(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _parts(constant)


def _syntax(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
    """The function's own node, without its docstring. Several lambdas can share a line."""
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    places = [(line, column) for line, _, column, end in code.co_positions() if end]
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(one.lineno for one in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
        and (isinstance(node, ast.FunctionDef) or all(_holds(node, place) for place in places))
    ]
    if found and isinstance(found[-1], ast.FunctionDef) and ast.get_docstring(found[-1]) is not None:
        del found[-1].body[0]
    return found[-1] if found else None


def _holds(node: ast.Lambda, place: tuple[Any, Any]) -> bool:
    return (node.lineno, node.col_offset) <= place <= (node.end_lineno, node.end_col_offset)


def _written(function: ast.AST) -> Iterator[str]:
    for node in ast.walk(function):
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names
        elif (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)) or (
            isinstance(node, ast.Attribute) and node.attr in _MUTATORS
        ):
            yield getattr(node.value, "id", "")
