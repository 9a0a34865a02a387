"""A function that the user has guarded, and what its dry runs show."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import tensorflow as tf

from stationkeep._compat import graphs
from stationkeep._compat.tracing import functions_inlined, options_of, with_autograph
from stationkeep.actions.state import is_module
from stationkeep.step.discovery import DryRuns, Sample
from stationkeep.step.foreign_updates import ForeignUpdates
from stationkeep.step.guard import scalar_names
from stationkeep.step.setup import Setup
from stationkeep.step.sums import LoopSums
from stationkeep.trainers.custom_loop.functions.arguments import Arguments, is_array
from stationkeep.trainers.custom_loop.functions.scope import OuterVariables

LOSS = "loss"


class UserFunction:
    """Runs the Python code of a function, with its optimizer calls led to the guard.

    Attributes:
        python: That code, without the `tf.function` around it.
        options: The arguments of that `tf.function`, or None if the function runs eagerly.
    """

    def __init__(self, function: Callable[..., Any], setup: Setup) -> None:
        self.given, self._setup = function, setup
        inner = function.func if isinstance(function, functools.partial) else function
        is_compiled = isinstance(inner, tf.types.experimental.PolymorphicFunction)
        self.options = options_of(inner) if is_compiled and not tf.config.functions_run_eagerly() else None
        self._signature = inner.input_signature if self.options and inner is function else None  # type: ignore[attr-defined]
        self.python = bare = inner.python_function if is_compiled else inner  # type: ignore[attr-defined]
        if isinstance(function, functools.partial):
            self.python = functools.partial(bare, *function.args, **function.keywords)
        self.name: str = getattr(bare, "__name__", type(bare).__name__)
        self.outer = OuterVariables(inspect.unwrap(bare))
        self.updates = ForeignUpdates(setup)
        self._inlines = False
        self.wants_xla = bool(self.options and self.options["jit_compile"])

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Returns the arguments, converted as the function's `input_signature` asks."""
        if not self._signature:
            return Arguments(args, kwargs)
        signature, count = tuple(self._signature), len(self._signature)
        if len(args) < count:
            bound = inspect.signature(self.python).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs

        def converted(spec: Any, value: Any) -> Any:
            return tf.convert_to_tensor(value, spec.dtype) if isinstance(spec, tf.TensorSpec) else value

        own = tf.__internal__.nest.map_structure_up_to(signature, converted, signature, args[:count])
        return Arguments((*own, *args[count:]), kwargs, tf.nest.flatten(signature))

    def key_and_tensors(self, arguments: Arguments) -> tuple[Hashable, list[Any]]:
        """Returns a key for the calls that can share a guard, and the data to call that guard with."""
        if not self.options:
            objects = filter(is_module, (*arguments.args, *arguments.kwargs.values()))
            return (self, *map(id, objects)), arguments.data()
        key, tensors = arguments.key_and_tensors()
        return (self, key), tensors

    def run(self, arguments: Arguments) -> Any:
        converts = self.options and self.options["autograph"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.updates.diverted())
            if self._inlines:
                stack.enter_context(functions_inlined())
            return (with_autograph(self.python) if converts else self.python)(
                *arguments.args, **arguments.kwargs
            )

    def repeat(self, arguments: Arguments, data: list[Any]) -> Any:
        return self.run(self.with_data(arguments, data))

    def with_data(self, arguments: Arguments, data: list[Any]) -> Arguments:
        """Returns the arguments with other data. A function that runs eagerly gets arrays where it got them."""
        pairs = zip(arguments.data(), data, strict=True)
        return arguments.with_data(
            [
                new.numpy() if is_array(old) and tf.is_tensor(new) and not self.options else new
                for old, new in pairs
            ]
        )

    def dry_run(self, arguments: Arguments) -> DryRuns:
        """Shows what a call with these arguments would do, and changes nothing. Call it in the strategy's scope."""
        dry_runs = self._dry_run(arguments)
        if self.options and self.updates.hides_an_update(dry_runs):  # Perhaps only in another `tf.function`.
            self.wants_xla |= any(map(graphs.asks_for_xla, dry_runs.nodes))
            self._inlines = True
            dry_runs = self._dry_run(arguments)
        if self.updates.hides_an_update(dry_runs):
            raise ValueError(
                f"`{self.name}` updates weights with an optimizer that `CustomLoop` was not given, or inside a "
                "condition or loop on a tensor, where no guard can follow. Pass every optimizer, as in "
                "`sk.CustomLoop([generator, critic], [generator_optimizer, critic_optimizer])`, and leave conditions "
                "to your loop: `if loop.step % 5 == 0: generator_step()`."
            )
        if not dry_runs.calls:  # Its other results may well be NaN.
            dry_runs.reported = [name for name in dry_runs.reported if name == LOSS]
        return dry_runs

    def _dry_run(self, arguments: Arguments) -> DryRuns:
        sample = Sample(
            self._setup.replicas, arguments.data_specs(), None if self.options else arguments.data
        )
        dry_runs = DryRuns(self._setup, sample)
        # What an eager function changes inside a `tf.function` could be neither found nor put back.
        with contextlib.nullcontext() if self.options else functions_inlined():
            self.updates.dry_run(dry_runs, lambda data: scalars_in(self.run(arguments.with_data(data))))
        return dry_runs


def scalars_in(returned: Any) -> dict[str, Any]:
    """Returns the scalars of a dict that a function has returned, or else its loss, if it has returned just that."""

    def is_scalar(value: Any) -> bool:
        if isinstance(value, tf.Tensor) and not isinstance(value, tf.distribute.DistributedValues):
            return value.shape.rank == 0 and (value.dtype.is_floating or value.dtype.is_integer)
        return isinstance(value, float) or (is_array(value) and not value.ndim and value.dtype.kind in "iuf")

    items = returned.items() if isinstance(returned, Mapping) else [(LOSS, returned)]
    return {str(name): value for name, value in items if is_scalar(value)}


@dataclasses.dataclass(eq=False)
class Form:
    """One way in which a function changes the run. With other Python values as arguments, it may have another.

    Attributes:
        record: How it was first called, as JSON.
    """

    function: UserFunction
    dry_runs: DryRuns
    record: dict[str, Any]

    def __post_init__(self) -> None:
        self.calls = self.dry_runs.calls
        self.sums = LoopSums(scalar_names(self.calls, self.dry_runs.reported))
        self.has_loss = bool(self.calls) and all(call.has_loss for call in self.calls)


def effect_of(function: UserFunction, dry_runs: DryRuns) -> Hashable:
    """Returns a key that is equal for dry runs which update, write and report the same."""
    updates = tuple((call.name, *map(id, call.variables)) for call in dry_runs.calls)
    return function, updates, frozenset(map(id, dry_runs.written)), tuple(dry_runs.reported)
