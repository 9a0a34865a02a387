"""What the actions' hooks would do in the step. It traces them by themselves, and only when asked."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat import graphs, variable_use
from stationkeep._compat.optimizers import takes_gradient_as_value
from stationkeep._compat.variables import copies, plain
from stationkeep.optimization.update import Gradient, Update
from stationkeep.step.calls import Call
from stationkeep.step.protocol import Hooks


class HookEffects:
    """Tells which variables and ops the hooks use. Use it in the strategy's scope.

    Args:
        tables: The weights whose gradients are known to be sparse.
    """

    def __init__(self, hooks: Hooks, calls: list[Call], tables: Iterable[tf.Variable] = ()) -> None:
        self._hooks, self._calls = hooks, calls
        self._sparse = set(map(id, tables))

    @functools.cached_property
    def _function(self) -> Any:
        """The hooks' trace, or None if one needs the real gradients, and so may do anything."""
        with contextlib.suppress(Exception):
            return tf.function(self._run, autograph=False).get_concrete_function()

    def _gradient(self, weight: tf.Variable) -> Gradient:
        if id(weight) not in self._sparse:
            return tf.zeros(weight.shape, weight.dtype)
        return tf.IndexedSlices(
            tf.zeros([1, *weight.shape[1:]], weight.dtype), tf.constant([0]), tf.shape(weight)
        )

    def _run(self) -> None:
        stand_in = tf.compat.v1.placeholder_with_default
        judged = self._calls if self._hooks.before_update else []
        for call in judged:
            variables = [variable for variable in call.variables if not takes_gradient_as_value(variable)]
            gradients = [self._gradient(plain(variable)) for variable in variables]
            update = Update(call.name, stand_in(0.0, []) if call.has_loss else None, gradients, variables)
            for rule in self._hooks.before_update:
                rule(update)
        for call in self._calls:
            call.adapter.learning_rate.value()  # A schedule is the user's code too.
        for hook in self._hooks.after_update:
            hook(stand_in(tf.constant(1, tf.int64), []))

    def beyond_xla(self) -> list[str]:
        return graphs.beyond_xla(graphs.nodes_of(self._function)) if self._function else []

    def uses(self, variable: tf.Variable) -> bool:
        return not self._function or _is_among(variable, self._function.captured_inputs)

    def writes(self, variable: tf.Variable) -> bool:
        return not self._function or _is_among(variable, self._written)

    @functools.cached_property
    def _written(self) -> list[tf.Tensor]:
        return variable_use.written_handles(self._function)


def _is_among(variable: tf.Variable, handles: list[tf.Tensor]) -> bool:
    return not set(map(id, handles)).isdisjoint(id(part.handle) for part in copies(variable))
