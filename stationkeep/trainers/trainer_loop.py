"""The outer loop over `Trainer`'s own inner loops, with boundaries on absolute multiples."""

import contextlib
import dataclasses
import os
import tempfile
import weakref
from typing import Any

import tensorflow as tf

from stationkeep.actions.base import Output
from stationkeep.actions.run import SKIP_LIMIT, Rollback
from stationkeep.actions.triggers import next_multiple
from stationkeep.checkpoints.directory import CheckpointDirectory
from stationkeep.checkpoints.extras import Part
from stationkeep.checkpoints.ledger import START
from stationkeep.checkpoints.store import CheckpointStore
from stationkeep.checkpoints.weights import times_loaded, warm_start
from stationkeep.optimization.adapters import emas_in, showing
from stationkeep.reporting import events, progress, summaries
from stationkeep.reporting.reporter import Sink
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE
from stationkeep.trainers.guarded_step import Hooks
from stationkeep.trainers.inner_loops import TrainLoop
from stationkeep.trainers.keeper import Keeper
from stationkeep.trainers.learning_rates import LearningRates
from stationkeep.trainers.loop_base import InnerLoop
from stationkeep.trainers.outer_loop import OuterLoop, Plan
from stationkeep.trainers.position import Position
from stationkeep.trainers.program import Program
from stationkeep.trainers.recipe import Recipe

_NEW_RATE = "add an `Action` whose `begin` assigns `run.optimizer.learning_rate = {rate}`"


@dataclasses.dataclass(frozen=True)
class Settings:
    model_dir: paths.PathLike | None
    steps_per_loop: int
    checkpoint_interval: int | None
    max_to_keep: int | None
    init_checkpoint: paths.PathLike | None
    progress: bool
    save_data_position: bool


class TrainerLoop(OuterLoop):
    resumes_mid_loop = True

    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        super().__init__(recipe.global_step, recipe.replicas.strategy)
        self._recipe, self._settings = recipe, settings
        self.model, self.optimizer = recipe.model, recipe.optimizer
        if settings.model_dir is not None:
            self.model_dir = path = self.team.from_chief(paths.normalize(settings.model_dir))
        elif self.team.size > 1:
            raise ValueError("Several workers need a `model_dir` that all of them can read.")
        else:  # Rollbacks and the history still need somewhere to live.
            path = tempfile.mkdtemp(prefix="stationkeep-")
            weakref.finalize(self, DEFAULT_STORAGE.remove_tree, path)
        if paths.is_local(path) and os.path.isfile(path):
            raise NotADirectoryError(f"`model_dir` must be a directory, and {path} is a file.")
        self.directory = CheckpointDirectory(path, managed=False)
        self.log_path = os.path.join(path, events.FILE_NAME)
        self._program: Program | None = None
        self._position: Position | None = None
        self._train_loop: TrainLoop | None = None
        self._has_weights = False
        self._own_loads = times_loaded(self.model)

    @property
    def program(self) -> Program:
        if self._program is None:
            with self.strategy.scope():
                self._program = Program(self._recipe, self.warn)
        return self._program

    @property
    def position(self) -> Position:
        if self._position is None:
            warn = self.warn if self.model_dir else lambda _: None  # Such a run is never resumed.
            feed, is_saved = self._recipe.required_train_feed(), self._settings.save_data_position
            self._position = Position(feed, self.team.index, warn, is_saved=is_saved)
        return self._position

    def writing(self) -> contextlib.AbstractContextManager[Any]:
        return self._kept().writing()

    def _kept(self) -> Keeper:
        if self.keeper is None:
            program = self.program
            store = CheckpointStore(
                program.checkpoint, self.directory, max_to_keep=self._settings.max_to_keep, complete=True
            )
            store.note_what_is_finite()
            optimizers = [adapter.optimizer for adapter in self._recipe.adapters.values()]
            self._rates = LearningRates(optimizers, self._warn_of_rate, _NEW_RATE)
            parts: dict[str, Part] = {
                "actions": self.registry,
                "learning_rates": self._rates,
                "variables": program.loose,
            }
            self.keeper = Keeper(store, self.global_step, self.team, self.journal, parts)
        return self.keeper

    def _warn_of_rate(self, message: str) -> None:
        if self.is_training:
            self.warn(message)

    def train(self, plan: Plan) -> str:
        self._recipe.stop.assign(False)
        return super().train(plan)

    def prepare(self) -> None:
        keeper, program = self._kept(), self.program
        with self.strategy.scope():
            self.registry.build(self.run)
        self._rates.note_changes()
        if self.is_training:
            program.check_unchanged()
            keeper.parts["input"] = self.position
            self.position.state_bytes = keeper.store.state_bytes()
        if not self._scores_loaded_weights():
            self._restore()
        if keeper.store.graph().constants.have_changed():
            program.forget_traces()
        if self.is_training:
            self._warn_of_random_ops()
            self._trace()

    def _restore(self) -> None:
        keeper = self._kept()
        # With no directory, or after a `fit` that only an evaluation follows, memory has the latest state.
        has_trained = self._train_loop is not None
        is_current = has_trained and (self.model_dir is None or not self.is_training)
        is_current &= not keeper.needs_restore
        keeper.store.trains = self.is_training
        with self.strategy.scope():
            if is_current or keeper.resume(with_input=self.is_training):
                self._has_weights = True
            else:
                self.start_afresh()
        self._own_loads = times_loaded(self.model)

    def _trace(self) -> None:
        # Under a strategy, reading a weight may take communication that only a guard should pay for.
        is_plain = self.strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy()
        watched = self._kept().store.watched_weights() if is_plain else []
        self._train_loop = self.program.train_loop(self.position, self._hooks(), watched)

    def _scores_loaded_weights(self) -> bool:
        """Whether this evaluates what `load_weights` has put into the model, with no restore and no averages."""
        return not self.is_training and times_loaded(self.model) != self._own_loads

    def start_afresh(self) -> None:
        source = None if self._has_weights else self._settings.init_checkpoint
        if source is not None:
            warm_start(self.model, source)
        self._has_weights = True
        if int(self.global_step.numpy()) == 0:
            self.program.restart_averages(even_the_users=source is not None)

    def _hooks(self) -> Hooks:
        names = [field.name for field in dataclasses.fields(Hooks)]
        return Hooks(*([getattr(action, name) for action in self.registry.with_hook(name)] for name in names))

    def _warn_of_random_ops(self) -> None:
        if self.program.random_ops and self.model_dir is not None:
            cure = "Draw from a `tf.random.Generator` that is an attribute of the model or the trainer"
            if self._recipe.keras.__name__.startswith("tf_keras"):
                cure += (
                    ". For dropout and other built-in layers, call "
                    "`tf_keras.backend.experimental.enable_tf_random_generator()` before building the model"
                )
            self.warn(
                "A resumed run will not repeat an unbroken one bit for bit, because the step uses random ops "
                f"whose state cannot be saved ({', '.join(sorted(self.program.random_ops))}). {cure}."
            )

    def take_up(self, plan: Plan) -> None:
        super().take_up(plan)
        marks, keeper = self.marks, self._kept()
        is_last_step = (
            self.step == plan.target and marks.loop_start is None and marks.stopped_short_of is None
        )
        marks.evaluation_owed |= (
            is_last_step and plan.eval_steps is not None and marks.evaluated_at != self.step
        )
        entries = self.directory.entries
        # A second try goes on from memory, which may have diverged. The start that the first one saved stays.
        needs_start = self.team.from_chief(
            not entries or (self.step == 0 and all(e.shelved for e in entries))
        )
        if needs_start and (spoiled := keeper.save(START)):
            raise ValueError(
                f"Training cannot start, because these are not finite: {'; '.join(spoiled[:8])}."
            )

    def sinks(self) -> list[Sink]:
        sinks: list[Sink] = [events.EventLog(self.log_path)]
        if self.model_dir is not None:
            sinks.append(summaries.Summaries(self.model_dir))
        if self._settings.progress:
            sinks.append(progress.Progress(is_kept=self.model_dir is not None))
        return sinks

    def loop_end(self, step: int) -> int:
        intervals = (self._settings.steps_per_loop, self._settings.checkpoint_interval)
        return min(next_multiple(step, interval) for interval in intervals if interval)

    def inner_loop(self, steps: int) -> InnerLoop:
        if self.program.has_new_rates():
            self._trace()
        assert self._train_loop is not None
        position, batches = self.position, self._recipe.accumulation_steps
        step, end, is_new = self.step, self.step + steps, self.marks.loop_start is None
        while True:  # In pieces, where batches are left out on the way.
            clear = position.clear_run()
            piece = end - step if clear is None else min(end - step, -(-clear // batches))
            taken = self._train_loop(piece, is_new=is_new)
            position.drawn += (taken.step - step) * batches
            has_moved, step, is_new = taken.step > step, taken.step, False
            self.skipped_in_a_row, self.known_finite = taken.skipped_in_a_row, taken.known_finite
            if not taken.has_data and not position.drawn:
                raise self._recipe.required_train_feed().empty_error()
            if (
                step >= end
                or taken.stopped
                or not (has_moved and taken.has_data)
                or self.skipped_in_a_row >= SKIP_LIMIT
            ):
                return InnerLoop(taken.output, step, exhausted=not taken.has_data)

    def interrupt(self) -> None:
        self._recipe.stop.assign(True)

    def scored_weights(self) -> contextlib.AbstractContextManager[Any]:
        return showing([] if self._scores_loaded_weights() else emas_in(self.optimizer))

    def evaluation_loop(self, steps: int) -> Output | None:
        return self.program.evaluate(steps, interruptible=self.is_training)

    def score(self) -> Output:
        self.team.meet()
        return self.program.evaluate(self.eval_steps) or {}

    def save(self) -> list[str]:
        if self.program.has_other_trainables():
            self.warn(
                "An action has frozen or unfrozen layers, which has no effect on a step that is traced already."
            )
        return super().save()

    def save_is_due(self) -> bool:
        interval = self._settings.checkpoint_interval
        return interval is not None and self.step % interval == 0

    def skip_batches(self, request: Rollback) -> None:
        self.position.leave_out(request)
