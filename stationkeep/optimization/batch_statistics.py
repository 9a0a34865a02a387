"""BatchNorm statistics for averaged weights, which need no data and no further forward pass.

A layer's moving statistics describe the last hundred steps, and lag behind the weights. Each step's change in
them shows that batch's own mean and variance, and these are averaged with the same decay as the weights.
"""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import layers_in
from stationkeep._compat.variables import copies, plain, strategy_of
from stationkeep.distribute.replicas import Replicas
from stationkeep.optimization.variables import scope_of

Pairs = list[tuple[tf.Variable, tf.Variable]]
# One batch's statistics are noisy. However short the average of the weights is, theirs spans about 20 batches.
_LEAST_DECAY = 0.9
# No variance is negative, so this marks statistics that no update has seen yet.
_UNSEEN = -1.0
_PASSES = "_stationkeep_passes_per_step"
# The variance of a pruned channel decays to zero.
_TINY_VARIANCE = 1e-12
# In forward passes, how much further a variance may seem to have fallen through rounding alone.
_ROUNDING = 0.05


def batch_norms_in(models: Iterable[Any]) -> list[Any]:
    """Returns the built BatchNorm layers inside `models`."""
    return [layer for layer in layers_in(models) if getattr(layer, "moving_variance", None) is not None]


def note_passes_per_step(norm: Any, passes: int) -> None:
    """Records how many forward passes update a layer's statistics in one step. It is 1 unless this is called."""
    vars(plain(norm.moving_variance))[_PASSES] = passes


def can_follow(norm: Any) -> bool:
    """Returns whether a layer's statistics move by the usual rule, in numbers fine enough to show one batch."""
    momentum = getattr(norm, "momentum", None)
    is_usual = isinstance(momentum, numbers.Real) and momentum < 1 and not getattr(norm, "renorm", False)
    return norm.trainable and is_usual and plain(norm.moving_variance).dtype.size >= 4


class AveragedStatistics:
    """Averages the means and the standard deviations of the batches that some BatchNorm layers have seen.

    The standard deviation of a mean of activations is at most the mean of their standard deviations, which makes
    that a closer estimate than the mean of their variances.

    Args:
        norms: BatchNorm layers. Frozen ones are left out.
        create: Makes a variable with the value of a given one, and a suffix to its name.
        earlier: Its variables are reused for the layers that both cover.

    Attributes:
        pairs: Each moving mean with its average, and then each moving variance with its average.
        previous: The same statistics, each with its value at the last update.
        slots: All the variables that it keeps.
    """

    def __init__(
        self,
        norms: Iterable[Any],
        create: Callable[[tf.Variable, str], tf.Variable],
        earlier: "AveragedStatistics | None" = None,
    ) -> None:
        self.norms = list(filter(can_follow, norms))
        live = [plain(getattr(n, name)) for name in ("moving_mean", "moving_variance") for n in self.norms]
        kept = {id(row[0]): row for row in earlier._rows} if earlier else {}

        def row_of(variable: tf.Variable) -> tuple[tf.Variable, tf.Variable, tf.Variable]:
            previous = create(variable, "/previous")
            _forget(previous)
            return variable, create(variable, ""), previous

        self._rows: list[tuple[tf.Variable, tf.Variable, tf.Variable]] = [
            kept.get(id(variable)) or row_of(variable) for variable in live
        ]
        self.pairs: Pairs = [(variable, average) for variable, average, _ in self._rows]
        self.previous: Pairs = [(variable, previous) for variable, _, previous in self._rows]
        self.slots = [slot for _, slot in [*self.pairs, *self.previous]]
        self._previous = {id(variable): previous for variable, previous in self.previous}

    def previous_of(self, variable: Any) -> tf.Variable | None:
        return self._previous.get(id(plain(variable)))

    def update(self, rate: tf.Tensor, step: Any, stride: int, calls: int) -> None:
        """Blends in the batches since the last update, in cross-replica context. All layers share each operation.

        Args:
            rate: The share that the weights of this update get in their average.
            stride: The updates of the optimizer since the last call.
            calls: The steps that make one update of the optimizer.
        """
        variables, averages, previous = map(list, zip(*self._rows, strict=True))
        dtype = max((variable.dtype for variable in variables), key=lambda each: each.size)
        live = _mean_over_replicas(variables, dtype)
        average, before = _joined(averages, dtype), _joined(previous, dtype)
        step = tf.cast(step, dtype)
        # The first update starts from the statistics that the averages were made with. If they first see a run
        # later on, as after a checkpoint that lacks them, they start from its moving statistics.
        is_unseen = before[1] < 0
        is_late = is_unseen & (step > stride)  # A mesh crashes where a scalar chooses between vectors.
        before = [
            tf.where(is_late, now, tf.where(is_unseen, initial, seen))
            for now, initial, seen in zip(live, average, before, strict=True)
        ]
        share = self._share_of_batches(live[1], before[1], stride * calls)
        mean, variance = (old + (now - old) / share for old, now in zip(before, live, strict=True))
        rate = tf.minimum(tf.cast(rate, dtype), tf.maximum(stride / step, 1 - _LEAST_DECAY**stride))
        rate = tf.where(is_unseen, tf.ones([], dtype), rate)
        deviation = tf.sqrt(average[1])
        change = rate * (tf.sqrt(tf.maximum(variance, 0)) - deviation)
        # Adding to the variance leaves a constant one exact, which squaring its root would not.
        variance = tf.maximum(average[1] + change * (2 * deviation + change), 0)
        _assign(averages, [average[0] + rate * (mean - average[0]), variance])
        _assign(previous, live)

    def _share_of_batches(self, variance: tf.Tensor, before: tf.Tensor, steps: int) -> tf.Tensor:
        """Returns, for each channel, the share of its moving statistics that came from the last `steps` steps."""
        logs = [
            np.full(
                math.prod(norm.moving_variance.shape),
                steps
                * vars(plain(norm.moving_variance)).get(_PASSES, 1)
                * math.log(max(norm.momentum, 1e-9)),
            )
            for norm in self.norms
        ]
        log_kept = tf.constant(np.concatenate(logs), variance.dtype)
        # A variance that has fallen further than those passes allow proves that there were more, as in a loop of
        # the user's own. Without this, the batches would seem to have had a negative variance.
        fall = tf.math.log((variance + _TINY_VARIANCE) / (before + _TINY_VARIANCE)) / log_kept
        factor = tf.maximum(tf.math.ceil(tf.reduce_max(fall) - _ROUNDING), 1)
        return -tf.math.expm1(factor * log_kept)

    def reset(self) -> None:
        """Sets the averages to the moving statistics."""
        for variable, average, previous in self._rows:
            with scope_of(variable):
                value = variable.read_value()
            for part in copies(average):
                part.assign(value, read_value=False)
            _forget(previous)

    def are_unseen(self) -> bool:
        """Returns whether no update has reached the averages yet. Call it outside a graph."""
        variances = self.previous[len(self.norms) :]
        return bool(variances) and all(tf.reduce_max(copies(seen)[0]) < 0 for _, seen in variances)


def _forget(previous: tf.Variable) -> None:
    for part in copies(previous):
        part.assign(np.full(part.shape, _UNSEEN, part.dtype.as_numpy_dtype), read_value=False)


def _joined(variables: list[tf.Variable], dtype: tf.DType) -> list[tf.Tensor]:
    """Reads the means into one vector, and the variances that follow them into another."""
    values = [tf.cast(variable.read_value(), dtype) for variable in variables]
    values = [value if value.shape.rank == 1 else tf.reshape(value, [-1]) for value in values]
    half = len(values) // 2
    return [tf.concat(values[:half], 0), tf.concat(values[half:], 0)]


def _mean_over_replicas(variables: list[tf.Variable], dtype: tf.DType) -> list[tf.Tensor]:
    """Reads the statistics as `_joined` does. Several workers get the same result, from one exchange."""
    replicas = Replicas(strategy_of(variables[0]))
    if replicas.workers == 1:
        return _joined(variables, dtype)
    own = [tf.stack(_joined(list(parts), dtype)) for parts in zip(*map(copies, variables), strict=True)]
    return tf.unstack(replicas.strategy.reduce("MEAN", replicas.spread(own), axis=None), 2)


def _assign(variables: list[tf.Variable], joined: list[tf.Tensor]) -> None:
    sizes = [variable.shape.num_elements() for variable in variables[: len(variables) // 2]]
    values = [value for vector in joined for value in tf.split(vector, sizes)]
    for variable, value in zip(variables, values, strict=True):
        value = value if variable.shape.rank == 1 else tf.reshape(value, variable.shape)
        strategy_of(variable).extended.update(
            variable, _assign_part, (tf.cast(value, variable.dtype),), group=False
        )


def _assign_part(part: tf.Variable, value: tf.Tensor) -> None:
    part.assign(value, read_value=False)
