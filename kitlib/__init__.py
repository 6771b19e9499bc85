"""Image competitions on TPUs: table -> records -> batches -> run -> blend -> submission.

The names in `__all__` are the public API. Everything else is private and may change.
Importing kitlib loads neither TensorFlow, JAX nor Keras.
"""

from kitlib._errors import KitError, KitWarning

__version__ = "0.1.0"

__all__ = [
    "KitError",
    "KitWarning",
]
