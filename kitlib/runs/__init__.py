"""What users call to train, and the `Run` that they get. The engine is loaded on first use."""

from importlib import import_module

from kitlib.hardware import devices

# So that Keras can load a saved `run.model(fold)` in any process that has called `setup`.
devices.once_keras_is_loaded.append(lambda: import_module("kitlib.models.network"))
