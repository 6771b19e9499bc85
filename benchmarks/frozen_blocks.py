"""A training step of DINOv2-small at 112 px with three quarters of its blocks frozen, against none frozen."""

import statistics
import time

import numpy as np

import kitlib as kit

CONFIG = kit.Config(backbone="transformers:facebook/dinov2-small", size=112, batch_size=8, optimizer="adamw")
ROUNDS = 5


def main() -> None:
    hardware = kit.setup()
    import jax

    from kitlib.config.blueprint import Blueprint
    from kitlib.engine.step import TrainingStep
    from kitlib.hardware.mesh import Placement
    from kitlib.tasks.kinds import Binary

    def seconds(share: float) -> float:
        blueprint = Blueprint(CONFIG.replace(freeze_blocks=share), Binary(("0", "1")), {})
        step = TrainingStep(blueprint, "float32", Placement(hardware))
        shapes = step.prediction.batch_shapes(step.heads)
        batch = step.placement.split(jax.tree.map(lambda one: np.ones(one.shape, one.dtype), shapes))
        state, rate = step.prediction.place((step.initial_state(), np.array(0, np.float32)))
        times = []
        for _ in range(1 + ROUNDS):  # The first compiles.
            began = time.perf_counter()
            state, _ = jax.block_until_ready(step.compiled(state, batch, rate))
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    free, frozen = seconds(0), seconds(0.75)
    print(f"A step takes {frozen:.2f} s, against {free:.2f} s: {frozen / free:.2f} of the time")


if __name__ == "__main__":
    main()
