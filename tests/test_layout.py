"""The rules of docs/architecture.md that import-linter does not hold."""

import ast
import inspect
from collections import Counter

import pytest

from kitlib._files import PACKAGE
from tests.compatibility.released import parameters, public_api

FILES = [file for file in sorted(PACKAGE.rglob("*.py")) if file.name != "__init__.py"]
OTHER_LIBRARIES = {"_getframe", "_repr_png_", "_replace", "_asdict", "_fields", "_src"}
OTHER_LIBRARIES |= {"_flatten_layers"}
# Their constructors take the kit's private objects: a function makes them, and says what they are.
MADE_BY_THE_KIT = {"Audit", "Blend", "Comparison", "Hardware", "Preflight", "Records", "Stack", "Workspace"}
MADE_BY_THE_KIT |= {"Member", "Probe", "Thresholds", "Calibration"}
PUBLIC = {name: item for name, item in public_api().items() if parameters(item) is not None}


def package_of(file):
    return file.relative_to(PACKAGE).parts[0]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_uses(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and is_private(node.attr):
            if getattr(node.value, "id", None) not in ("self", "cls"):
                yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names if is_private(alias.name))


def definitions(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def names_in(source):
    """Every name that the code binds, reads or imports. Imports and attributes are given in full."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Name | ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.arg):
            yield node.arg


@pytest.mark.parametrize("package", sorted({package_of(file) for file in FILES}))
def test_no_package_uses_anothers_private_names(package):
    files = [file for file in FILES if package_of(file) == package]
    own = {name for file in files for name in definitions(file)} | OTHER_LIBRARIES
    assert [(file.name, name) for file in files for name in private_uses(file) if name not in own] == []


def test_no_folder_is_a_heap():
    assert max(Counter(file.parent for file in FILES).values()) <= 12


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        (
            "unittest.mock",
            ["import unittest.mock", "from unittest import mock", "from unittest.mock import Mock"],
        ),
        ("gc.get_objects", ["gc.get_objects()", "from gc import get_objects"]),
        ("one", ["[0 for one in rows]", "lambda one: 0", "one = 1"]),
    ],
)
def test_the_library_patches_nothing_walks_no_heap_and_names_its_variables(name, spellings):
    assert all(name in names_in(source) for source in spellings)
    sources = {str(file.relative_to(PACKAGE)): file.read_text() for file in sorted(PACKAGE.rglob("*.py"))}
    assert [file for file, source in sources.items() if name in names_in(source)] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_help_describes_each_argument_and_the_result_with_an_example(name):
    item = PUBLIC[name]
    text = inspect.getdoc(item) or ""
    assert ">>> " in text
    if name not in MADE_BY_THE_KIT:
        signature = inspect.signature(item.__init__ if inspect.isclass(item) else item)
        described = {one for line in text.splitlines() for one in line.strip().partition(":")[0].split(", ")}
        assert [one for one in signature.parameters if one not in {"self", *described}] == []
        assert inspect.isclass(item) or signature.return_annotation is None or "Returns:" in text
