"""Running averages of variables, independent of any optimizer or model."""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from stationkeep._compat.tracing import is_plain_graph
from stationkeep._compat.variables import (
    copies,
    differs_by_replica,
    host_variable,
    is_undistributed,
    plain,
    strategy_of,
)
from stationkeep.optimization.batch_statistics import AveragedStatistics
from stationkeep.optimization.decay import DecayProfile, blend_rate
from stationkeep.optimization.variables import compiled, distinct, scope_of

# XLA's single pass over a weight is quicker than two plain ones only where the weight is large, and the model
# does not fit in the processor's cache.
_FUSED_SIZE, _FUSED_TOTAL = 2**15, 2**22
# An average, its weight's value, and the rate.
_Move = tuple[tf.Variable, tf.Tensor, tf.Tensor]
# Maps the id of an average to a function that replaces its usual update, and is called with the rate.
Blends = Mapping[int, Callable[[tf.Tensor], None]]


def can_average(variable: tf.Variable) -> bool:
    """Returns whether `variable` can be averaged.

    Integers, seeds, masks, and totals that are summed over replicas, such as a metric's, cannot.
    """
    is_mask = not variable.trainable and re.search(r"(^|[/_])mask(_\d+)?(:\d+)?$", variable.name)
    is_on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
    is_total = is_on_read and variable.aggregation == tf.VariableAggregation.SUM
    return (variable.dtype.is_floating or variable.dtype.is_complex) and not (is_mask or is_total)


def _is_on_mesh(variable: tf.Variable) -> bool:
    return isinstance(getattr(variable, "layout", None), tf.experimental.dtensor.Layout)


class Averages:
    """A running average of each variable that `can_average`, in float32 or wider, from its current value.

    An update does `average += (1 - decay) * (weight - average)`, which leaves a constant weight exact.

    Args:
        variables: Variables of TensorFlow or of either Keras.
        decay: The decay at each update.
        start_step: Before this update, the averages follow the weights.
        update_every: Only updates that are a multiple of this are blended in.
        on_host: Keeps one copy of each average in the host's memory, not one on each device.
        name: The suffix of the new variables' names.
        previous: An earlier `Averages`, whose averages are reused for the variables that both cover.
        norms: BatchNorm layers, whose statistics are to go with the averages.

    Attributes:
        weights: The plain variables that are averaged.
        values: Their averages, in the same order.
        statistics: The statistics that go with them.
    """

    def __init__(
        self,
        variables: Iterable[Any],
        decay: DecayProfile,
        *,
        start_step: int = 0,
        update_every: int = 1,
        on_host: bool = False,
        name: str = "average",
        previous: "Averages | None" = None,
        norms: Iterable[Any] = (),
    ) -> None:
        self.decay = decay
        self.start_step = start_step
        self.update_every = update_every
        self._on_host = on_host
        self.weights = [variable for variable in distinct(variables) if can_average(variable)]
        if on_host and any(map(_is_on_mesh, self.weights)):
            raise ValueError(
                "`on_host=True` does not work with weights on a DTensor mesh, where each average is split "
                "like its weight. Leave it out."
            )
        with tf.init_scope():
            kept = [previous.of(weight) if previous else None for weight in self.weights]
            self.values = [
                self._create(weight, name, self._lives_on_host(weight)) if average is None else average
                for weight, average in zip(self.weights, kept, strict=True)
            ]
            self.statistics: AveragedStatistics = AveragedStatistics(
                norms,
                lambda variable, suffix: self._create(variable, name + suffix, on_host=False),
                previous.statistics if previous else None,
            )
        self.pairs = list(zip(self.weights, self.values, strict=True))
        self._shown = [*self.pairs, *self.statistics.pairs]
        self._by_weight = {id(weight): average for weight, average in self._shown}
        is_large = sum(average.shape.num_elements() or 0 for average in self.values) >= _FUSED_TOTAL
        self._may_fuse = is_large and sys.platform == "linux"  # XLA is not in every platform's build.
        self._unrounded: dict[int, tf.Tensor] = {}
        self._compiled_swap = compiled(self._swap)
        self._compiled_show = compiled(lambda: self.assign_to(self.replaced))

    @property
    def replaced(self) -> list[tf.Variable]:
        """The model's variables that `show` overwrites: the weights, and BatchNorm's statistics."""
        return [variable for variable, _ in self._shown]

    def _lives_on_host(self, weight: tf.Variable) -> bool:
        # A swap needs a place for each replica's statistics, and they are small.
        return self._on_host and not differs_by_replica(weight)

    def _create(self, weight: tf.Variable, name: str, on_host: bool) -> tf.Variable:
        name = f"{weight.name.partition(':')[0]}/{name}"
        with scope_of(weight):
            value = tf.cast(weight.read_value(), weight.dtype if weight.dtype.size >= 4 else tf.float32)
            if on_host:
                return host_variable(value, name)
            with strategy_of(weight).extended.colocate_vars_with(weight):
                return tf.Variable(value, trainable=False, name=name)

    def of(self, variable: Any) -> tf.Variable | None:
        """Returns the average of `variable`, or None if it has none."""
        return self._by_weight.get(id(plain(variable)))

    def update(self, step: Any, instead: Blends | None = None, calls: int = 1) -> None:
        """Blends in the weights after update `step`, which counts from 1. Call it in cross-replica context.

        `calls` is the number of steps that make one update, if the optimizer accumulates gradients.
        """
        blend = functools.partial(self._blend, instead or {}, calls)
        if self.update_every == 1:
            blend(step)
        else:
            step = tf.convert_to_tensor(step)
            tf.cond(tf.equal(step % self.update_every, 0), lambda: blend(step), lambda: None)

    def _blend(self, instead: Blends, calls: int, step: Any) -> None:
        def rate_in(dtype: tf.DType) -> tf.Tensor:
            rate = blend_rate(self.decay, step, self.start_step, self.update_every, dtype.real_dtype)
            return tf.cast(rate, dtype)

        dtypes = dict.fromkeys(average.dtype for average in self.values)
        rates = {dtype: rate_in(dtype) for dtype in dtypes}
        may_fuse = self._may_fuse and is_plain_graph()
        fused: dict[str, list[_Move]] = {}

        def move(average: tf.Variable, weight: Any, rate: tf.Tensor) -> None:
            value = tf.convert_to_tensor(weight)
            # DTensor has to see each operation to split it.
            if may_fuse and is_undistributed(average) and (average.shape.num_elements() or 0) >= _FUSED_SIZE:
                fused.setdefault(average.device, []).append((average, value, rate))
            else:
                _descend([(average, value, rate)])

        for weight, average in self.pairs:
            if id(average) in instead:
                instead[id(average)](rates[average.dtype])
            elif self._lives_on_host(weight):
                value = weight.read_value()
                with tf.device(average.device):
                    move(average, value, rates[average.dtype])
            else:
                # Per-replica statistics are read across replicas, which gives the value that a checkpoint holds.
                source = weight.read_value() if differs_by_replica(weight) else weight
                strategy_of(average).extended.update(
                    average, move, (source, rates[average.dtype]), group=False
                )
        for device, moves in fused.items():  # Each call of XLA costs as much as a pass over a large weight.
            with tf.device(device):
                _fused_descend(moves)
        if self.statistics.norms:
            rate = rates[tf.float32] if tf.float32 in rates else rate_in(tf.float32)
            self.statistics.update(rate, step, self.update_every, calls)

    def reset(self) -> None:
        """Sets the averages to the weights."""
        for weight, average in self.pairs:
            with scope_of(weight):
                value = tf.cast(weight.read_value(), average.dtype)
            for part in copies(average):
                part.assign(value, read_value=False)
        self.statistics.reset()

    def assign_to(self, variables: Iterable[Any]) -> None:
        """Overwrites each of `variables` with its average, if it has one."""
        for weight in map(plain, variables):
            if (average := self.of(weight)) is not None:
                sources = copies(average)
                for index, part in enumerate(copies(weight)):
                    value = sources[index % len(sources)].read_value()
                    part.assign(tf.cast(value, part.dtype), read_value=False)

    def show(self) -> None:
        """Overwrites all the weights with their averages."""
        self._compiled_show()

    def swap(self) -> None:
        """Exchanges the weights and the averages. Two swaps give back the same bits."""
        self._unrounded = self._compiled_swap(self._unrounded)

    def _swap(self, unrounded: dict[int, tf.Tensor]) -> dict[int, tf.Tensor]:
        """Exchanges the weights and the averages, and returns the exact averages that the exchange rounded.

        A 16-bit weight rounds its average. Pass the result as `unrounded` to restore those averages exactly.
        """
        rounded = {}
        for index, (weight, average) in enumerate(self._shown):
            shown = [part.read_value() for part in copies(weight)]
            hidden = [part.read_value() for part in copies(average)]
            for replica, part in enumerate(copies(weight)):
                part.assign(tf.cast(hidden[replica % len(hidden)], part.dtype), read_value=False)
            for part, value in zip(copies(average), shown, strict=False):
                wide = tf.cast(value, part.dtype)
                if index in unrounded:
                    wide = tf.where(tf.cast(unrounded[index], value.dtype) == value, unrounded[index], wide)
                part.assign(wide, read_value=False)
            if weight.dtype != average.dtype and not unrounded:
                rounded[index] = hidden[0]
        return rounded


def _descend(moves: list[_Move]) -> None:
    # This kernel multiplies and subtracts in place. No kernel also takes the difference, and the kernels that
    # compute `decay * average + rate * weight` let the average of a constant weight drift.
    for average, value, rate in moves:
        gap = average - tf.cast(value, average.dtype)
        tf.raw_ops.ResourceApplyGradientDescent(var=average.handle, alpha=rate, delta=gap)


_fused_descend = compiled(_descend, jit_compile=True)
