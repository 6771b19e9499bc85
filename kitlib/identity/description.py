"""Values as plain data whose text is the same in every process."""

import ast
import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from kitlib.identity.source import body_of, is_users_function, library_name, parts, syntax

MUTATORS = ("append", "extend", "add", "update", "setdefault")


class Description:
    """The description that format 2 stored a digest of, so its results must never change.

    It knows an object only by the attributes that the function around it names. The subclass `Reach` sees
    further.
    """

    def __init__(self) -> None:
        self._within: list[int] = []
        self._named: frozenset[str] = frozenset()

    def of(self, value: Any) -> Any:
        if isinstance(value, str | bytes | int | float | complex | range | slice | None):
            return value.item() if isinstance(value, np.generic) else value
        if id(value) in self._within:
            return "itself"
        self._within.append(id(value))
        try:
            return self._of_parts(value)
        finally:
            self._within.pop()

    def _of_parts(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return sorted(repr((self.of(key), self.of(item))) for key, item in value.items())
        if isinstance(value, list | tuple):
            return list(map(self.of, value))
        if isinstance(value, set | frozenset):
            return sorted(repr(self.of(item)) for item in value)
        if isinstance(value, PurePath):
            return value.name
        if isinstance(value, pd.Series | pd.DataFrame):
            return self.of(pd.util.hash_pandas_object(value).to_numpy())
        if hasattr(type(value), "__array__") and not inspect.isclass(value):
            array = np.asarray(value)
            content = self.of(array.tolist()) if array.dtype == object else array.tobytes()
            return array.shape, content
        if isinstance(value, partial):
            return self.of([value.func, value.args, value.keywords])
        if inspect.ismethod(value):
            return self.of([value.__func__, value.__self__])
        if is_users_function(value):
            return self._of_function(value)
        if callable(value) and (wrapped := getattr(value, "__wrapped__", None)):  # By jax.jit or tf.function.
            return self.of(wrapped)
        return self._of_object(value)

    def _of_function(self, function: FunctionType) -> Any:
        code = function.__code__
        node = syntax(code)
        nodes = list(ast.walk(node)) if node else []
        named = frozenset(name for part in parts(code) for name in part.co_names)
        mentioned = {child.id for child in nodes if isinstance(child, ast.Name)} if node else named
        values = {name: function.__globals__[name] for name in named & mentioned & set(function.__globals__)}
        values |= closure_of(function)
        # What the function writes to is no input of it.
        for child in nodes:
            if isinstance(child, ast.Global | ast.Nonlocal):
                values = {name: value for name, value in values.items() if name not in child.names}
            elif (isinstance(child, ast.Subscript) and isinstance(child.ctx, ast.Store)) or (
                isinstance(child, ast.Attribute) and child.attr in MUTATORS
            ):
                values.pop(getattr(child.value, "id", ""), None)
        outer = self._named
        self._named = named
        names_without_source = [] if node else sorted(named)
        described = self.of([*head_of(function), values, names_without_source])
        self._named = outer
        return described

    def _of_object(self, value: Any) -> Any:
        named = self._named
        if (isinstance(value, type | ModuleType) or inspect.isroutine(value)) and library_name(value):
            return library_name(value)
        if isinstance(value, ModuleType):
            return self.of({name: item for name, item in vars(value).items() if name in named})
        if isinstance(value, type):
            members = members_of(value)
            methods = {name: item for name, item in members.items() if isinstance(item, FunctionType)}
            codes = [part for method in methods.values() for part in parts(method.__code__)]
            named = named.union(*(code.co_names for code in codes))
            return self.of([value.__bases__, methods, {name: members[name] for name in named & set(members)}])
        kind = value if inspect.isroutine(value) else type(value)
        settings = stated_settings(value) if library_name(kind) else None
        if settings is not None:
            return self.of([kind, settings])
        state = getattr(value, "__dict__", {})
        state = {name: item for name, item in state.items() if name[0] != "_" and name != "kit_version"}
        if not callable(value):
            state = {name: state[name] for name in named & set(state)}
        return self.of([kind, state])


def head_of(function: FunctionType) -> list[Any]:
    """Its statements, its parameters and their defaults."""
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [body_of(code), parameters, function.__defaults__, function.__kwdefaults__]


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            values[name] = cell.cell_contents
    return values


def members_of(kind: type) -> dict[str, Any]:
    """A class's own members, with each property and class method as its plain function."""
    members = {}
    for name, member in vars(kind).items():
        getter = getattr(member, "fget", member)
        members[name] = getattr(member, "__func__", getter)
    return members


def stated_settings(value: Any) -> Any:
    """The settings that an object states, as those of Keras and albumentations do. None if it states none."""
    for method in ("get_config", "to_dict"):
        if hasattr(value, method):
            with suppress(NotImplementedError):
                return _without_names(getattr(value, method)())
    return None


def _without_names(settings: Any) -> Any:
    """The settings without names and versions. Keras numbers its names, so they differ from call to call."""
    if isinstance(settings, Mapping):
        return {key: _without_names(settings[key]) for key in settings if key not in ("name", "__version__")}
    if isinstance(settings, list | tuple):
        return list(map(_without_names, settings))
    return settings
