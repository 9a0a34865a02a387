"""Finds a runner's models, optimizers and strategy, and refuses a runner that cannot be guarded."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat import checkpoints, runners
from stationkeep._compat.layers import keras_of, layers_in
from stationkeep._compat.variables import plain, strategy_of
from stationkeep.distribute.replicas import UnsplitReplicas
from stationkeep.distribute.spmd import SPMDStrategy
from stationkeep.optimization.adapters import adapt, is_optimizer
from stationkeep.step.drivers.in_process import Driver
from stationkeep.step.foreign_updates import optimizers_on
from stationkeep.step.setup import Setup
from stationkeep.trainers.controller.guarded.input import RunnerStream


class Unguardable(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"`GuardedController` cannot guard this runner: {cause}. `stationkeep.Controller` runs it as it is, "
            "with verified checkpoints and rollbacks, but skips no step."
        )


class _StepwiseDriver(Driver):
    """Compiles each step, and loops in Python, as `use_tf_while_loop=False` asks."""

    def draw_and_step(self, next_step: Callable[..., Any]) -> Callable[..., Any]:
        return tf.function(next_step, autograph=False)


def _holders(runner: Any, checkpoint: Any) -> list[Any]:
    return [runner] if checkpoint is None else [runner, checkpoint]


def models_of(runner: Any, checkpoint: Any) -> dict[str, Any]:
    """Returns the models that the runner or the checkpoint holds, by the name of their attribute."""
    found: dict[int, tuple[str, Any]] = {}
    for holder in _holders(runner, checkpoint):
        for name, value in vars(holder).items():
            is_model = keras_of(value, "Layer") or isinstance(value, tf.Module)
            if is_model and value is not runner and not (keras_of(value, "Metric") or is_optimizer(value)):
                found.setdefault(id(value), (name.lstrip("_"), value))
    return dict(found.values())


def main_model(named: Any, models: dict[str, Any]) -> Any:
    """Returns what actions get as the model. `named` is the attribute `model`, if there is one."""
    if all(keras_of(part, "Layer") or isinstance(part, tf.Module) for part in tf.nest.flatten(named)):
        return named
    return next(iter(models.values())) if len(models) == 1 else models


def optimizers_of(runner: Any, checkpoint: Any) -> dict[str, Any]:
    inside = checkpoints.reachable(checkpoint, is_optimizer).values() if checkpoint else ()
    others = [item for item in inside if hasattr(item, "__dict__") and not is_optimizer(item)]
    return optimizers_on([runner, *others, *layers_in(models_of(runner, checkpoint).values())])


def strategy_of_runner(runner: Any, checkpoint: Any, global_step: tf.Variable) -> tf.distribute.Strategy:
    """Returns the strategy that the runner's variables were made under, or else the current one."""
    counters = [
        adapt(each).iterations for each in optimizers_of(runner, checkpoint).values() if not _is_lazy(each)
    ]
    found = (strategy_of(plain(variable)) for variable in (*counters, global_step))
    current = tf.distribute.get_strategy()
    return next((strategy for strategy in found if strategy is not current), current)


def _is_lazy(optimizer: Any) -> bool:
    """Returns whether it is a legacy optimizer, which makes its counter under the strategy of its first use."""
    return bool(keras_of(optimizer, "OptimizerV2"))


def setup_of(
    runner: Any, checkpoint: Any, model: Any, strategy: tf.distribute.Strategy, global_step: tf.Variable
) -> Setup:
    if runners.standard_base(runner) is None:
        raise Unguardable(f"`{type(runner).__name__}` is not a `StandardTrainer`, so its loop is its own")
    if isinstance(strategy, tf.distribute.ParameterServerStrategy | SPMDStrategy):
        raise Unguardable(f"under {type(strategy).__name__} it schedules its steps itself")
    if not (optimizers := optimizers_of(runner, checkpoint)):
        raise Unguardable("no Keras optimizer is an attribute of it, or part of the manager's checkpoint")
    options = runners.options_of(runner)
    is_eager = not options.use_tf_function or tf.config.functions_run_eagerly()
    setup = Setup(model, optimizers, UnsplitReplicas(strategy), global_step, run_eagerly=is_eager)
    if not (is_eager or options.use_tf_while_loop):
        setup.driver = _StepwiseDriver(setup.replicas)
    setup.train_stream = stream_of(runner, setup)
    return setup


def stream_of(runner: Any, setup: Setup) -> RunnerStream:
    try:
        return RunnerStream(runner.train_dataset, setup.replicas, setup.pulse)
    except ValueError as error:
        raise Unguardable(str(error).rstrip(".")) from error
