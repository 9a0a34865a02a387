"""What a guarded loop works on: the model, its optimizers and its data, checked, and where they run."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat import data, group_keys
from stationkeep._compat.determinism import are_ops_deterministic
from stationkeep._compat.layers import keras_of
from stationkeep._compat.private_names import require_private_names
from stationkeep._compat.variables import copies, host_variable, plain
from stationkeep.data.pulse import Pulse
from stationkeep.data.stream import Data, Stream
from stationkeep.distribute.placement import LogicalDeviceStrategy
from stationkeep.distribute.replicas import Replicas
from stationkeep.distribute.spmd import SPMDStrategy
from stationkeep.distribute.team import team_of
from stationkeep.distribute.tpu import is_tpu
from stationkeep.optimization.adapters import Adapter, adapt, is_optimizer
from stationkeep.step.calls import PerThreadScope, ReplicaScope
from stationkeep.step.drivers.choose import driver_for

_KERAS_NAMES = {"keras": "Keras 3", "tf_keras": "tf_keras"}
_SPREAD_VARIABLES = (LogicalDeviceStrategy, tf.distribute.ParameterServerStrategy)


class Setup:
    """The arguments of a guarded run, checked. It builds nothing, so that bad ones are refused at once.

    Attributes:
        adapters: The optimizers by name. The name of a single one is empty.
        compiles_whole_step: Whether XLA compiles the step with its guard and update. A TPU does so anyway.
        interrupted: Another thread sets it to end a loop after the present step.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        replicas: Replicas,
        global_step: tf.Variable,
        *,
        accumulation_steps: int = 1,
        jit_compile: bool = False,
        run_eagerly: bool = False,
    ) -> None:
        self.model, self.optimizer, self.replicas, self.global_step = model, optimizer, replicas, global_step
        self.accumulation_steps = _checks.integer("accumulation_steps", accumulation_steps, minimum=1)
        self.jit_compile, self.run_eagerly = jit_compile, run_eagerly
        self.adapters = _adapters(optimizer)
        self.keras = next(iter(self.adapters.values())).keras
        for package in ("tensorflow", self.keras.__name__):
            require_private_names(package)
        strategy = replicas.strategy
        group_keys.give_own_keys(strategy)
        is_on_mesh = isinstance(strategy, SPMDStrategy)
        # A mesh has no sparse updates, and a collective in a loop needs the same shapes at every step.
        is_dense = is_on_mesh or is_tpu(strategy) or replicas.count > 1
        self.is_on_one_device = not (is_dense or isinstance(strategy, _SPREAD_VARIABLES))
        self.compiles_whole_step = jit_compile and (self.is_on_one_device or is_on_mesh)
        scope_class = PerThreadScope if replicas.calls_step_on_each else ReplicaScope
        self.scope = scope_class(dense_gradients=is_dense)
        self.interrupted = host_variable(False)
        self.pulse = Pulse()
        self.train_stream: Stream | None = None
        self.eval_stream: Stream | None = None
        self.driver = driver_for(replicas, run_eagerly, jit_compile, self.accumulation_steps)
        self._check_versions()
        self.require_in_scope("model", self.trainable_variables())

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

    def require_in_scope(self, what: str, variables: Any) -> None:
        strategy = self.replicas.strategy
        if not all(strategy.extended.variable_created_in_scope(plain(variable)) for variable in variables):
            raise ValueError(
                f"The {what} must be created inside `strategy.scope()` of the trainer's strategy, "
                f"{type(strategy).__name__}."
            )

    def use_only(self, adapters: dict[str, Adapter]) -> None:
        """Drops the other optimizers. A single one loses its name."""
        if len(adapters) == 1:
            [adapter] = adapters.values()
            self.optimizer, self.adapters = adapter.optimizer, {"": adapter}
        else:
            self.optimizer = {name: adapter.optimizer for name, adapter in adapters.items()}
            self.adapters = adapters

    def set_data(
        self, train: Data, held_out: Data, names: tuple[str, str] = ("train_data", "eval_data")
    ) -> None:
        """Makes the streams. Messages call the training and the evaluation data by `names`."""
        team = team_of(self.replicas.strategy)
        with team.together():  # One worker's data may be missing.
            if train is not None:
                self.train_stream = Stream(names[0], train, self.replicas, self.pulse)
            if held_out is not None:
                self.eval_stream = Stream(names[1], held_out, self.replicas, self.pulse)
        for stream in filter(None, (self.train_stream, self.eval_stream)):
            self.driver.check(stream)
        if self.train_stream:  # Workers that split each batch need the same order.
            self.train_stream.source.seed = team.from_chief(self.train_stream.source.seed)

    def go_on_from(self, earlier: "Setup") -> None:
        """Takes over an earlier setup's data, and the variables that other threads read and set."""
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
        """Returns the models' trainable variables, as far as they exist yet."""
        # A tf_keras model refuses to list its weights until it is built.
        models = tf.nest.flatten(self.model)
        built = [m for m in models if getattr(m, "built", True) or keras_of(m, "Layer") == "keras"]
        return list({id(v): v for model in built for v in model.trainable_variables}.values())

    def is_on_a_gpu(self) -> bool:
        return any("GPU" in copies(plain(variable))[0].device for variable in self.trainable_variables()[:1])

    def has_noisy_kernels(self) -> bool:
        """Returns whether the same step may give other last bits each time, as a GPU's sums do by default."""
        return self.is_on_a_gpu() and not are_ops_deterministic()

    def trainable_ids(self) -> set[int]:
        return set(map(id, self.trainable_variables()))

    def learning_rates(self) -> dict[str, tf.Tensor]:
        """Returns the first optimizer's rate as `learning_rate`, and each named one's under its name."""
        rates = {name: adapter.learning_rate.value() for name, adapter in self.adapters.items()}
        named = {f"learning_rate/{name}": rate for name, rate in rates.items() if name}
        return {"learning_rate": next(iter(rates.values())), **named}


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
