"""Wall time beside CPU time, which shows whether other work had the cores."""

import time
from collections.abc import Callable
from typing import Any


def timed(title: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **options: Any) -> Any:
        wall, cpu = time.perf_counter(), time.process_time()
        result = function(*args, **options)
        print(
            f"{title}: {time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} CPU s", flush=True
        )
        return result

    return run
