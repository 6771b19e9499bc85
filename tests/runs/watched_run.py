"""A five-fold run in a process of its own, which reports what it compiled and held."""

import json
import sys

import jax
import psutil

import kitlib as kit
from tests.support import TINY


def main(records, out):
    kit.setup(simulate=8)
    import keras

    from kitlib.engine import loop

    seen = {"compiled": [], "devices": [], "bfloat16": [], "memory": []}

    def on_event(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            seen["compiled"].append(fun_name)

    def train_epoch(step, *arguments, original=loop.train_epoch):
        state, row = original(step, *arguments)
        seen["devices"].append(min(len(array.devices()) for array in jax.tree.leaves(state)))
        seen["bfloat16"].append("bf16[" in step.compiled.as_text())
        return state, row

    def train(*arguments, original=loop.Loop.train_fold):
        result = original(*arguments)
        seen["memory"].append(psutil.Process().memory_info().rss)
        keras.backend.clear_session()  # Which drops Keras's distribution and precision.
        return result

    jax.monitoring.register_event_duration_secs_listener(on_event)
    loop.train_epoch, loop.Loop.train_fold = train_epoch, train
    config = TINY.replace(
        epochs=1,
        precision="bfloat16",
        augment="reference",
        metadata=["diagnosis", "serial"],
        class_weights="balanced",
        tta=2,
    )
    kit.cross_validate(config, kit.open_records(records), out=out)
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
