"""A function is known by what it does."""

import subprocess
import sys
from functools import partial
from importlib import import_module, invalidate_caches

import numpy as np
import pytest

from kitlib._functions import function_digest

SOURCE = """
from functools import partial
import numpy as np

GAIN, UNUSED, TABLE, LOG = 2, 1, np.arange(4), []


class CFG:
    power, epochs = 2, 10


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return x + self.by


def helper(x):
    return x - 1


def make(offset):
    shift, first, second = Shift(3), lambda x: x * 5, lambda x: x * 6

    def function(x, scale=0.5):
        'Its docstring.'
        LOG.append(x)  # A comment.
        return second(shift(helper(np.abs(x)))) * GAIN * scale ** CFG.power + offset + TABLE[0]

    return function


function = partial(make(7), scale=0.25)
"""


@pytest.fixture
def digest_of(tmp_path):
    count = iter(range(100))

    def digest_of(source):
        (path := tmp_path / f"cell{next(count)}.py").write_text(source)
        exec(compile(source, str(path), "exec"), names := {"__name__": "__main__"})
        before = function_digest(names["function"])
        names["function"](1)
        assert function_digest(names["function"]) == before
        return before

    return digest_of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ offset", "- offset"),
        ("make(7)", "make(8)"),
        ("scale=0.25", "scale=0.3"),
        ("= 2, 1,", "= 3, 1,"),
        ("x - 1", "x - 2"),
        ("np.arange(4)", "np.arange(1, 5)"),
        ("epochs = 2, 10", "epochs = 3, 10"),
        ("Shift(3)", "Shift(4)"),
        ("x + self.by", "x - self.by"),
        ("x * 6", "x * 7"),
        ("np.abs", "np.sign"),
    ],
)
def test_a_change_in_what_it_does_is_noticed(digest_of, old, new):
    assert digest_of(SOURCE.replace(old, new)) != digest_of(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("A comment", "Another"),
        ("Its docstring", "Better"),
        ("\ndef helper", "\n\n\ndef helper"),
        ("x - 1", "( x-1 )"),
        ("= 2, 1,", "= 2, 9,"),
        ("epochs = 2, 10", "epochs = 2, 20"),
        ("x * 5", "x * 9"),
    ],
)
def test_a_change_in_nothing_that_it_does_is_not(digest_of, old, new):
    assert old in SOURCE and digest_of(SOURCE.replace(old, new)) == digest_of(SOURCE)


def test_every_process_and_version_of_python_agrees(digest_of, tmp_path):
    """The platforms' package sets run this under Python 3.12 and 3.13 too."""
    script = tmp_path / "elsewhere.py"
    script.write_text(SOURCE + "from kitlib._functions import function_digest as d\nprint(d(function))")
    found = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert found.strip() == digest_of(SOURCE) == "1203c7cbd9b963dc"


def test_functions_without_source_and_those_of_libraries():
    assert function_digest(eval("lambda x: x + 1")) != function_digest(eval("lambda x: x + 2"))
    assert function_digest(partial(np.clip, a_min=0)) != function_digest(partial(np.clip, a_min=1))
    assert function_digest(np.sum) != function_digest(np.mean)


def test_a_library_in_a_target_folder_is_known_by_name_and_the_users_file_beside_it_is_not(
    tmp_path, monkeypatch
):
    (tmp_path / "theirs-1.0.dist-info").mkdir()
    (tmp_path / "theirs-1.0.dist-info/RECORD").write_text("theirs.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    noticed = {}
    for name in ("theirs", "mine"):
        (tmp_path / f"{name}.py").write_text("GAIN = 1\ndef function(x):\n    return GAIN * x\n")
        invalidate_caches()
        before = function_digest((module := import_module(name)).function)
        module.GAIN = 2
        noticed[name] = function_digest(module.function) != before
        del sys.modules[name]
    assert noticed == {"theirs": False, "mine": True}
