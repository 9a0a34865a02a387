"""A `Trainer`'s inner loops, as a runner that Orbit's own controller can drive."""

import importlib
import importlib.util
from typing import Any

import tensorflow as tf

from stationkeep.step.protocol import SKIP_LIMIT, Hooks
from stationkeep.trainers import runner
from stationkeep.trainers.trainer.engine import TrainerEngine


def runner_for(engine: TrainerEngine) -> Any:
    orbit = importlib.import_module("orbit") if importlib.util.find_spec("orbit") else runner

    class Runner(orbit.AbstractTrainer, orbit.AbstractEvaluator):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__(name="trainer")
            self.model, self.optimizer, self.strategy = engine.model, engine.optimizer, engine.strategy
            self.global_step, self.checkpoint = engine.global_step, engine.loop.variables.checkpoint

        def train(self, num_steps: tf.Tensor) -> runner.Output:
            engine.prepare_training(Hooks(), list)
            result = engine.train(int(self.global_step.numpy()), int(num_steps), is_new_loop=True)
            if not result.has_data:
                raise tf.errors.OutOfRangeError(None, None, f"`train_data` ran out at step {result.step}.")
            if result.skipped_in_a_row >= SKIP_LIMIT:
                raise RuntimeError(
                    f"{result.skipped_in_a_row} steps in a row were not finite, up to step {result.step}."
                )
            return result.output

        def evaluate(self, num_steps: tf.Tensor) -> runner.Output | None:
            with engine.averaged_weights():
                return engine.evaluate(int(num_steps), interruptible=False)

    return Runner()
