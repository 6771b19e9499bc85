"""Importing the libraries that are large, or that a platform may lack."""

import importlib
import os
import sys
from contextlib import suppress
from typing import Any

from kitlib._bootstrap import PACKAGES
from kitlib._errors import KitError


def require(module: str, purpose: str) -> Any:
    """Import `module`, or raise a KitError with the command that installs it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise KitError(
            f"{purpose} needs {package}, which is not installed. "
            f"Install it with: pip install {PACKAGES.get(package, package.replace('_', '-'))}"
        ) from error


def prefer_jax_backend() -> None:
    """Keras fixes its backend when first imported, and importing TensorFlow can import it."""
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "jax"
    # Real faults arrive as exceptions. What it logs as errors, such as a missing GPU driver, is none here.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def tensorflow() -> Any:
    """TensorFlow, for records and tf.data only: it sees no GPU, so it takes none of JAX's memory."""
    prefer_jax_backend()
    try:
        tf = require("tensorflow", "Working with TFRecords")
    except AttributeError as error:
        if "_tf_api_names" not in str(error):
            raise
        raise KitError(
            'This TensorFlow does not load beside NumPy 2.6 or later. Run: pip install "numpy<2.6", and then '
            "restart Python."
        ) from error
    with suppress(RuntimeError):  # The user's own code has already started TensorFlow's devices.
        tf.config.set_visible_devices([], "GPU")
    return tf
