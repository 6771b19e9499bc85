"""Writing to the run's folder behind the training, so that the chips do not wait for the disk."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from kitlib.hardware.hosts import on_leader


class Saver:
    """Does each write in its turn, in one thread. A write that fails raises at the next call, or on
    leaving."""

    def __init__(self) -> None:
        self.seconds = 0.0  # Of the longest write so far.
        self._thread = ThreadPoolExecutor(1, "kitlib-saver")
        self._writes: list[Future[None]] = []
        self._checkpoint: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()
        on_leader(self._check)

    def save(self, write: Callable[[], None], *, checkpoint: bool = False) -> None:
        """Where epochs are quicker than the disk, a checkpoint that has not begun gives way to later work."""

        def submit() -> None:
            self._check()
            if self._checkpoint:
                self._checkpoint.cancel()
            self._writes.append(self._thread.submit(self._timed, write))
            self._checkpoint = self._writes[-1] if checkpoint else None

        on_leader(submit)

    def _timed(self, write: Callable[[], None]) -> None:
        began = time.perf_counter()
        write()
        self.seconds = max(self.seconds, time.perf_counter() - began)

    def _check(self) -> None:
        while self._writes and self._writes[0].done():
            if not (write := self._writes.pop(0)).cancelled():
                write.result()
