"""A trainer's arguments once checked, and the steps that one replica takes with them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat import checkpoints, data, group_keys
from stationkeep._compat.layers import keras_of
from stationkeep._compat.tracing import with_autograph
from stationkeep._compat.variables import host_variable, plain
from stationkeep.distribute.placement import LogicalDeviceStrategy
from stationkeep.distribute.replicas import Replicas
from stationkeep.distribute.spmd import SPMDStrategy
from stationkeep.distribute.team import team_of
from stationkeep.optimization.adapters import Adapter, adapt, is_optimizer
from stationkeep.trainers import outputs
from stationkeep.trainers.common import create_global_step
from stationkeep.trainers.coordination import CoordinatedDriver
from stationkeep.trainers.drivers import Driver, GraphDriver, MeshDriver
from stationkeep.trainers.feed import Data, Feed
from stationkeep.trainers.guarded_step import ReplicaScope
from stationkeep.trainers.metrics import Metrics, compares

if TYPE_CHECKING:
    from stationkeep.trainers.trainer import Trainer

_KERAS_NAMES = {"keras": "Keras 3", "tf_keras": "tf_keras"}


class Recipe:
    def __init__(
        self,
        trainer: "Trainer",
        overridden: set[str],
        *,
        metrics: Any,
        train_data: Data | None,
        eval_data: Data | None,
        accumulation_steps: int,
        jit_compile: bool,
        run_eagerly: bool,
    ) -> None:
        self._trainer, self.model, self.optimizer = trainer, trainer.model, trainer.optimizer
        self.overrides_step, self.overrides_loss = "train_step" in overridden, "compute_loss" in overridden
        self.ends_with_update = not overridden & {"train_step", "apply_gradients"}
        self.accumulation_steps = _checks.integer("accumulation_steps", accumulation_steps, minimum=1)
        self.jit_compile, self.run_eagerly = jit_compile, run_eagerly
        self.adapters = _adapters(self.optimizer)
        self.keras = next(iter(self.adapters.values())).keras
        group_keys.give_own_keys(trainer.strategy)
        self.replicas = Replicas(trainer.strategy)
        # A mesh has no sparse updates. XLA, and a collective in a loop, need the same shapes at every step.
        needs_fixed_shapes = self.replicas.count > 1 or (jit_compile and self.overrides_step)
        is_on_mesh = isinstance(trainer.strategy, SPMDStrategy)
        self.scope = ReplicaScope(dense_gradients=is_on_mesh or needs_fixed_shapes)
        self.stop = host_variable(False)
        with trainer.strategy.scope():
            self.global_step = create_global_step()
            self.metrics = Metrics(metrics, self.model, self.keras)
        self.driver = self._driver()
        self._check()
        with team_of(trainer.strategy).together():  # One worker's data may be missing.
            self.train_feed = None if train_data is None else Feed("train_data", train_data, self.replicas)
            self.eval_feed = None if eval_data is None else Feed("eval_data", eval_data, self.replicas)
        for feed in filter(None, (self.train_feed, self.eval_feed)):
            self.driver.check(feed)
        self._gradients = self._loss_and_gradients
        if jit_compile:
            self._gradients = tf.function(self._gradients, jit_compile=True, autograph=False)

    def _driver(self) -> Driver:
        if isinstance(self.replicas.strategy, tf.distribute.ParameterServerStrategy):
            return CoordinatedDriver(self)
        if isinstance(self.replicas.strategy, SPMDStrategy):
            if self.run_eagerly:
                raise ValueError(
                    "`run_eagerly` cannot be used under SPMDStrategy, whose eager operations reject ordinary "
                    "tensors. Debug the step on one device: it sees the same whole tensors there."
                )
            return MeshDriver(self.replicas)
        return Driver(self.replicas) if self.run_eagerly else GraphDriver(self.replicas)

    def _check(self) -> None:
        models, strategy = tf.nest.flatten(self.model), self.replicas.strategy
        if not all(isinstance(model, tf.Module) or keras_of(model, "Layer") for model in models):
            raise TypeError(
                f"`model` must be a Keras model, a `tf.Module` or a dict of them. Received: {self.model!r}"
            )
        versions: dict[str, set[Any]] = {
            "model": {keras_of(model, "Layer") for model in models},
            "optimizer": {adapter.keras.__name__.partition(".")[0] for adapter in self.adapters.values()},
        }
        if len((versions["model"] | versions["optimizer"]) - {None}) > 1:
            found = {
                what: " and ".join(_KERAS_NAMES[v] for v in used if v) for what, used in versions.items()
            }
            raise TypeError(
                f"The model is from {found['model']} and the optimizer is from {found['optimizer']}. Take both "
                "from one Keras version: `keras` or `tf_keras`."
            )
        if len(self.adapters) > 1 and not self.overrides_step:
            raise ValueError("With several optimizers, override `train_step` to say what each one updates.")
        if self.jit_compile and self.run_eagerly:
            raise ValueError("`jit_compile` and `run_eagerly` cannot both be true.")
        if (
            self.jit_compile
            and self.overrides_step
            and (self.replicas.count > 1 or self.accumulation_steps > 1)
        ):
            raise ValueError(
                "`jit_compile` cannot compile your own `train_step` across replicas or accumulated batches. Put "
                "its forward and gradient pass in a `tf.function(jit_compile=True)` instead."
            )
        if self.jit_compile and isinstance(strategy, LogicalDeviceStrategy):
            raise ValueError(
                "`jit_compile` cannot be used under LogicalDeviceStrategy: XLA compiles for one device. Put each "
                "device's layers in a `tf.function(jit_compile=True)` instead."
            )
        made = {"model": self.trainable_variables(), "metrics": list(self.metrics.variables().values())}
        for what, variables in made.items():
            if not all(
                strategy.extended.variable_created_in_scope(plain(variable)) for variable in variables
            ):
                raise ValueError(
                    f"The {what} must be created inside `strategy.scope()` of the trainer's strategy, "
                    f"{type(strategy).__name__}."
                )

    def required_train_feed(self) -> Feed:
        if self.train_feed is None:
            raise ValueError("There is nothing to train on: the trainer has no `train_data`.")
        return self.train_feed

    def required_eval_feed(self, steps: int) -> Feed:
        if self.eval_feed is None:
            raise ValueError("There is nothing to evaluate on: the trainer has no `eval_data`.")
        if steps == -1 and data.is_endless(self.eval_feed.dataset):
            raise ValueError(
                "`eval_data` repeats endlessly, so an evaluation with `eval_steps=-1` would never end. Remove its "
                "`.repeat()`, or give a number of steps."
            )
        return self.eval_feed

    def attributes(self) -> dict[str, Any]:
        """The layers, variables and generators that a subclass keeps on the trainer."""
        own = vars(self._trainer)
        return {name: value for name, value in own.items() if checkpoints.as_trackable(value) is not None}

    def trainable_variables(self) -> list[Any]:
        """Those that exist so far."""
        # A tf_keras model refuses to list its weights until it is built.
        built = [
            m
            for m in tf.nest.flatten(self.model)
            if getattr(m, "built", True) or keras_of(m, "Layer") == "keras"
        ]
        return list({id(v): v for model in built for v in model.trainable_variables}.values())

    def trainable_ids(self) -> set[int]:
        return set(map(id, self.trainable_variables()))

    def comparing_metrics(self) -> list[Any]:
        return list(filter(compares, self.metrics.named.values()))

    def _users(self, method: str) -> Callable[..., Any]:
        function = getattr(self._trainer, method)
        # A `tf.function` around it would put the update in a graph of its own.
        return with_autograph(getattr(function, "python_function", function))

    def train_step(self, batch: Any) -> Any:
        return self._users("train_step")(batch) if self.overrides_step else self.default_train_step(batch)

    def dry_train_step(self, batch: Any) -> Any:
        """The default step's update is known already, so its backward pass need not be traced twice."""
        return self.train_step(batch) if self.overrides_step else self._loss(batch, training=True)

    def default_train_step(self, batch: Any) -> None:
        adapter = next(iter(self.adapters.values()))
        differentiate = self._loss_and_gradients if self.overrides_step else self._gradients
        loss, gradients = differentiate(batch, self.scope.share)
        if not adapter.expects_scaled_gradients:
            gradients = adapter.unscale_gradients(gradients)
        pairs = list(zip(gradients, self.trainable_variables(), strict=True))
        self._trainer.apply_gradients(adapter.optimizer, pairs, loss)

    def _loss_and_gradients(self, batch: Any, share: Any) -> tuple[tf.Tensor, list[Any]]:
        with tf.GradientTape() as tape:
            loss = self.scope.run(lambda batch: self._loss(batch, training=True), batch, share)
            scaled_loss = next(iter(self.adapters.values())).scale_loss(loss)
        return loss, tape.gradient(scaled_loss, [plain(variable) for variable in self.trainable_variables()])

    def eval_step(self, batch: Any) -> tf.Tensor:
        return self._loss(batch, training=False)

    def _loss(self, batch: Any, *, training: bool) -> tf.Tensor:
        loss = self._users("compute_loss")(batch, training)
        if not tf.is_tensor(loss):
            raise TypeError(f"`compute_loss` must return the loss as a tensor. It returned {loss!r}")
        return tf.reduce_mean(tf.cast(loss, tf.float32))

    def score_metrics(self, batch: Any, only: list[Any] | None = None) -> None:
        """A forward pass of its own, for metrics that a user's step does not update."""
        x, y, weight = outputs.unpack(batch)
        if y is None or not callable(self.model):
            raise ValueError(
                f"Nothing updates the metrics {[metric.name for metric in self.comparing_metrics()]}. Call "
                "`self.update_metrics(y, prediction)` in your `compute_loss` or `train_step`."
            )
        self.metrics.update(y, with_autograph(self.model)(x, training=False), weight, only)


def _adapters(optimizer: Any) -> dict[str, Adapter]:
    optimizers = optimizer if isinstance(optimizer, Mapping) else {"": optimizer}
    if not optimizers or not all(
        isinstance(key, str) and is_optimizer(item) for key, item in optimizers.items()
    ):
        raise TypeError(
            "`optimizer` must be a Keras optimizer object, such as `keras.optimizers.Adam()`, or a dict of them "
            f"by name. Received: {optimizer!r}"
        )
    return {name: adapt(item) for name, item in optimizers.items()}
