"""Keeping compiled steps in the run folder, so that they reach the machine that resumes the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


@contextmanager
def compilation_cache_in(folder: Path) -> Iterator[None]:
    """A cache of the user's own is left in charge. Several hosts need not share a disk, and keep none."""
    if jax.config.values["jax_compilation_cache_dir"] or jax.process_count() > 1:
        yield
        return
    # XLA's own caches would put the folder's path into every key.
    settings = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_enable_xla_caches": "none"}
    before = {name: jax.config.values[name] for name in settings}

    def apply(values: dict[str, str]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    try:
        yield
    finally:
        apply(before)
