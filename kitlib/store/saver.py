"""The loop's way to the run's folder. Writes go behind the training, so that the chips never wait for the
disk, and only the first host needs the folder."""

import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

from kitlib._errors import KitError
from kitlib.data.tables.table import Table
from kitlib.hardware.clock import Budget
from kitlib.hardware.hosts import on_leader, say
from kitlib.store.fold import FoldFolder
from kitlib.store.folder import RunFolder
from kitlib.store.recipe import Recipe

T = TypeVar("T")


class Saver:
    """Does each write in its turn, in one thread. One that fails raises at the next call, or on leaving."""

    def __init__(
        self, folder: RunFolder, recipe: Recipe, table: Table, budget: Budget, tensorboard: bool
    ) -> None:
        self.folder = folder
        self.folds = folder.folds(recipe.manifest)
        self._recipe = recipe
        self._table = table
        self._budget = budget
        self._tensorboard = tensorboard
        self._thread = ThreadPoolExecutor(1, "kitlib-saver")
        self._writes: list[Future[None]] = []
        self._checkpoint: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()
        on_leader(self._check)

    def read(self, fold: int, reader: Callable[[FoldFolder], T]) -> T:
        return on_leader(lambda: reader(self.folds[fold]))

    def save(self, fold: int, write: Callable[[FoldFolder], None], *, checkpoint: bool = False) -> None:
        """Queue a write. A checkpoint that is still waiting for the disk is dropped in its favour."""

        def submit() -> None:
            self._check()
            if self._checkpoint:
                self._checkpoint.cancel()
            self._writes.append(self._thread.submit(self._write, fold, write))
            self._checkpoint = self._writes[-1] if checkpoint else None

        on_leader(submit)

    def wait(self) -> None:
        on_leader(lambda: self._thread.submit(lambda: None).result())

    def find_room(self, checkpoint: int, lasting: int) -> None:
        """Choose where checkpoints of so many bytes go, beside `lasting` bytes of weights.

        One is written before an older one is deleted. So keeping two takes room for three.
        """

        def choose() -> None:
            home = next(path for path in (self.folder.path, *self.folder.path.parents) if path.exists())
            scratch = Path(tempfile.gettempdir())
            held = sum(stored.checkpoint_bytes() for stored in self.folds.values())
            free = shutil.disk_usage(home).free + held
            free_scratch = shutil.disk_usage(scratch).free
            free_scratch += sum(stored.checkpoint_bytes(on_scratch=True) for stored in self.folds.values())
            room = (free - lasting) // checkpoint  # How many checkpoints fit beside the weights.
            same_disk = home.stat().st_dev == scratch.stat().st_dev
            left_on_scratch = free_scratch - lasting if same_disk else free_scratch
            if room < 0 or (room < 2 and left_on_scratch < 2 * checkpoint):
                raise KitError(
                    f"The weights take {lasting / 1e9:.3g} GB, two checkpoints {2 * checkpoint / 1e9:.3g}, "
                    f"but '{home}' has {free / 1e9:.3g} GB free and '{scratch}' {free_scratch / 1e9:.3g}. "
                    "Free some room, train fewer `folds` at a time, set freeze_blocks, or drop `ema`."
                )
            if room < 2:
                say(
                    f"Checkpoints do not fit in '{home}', and go to '{scratch}'. If this machine ends, the "
                    "fold in progress starts again. Finished folds are kept."
                )
            for stored in self.folds.values():
                stored.kept = 2 if room > 2 else 1
                stored.on_scratch = room < 2

        on_leader(choose)

    def _write(self, fold: int, write: Callable[[FoldFolder], None]) -> None:
        began = time.perf_counter()
        # The folder is made only now, so that a call which fails at its start leaves `out` free.
        self.folder.create(self._recipe, self._table)
        write(self.folds[fold])
        self.folder.write_history(self._recipe.manifest, self._tensorboard)
        self._budget.timed_write(time.perf_counter() - began)

    def _check(self) -> None:
        while self._writes and self._writes[0].done():
            write = self._writes.pop(0)
            if not write.cancelled():
                write.result()
