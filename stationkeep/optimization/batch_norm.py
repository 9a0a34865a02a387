"""Recomputes BatchNorm statistics for the weights that a model currently holds."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.layers import layers_in, seed_variables
from stationkeep._compat.variables import plain, strategy_of
from stationkeep.optimization.batch_statistics import batch_norms_in
from stationkeep.optimization.inputs import input_batches, is_endless, source_of
from stationkeep.optimization.variables import Undo, distinct, scope_of

# A variance so large that any batch's own variance is negligible beside it.
_PROBE = 2.0**80


@contextlib.contextmanager
def recalibrated_batch_norm(
    model: Any, data: Any, *, steps: int | None = None, batch_size: int = 32
) -> Iterator[None]:
    """Sets the model's BatchNorm statistics to those of `data` under its current weights, inside this context.

    The model runs over `data` in training mode. Each layer gets the mean and variance of all its inputs
    together. Frozen layers keep their statistics. On exit the old statistics are restored, bit for bit.

    ```python
    with optimizer.averaged_weights(), optimization.recalibrated_batch_norm(model, train, steps=100):
        model.evaluate(validation)
    ```

    Args:
        model: A built model of either Keras.
        data: Anything that `fit` takes: arrays, as `x` or `(x, y)`; a dataset, a `PyDataset`, a `Sequence` or a
            generator; or a list of batches. Only `x` is used.
        steps: The most batches to use. Endless data needs it.
        batch_size: The rows in a batch of arrays, which are read in a fixed random order.
    """
    batch_size = _checks.integer("batch_size", batch_size, minimum=1)
    data = source_of(data)
    if steps is not None:
        steps = _checks.integer("steps", steps, minimum=1)
    elif is_endless(data):
        raise ValueError("`data` is endless. Pass `steps`, the number of batches to use.")
    layers = layers_in([model])
    norms = batch_norms_in([model])
    if not norms:
        raise ValueError(f"This {type(model).__name__} has no built BatchNormalization layer to recalibrate.")
    inputs = itertools.islice(input_batches(model, data, batch_size), steps)
    seeds = [seed for layer in layers for seed in seed_variables(layer)]
    undo = Undo(distinct([*model.non_trainable_weights, *seeds]))
    statistics = [_Statistics(plain(norm.moving_mean), plain(norm.moving_variance)) for norm in norms]
    with scope_of(statistics[0].mean), undo.restoring():
        strategy = strategy_of(statistics[0].mean)

        @tf.function(reduce_retracing=True)
        def forward(x: Any) -> None:
            strategy.run(lambda: model(x, training=True))

        statistics = _measure(statistics, inputs, forward, undo)
    with undo.restoring():
        for entry in statistics:
            entry.assign(*entry.pooled())
        yield


def _measure(
    statistics: list["_Statistics"], inputs: Iterator[Any], forward: Callable[[Any], None], undo: Undo
) -> list["_Statistics"]:
    """Runs the model over `inputs`, and returns the filled-in statistics of the layers that training updates."""
    first = next(inputs, None)
    if first is None:
        raise ValueError("`data` has no batches to recalibrate BatchNorm with.")
    # A pass keeps some share of the old statistics. Measuring it covers layers that are frozen, shared or
    # called with `training=False`, and sets no `momentum` that a trace of the model would remember.
    with undo.restoring():
        for entry in statistics:
            entry.assign(0.0, _PROBE)
        forward(first)
        for entry in statistics:
            entry.share = 1 - float(entry.variance.numpy().min()) / _PROBE
    statistics = [entry for entry in statistics if entry.share > 1e-6]
    for x in itertools.chain([first], inputs):
        for entry in statistics:
            entry.assign(0.0, 0.0)
        forward(x)
        for entry in statistics:
            entry.add_batch(tf.nest.flatten(x)[0].shape[0])
    return statistics


class _Statistics:
    """One BatchNorm layer's moving mean and variance, and their sums over the batches seen so far."""

    def __init__(self, mean: tf.Variable, variance: tf.Variable) -> None:
        self.mean = mean
        self.variance = variance
        self.share = 0.0
        self._rows = 0
        self._sums = np.zeros([2, *mean.shape])

    def assign(self, mean: Any, variance: Any) -> None:
        for variable, value in ((self.mean, mean), (self.variance, variance)):
            variable.assign(np.full(variable.shape, value, variable.dtype.as_numpy_dtype))

    def add_batch(self, rows: int) -> None:
        mean = self.mean.numpy().astype(np.float64) / self.share
        variance = self.variance.numpy().astype(np.float64) / self.share
        self._sums += rows * np.stack([mean, variance + mean**2])
        self._rows += rows

    def pooled(self) -> tuple[np.ndarray, np.ndarray]:
        mean, square = self._sums / self._rows
        return mean, np.maximum(square - mean**2, 0)
