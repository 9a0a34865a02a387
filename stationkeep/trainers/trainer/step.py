"""The step of a `Trainer`: its `compute_loss` or `train_step`, with its metrics."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat import checkpoints
from stationkeep._compat.tracing import is_traced_for_xla, with_autograph
from stationkeep._compat.variables import is_variable, plain
from stationkeep.distribute.tpu import is_tpu
from stationkeep.optimization.update import each_row_once
from stationkeep.optimization.variables import Undo
from stationkeep.step.calls import Call
from stationkeep.step.discovery import DryRuns, Step
from stationkeep.step.setup import Setup
from stationkeep.trainers.trainer.scoring import outputs
from stationkeep.trainers.trainer.scoring.metrics import Metrics, compares


class TrainerStep(Step):
    """Calls the trainer's methods, and scores the metrics that they leave out.

    Args:
        overridden: The names of the methods that the trainer's class overrides.
    """

    def __init__(self, trainer: Any, overridden: set[str], setup: Setup, loss: Any, metrics: Any) -> None:
        self._trainer, self._setup, self._given_loss = trainer, setup, loss
        self._overrides_step = "train_step" in overridden
        self._overrides_loss = "compute_loss" in overridden
        self._ends_with_update = not overridden & {"train_step", "apply_gradients"}
        replicas = setup.replicas
        if (
            setup.jit_compile
            and self._overrides_step
            and replicas.count > 1
            and not is_tpu(replicas.strategy)
        ):
            raise ValueError(
                "`jit_compile` cannot compile your own `train_step` across replicas. Put "
                "its forward and gradient pass in a `tf.function(jit_compile=True)` instead."
            )
        if len(setup.adapters) > 1 and not self._overrides_step:
            raise ValueError("With several optimizers, override `train_step` to say what each one updates.")
        with setup.replicas.strategy.scope():
            self.metrics = Metrics(metrics, setup.model, setup.keras)
        setup.require_in_scope("metrics", self.metric_variables().values())
        self._gradients = self._loss_and_gradients
        if setup.jit_compile and not self._overrides_step:
            self._gradients = tf.function(self._gradients, jit_compile=True, autograph=False)
            setup.compiles_whole_step = setup.is_on_one_device
        # By phase: the ids of the metrics that it reports, and those that need a forward pass of their own.
        self._reported: dict[str, set[int]] = {}
        self._left_out: dict[str, list[Any]] = {"train": [], "eval": []}

    def build(self, dry_runs: DryRuns, warn: Callable[[str], None]) -> list[Call]:
        setup = self._setup
        # The default step's update is known already, so its backward pass need not be traced twice.
        train = self._users("train_step") if self._overrides_step else lambda batch: self._loss(batch, True)
        self._find_metrics(dry_runs, train, "train")
        self._reported["eval"] = set(map(id, self.metrics.comparing()))
        if setup.eval_stream and self._overrides_loss:
            self._find_metrics(dry_runs, lambda batch: self._loss(batch, False), "eval")
        calls = dry_runs.calls
        if not self._overrides_step:
            calls = [Call(*next(iter(setup.adapters.items())), setup.trainable_variables())]
        if unused := [name for name in setup.adapters if all(call.name != name for call in calls)]:
            raise ValueError(
                f"`train_step` never calls `self.apply_gradients` for the optimizer {unused[0] or ''!s}".rstrip()
                + ". An update made with the optimizer's own `apply_gradients` cannot be guarded."
            )
        for name, metric in self.metrics.named.items():
            if not compares(metric) and id(metric) not in self._reported["train"] | self._reported["eval"]:
                raise ValueError(
                    f"The metric {name!r} takes values, and no `compute_loss` or `train_step` updates it."
                )
        if not self._overrides_step:
            self._warn_of_what_goes_unused(warn)
        for metric in self.metrics.named.values():
            metric.reset_state()
        # A metric's own `reset_state` may not be traceable, so its first values are assigned instead.
        metrics = Undo(self.metric_variables().values())
        self._reset_metrics = functools.partial(metrics.restore, metrics.read())
        return calls

    def _find_metrics(self, dry_runs: DryRuns, step: Callable[[Any], Any], phase: str) -> None:
        with self.metrics.noting_updates() as noted:
            dry_runs.run(step, phase)
        updated = set(noted)
        if any(id(metric) not in updated for metric in self.metrics.comparing()):
            dry_runs.run(self._score_metrics, "metrics")  # It may make a copy of each for every output.
        self._left_out[phase] = [metric for metric in self.metrics.comparing() if id(metric) not in updated]
        self._reported[phase] = updated | set(map(id, self._left_out[phase]))

    def _warn_of_what_goes_unused(self, warn: Callable[[str], None]) -> None:
        trained = self._setup.trainable_ids()
        for name, value in self.attributes().items():
            held = [
                v for part in tf.nest.flatten(value) for v in getattr(part, "trainable_variables", [part])
            ]
            if any(is_variable(v) and v.trainable and id(v) not in trained for v in held):
                warn(
                    f"`self.{name}` has trainable weights, but the default step trains only the model's. Move it "
                    "into the model, or set `trainable = False` on it."
                )
        if self._overrides_loss:
            return
        for method in ("train_step", "compute_loss"):
            owner = getattr(getattr(type(self._setup.model), method, None), "__module__", "keras")
            if owner.partition(".")[0] not in ("keras", "tf_keras"):
                warn(
                    f"`Trainer` does not call the model's own `{method}`. Override `Trainer.{method}` instead."
                )

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self._trainer, name) for name in ("compute_loss", "train_step")}
        kinds = sorted(type(metric).__name__ for metric in self.metrics.named.values())
        return {"loss": self._given_loss, "metrics": kinds, **own}

    def untraced_settings(self) -> dict[str, Any]:
        return {"apply_gradients": self._trainer.apply_gradients}

    def attributes(self) -> dict[str, Any]:
        own = vars(self._trainer)
        return {name: value for name, value in own.items() if checkpoints.as_trackable(value) is not None}

    def metric_variables(self) -> dict[str, tf.Variable]:
        return self.metrics.variables()

    def reset_metrics(self) -> None:
        self._reset_metrics()

    def results(self, phase: str) -> dict[str, tf.Tensor]:
        rates = self._setup.learning_rates() if phase == "train" else {}
        return rates | self.metrics.results(self._reported[phase])

    def _users(self, method: str) -> Callable[..., Any]:
        function = getattr(self._trainer, method)
        # A `tf.function` around it would put the update in a graph of its own.
        return with_autograph(getattr(function, "python_function", function))

    def train(self, batch: Any) -> Any:
        if self._left_out["train"]:
            self._score_metrics(batch, self._left_out["train"])
        return self._users("train_step")(batch) if self._overrides_step else self.default_train_step(batch)

    def default_train_step(self, batch: Any) -> None:
        adapter = next(iter(self._setup.adapters.values()))
        loss, gradients = self._gradients(batch, self._setup.scope.share)
        if not adapter.expects_scaled_gradients:
            gradients = adapter.loss_scale.unscale_gradients(gradients)
        pairs = list(zip(gradients, self._setup.trainable_variables(), strict=True))
        self._trainer.apply_gradients(adapter.optimizer, pairs, loss)

    def submit(self, optimizer: Any, pairs: Iterable[tuple[Any, Any]], loss: tf.Tensor) -> None:
        """Hands the gradients of an `apply_gradients` call to the guard."""
        setup = self._setup
        if setup.scope.can_submit() and not setup.scope.dense_gradients:
            pairs = [(g if g is None else _as_if_dense(g, setup.keras), v) for g, v in pairs]
        setup.scope.submit(setup.adapters, optimizer, pairs, loss, ends_step=self._ends_with_update)

    def _loss_and_gradients(self, batch: Any, share: Any) -> tuple[tf.Tensor, list[Any]]:
        with tf.GradientTape() as tape, self._setup.scope.entered(share):
            loss = self._loss(batch, True)
            scaled_loss = next(iter(self._setup.adapters.values())).loss_scale.scale_loss(loss)
        return loss, tape.gradient(scaled_loss, list(map(plain, self._setup.trainable_variables())))

    def evaluate(self, batch: Any) -> tf.Tensor:
        if self._left_out["eval"]:
            self._score_metrics(batch, self._left_out["eval"])
        return self._loss(batch, False)

    def _loss(self, batch: Any, training: bool) -> tf.Tensor:
        loss = self._users("compute_loss")(batch, training)
        if not tf.is_tensor(loss):
            raise TypeError(f"`compute_loss` must return the loss as a tensor. It returned {loss!r}")
        return tf.reduce_mean(tf.cast(loss, tf.float32))

    def _score_metrics(self, batch: Any, only: list[Any] | None = None) -> None:
        """Makes a forward pass of its own, for the metrics that a user's step does not update."""
        x, y, weight = outputs.unpack(batch)
        model = self._setup.model
        if y is None or not callable(model):
            raise ValueError(
                f"Nothing updates the metrics {[metric.name for metric in self.metrics.comparing()]}. Call "
                "`self.update_metrics(y, prediction)` in your `compute_loss` or `train_step`."
            )
        self.metrics.update(y, with_autograph(model)(x, training=False), weight, only)


def _as_if_dense(gradient: Any, keras: Any) -> Any:
    """Returns a gradient whose update is that of its dense form, and that is still sparse where it can be."""
    if is_traced_for_xla():  # Summing a table's rows would give other shapes at each step.
        return tf.convert_to_tensor(gradient)
    # Keras 3 would square a repeated row's parts one by one.
    return each_row_once(gradient) if keras.__name__ == "keras" else gradient
