"""Several hosts that run the same program: joining them, and letting the first act for all."""

import pickle
import sys
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from kitlib._arguments import whole_number
from kitlib._errors import KitError

T = TypeVar("T")


def join(hosts: int | str | None, host: int | None, coordinator: str | None) -> None:
    """Start jax.distributed, but only when asked: on a TPU VM it can wait for the metadata server."""
    if hosts is None and host is None and coordinator is None:
        return
    all_given = hosts not in (None, "auto") and host is not None and bool(coordinator)
    if all_given:
        hosts = whole_number("hosts", hosts, 1, 4096)
        host = whole_number("host", host, 0, hosts - 1)
    elif (hosts, host, coordinator) != ("auto", None, None):
        raise KitError(
            f"hosts={hosts!r}, host={host!r} and coordinator={coordinator!r} do not describe a cluster. Pass "
            'hosts="auto" alone on a TPU pod slice, or all three, as in hosts=2, host=0, '
            'coordinator="name:1234".'
        )
    import jax

    if jax.distributed.is_initialized():
        return
    try:
        if isinstance(hosts, int):
            jax.distributed.initialize(coordinator, hosts, host, cluster_detection_method="deactivate")
        else:
            jax.distributed.initialize()
    except (RuntimeError, ValueError) as error:
        raise KitError(
            f"The hosts could not be joined: {error} Call kit.setup(hosts=...) on every host, before any use "
            "of JAX."
        ) from error


def _joined() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def is_leader() -> bool:
    return not _joined() or sys.modules["jax"].process_index() == 0


def say(message: str) -> None:
    if is_leader():
        print(message, flush=True)


def on_leader(action: Callable[[], T]) -> T:
    """Run `action` on the first host, and give every host its result or its error.

    So only one host needs the run folder, and all take the same decisions.
    """
    if not _joined():
        return action()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    message = b""
    failure = None
    if is_leader():
        try:
            message = pickle.dumps(action())  # It only travels between this job's hosts, and is never stored.
        except BaseException as error:  # Whatever it is, the others must not wait for ever.
            failure = error
            message = _portable(error)
    # The length is a power of two, because each new length is a new compilation.
    bits = int(broadcast_one_to_all(np.int32(len(message).bit_length())))
    buffer = np.zeros(2**bits, np.uint8)
    buffer[: len(message)] = np.frombuffer(message, np.uint8)
    received = np.asarray(broadcast_one_to_all(buffer), np.uint8)
    result = pickle.loads(received.tobytes())
    if isinstance(result, BaseException):
        raise failure or result
    return result


def _portable(error: BaseException) -> bytes:
    """The error as a pickle that the other hosts can load, or else a KitError that describes it."""
    try:
        message = pickle.dumps(error)
        pickle.loads(message)
    except Exception:
        return pickle.dumps(KitError(f"The first host stopped with {error!r}. Its output has the details."))
    return message
