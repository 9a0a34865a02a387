"""What a step has to offer, and the dry run that builds its variables and shows what it does."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from stationkeep._compat import graphs, variable_use
from stationkeep._compat.layers import keras_of
from stationkeep._compat.tracing import traced
from stationkeep._compat.variables import copies
from stationkeep.distribute.replicas import Replicas
from stationkeep.optimization.variables import distinct
from stationkeep.step.calls import Call, reported_scalars
from stationkeep.step.guard import Counting
from stationkeep.step.setup import Setup

# Unlike their "Stateless" twins, these keep their state in the kernel, where no checkpoint reaches.
_STATEFUL_RANDOM = re.compile(
    r"Random[A-Z]\w+|(Parameterized)?TruncatedNormal|Multinomial|\w+CandidateSampler"
)


@dataclasses.dataclass
class Trace:
    """A concrete function, and the tensors in it that its caller gets: losses, gradients and what it returns."""

    function: Any
    results: list[tf.Tensor]


@dataclasses.dataclass
class Sample:
    """What a dry run gives a step that reads no stream.

    Attributes:
        first_batch: Makes the batch for a step that runs eagerly. Without it, the step is traced.
    """

    replicas: Replicas
    element_spec: Any
    first_batch: Callable[[], Any] | None


class DryRuns:
    """Traces a step without changing anything, and notes what it would do.

    Attributes:
        calls: The training step's `apply_gradients` calls.
        reported: The names of the scalars that it returns.
        written: The variables that it changes, in the order of their first use.
        used: The variables that it reads or changes.
        traces: By phase, the last trace. A step that runs eagerly has none.
        function, nodes: Its concrete function and that one's operations, unless it ran eagerly.
    """

    def __init__(self, setup: Setup, sample: Sample | None = None) -> None:
        self.setup, self._sample = setup, sample
        self.calls: list[Call] = []
        self.reported: list[str] = []
        self.written: list[tf.Variable] = []
        self.used: list[tf.Variable] = []
        self.traces: dict[str, Trace] = {}
        self.random_ops: set[str] = set()
        self.function: Any = None
        self.nodes: list[Any] = []

    @property
    def counting(self) -> Counting:
        """When the training step advances the global step by itself, as an Orbit runner's does."""
        global_step = self.setup.global_step
        if any(call.adapter.iterations is global_step for call in self.calls):
            return "if applied"
        return "always" if any(variable is global_step for variable in self.written) else "never"

    def run(
        self,
        step: Callable[[Any], Any],
        phase: str,
        *,
        keeps_changes: bool = False,
        on_trace: Callable[[], Any] = lambda: None,
    ) -> None:
        """Traces one replica's function of a batch, or runs and undoes it if the run is eager.

        Args:
            phase: "train", "eval", or another name for a further part of the training step.
            keeps_changes: Counts what an evaluation changes as state too.
            on_trace: Is called before each trace. A step that makes variables is traced twice.
        """
        setup = self.setup
        stream = setup.eval_stream if phase == "eval" else setup.train_stream or setup.eval_stream
        assert stream is not None
        first_batch = stream.first_batch if setup.run_eagerly else None
        sample = self._sample or Sample(stream.replicas, stream.element_spec, first_batch)
        results: list[Any] = []

        def on_replica(batch: Any, share: Any) -> None:
            calls: list[Call] = []

            def receive(call: Call, gradients: list[Any], loss: tf.Tensor) -> None:
                if setup.replicas.is_first():
                    calls.append(call)
                results.append([gradients, loss])

            with setup.scope.entered(share, receive):
                returned = step(batch)
            results.append(returned)
            if phase == "train":
                self.calls, self.reported = calls, list(reported_scalars(returned))

        with setup.driver.dry_run():
            if sample.first_batch:
                used, written, function = _executed(on_replica, sample.replicas, sample.first_batch())
            else:
                used, written, function = _traced(on_replica, sample, on_trace)
        nodes = graphs.nodes_of(function) if function else []
        self.random_ops |= {node.op for node in nodes if _STATEFUL_RANDOM.fullmatch(node.op)}
        if function is not None:
            tensors = filter(tf.is_symbolic_tensor, tf.nest.flatten(results, expand_composites=True))
            self.traces[phase] = Trace(function, [each for each in tensors if each.graph is function.graph])
        if phase == "train":
            self.function, self.nodes, self.used = function, nodes, used
        if phase != "eval" or keeps_changes:
            self.written += written


class Step(Protocol):
    """The code that one replica runs on a batch. Each way in has its own, and needs only `train`."""

    def build(self, dry_runs: DryRuns, warn: Callable[[str], None]) -> list[Call]:
        """Creates every variable, by dry runs. Returns the `apply_gradients` calls that `train` makes."""
        dry_runs.run(self.train, "train")
        if dry_runs.setup.eval_stream:
            dry_runs.run(self.evaluate, "eval")
        return dry_runs.calls

    def train(self, batch: Any) -> Any:
        """Computes gradients, and hands them to `ReplicaScope.submit`. It may return a dict of scalars."""

    def evaluate(self, batch: Any) -> tf.Tensor:
        """Returns the mean loss of a batch of evaluation data."""
        raise TypeError(f"`{type(self).__name__}` does not evaluate.")

    def metric_variables(self) -> dict[str, tf.Variable]:
        """Returns the metrics' variables, by the names that they are saved under."""
        return {}

    def reset_metrics(self) -> None:
        """Is traced into the start of each inner loop and each evaluation."""
        return None

    def results(self, phase: str) -> dict[str, tf.Tensor]:
        """Returns what a loop of "train" or "eval" reports at its end, besides the loss."""
        return {}

    def settings(self) -> dict[str, Any]:
        """Returns by name what decides its result besides the model and the optimizer, such as the loss.

        By default these are the layers and models among its attributes, such as a teacher.
        """
        return {name: value for name, value in vars(self).items() if keras_of(value, "Layer")}

    def untraced_settings(self) -> dict[str, Any]:
        """Returns by name what else decides its result, and takes no part in its dry runs."""
        return {}

    def attributes(self) -> dict[str, Any]:
        """Returns the layers, variables and generators that are to be saved beside the model."""
        return {}


@dataclasses.dataclass
class TracedStep:
    """A step after its dry runs, while its optimizers are still as the user has handed them over."""

    setup: Setup
    step: Step
    dry_runs: DryRuns
    calls: list[Call]

    @classmethod
    def of(cls, step: Step, setup: Setup, warn: Callable[[str], None]) -> "TracedStep":
        """Makes the step's dry runs, in the strategy's scope."""
        dry_runs = DryRuns(setup)
        with setup.replicas.strategy.scope():
            return cls(setup, step, dry_runs, step.build(dry_runs, warn))


def _traced(
    step: Callable[[Any, Any], Any], sample: Sample, on_trace: Callable[[], Any]
) -> tuple[list[tf.Variable], list[tf.Variable], Any]:
    """Traces `step(batch, share)` on every replica. Returns what it uses, what it writes, and the concrete function."""
    replicas = sample.replicas

    def on_replicas(batch: Any) -> None:
        on_trace()
        replicas.run(step, replicas.split(batch), ())

    with variable_use.noting_use() as used:
        function = traced(on_replicas, sample.element_spec)
    used = {id(copy.handle): v for v in function.graph.variables for copy in copies(v)} | used
    written = (
        used[id(handle)] if id(handle) in used else variable_use.variable_of(handle)
        for handle in variable_use.written_handles(function)
    )
    wholes = distinct(variable_use.whole(variable) for variable in written if variable is not None)
    return distinct(variable_use.variables_of(function)), wholes, function


def _executed(
    step: Callable[[Any, Any], Any], replicas: Replicas, batch: Any
) -> tuple[list[tf.Variable], list[tf.Variable], None]:
    """Runs a step that cannot be traced on a batch, and puts back what it has changed."""
    before: list[tuple[tf.Variable, tf.Tensor]] = []

    def remember(variable: tf.Variable) -> None:
        if variable_use.has_value(variable):
            with tf.init_scope():
                before.append((variable, variable.read_value()))

    written = []
    try:
        with variable_use.noting_writes() as assigned, variable_use.noting_use(remember):
            replicas.run(step, replicas.split(batch), ())
    finally:
        for variable, value in before:
            # One batch may leave a variable as it was, such as a count of right answers.
            if id(variable.handle) in assigned or not _same_bits(variable.read_value(), value):
                variable.assign(value)
                written.append(variable_use.whole(variable))
    return distinct(variable_use.whole(variable) for variable, _ in before), distinct(written), None


def _same_bits(first: tf.Tensor, second: tf.Tensor) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype in (tf.float16, tf.float32, tf.float64))
