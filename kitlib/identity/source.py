"""Whose code something is, and its source. A library's is known by name: platforms have other versions."""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from itertools import filterfalse
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from kitlib._files import PACKAGE

_OWN_FOLDERS = (sysconfig.get_path("stdlib"), str(PACKAGE))


def is_users_function(value: object) -> bool:
    return isinstance(value, FunctionType) and not from_a_library(value.__code__.co_filename)


def library_name(named: Any) -> tuple[str, str] | None:
    """The package and the name of a library's module, class or function. None for the user's own."""
    module = named.__name__ if inspect.ismodule(named) else getattr(named, "__module__", None) or "builtins"
    if module == "__main__" or not from_a_library(getattr(sys.modules.get(module), "__file__", None)):
        return None
    # A script that was run by its path, as with runpy, leaves no module behind.
    if module not in sys.modules and any(map(is_users_function, getattr(named, "__dict__", {}).values())):
        return None
    return module.partition(".")[0], named.__name__.rpartition(".")[2]


def body_of(code: CodeType) -> list[Any]:
    """The code's statements, without comments and layout.

    Where there is no source, as at a bare prompt, this Python's bytecode stands in for them.
    """
    if node := syntax(code):
        statements = node.body if isinstance(node.body, list) else [node.body]
        return [ast.unparse(statement) for statement in statements]
    return [(part.co_code, list(filterfalse(inspect.iscode, part.co_consts))) for part in parts(code)]


@cache
def from_a_library(file: str | None) -> bool:
    if file is None or "-packages" in file or file.startswith(("<frozen", *_OWN_FOLDERS)):
        return True
    # After `pip install --target`, only pip's own list tells a library from the user's files beside it.
    return any(
        f"{Path(file).relative_to(folder).as_posix()}," in record.read_text(encoding="utf-8")
        for folder in set(map(Path, sys.path)).intersection(Path(file).parents)
        for record in folder.glob("*.dist-info/RECORD")
    )


def parts(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of every function defined within it."""
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from parts(constant)


def syntax(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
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
        and _first_line(node) == code.co_firstlineno
        and (isinstance(node, ast.FunctionDef) or all(_holds(node, place) for place in places))
    ]
    if not found:
        return None
    function = found[-1]
    if isinstance(function, ast.FunctionDef) and ast.get_docstring(function) is not None:
        del function.body[0]
    return function


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    """The line on which it starts, with its decorators."""
    decorators = getattr(node, "decorator_list", ())
    return min(part.lineno for part in (node, *decorators))


def _holds(node: ast.Lambda, place: tuple[Any, Any]) -> bool:
    return (node.lineno, node.col_offset) <= place <= (node.end_lineno, node.end_col_offset)
