"""Sending batches to the devices while they compute, and timing how long they go hungry."""

import queue
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, Self

_AHEAD = 2
_POLL_SECONDS = 0.002


class Feeder:
    """Runs a generator in a thread, a few items ahead of the caller."""

    def __init__(self, items: Generator[Any, None, None]) -> None:
        self.starved_seconds = 0.0
        self._queue: queue.Queue[Any] = queue.Queue(_AHEAD)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._fill, args=(items,), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        while self._thread.is_alive():
            with suppress(queue.Empty):
                self._queue.get(timeout=_POLL_SECONDS)

    def next(self, devices_idle: Callable[[], bool] = lambda: True) -> Any:
        """The next item. Waiting counts as starvation only while the devices have nothing left to do."""
        while True:
            idle = devices_idle()
            began = time.perf_counter()
            try:
                item = self._queue.get(timeout=None if idle else _POLL_SECONDS)
            except queue.Empty:
                continue
            if idle:
                self.starved_seconds += time.perf_counter() - began
            if isinstance(item, BaseException):
                raise item
            return item

    def _fill(self, items: Generator[Any, None, None]) -> None:
        try:
            with closing(items):
                for item in items:
                    self._queue.put(item)
                    if self._closed.is_set():
                        return
            self._queue.put(RuntimeError("The input pipeline ended early."))
        except BaseException as error:
            self._queue.put(error)
