"""All guarded functions as one `Step`, which grows as the loop first calls each of them."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep.actions.state import is_module
from stationkeep.checkpoints.registry import undone
from stationkeep.session.experiment.step import STEP
from stationkeep.step.discovery import DryRuns, Step, TracedStep
from stationkeep.step.setup import Setup
from stationkeep.trainers.custom_loop.functions import signatures
from stationkeep.trainers.custom_loop.functions.arguments import Arguments
from stationkeep.trainers.custom_loop.functions.function import Form, UserFunction, effect_of
from stationkeep.trainers.custom_loop.functions.scope import UNBOUND, Names
from stationkeep.trainers.custom_loop.tracked import Tracked


class UserStep(Step):
    """Knows each `Form` that the functions have shown so far.

    Args:
        names: The script's variables, as the loop begins.
        is_kept: Whether the run can be resumed, so that its calls have to be recorded.
    """

    def __init__(
        self,
        setup: Setup,
        functions: list[UserFunction],
        tracked: Tracked,
        names: Names,
        *,
        is_kept: bool,
    ) -> None:
        self._setup, self.functions, self._tracked, self._names = setup, functions, tracked, names
        self._is_kept = is_kept
        self._outer_at_start = {function: function.outer.read() for function in functions}
        self._by_call: dict[Hashable, Form] = {}
        self._by_effect: dict[Hashable, Form] = {}

    @property
    def forms(self) -> list[Form]:
        return list(self._by_effect.values())

    def form_of(self, function: UserFunction, arguments: Arguments, batch: Any) -> Form:
        """Returns the form of a call that the loop makes for `batch`. A new kind of call takes a dry run."""
        key = _kind_of_call(function, arguments)
        if key not in self._by_call:
            record: dict[str, Any] = {"function": self.functions.index(function)}
            if self._is_kept:
                record |= self._how_it_is_called(function, arguments, batch)
            self._by_call[key] = self._learn(function, arguments, record)
        return self._by_call[key]

    def learn_again(self, record: dict[str, Any]) -> None:
        """Makes the dry run of a form that a stored run has recorded."""
        if record["function"] >= len(self.functions):
            raise ValueError(f"The run has guarded {record['function'] + 1} functions or more.")
        function = self.functions[record["function"]]
        arguments = signatures.stand_ins(record, self._names, self._setup.replicas.strategy)
        form = self._learn(function, arguments, record)
        if not record["outer"]:  # Otherwise the loop's own call may have another effect.
            self._by_call[_kind_of_call(function, arguments)] = form

    def forget(self) -> None:
        self._by_call, self._by_effect = {}, {}

    def _learn(self, function: UserFunction, arguments: Arguments, record: dict[str, Any]) -> Form:
        with self._setup.replicas.strategy.scope():
            with undone(self._tracked.snapshot()), function.outer.bound(record.get("outer", {})):
                dry_runs = function.dry_run(arguments)
            if (effect := effect_of(function, dry_runs)) not in self._by_effect:
                self._by_effect[effect] = Form(function, dry_runs, record)
        return self._by_effect[effect]

    def _how_it_is_called(self, function: UserFunction, arguments: Arguments, batch: Any) -> dict[str, Any]:
        """Returns the record of a call. A resume can wait for the first call of a single function, but not for more."""
        outer = {"outer": self.loop_variables(function)}
        try:
            for name, value in function.outer.read().items():
                is_new = self._outer_at_start[function].get(name) is UNBOUND and value is not UNBOUND
                if is_new and name not in outer["outer"]:
                    raise LookupError(
                        f"`{function.name}` reads `{name}`, which does not exist before the loop, so a resumed run "
                        "could not look at the function first. Make it before the loop, or pass it as an argument."
                    )
            return outer | signatures.stored(function.name, arguments, self._names, batch)
        except LookupError as error:
            if len(self.functions) > 1:
                raise ValueError(str(error)) from None
            return outer

    def loop_variables(self, function: UserFunction) -> dict[str, Any]:
        """Returns the plain values, such as `epoch`, that the function reads and the loop has assigned."""
        at_start, now = self._outer_at_start[function], function.outer.read()
        plain = {name: value for name, value in now.items() if type(value) in signatures.PLAIN}
        return {name: value for name, value in plain.items() if value is not at_start.get(name, UNBOUND)}

    def traced(self) -> TracedStep:
        """Returns the dry runs of all forms, as those of one step."""
        joined, forms = DryRuns(self._setup), self.forms
        for index, form in enumerate(forms):
            own = form.dry_runs
            joined.calls += own.calls
            joined.written += own.written
            joined.used += own.used
            joined.random_ops |= own.random_ops
            joined.traces |= {trace_name(index): trace for trace in own.traces.values()}
        joined.function = forms[0].dry_runs.function if len(forms) == 1 else None
        return TracedStep(self._setup, self, joined, joined.calls)

    def train(self, batch: Any) -> None:
        """Repeats a call for a diagnosis."""
        [(invocation, by_replica)] = batch.items()
        with self.repeating():
            invocation.repeat(by_replica)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Undoes what the functions' Python code does in the block, as far as that is known."""
        with undone(self._tracked.snapshot()), contextlib.ExitStack() as stack:
            for function in self.functions:
                stack.enter_context(function.outer.bound({}))
            yield

    def metric_variables(self) -> dict[str, tf.Variable]:
        return {f"sums/{index}": form.sums.variable for index, form in enumerate(self.forms)}

    def _code(self, *, is_traced: bool) -> dict[str, Any]:
        labels = (
            "train_step" if index == 0 else f"train_step {index + 1}" for index in range(len(self.functions))
        )
        pairs = zip(labels, self.functions, strict=True)
        return {label: each.python for label, each in pairs if bool(each.options) == is_traced}

    def settings(self) -> dict[str, Any]:
        return self._code(is_traced=True)

    def untraced_settings(self) -> dict[str, Any]:
        return self._code(is_traced=False) | {"the number of guarded functions": len(self.functions)}

    def attributes(self) -> dict[str, Any]:
        return self._tracked.trackables


def _kind_of_call(function: UserFunction, arguments: Arguments) -> Hashable:
    """Returns a key for the calls that share a dry run. An eager function may get another number at each step."""
    if function.options:
        return function, arguments.key_without_shapes()
    leaves = tf.nest.flatten((arguments.args, arguments.kwargs))
    return function, *(id(leaf) for leaf in leaves if is_module(leaf))


def trace_name(index: int) -> str:
    return f"{STEP} {index + 1}" if index else STEP
