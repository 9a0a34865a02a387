"""What a guarded engine works on: the model, its optimizers and its data, checked, and where they run."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat import data, group_keys
from stationkeep._compat.layers import keras_of
from stationkeep._compat.private_names import require_private_names
from stationkeep._compat.variables import host_variable, plain
from stationkeep.data.pulse import Pulse
from stationkeep.data.stream import Data, Stream
from stationkeep.distribute.placement import LogicalDeviceStrategy
from stationkeep.distribute.replicas import Replicas, UnsplitReplicas
from stationkeep.distribute.spmd import SPMDStrategy
from stationkeep.distribute.team import team_of
from stationkeep.distribute.tpu import is_tpu
from stationkeep.optimization.adapters import Adapter, adapt, is_optimizer
from stationkeep.step.drivers.drivers import Driver, GraphDriver, MeshDriver, TpuDriver
from stationkeep.step.drivers.parameter_server import CoordinatedDriver
from stationkeep.step.guarded_step import PerThreadScope, ReplicaScope

_KERAS_NAMES = {"keras": "Keras 3", "tf_keras": "tf_keras"}
_SPREAD_VARIABLES = (LogicalDeviceStrategy, tf.distribute.ParameterServerStrategy)


class Setup:
    """It builds nothing, so that bad arguments are refused at once.

    Args:
        owns_update: The step is the user's, up to its update, so `jit_compile` can compile only all of it.
        is_foreign: The step was written for another loop, whose results it has to give to the last bit.
        runs_replicas: The step is called in cross-replica context, and calls `strategy.run` itself.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        strategy: tf.distribute.Strategy,
        global_step: tf.Variable,
        *,
        owns_update: bool,
        is_foreign: bool = False,
        runs_replicas: bool = False,
        accumulation_steps: int = 1,
        jit_compile: bool = False,
        run_eagerly: bool = False,
    ) -> None:
        self.model, self.optimizer, self.global_step = model, optimizer, global_step
        self.accumulation_steps = _checks.integer("accumulation_steps", accumulation_steps, minimum=1)
        self.jit_compile, self.run_eagerly, self.is_foreign = jit_compile, run_eagerly, is_foreign
        self.adapters = _adapters(optimizer)
        self.keras = next(iter(self.adapters.values())).keras
        for package in ("tensorflow", self.keras.__name__):
            require_private_names(package)
        group_keys.give_own_keys(strategy)
        self.replicas = (UnsplitReplicas if runs_replicas else Replicas)(strategy)
        self.is_on_tpu = is_tpu(strategy)
        is_on_mesh = isinstance(strategy, SPMDStrategy)
        self.is_on_one_device = self.replicas.count == 1 and not (
            self.is_on_tpu or is_on_mesh or isinstance(strategy, _SPREAD_VARIABLES)
        )
        self._owns_update, self._is_on_mesh = owns_update, is_on_mesh
        # A mesh has no sparse updates, and a collective in a loop needs the same shapes at every step.
        self.scope = (ReplicaScope if runs_replicas else PerThreadScope)(
            dense_gradients=is_on_mesh or self.is_on_tpu or self.replicas.count > 1, sums_rows=not is_foreign
        )
        self.interrupted = host_variable(False)
        self.pulse = Pulse()
        self.train_stream: Stream | None = None
        self.eval_stream: Stream | None = None
        self.driver = self._driver(strategy)
        self._check_versions()
        self._check_compilation(strategy)
        self.require_in_scope("model", self.trainable_variables())

    @property
    def compiles_whole_step(self) -> bool:
        """With `jit_compile`. A TPU does so anyway."""
        return self.jit_compile and (self.is_on_one_device or (self._is_on_mesh and self._owns_update))

    def _driver(self, strategy: tf.distribute.Strategy) -> Driver:
        if isinstance(strategy, tf.distribute.ParameterServerStrategy):
            return CoordinatedDriver(
                self.replicas, self.run_eagerly, self.jit_compile, self.accumulation_steps
            )
        if isinstance(strategy, SPMDStrategy):
            if self.run_eagerly:
                raise ValueError(
                    "`run_eagerly` cannot be used under SPMDStrategy, whose eager operations reject ordinary "
                    "tensors. Debug the step on one device: it sees the same whole tensors there."
                )
            return MeshDriver(self.replicas)
        if self.is_on_tpu:
            if self.run_eagerly:
                raise ValueError("A TPU cannot run a step eagerly. Debug the step on the CPU.")
            return TpuDriver(self.replicas)
        return Driver(self.replicas) if self.run_eagerly else GraphDriver(self.replicas)

    def _check_versions(self) -> None:
        models = tf.nest.flatten(self.model)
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

    def _check_compilation(self, strategy: tf.distribute.Strategy) -> None:
        if self.jit_compile and self.run_eagerly:
            raise ValueError("`jit_compile` and `run_eagerly` cannot both be true.")
        if self.jit_compile and self._owns_update and self.replicas.count > 1 and not self.is_on_tpu:
            raise ValueError(
                "`jit_compile` cannot compile your own `train_step` across replicas. Put "
                "its forward and gradient pass in a `tf.function(jit_compile=True)` instead."
            )
        if self.jit_compile and isinstance(strategy, LogicalDeviceStrategy):
            raise ValueError(
                "`jit_compile` cannot be used under LogicalDeviceStrategy: XLA compiles for one device. Put each "
                "device's layers in a `tf.function(jit_compile=True)` instead."
            )

    def require_in_scope(self, what: str, variables: Any) -> None:
        strategy = self.replicas.strategy
        if not all(strategy.extended.variable_created_in_scope(plain(variable)) for variable in variables):
            raise ValueError(
                f"The {what} must be created inside `strategy.scope()` of the trainer's strategy, "
                f"{type(strategy).__name__}."
            )

    def use_only(self, adapters: dict[str, Adapter]) -> None:
        """Drops the other optimizers. One by itself has no name."""
        self.optimizer = {name: adapter.optimizer for name, adapter in adapters.items()}
        if len(adapters) == 1:
            [self.optimizer], adapters = self.optimizer.values(), dict.fromkeys([""], *adapters.values())
        self.adapters = adapters

    def set_data(
        self, train: Data, held_out: Data, names: tuple[str, str] = ("train_data", "eval_data")
    ) -> None:
        with team_of(self.replicas.strategy).together():  # One worker's data may be missing.
            self.train_stream = None if train is None else Stream(names[0], train, self.replicas, self.pulse)
            self.eval_stream = (
                None if held_out is None else Stream(names[1], held_out, self.replicas, self.pulse)
            )
        for stream in filter(None, (self.train_stream, self.eval_stream)):
            self.driver.check(stream)
        if self.train_stream:  # Workers that split each batch need the same order.
            self.train_stream.source.seed = team_of(self.replicas.strategy).from_chief(
                self.train_stream.source.seed
            )

    def go_on_from(self, earlier: "Setup") -> None:
        """Takes over its data, and what other threads read and set."""
        self.train_stream, self.eval_stream = earlier.train_stream, earlier.eval_stream
        self.interrupted, self.pulse = earlier.interrupted, earlier.pulse

    def required_train_stream(self) -> Stream:
        if self.train_stream is None:
            raise ValueError("There is nothing to train on: the trainer has no `train_data`.")
        return self.train_stream

    def required_eval_stream(self, steps: int) -> Stream:
        if self.eval_stream is None:
            raise ValueError("There is nothing to evaluate on: the trainer has no `eval_data`.")
        if steps == -1 and data.is_endless(self.eval_stream.dataset):
            raise ValueError(
                f"`{self.eval_stream.name}` repeats endlessly, so an evaluation of all of it would never end. Remove "
                "its `.repeat()`, or give a number of steps."
            )
        return self.eval_stream

    def trainable_variables(self) -> list[Any]:
        """Those that exist so far."""
        # A tf_keras model refuses to list its weights until it is built.
        models = tf.nest.flatten(self.model)
        built = [m for m in models if getattr(m, "built", True) or keras_of(m, "Layer") == "keras"]
        return list({id(v): v for model in built for v in model.trainable_variables}.values())

    def trainable_ids(self) -> set[int]:
        return set(map(id, self.trainable_variables()))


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
