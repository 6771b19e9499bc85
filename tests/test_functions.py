"""A function is known by what it does."""

import subprocess
import sys
from functools import partial
from importlib import import_module, invalidate_caches

import numpy as np
import pytest

from kitlib.identity.digests import doubt_about, function_digest, same_function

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
    script.write_text(SOURCE + "from kitlib.identity.digests import function_digest as d\nprint(d(function))")
    found = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert found.strip() == digest_of(SOURCE) == "1203c7cbd9b963dc/7e86ddbddd2a208e/"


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


def defined(source, tmp_path):
    (path := tmp_path / f"cell{len(list(tmp_path.glob('cell*')))}.py").write_text(source)
    prelude = "import os, re, threading, functools, enum, types, dataclasses, numpy as np, pandas as pd"
    exec(prelude, names := {"__name__": "__main__", "HERE": tmp_path})
    exec(compile(source, str(path), "exec"), names)
    return names["f"]


# In each, the result depends on the 11.
REACHED = {
    "a class through a helper": "class C: g = 11\ndef h(c): return c.g\ndef f(x): return h(C)",
    "an object handed on": "C = types.SimpleNamespace(g=11)\ndef h(c): return c.g\nf = lambda x: h(C)",
    "getattr": "class C: g = 11\ndef f(x): return getattr(C, 'g')",
    "a base class": "class B: g = 11\nclass C(B): pass\ndef f(x): return vars(C.__base__)['g']",
    "a default": "class C: g = 11\ndef f(x, c=C): return c.g",
    "a partial": "class C: g = 11\nf = functools.partial(lambda x, c: c.g, c=C())",
    "a private attribute": "class F:\n def __init__(s): s._g = 11\n def __call__(s, x): return s._g\nf = F()",
    "slots": "class C: __slots__ = ('g',)\nc = C(); c.g = 11\ndef f(x): return (lambda c: c.g)(c)",
    "a property": "class C:\n _g = 11\n g = property(lambda s: s._g)\nc = C()\ndef f(x): return c.g",
    "a method": "class C:\n g = 11\n def m(s): return s.g\nc = C()\ndef f(x): return c.m()",
    "super": "class B:\n def m(s): return s.g\nclass F(B):\n def __call__(s, x): return super().m()\n"
    "f = F(); f.g = 11",
    "a dataclass": "@dataclasses.dataclass\nclass C: g: int = 0\nc = C(11)\nf = lambda x: vars(c)",
    "its own attribute": "def f(x): return f.g\nf.g = 11",
    "an enum": "class E(enum.Enum): A = 11\ndef f(x): return [E.A][0].value",
    "a pattern": "P = re.compile('11')\ndef f(x): return P.pattern",
    "a bound built-in": "get = {1: 11}.get\ndef f(x): return get(x)",
    "a library's object": "from fractions import Fraction\nG = Fraction(11, 7)\ndef f(x): return G",
    "a column's name": "T = pd.DataFrame({'11': [1]})\ndef f(x): return T.columns[0]",
    "a file's content": "P = HERE / 'g.npy'\nnp.save(P, 11)\ndef f(x): return np.load(P)",
    "beside a counter": "class F:\n n, g = 0, 11\n def __call__(s, x):\n  s.n += 1\n  return s.g\nf = F()",
    "beside a counter, in a list": "class F:\n def __init__(s): s.n, s.g = 0, 11\n def __call__(s, x):\n"
    "  s.n += 1\n  return s.g\nall = [F()]\ndef f(x): return all[0](x)",
    "beside a lock": "L, G = threading.Lock(), 11\ndef f(x):\n with L: return G",
    "beside a global count": "N, G = 0, 11\ndef f(x):\n global N\n N += 1\n return G",
}


@pytest.mark.parametrize("source", REACHED.values(), ids=REACHED)
def test_all_that_it_reaches_counts_and_nothing_else(source, tmp_path):
    before = function_digest(function := defined(source, tmp_path))
    function(1)
    assert not doubt_about("f", before) and same_function(before, function_digest(function))
    assert same_function(before, function_digest(defined(source, tmp_path)))
    assert not same_function(before, function_digest(defined(source.replace("11", "12"), tmp_path)))


def test_a_module_of_the_users_that_it_imports_inside_counts(tmp_path, monkeypatch):
    (tmp_path / "my_settings.py").write_text("GAIN = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    function = defined("def f(x):\n from my_settings import GAIN\n import json\n return GAIN", tmp_path)
    before = function_digest(function)
    sys.modules["my_settings"].GAIN = 2
    assert not same_function(before, function_digest(function))
    del sys.modules["my_settings"]


UNSEEN = {
    "a computed path": "def f(x): return os.path.exists(x) and np.load(f'{x}.npy')",
    "the environment": "def f(x): return os.environ.get('GAIN')",
    "a cache": "C = {}\ndef f(x):\n if x not in C: C[x] = len(C)\n return C[x]",
    "a lazy global": "M = None\ndef f(x):\n global M\n M = M or 3\n return M",
    "a state": "class F:\n g = 1\n def __call__(s, x):\n  s.g *= 2\n  return s.g\nf = F()",
    "a generator": "R = np.random.default_rng(0)\ndef f(x): return R.random()",
    "an object that hides its state": "V = memoryview(b'1')\ndef f(x): return V[0]",
}


@pytest.mark.parametrize("source", UNSEEN.values(), ids=UNSEEN)
def test_what_cannot_be_read_is_in_doubt_until_it_is_vouched_for(source, tmp_path):
    before = function_digest(function := defined(source, tmp_path))
    assert "f.kit_version = 1" in doubt_about("f", before)
    function("a")
    function.kit_version = 1
    vouched = function_digest(function)
    assert not doubt_about("f", vouched) and same_function(before, vouched)
    function.kit_version = 2
    assert not same_function(vouched, function_digest(function))
