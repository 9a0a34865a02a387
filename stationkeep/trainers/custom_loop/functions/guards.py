"""Puts the one guard around each kind of call: in a graph for a `tf.function`, and else eagerly."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from stationkeep._compat.tracing import direct_call
from stationkeep._compat.variables import copies
from stationkeep.optimization.update import all_finite
from stationkeep.optimization.variables import Undo
from stationkeep.step.calls import Shortcuts
from stationkeep.step.drivers.xla import Compiler
from stationkeep.step.guard import GuardedStep
from stationkeep.step.protocol import Hooks
from stationkeep.step.variables import RunVariables, undo_of
from stationkeep.trainers.custom_loop.functions.arguments import Arguments
from stationkeep.trainers.custom_loop.functions.function import Form, scalars_in

# Takes the step, a call's arguments and their data. Returns 1 if the call was skipped, and what it has returned.
Guard = Callable[[tf.Tensor, Arguments, list[Any]], tuple[tf.Tensor, Any]]


class _UndoUnlessMended(Undo):
    """Serves a function that applies accumulated gradients. Its clearing of sums that were not finite stands."""

    def __init__(self, variables: list[tf.Variable], written: set[int]) -> None:
        super().__init__(variables)
        self._sums = [
            i for i, copy in enumerate(self.copies) if id(copy) in written and copy.dtype.is_floating
        ]

    def restore(self, values: list[tf.Tensor]) -> None:
        now = {index: self.copies[index].read_value() for index in self._sums}
        is_mended = bool(now) and all_finite([*now.values()]) & ~all_finite([values[index] for index in now])
        super().restore(
            [tf.where(is_mended, now[i], old) if i in now else old for i, old in enumerate(values)]
        )


@dataclasses.dataclass
class Guards:
    """The guards with one set of hooks. A copy with other fields makes traces of its own.

    Attributes:
        find_xla: Returns what compiles a step, or None.
    """

    variables: RunVariables
    hooks: Hooks
    shortcuts: Shortcuts
    on_skip: Callable[[tf.Tensor, tf.Tensor], None] | None
    find_xla: Callable[[], Compiler | None]

    def __post_init__(self) -> None:
        self._setup = self.variables.traced.setup
        self._guards: dict[Hashable, Guard] = {}
        self._functions: dict[Hashable, Any] = {}

    def of(self, key: Hashable, form: Form, arguments: Arguments) -> Guard:
        """Returns the guard for the calls with this key, of which `arguments` is one."""
        if (guard := self._guards.get(key)) is None:
            guard = self._guards[key] = (
                self._traced(form, arguments) if form.function.options else self._eager(form)
            )
        return guard

    def _eager(self, form: Form) -> Guard:
        setup, variables = self._setup, self.variables
        sums = set(map(id, variables.traced.step.metric_variables().values()))
        state = [variable for variable in variables.of_step if id(variable) not in sums]
        undo = undo_of(state, form.calls)
        if form.calls and not form.has_loss:
            written = {id(copy) for variable in form.dry_runs.written for copy in copies(variable)}
            undo = _UndoUnlessMended(undo.variables, written)
        guarded = GuardedStep(
            step=scalars_in,
            calls=form.calls,
            state=state,
            undo=undo,
            scope=setup.scope,
            replicas=setup.replicas,
            global_step=setup.global_step,
            counting="always",
            sums=form.sums,
            hooks=self.hooks if form.calls else Hooks(),
            shortcuts=self.shortcuts,
            on_skip=self.on_skip,
        )

        def guard(step: tf.Tensor, arguments: Arguments, data: list[Any]) -> tuple[tf.Tensor, Any]:
            returned = []

            def run(_: Any) -> dict[str, Any]:
                returned.append(form.function.run(arguments))
                scalars = scalars_in(returned[0])
                return {name: scalars.get(name, math.nan) for name in form.dry_runs.reported}

            with setup.replicas.strategy.scope():
                setup.global_step.assign(step)
                return dataclasses.replace(guarded, step=run)(setup.replicas.split(data)), returned[0]

        return guard

    def _traced(self, form: Form, arguments: Arguments) -> Guard:
        kind, options = (form, arguments.key_without_shapes()), form.function.options
        assert options is not None
        if kind not in self._functions:
            eager, xla = self._eager(form), self.find_xla() if form.function.wants_xla else None

            def guarded(step: tf.Tensor, data: list[Any]) -> tuple[tf.Tensor, Any]:
                return eager(step, arguments.with_data(data), data)

            self._functions[kind] = tf.function(
                xla.call(guarded) if xla else guarded,
                autograph=False,
                reduce_retracing=options["reduce_retracing"],
            )
        function = self._functions[kind].get_concrete_function(
            tf.TensorSpec([], tf.int64), arguments.data_specs()
        )
        call, pack = direct_call(function), function.function_type.pack_output
        if len(function.outputs) == 2 and isinstance(function.structured_outputs[1], tf.Tensor):
            return lambda step, _, tensors: call(step, *tensors)  # type: ignore[return-value]
        return lambda step, _, tensors: pack(call(step, *tensors))
