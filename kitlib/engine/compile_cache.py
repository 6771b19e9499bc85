"""Compiling a step only once: for all the runs of a process, and for all those of a folder.

A step is known by its program's text, which holds no rate, seed or fold, so there is no list to keep of the
settings that matter.
"""

import hashlib
import os
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from kitlib.hardware.devices import Hardware
from kitlib.store.fold import remove

_IN_MEMORY = 4
_ON_DISK = 8
_CALLBACK = re.compile(r"python_\w*callback|host_transfer")  # A CPU's or a GPU's, and a TPU's.
_compiled: OrderedDict[object, jax.stages.Compiled] = OrderedDict()


def compile_once(lowered: jax.stages.Lowered, hardware: Hardware) -> jax.stages.Compiled:
    text = lowered.as_text()
    shapes = tuple(jax.tree.leaves(lowered.in_avals))  # The text lacks the arguments that go unused.
    key = (hashlib.sha256(text.encode()).digest(), shapes, lowered.in_tree, lowered.out_tree, hardware)
    compiled = _compiled.pop(key, None) or lowered.compile()
    if not _CALLBACK.search(text):  # The text does not say which function it calls.
        _compiled[key] = compiled
    while len(_compiled) > _IN_MEMORY:
        _compiled.popitem(last=False)
    return compiled


@contextmanager
def compilation_cache_in(folder: Path) -> Iterator[None]:
    """A cache of the user's own is left in charge. Several hosts need not share a disk, and keep none."""
    if jax.config.values["jax_compilation_cache_dir"] or jax.process_count() > 1 or not _is_ours(folder):
        yield
        return
    # XLA's own caches would put the folder's path into every key.
    settings: dict[str, object] = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_enable_xla_caches": "none",
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}

    def apply(values: dict[str, object]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    _prune(folder)
    apply(settings)
    try:
        yield
        with suppress(OSError):
            for entry in folder.glob("jit_*-cache"):
                _size_file(entry).write_text(str(entry.stat().st_size))
    finally:
        apply(before)


def _is_ours(folder: Path) -> bool:
    """Its entries are run as code, so one that another user made, as in /tmp, is not trusted."""
    if folder.exists():
        return folder.stat().st_uid == os.getuid() and os.access(folder, os.W_OK)
    return os.access(folder.parent, os.W_OK)


def _prune(folder: Path) -> None:
    """Drop the oldest entries, and any that is not whole: JAX would fail to read it, and never replace it."""
    with suppress(OSError):  # Another run may be doing the same.
        entries = list(folder.glob("jit_*-cache"))
        entries.sort(key=lambda entry: ("_step" in entry.name, entry.stat().st_mtime))
        for age, entry in enumerate(reversed(entries)):
            size = _size_file(entry)
            whole = size.exists() and size.read_bytes() == str(entry.stat().st_size).encode()
            if age >= _ON_DISK or not whole:
                for path in folder.glob(entry.name.removesuffix("cache") + "*"):
                    remove(path)


def _size_file(entry: Path) -> Path:
    return entry.with_name(entry.name.removesuffix("cache") + "size")
