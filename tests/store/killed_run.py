"""Trains a run unbroken, and again with ten SIGKILLs. Attempts are forks, to import the libraries once."""

import json
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np

import kitlib as kit
from tests.support import TINY

CONFIG = TINY.replace(
    batch_size=4, epochs=8, augment="reference", dropout=0.2, ema=0.9, best_epoch=True, tta=2
)


def die_at(count, owner, name):
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def counted(*arguments, **options):
        if next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments, **options)

    setattr(owner, name, counted)


def attempt(records, out, where, count):
    kit.setup(simulate=2)
    import jax
    from jax._src import compiler

    def announced(backend, module, *arguments, original=compiler.backend_compile_and_load, **options):
        if "jit_training_step" in str(module.operation.attributes["sym_name"]):
            print("\ncompiled training_step", flush=True)
        return original(backend, module, *arguments, **options)

    compiler.backend_compile_and_load = announced
    if where:
        die_at(
            count,
            *{"step": (jax.stages.Compiled, "__call__"), "write": (np.lib.format, "write_array")}[where],
        )
    kit.cross_validate(CONFIG, kit.open_records(records), out=out)


def main(records, folder):
    context, seeded = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["kitlib", "keras", "tensorflow"])
    # An epoch is 8 calls with its validation, and a checkpoint is about 130 arrays.
    moments = [
        moment
        for _ in range(5)
        for moment in (("step", seeded.randint(5, 20)), ("write", seeded.randint(20, 260)))
    ]
    attempts = []
    for name, moment in [("unbroken", (None, 0)), *(("killed", moment) for moment in [*moments, (None, 0)])]:
        out = Path(folder, name)
        process = context.Process(target=attempt, args=(records, out, *moment))
        process.start()
        process.join()
        epochs = len(kit.load_run(out).history) if (out / "run.json").exists() else 0
        attempts.append(
            {"exit": process.exitcode, "half_written": any(out.rglob(".checkpoint*")), "epochs": epochs}
        )
    print("\n" + json.dumps(attempts[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
