"""Importing the libraries that are large, or that a platform may lack."""

import importlib.util
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

from kitlib._bootstrap import PACKAGES
from kitlib._errors import KitError, MissingPackage


def require(module: str, purpose: str) -> Any:
    """Import `module`, or raise a KitError with the command that installs it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        distribution = PACKAGES.get(package, package.replace("_", "-"))
        raise MissingPackage(
            f"{purpose} needs {package}, which is not installed. Install it with: pip install {distribution}"
        ) from error


def prefer_jax_backend() -> None:
    """Keras fixes its backend when first imported, and importing TensorFlow can import it."""
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "jax"
    # TensorFlow raises its real faults. What it only logs, such as a missing GPU driver, does no harm here.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # It announces oneDNN whatever that level is, and reading records has no use for it.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


@cache
def keep_triton_from_tensorflow() -> None:
    """Load triton, which PyTorch imports when it pleases, so that it keeps to its own copy of LLVM.

    TensorFlow 2.20 and 2.21 show theirs to the whole process, and a later import of triton then crashes it.
    """
    names = ("tensorflow", "tensorflow-cpu")
    versions = [found.version for name in names for found in metadata.distributions(name=name)]
    clashes = any(version.startswith(("2.20.", "2.21.")) for version in versions)
    if not (clashes and importlib.util.find_spec("triton")):
        return
    flags = sys.getdlopenflags()
    if "tensorflow" in sys.modules:  # The user's own code came first.
        sys.setdlopenflags(flags | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        with suppress(ImportError, OSError):  # The kit has no use for it, and PyTorch does without.
            importlib.import_module("triton")
    finally:
        sys.setdlopenflags(flags)


def tensorflow() -> Any:
    """TensorFlow, for records and tf.data only: it sees no GPU, so it takes none of JAX's memory."""
    prefer_jax_backend()
    keep_triton_from_tensorflow()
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
