"""All that a function can reach: its code, the values and files that it reads, and what stays unseen."""

import ast
import copyreg
import dis
import importlib.util
import inspect
import os
import re
from argparse import Namespace
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from dataclasses import is_dataclass
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import pandas as pd

from kitlib._functions import comes_from
from kitlib.identity.description import (
    MUTATORS,
    Description,
    closure_of,
    head_of,
    members_of,
    stated_settings,
)
from kitlib.identity.source import from_a_library, is_users_function, library_name, parts, syntax

# Calls that read the file or folder which their first argument names, and names that read unknown things.
_OPENS = re.compile(r"open|load(txt|_\w+)?|(im)?read(_\w+)?|fromfile|from_pretrained|listdir|glob|eval|exec")
_OUTSIDE = re.compile(r"environ|getenv|argv|globals|import_module|read_(text|bytes)|iterdir")
_ABSENT = object()


class Reach(Description):
    """A description of all that a function reads.

    Where the function reads `CFG.gamma`, only that value counts. Where it hands `CFG` on, all of it counts.

    What the function only writes to, such as a log or a counter, does not count. What it both writes and
    reads is different at every call, and so is `unseen`.
    """

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.unseen: set[str] = set()
        self.files: set[str] = set()
        self.versions: dict[int, Any] = {}  # Of each `kit_version` on the way.
        self._written: dict[object, object] = {}  # Objects by id, and attributes by (id, name).
        self.of(_called(function))  # This finds what is written, so that the second reading can leave it out.
        self.unseen = set()
        self.files = set()
        self.description = self.of(_called(function))

    def of(self, value: Any) -> Any:
        if isinstance(value, str | PurePath) and os.path.isfile(value):
            self.files.add(str(value))
        if id(value) in self._written:
            return "written"
        try:
            return super().of(value)
        except Exception:  # An object can refuse to be read in any way.
            self.unseen.add(f"a {type(value).__name__}")
            return type(value).__name__

    def _of_parts(self, value: Any) -> Any:
        owners = [value, value.__self__] if inspect.ismethod(value) else [value]
        for owner in owners:
            if callable(owner) and hasattr(owner, "kit_version"):
                self.versions[id(owner)] = owner.kit_version
        is_random = "random" in type(value).__module__.split(".") and not callable(value)
        if is_random or isinstance(value, Iterator) or value is os.environ:
            raise TypeError("It is different at every look.")
        if isinstance(value, pd.DataFrame):
            return self.of(list(value.columns)), super()._of_parts(value)
        if inspect.ismethod(value) and is_users_function(value.__func__):
            return self._of_function(value.__func__, value.__self__)  # type: ignore[arg-type]
        if comes_from(value, "torch") and hasattr(value, "detach"):
            return self.of(value.detach().float().cpu().numpy())
        return super()._of_parts(value)

    def _of_function(self, function: FunctionType, instance: Any = _ABSENT) -> Any:
        code = function.__code__
        node = syntax(code)
        key = hash((id(function), id(instance)))
        if key in self._within:  # A method that calls itself.
            return "itself"
        steps = [step for part in parts(code) for step in dis.get_instructions(part)]
        names = [step.argval for step in steps if "GLOBAL" in step.opname]
        scope = {name: function.__globals__.get(name, _ABSENT) for name in names}
        scope |= closure_of(function)
        if instance is not _ABSENT and code.co_argcount:
            scope[code.co_varnames[0]] = instance
        if node is None:
            names = [name for part in parts(code) for name in part.co_names]
            self.unseen |= {name for name in names if _OPENS.fullmatch(name) or _OUTSIDE.fullmatch(name)}
            present = {name: value for name, value in scope.items() if value is not _ABSENT}
            values = {"": names, **present}
        else:
            values = self._values_read(node, scope | _imported(node), function)
        if "super" in scope and instance is not _ABSENT:
            values["super"] = instance
        self._within.append(key)
        try:
            return self.of([*head_of(function), values])
        finally:
            self._within.pop()

    def _values_read(self, node: ast.AST, scope: dict[str, Any], function: FunctionType) -> dict[str, Any]:
        """The values that the function reads, each under its spelling in the source.

        On the way, this notes what the function writes, what is unseen, and which files it names.
        """
        parents = {child: parent for parent in ast.walk(node) for child in ast.iter_child_nodes(parent)}
        body = [node.body] if isinstance(node, ast.Lambda) else node.body  # type: ignore[attr-defined]
        nodes = [child for statement in body for child in ast.walk(statement)]
        declarations = [child for child in nodes if isinstance(child, ast.Global | ast.Nonlocal)]
        rebound = {name for declaration in declarations for name in declaration.names}
        names = [child for child in nodes if isinstance(child, ast.Name) and child.id in scope]
        values: dict[str, Any] = {}
        for name in names:
            use: Any = name
            value = scope[name.id]
            place = (id(function.__globals__), name.id)
            # Follow the dots, as from `CFG` to `CFG.gamma`.
            while isinstance(parents[use], ast.Attribute) and _is_namespace(value):
                if place in self._written:
                    break
                use = parents[use]
                place = (id(value), use.attr)
                value = getattr(value, use.attr, _ABSENT)
            if not isinstance(use.ctx, ast.Load):
                if use is not name or name.id in rebound:
                    self._written[place] = value
            elif _is_changed(use, value, parents[use]):
                self._written[id(value)] = value
                if getattr(parents[use], "attr", "") == "setdefault":
                    self.unseen.add(f"{ast.unparse(use)}, which it changes too")
            elif place in self._written or id(value) in self._written:
                self.unseen.add(f"{ast.unparse(use)}, which it changes too")
            elif value is not _ABSENT:
                spelling = ast.unparse(use)
                if getattr(parents[use], "func", None) is use:
                    values[f"{spelling}()"] = _called(value)
                else:
                    values[spelling] = value
        self._note_outside_reads(nodes, parents, values)
        return values

    def _note_outside_reads(
        self, nodes: list[ast.AST], parents: dict[ast.AST, ast.AST], values: dict[str, Any]
    ) -> None:
        """Note the files that the function names, and where it reads something that cannot be known."""
        for node in nodes:
            word = getattr(node, "attr", None) or getattr(node, "id", "")
            parent = parents[node]
            arguments = parent.args if isinstance(parent, ast.Call) and parent.func is node else []
            if _OUTSIDE.fullmatch(word):
                self.unseen.add(ast.unparse(node))
            elif arguments and _OPENS.fullmatch(word) and not _is_ours(values.get(f"{ast.unparse(node)}()")):
                literal = getattr(arguments[0], "value", None)
                path = values.get(ast.unparse(arguments[0]), literal)
                if not isinstance(path, str | PurePath) or os.path.isdir(path) or word in ("eval", "exec"):
                    self.unseen.add(ast.unparse(parent))
        constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
        self.files.update(text for text in constants if isinstance(text, str) and os.path.isfile(text))

    def _of_object(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self.of([type(value).__name__, value.value])
        if inspect.isroutine(value):  # A library's, which may hold what the user gave it, as a closure does.
            if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
                return library_name(value), self.of(closure_of(value))
            return library_name(value), self.of(getattr(value, "__self__", None))
        if isinstance(value, type | ModuleType):
            if name := library_name(value):
                return name
            members = members_of(value) if isinstance(value, type) else vars(value)
            own = {
                name: member for name, member in members.items() if _is_written_by_hand(name, member, value)
            }
            return self.of([getattr(value, "__bases__", ()), self._unwritten(value, own)])
        if comes_from(value, "keras", "albumentations", "kitlib") and (settings := stated_settings(value)):
            own = {} if library_name(type(value)) else vars(value)
            public = {name: item for name, item in own.items() if name[0] != "_" and name != "name"}
            weights = value.get_weights() if hasattr(value, "get_weights") else []
            return self.of([type(value), settings, public, weights])
        if comes_from(value, "_thread", "logging", "tqdm"):  # They have no say in a result.
            return type(value).__name__
        call = None if _called(value) is value else self.of(_called(value))
        reduce: Any = copyreg.dispatch_table.get(type(value))
        _, arguments, *state = value.__reduce_ex__(4) if reduce is None else reduce(value)  # As pickle does.
        state = [list(part) if isinstance(part, Iterator) else self._unwritten(value, part) for part in state]
        return call, self.of([type(value), arguments, state])

    def _unwritten(self, owner: Any, state: Any) -> Any:
        if not isinstance(state, dict):
            return state
        kept = (name for name in state if name != "kit_version" and (id(owner), name) not in self._written)
        return {name: state[name] for name in kept}


def _called(value: Any) -> Any:
    """What runs when it is called: of an object of the user's own class, its method."""
    method = inspect.getattr_static(type(value), "__call__", None)
    return MethodType(method, value) if method and is_users_function(method) else value


def _is_ours(function: Any) -> bool:
    return is_users_function(getattr(function, "__func__", function))


def _is_namespace(value: Any) -> bool:
    """Whether one of its attributes can count without the others."""
    if isinstance(value, type | ModuleType | FunctionType):
        return not library_name(value)
    of_settings = isinstance(value, SimpleNamespace | Namespace) or is_dataclass(value)
    return of_settings or not library_name(type(value))


def _is_changed(use: ast.AST, value: Any, parent: ast.AST) -> bool:
    """Whether this use changes the value, as `log[key] = item` and `log.append(item)` do."""
    if isinstance(parent, ast.Subscript):
        return parent.value is use and not isinstance(parent.ctx, ast.Load) and value is not _ABSENT
    is_container = isinstance(value, MutableSequence | MutableMapping | MutableSet)
    return is_container and getattr(parent, "attr", None) in MUTATORS


def _is_written_by_hand(name: str, member: Any, owner: Any) -> bool:
    """Whether the user wrote this member. Python adds some of its own, which differ between its versions."""
    if not name.startswith(("__", "_abc_")):
        return not inspect.ismemberdescriptor(member)
    return is_users_function(member) and not (is_dataclass(owner) and syntax(member.__code__) is None)


def _imported(function: ast.AST) -> dict[str, Any]:
    """What it imports from the user's own files. A library is not loaded for this."""
    names: dict[str, Any] = {}
    for node in ast.walk(function):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            module = getattr(node, "module", None) or alias.name
            top = module.partition(".")[0]
            spec = importlib.util.find_spec(top)
            if spec and spec.has_location and not from_a_library(spec.origin):
                found = __import__(module, fromlist=[alias.name])
                if isinstance(node, ast.ImportFrom):
                    names[alias.asname or alias.name] = getattr(found, alias.name)
                else:
                    names[alias.asname or top] = found if alias.asname else __import__(top)
    return names
