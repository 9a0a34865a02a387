"""A `Trainer`'s inner loops, as a runner that Orbit's own controller can drive."""

import importlib
import importlib.util
from typing import Any

import tensorflow as tf

from stationkeep.actions.run import SKIP_LIMIT
from stationkeep.optimization.adapters import emas_in, showing
from stationkeep.trainers import runner
from stationkeep.trainers.guarded_step import Hooks
from stationkeep.trainers.trainer_loop import TrainerLoop


def runner_for(loop: TrainerLoop) -> Any:
    if names := [added.name for added in loop.registry.registrations]:
        raise ValueError(
            f"The trainer's actions {names} run only in its own `fit`, under stationkeep's controller. For "
            "`as_orbit()`, construct it without them, and give the other controller those that need no `run`."
        )
    program = loop.program
    loop.start_afresh()
    orbit = importlib.import_module("orbit") if importlib.util.find_spec("orbit") else runner

    class Runner(orbit.AbstractTrainer, orbit.AbstractEvaluator):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__(name="trainer")
            self.model, self.optimizer, self.strategy = loop.model, loop.optimizer, loop.strategy
            self.global_step, self.checkpoint = loop.global_step, program.checkpoint

        def train(self, num_steps: tf.Tensor) -> runner.Output:
            taken = program.train_loop(loop.position, Hooks())(int(num_steps), is_new=True)
            if not taken.has_data:
                raise tf.errors.OutOfRangeError(None, None, f"`train_data` ran out at step {taken.step}.")
            if taken.skipped_in_a_row >= SKIP_LIMIT:
                raise RuntimeError(
                    f"{taken.skipped_in_a_row} steps in a row were not finite, up to step {taken.step}."
                )
            return taken.output

        def evaluate(self, num_steps: tf.Tensor) -> runner.Output | None:
            with showing(emas_in(self.optimizer)):
                return program.evaluate(int(num_steps))

    return Runner()
