"""The child process: a job comes in on stdin, and the figures go to the file named in its argument."""

import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import keras

from kitlib._errors import KitError
from kitlib.config.blueprint import Blueprint
from kitlib.config.recipe import precision_on
from kitlib.engine.step import TrainingStep
from kitlib.hardware.devices import arrange
from kitlib.hardware.mesh import Placement
from kitlib.runs.preflight import compiler


def compile_steps(job: dict[str, Any]) -> dict[str, Any]:
    keras.saving.get_custom_objects().update(job["layers"])
    blueprint = Blueprint.from_dict(job["blueprint"])
    blueprint = replace(blueprint, config=blueprint.config.replace(**job["functions"]))
    hardware = arrange(compiler.devices(compiler.TARGETS[job["target"]]), job["cores_per_replica"])
    step = TrainingStep(blueprint, precision_on(blueprint.config, hardware), Placement(hardware))
    state = step.initial_state()
    figures = {"state": _size(state), "weights": _size(state["weights"])}
    figures["training"] = compiler.measure(step.lower())
    if figures["training"]["fits"]:
        figures["prediction"] = compiler.measure(step.prediction.lower())
    return figures


def _size(arrays: Any) -> Any:
    return sum(array.nbytes for array in jax.tree.leaves(arrays))


if __name__ == "__main__":
    try:
        result = compile_steps(pickle.load(sys.stdin.buffer))
    except KitError as error:
        result = {"error": str(error)}
    Path(sys.argv[1]).write_text(json.dumps(result), encoding="utf-8")
