"""The child process: a job comes in on stdin, and the figures go to the file named in its argument."""

import json
import math
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import keras

from kitlib._errors import KitError
from kitlib.config.blueprint import Blueprint
from kitlib.config.config import precision_on
from kitlib.engine.step import TrainingStep
from kitlib.hardware.devices import arrange
from kitlib.hardware.memory import HEADROOM
from kitlib.hardware.mesh import Placement
from kitlib.runs.preflight import compiler


def compile_steps(job: dict[str, Any]) -> dict[str, Any]:
    keras.saving.get_custom_objects().update(job["layers"])
    blueprint = Blueprint.from_dict(job["blueprint"])
    blueprint = replace(blueprint, config=blueprint.config.replace(**job["functions"]))
    config = blueprint.config
    chip = compiler.TARGETS[job["target"]]
    here = Placement(arrange(jax.local_devices()[:1], 1))
    footprint = TrainingStep.of_shapes(blueprint, "float32", here).footprint(chip.chips)
    figures: dict[str, Any] = {
        "state": footprint.on_a_device(footprint.state),
        "weights": footprint.on_a_device(footprint.weights),
        "by_shapes": footprint.needed() + footprint.reserve,
        "objection": footprint.objection(chip.memory, footprint.reserve),
    }
    # Only the compiler knows the activations' size, so it gets every model that fits without them.
    if not job["compile"] or footprint.objection(chip.memory):
        return figures
    hardware = arrange(compiler.devices(chip), job["cores_per_replica"])
    step = TrainingStep(blueprint, precision_on(config, hardware), Placement(hardware))
    figures["training"] = compiler.measure(step.lower())
    needed = figures["training"]["memory"] or math.inf
    if config.remat == "auto" and needed > HEADROOM * chip.memory:  # As training itself would choose.
        recomputing = compiler.measure(step.lower(remat=True))
        if (recomputing["memory"] or math.inf) < needed:
            figures |= {"training": recomputing, "remat": True}
    if figures["training"]["fits"]:
        figures["prediction"] = compiler.measure(step.prediction.lower())
    return figures


if __name__ == "__main__":
    try:
        result = compile_steps(pickle.load(sys.stdin.buffer))
    except KitError as error:
        result = {"error": str(error)}
    Path(sys.argv[1]).write_text(json.dumps(result), encoding="utf-8")
