"""The built-in models softmax, mlp and cnn, and the defaults that each trains with."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers

from tfrig.common.errors import InputError
from tfrig.common.job import TrainSettings
from tfrig_trainer.models.examples import Examples
from tfrig_trainer.models.recipe import Recipe

#: Two 5x5 convolutions with pooling leave nothing of a smaller image.
MIN_IMAGE_SIDE = 16
#: The learning rate for a table or a regression.
TABLE_RATE = 0.1
#: An outlier in a table can give a gradient of any size, so its global norm is clipped to this.
TABLE_CLIP_NORM = 1.0
#: The mean squared norm of an MNIST image, for which the default learning rates were chosen.
MNIST_SQUARED_NORM = 88
#: The default learning rates are kept for examples whose mean squared norm is below this.
MAX_USUAL_SQUARED_NORM = 200
#: The mean squared norm is estimated from at most this many examples.
NORM_SAMPLE_SIZE = 256


def _softmax_layers(shape: tuple[int, ...]) -> list[Any]:
    return [layers.Flatten()]


def _mlp_layers(shape: tuple[int, ...]) -> list[Any]:
    return [layers.Flatten(), layers.Dense(128, activation="relu", name="hidden")]


def _cnn_layers(shape: tuple[int, ...]) -> list[Any]:
    return [
        layers.Reshape(_image_shape(shape)),
        layers.Conv2D(16, 5, activation="relu", name="conv_1"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 5, activation="relu", name="conv_2"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.25),
        layers.Dense(128, activation="relu", name="hidden"),
        layers.Dropout(0.25),
    ]


def _image_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the (height, width, channels) of examples of this shape. A flat one is taken for a square."""
    image = shape
    if len(shape) == 1:
        side = math.isqrt(shape[0])
        image = (side, side, 1)
    elif len(shape) == 2:
        image = (*shape, 1)
    if len(image) != 3 or math.prod(image) != math.prod(shape) or min(image[:2]) < MIN_IMAGE_SIDE:
        raise InputError(
            f"cnn needs images of at least {MIN_IMAGE_SIDE}x{MIN_IMAGE_SIDE}, and these examples have shape "
            f"{shape}. Use --model mlp, or a model file of your own."
        )
    return image


@dataclass(frozen=True)
class BuiltIn:
    #: Makes the layers between the input and the output layer, from the shape of one example.
    hidden_layers: Callable[[tuple[int, ...]], list[Any]]
    epochs: int
    learning_rate: float


BUILT_IN = {
    "softmax": BuiltIn(_softmax_layers, epochs=10, learning_rate=0.4),
    "mlp": BuiltIn(_mlp_layers, epochs=20, learning_rate=0.6),
    "cnn": BuiltIn(_cnn_layers, epochs=10, learning_rate=0.25),
}


def default_learning_rate(
    settings: TrainSettings, train: Examples, is_table: bool, say: Callable[[str], None]
) -> float:
    """Return the model's default learning rate, lowered for inputs that are much larger than MNIST's.

    A step changes a dense layer's outputs in proportion to its input's squared norm, and too large a step kills all
    its ReLU units.
    """
    if is_table:
        return TABLE_RATE
    rate = BUILT_IN[settings.model].learning_rate
    stride = 1 + len(train) // NORM_SAMPLE_SIZE
    sample = np.asarray(train.x[::stride], np.float64) * train.scales[0]
    squared_norm = float(np.square(sample).sum() / len(sample))
    if settings.model == "cnn" or squared_norm < MAX_USUAL_SQUARED_NORM:
        return rate
    lower = float(f"{rate * MNIST_SQUARED_NORM / squared_norm:.2g}")
    say(f"The learning rate is {lower:g} instead of {rate:g}, because these examples have a larger norm than MNIST's.")
    return lower


def built_in_recipe(
    settings: TrainSettings,
    train: Examples,
    test: Examples,
    learning_rate: float,
    is_table: bool = False,
    classes: list[str] | None = None,
) -> Recipe:
    """Build and compile a built-in model: a classifier if the labels are class numbers, and else a regression."""
    built_in = BUILT_IN[settings.model]
    shape = train.x.shape[1:]
    # Plain SGD has the cheapest step, and averaging the workers' single steps equals one step on their joint batch.
    optimizer = keras.optimizers.SGD(learning_rate, global_clipnorm=TABLE_CLIP_NORM if is_table else None)
    # A layer draws its initializer's seed when it is made, so seeded weights depend on the output layers coming first.
    if train.has_classes:
        class_count = max(int(train.y.max()) + 1, int(test.y.max()) + 1, 2, len(classes or ()))
        output_layers = [layers.Dense(class_count, activation="softmax", name="scores")]
        objective: dict[str, Any] = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    else:
        output_layers, variance = _regression_layers(train.y)
        objective = {"loss": "mse", "loss_weights": 1 / variance, "metrics": ["mae"]}
    model = keras.Sequential([keras.Input(shape), *built_in.hidden_layers(shape), *output_layers], name=settings.model)
    model.compile(optimizer, **objective)
    epochs = settings.epochs or built_in.epochs
    return Recipe(model, epochs, learning_rate, decays=True, train=train, test=test)


def _regression_layers(y: Any) -> tuple[list[Any], float]:
    """Return output layers that predict standardized targets and restore their units, and the targets' variance."""
    columns = np.asarray(y, np.float64).reshape(len(y), -1)
    deviation = columns.std(axis=0)
    deviation = np.where(deviation > 0, deviation, 1)
    output_layers = [
        layers.Dense(columns.shape[1], kernel_initializer="zeros", name="estimate"),
        layers.Rescaling(deviation.tolist(), columns.mean(axis=0).tolist(), name="units"),
    ]
    if y.ndim > 2:
        output_layers.append(layers.Reshape(y.shape[1:]))
    return output_layers, float((deviation**2).mean())
