"""An optimizer's learning rate, which may be a variable, a schedule or a callable."""

from typing import Any

import tensorflow as tf

from stationkeep._compat import optimizers as compat
from stationkeep._compat.variables import is_variable, plain
from stationkeep.optimization.nesting import Nesting, unwrap


class LearningRate:
    def __init__(self, nesting: Nesting) -> None:
        self._family, self._core = nesting.family, nesting.core

    def value(self) -> tf.Tensor:
        """Returns the learning rate of the next update in float32, or the first rate of a `MultiOptimizer`."""
        first = unwrap(compat.parts_of(self._core)[0]).core
        return tf.cast(tf.convert_to_tensor(self._family.rate(first)), tf.float32)

    @property
    def source(self) -> Any:
        """The learning rate as the optimizer stores it: a variable, a schedule or a callable."""
        return self._family.rate_source(self._core)

    @property
    def variable(self) -> tf.Variable | None:
        """The variable that holds the learning rate, or None if the rate is a schedule or a callable."""
        source = self.source
        return plain(source) if is_variable(source) else None

    def scale_schedule(self, factor: tf.Variable) -> None:
        """Multiplies a scheduled or callable learning rate by `factor`, in steps that are traced from now on.

        The factor replaces any earlier factor.
        """
        if self.variable is not None:
            raise ValueError("The learning rate is not a schedule. Assign to its variable.")
        self._family.scale_rate(self._core, factor)
