"""What the kit needs of a backbone, and what its own families share."""

import re
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import keras
import numpy as np

from kitlib._errors import KitError
from kitlib.config.catalog import HUB, IMAGENET_SCALING, NAMED_WEIGHTS, as_shape, check_size, check_weights
from kitlib.config.config import Size
from kitlib.models.layers import InputScaling, Tensor
from kitlib.models.weights import finding
from kitlib.models.weights.finding import from_disk, from_hub, source_in_words
from kitlib.models.weights.weight_files import WeightFile, fill, is_scaling, read_weight_file

Blocks = list[tuple[str | None, list[keras.Variable]]]


class Backbone(ABC):
    architecture: str | None = None  # What a run stores to build this again, where the name is not enough.

    @abstractmethod
    def build(self, size: Size) -> keras.Model:
        """A model from images in 0-255 to features, in Keras's global precision. It scales its own input."""

    @abstractmethod
    def load_weights(self, model: keras.Model, weights: str | None) -> None:
        """Fill what `build` made, and its input scaling: all of it or, on an error, none."""

    @abstractmethod
    def blocks(self, model: keras.Model) -> Blocks:
        """The model's variables from the input up, in groups, each with the name of its block.

        A group whose name is None belongs to the block before it.
        """

    def depths(self, model: keras.Model) -> dict[int, int]:
        """For the `id` of each variable, how many blocks lie above its own."""
        levels, count = _levels(self.blocks(model))
        return {variable: count - level for variable, level in levels.items()}

    def export(self, model: keras.Model, path: Path) -> None:
        """Write the model's weights for PyTorch."""
        raise KitError(
            "Only a backbone from timm, transformers or PyTorch can be exported. Save this one as a Keras "
            'model, with run.model(fold).save("model.keras").'
        )

    def freeze(self, model: keras.Model, share: float) -> set[int]:
        """Stop that share of the blocks from training, with all below them. Gives their variables' ids."""
        return freeze_lowest(model, self.blocks(model), share)


def _levels(blocks: Blocks) -> tuple[dict[int, int], int]:
    """The number of each variable's block, with 0 for what comes before the first; and how many there are."""
    numbers: dict[str, int] = {}
    levels: dict[int, int] = {}
    level = 0
    for block, variables in blocks:
        if block:
            level = numbers.setdefault(block, len(numbers) + 1)
        levels |= dict.fromkeys(map(id, variables), level)
    return levels, len(numbers)


def freeze_lowest(model: keras.Model, blocks: Blocks, share: float) -> set[int]:
    levels, count = _levels(blocks)
    frozen = {variable for variable, level in levels.items() if level <= share * count + 0.5}
    for layer in model._flatten_layers():
        if layer.weights and frozen.issuperset(map(id, layer.weights)):
            layer.trainable = False  # This also stops batch norm from updating its statistics.
    for variable in model.weights:
        variable.trainable &= id(variable) not in frozen
    return frozen


class BuiltIn(Backbone):
    """A family that the kit writes in Keras. The order and shapes of its weights depend on `name` alone."""

    model: ClassVar[type[keras.Model]] = keras.Model
    matches_by_order: ClassVar[bool] = True  # Whether a file's layers may be matched without their names.
    block_name: ClassVar[str]  # A pattern for the start of its layers' names.

    def __init__(self, name: str, pool: str | None = None, drop_path: float | None = None) -> None:
        self.name = name
        self.pool = pool
        self.drop_path = drop_path

    @abstractmethod
    def features(self, x: Tensor) -> Tensor:
        """From scaled images to [batch, channels]."""

    def published(self, weights: str = "imagenet") -> str:
        """Where its pretrained weights are: an address, or "hf:<owner>/<repo>"."""
        raise NotImplementedError

    def input_scaling(self, file: WeightFile) -> list[np.ndarray]:
        """The mean and the deviation, in pixel values, that the file's weights were trained with."""
        return file.scaling or list(np.array(IMAGENET_SCALING))

    def layer_name(self, in_file: str) -> str:
        return in_file

    def how_to_get(self) -> str:
        offline = f"with the internet off, attach {source_in_words(self.published())} as a dataset"
        return f"weights='imagenet' downloads those of {self.name}; {offline}."

    def build(self, size: Size) -> keras.Model:
        check_size(self.name, size)
        images = keras.Input((*as_shape(size), 3), name="images")
        scaled = InputScaling(name="scaling")(images)
        return self.model(images, self.features(scaled), name=self.name)

    def blocks(self, model: keras.Model) -> Blocks:
        blocks: Blocks = []
        for layer in model.layers:
            match = re.match(self.block_name, layer.name)
            blocks.append((match[0] if match else None, layer.weights))
        return blocks

    def find_weights(self, weights: str) -> Path:
        if weights.startswith(HUB):
            return from_hub(weights, with_config=True)
        if weights not in NAMED_WEIGHTS:
            return from_disk(weights, self.name, self.how_to_get())
        source = self.published(weights)
        return from_hub(source) if source.startswith(HUB) else finding.download(source)

    def load_weights(self, model: keras.Model, weights: str | None) -> None:
        check_weights(self.name, weights)
        if weights is None:
            return
        path = self.find_weights(weights)
        file = read_weight_file(path)
        file = replace(file, layers=[(self.layer_name(name), arrays) for name, arrays in file.layers])
        scalings = (arrays for name, arrays in file.layers if name == "scaling" and is_scaling(arrays))
        stored_scaling = next(scalings, None)
        try:
            fill(model, file, stored_scaling or self.input_scaling(file), by_order=self.matches_by_order)
        except KitError as error:
            raise KitError(f"'{path}' {error}. {self.how_to_get()}") from None
