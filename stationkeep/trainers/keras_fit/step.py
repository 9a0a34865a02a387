"""A compiled model's own `train_step` and `test_step`, with its optimizer calls led through the guard."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import keras_fit
from stationkeep._compat.tracing import with_autograph
from stationkeep._compat.variables import plain
from stationkeep.distribute.replicas import rows_in
from stationkeep.step.calls import Call
from stationkeep.step.discovery import DryRuns, Step
from stationkeep.step.drivers.xla import Compiler
from stationkeep.step.foreign_updates import ForeignUpdates
from stationkeep.step.setup import Setup
from stationkeep.step.sums import PackedResults
from stationkeep.trainers.keras_fit import shapes

_METHODS = {"train": "train_step", "eval": "test_step"}
LOGS = "logs"


class KerasStep(Step):
    """Calls the model's steps, whose metrics go on through an epoch.

    What the last applied step returned is kept in a variable, so that a skip or a rollback covers it too.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, self._model = setup, setup.model
        self._updates = ForeignUpdates(setup)
        self._packers = {phase: PackedResults() for phase in _METHODS}
        self._sizes: dict[str, int] = {}
        self._logs: dict[str, tf.Variable] = {}
        self._returned_names: dict[str, set[str]] = {}
        self._shapes: dict[str, shapes.Shapes] = {phase: [] for phase in _METHODS}
        self._evaluate = functools.partial(self._run, "eval")

    def build(self, dry_runs: DryRuns, warn: Callable[[str], None]) -> list[Call]:
        keras_fit.build_metrics(self._model, self._setup.required_train_stream().dataset.element_spec)
        setup = self._setup
        self._dry_run("train", setup.train_stream, lambda: self._updates.dry_run(dry_runs, self.train))
        self._updates.keep_used_optimizers(dry_runs, warn)
        if setup.eval_stream:
            self._dry_run(
                "eval", setup.eval_stream, lambda: dry_runs.run(self._evaluate, "eval", keeps_changes=True)
            )
        if setup.jit_compile and setup.is_on_one_device:
            self._evaluate = Compiler(setup.global_step.device).call(self._evaluate)  # type: ignore[assignment]
        for phase, size in self._sizes.items():
            self._logs[phase] = tf.Variable(
                tf.zeros([size], tf.float64),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.MEAN,
                name=f"{phase}_logs",
            )
        return dry_runs.calls

    def _dry_run(self, phase: str, stream: Any, run: Callable[[], None]) -> None:
        """Tells a step of Keras 3 as much of the shapes as it needs. The error is that of the loosest."""
        if not keras_fit.is_keras3(self._setup.keras) or self._setup.run_eagerly:
            return run()
        # A failed build would leave traces.
        if not self._model.built and (first := shapes.to_build_on(stream)):
            self._shapes[phase] = first
            run()
        errors = []
        for self._shapes[phase] in shapes.candidates(stream):
            try:
                return run()
            except (ValueError, TypeError) as error:
                errors.append(error)
        raise errors[0]

    def train(self, batch: Any) -> None:
        with self._updates.diverted():
            self._run("train", batch)

    def evaluate(self, batch: Any) -> tf.Tensor:
        self._evaluate(batch)
        return tf.constant(0.0)

    def _run(self, phase: str, batch: Any) -> dict[str, tf.Tensor]:
        method = getattr(self._model, _METHODS[phase])
        batch = shapes.with_shapes(batch, self._shapes[phase])
        with contextlib.ExitStack() as stack:
            # The tags of a step's summaries must not begin with the loop's name.
            if not tf.executing_eagerly():
                stack.enter_context(tf.compat.v1.get_default_graph().name_scope(""))
            if self._logs:  # A dry run has to be the same whether or not an earlier call has built the loss.
                stack.enter_context(keras_fit.output_losses_by_rows(self._model, lambda: rows_in(batch)))
            # A `tf.function` around it would put the update in a graph of its own.
            returned = with_autograph(getattr(method, "python_function", method))(batch)
        if not isinstance(returned, Mapping):
            raise TypeError(f"`{_METHODS[phase]}` must return a dict of metrics. It returned {returned!r}")
        self._returned_names[phase] = set(returned)
        tensors = {name: tf.convert_to_tensor(value) for name, value in _flattened(returned).items()}
        packed = self._packers[phase].pack(
            {name: t if t.shape.is_fully_defined() else tf.reduce_mean(t) for name, t in tensors.items()}
        )
        self._sizes[phase] = packed.shape[0]
        if phase in self._logs:
            self._logs[phase].assign(packed)
        return tensors

    def results(self, phase: str) -> dict[str, tf.Tensor]:
        rates = self._setup.learning_rates() if phase == "train" else {}
        return rates | {LOGS: tf.convert_to_tensor(self._logs[phase])}

    def batch_logs(self, phase: str, packed: list[float]) -> dict[str, Any]:
        return as_logs(self._packers[phase].unpack(packed))

    def epoch_logs(self, phase: str, batch_logs: dict[str, Any]) -> dict[str, Any]:
        """Returns the metrics' results if they have the last step's names, and else that step's logs, as in Keras."""
        results = self._model.get_metrics_result()
        return as_logs(_flattened(results)) if set(results) == self._returned_names[phase] else batch_logs

    def metric_variables(self) -> dict[str, tf.Variable]:
        own = {f"{LOGS}/{phase}": variable for phase, variable in self._logs.items()}
        return own | {
            f"{place}/{metric.name}/{index}": plain(variable)
            for place, metric in enumerate(self._model.metrics)
            for index, variable in enumerate(metric.variables)
        }

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self._model, name) for name in ("compute_loss", "train_step")}
        # Keras numbers the names that it generates.
        own["metrics"] = sorted(re.sub(r"_\d+", "", name) for name in self._returned_names["train"])
        return {"loss": self._model.loss, "loss_weights": keras_fit.loss_weights(self._model), **own}


def _flattened(logs: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value)
        elif value is not None:
            flat[name] = value
    return flat


def as_logs(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values as Keras logs them: floats, and arrays for metrics that have several values."""
    return {
        name: np.asarray(value, np.float32) if np.ndim(value) else float(value)
        for name, value in values.items()
    }


def as_json(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in logs.items()}


class KerasOutput(dict[str, Any]):
    """An evaluation's output, which also answers to Keras's names, such as `val_loss` and `val_accuracy`."""

    def _own(self, name: Any) -> Any:
        if super().__contains__(name) or not isinstance(name, str):
            return name
        metric, slash, average = name.removeprefix("val_").partition("/")
        return f"{'validation_loss' if metric == 'loss' else metric}{slash}{average}"

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._own(name))

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._own(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._own(name), default)
