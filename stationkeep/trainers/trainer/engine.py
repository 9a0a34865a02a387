"""How a `Trainer` calls its loop."""

import dataclasses

from stationkeep.session.engine import LoopEngine
from stationkeep.step.protocol import Pause, TrainResult


class TrainerEngine(LoopEngine):
    def before_restore(self, *, training: bool) -> None:
        if training:
            self.loop.variables.require_same_trainable()

    def train(self, step: int, steps: int, *, is_new_loop: bool, pause: Pause | None = None) -> TrainResult:
        result = super().train(step, steps, is_new_loop=is_new_loop, pause=pause)
        if "training_loss" in result.output:
            return result
        # No step was applied, so the metrics have seen nothing either.
        output = {k: v for k, v in result.output.items() if k.startswith(("learning_rate", "skipped_steps"))}
        return dataclasses.replace(result, output=output)
