"""The outer loop over a user's own runners, with Orbit's timing of loops, summaries and checkpoints."""

import contextlib
import logging
import os
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.checkpoints import ManagerFields
from stationkeep.actions.base import Action, Output
from stationkeep.actions.registry import Registration
from stationkeep.actions.run import Rollback
from stationkeep.checkpoints.directory import CheckpointDirectory
from stationkeep.checkpoints.store import CheckpointStore
from stationkeep.optimization.adapters import is_optimizer
from stationkeep.reporting import events, wording
from stationkeep.reporting.reporter import Event, Sink
from stationkeep.storage import paths
from stationkeep.trainers.common import get_value
from stationkeep.trainers.keeper import Keeper
from stationkeep.trainers.late_variables import LateVariables
from stationkeep.trainers.learning_rates import LearningRates
from stationkeep.trainers.loop_base import InnerLoop
from stationkeep.trainers.managed import Adoption
from stationkeep.trainers.outer_loop import OuterLoop

if TYPE_CHECKING:
    from stationkeep.trainers.controller import Controller

_LOGGER = logging.getLogger("stationkeep")


class _Logged(Sink):
    def write(self, event: Event) -> None:
        is_output = event["kind"] in ("train", "eval")
        text = (
            f"{event['kind']}: {wording.metrics(event['metrics'])}" if is_output else wording.describe(event)
        )
        if text:
            _LOGGER.info("step %d, %s", event["step"], text)


class RunnerLoop(OuterLoop):
    """It reads the controller's attributes at each use, since programs replace them between calls."""

    def __init__(self, controller: "Controller") -> None:
        super().__init__(controller.global_step, controller.strategy)
        self._controller = controller
        self.registry.keeps_unclaimed = True
        self.adoption: Adoption | None = None
        self.last_evaluation: Output | None = None
        self._registered: dict[tuple[str, int, int], Registration] = {}
        self._late: LateVariables | None = None
        manager = controller.checkpoint_manager
        holders = (controller.trainer, controller.evaluator, manager and manager.checkpoint)
        self.model, self.optimizer = (
            next((found for holder in holders if (found := getattr(holder, name, None)) is not None), None)
            for name in ("model", "optimizer")
        )
        if not all(map(is_optimizer, tf.nest.flatten(self.optimizer))):
            self.optimizer = None  # Actions can adjust only Keras's.
        self.adopted()
        self.update_actions()

    def adopted(self) -> Adoption | None:
        """Takes charge of the controller's present manager."""
        manager = self._controller.checkpoint_manager
        if manager is None:
            self.adoption = self.keeper = self.model_dir = self._late = None
        elif self.adoption is None or self.adoption.manager is not manager:
            with self.strategy.scope():
                self._adopt(manager)
        else:
            self.adoption.claim()
        return self.adoption

    def writing(self) -> contextlib.AbstractContextManager[Any]:
        self.adopted()
        return super().writing()

    def _adopt(self, manager: tf.train.CheckpointManager) -> None:
        fields = ManagerFields(manager)
        self.model_dir = self.team.from_chief(paths.normalize(manager.directory))
        manager.checkpoint.save_counter  # noqa: B018  Made on first use, which has to precede the restore.
        store = CheckpointStore(
            manager.checkpoint,
            CheckpointDirectory(self.model_dir, fields.name),
            max_to_keep=fields.max_to_keep,
            keep_every_n_hours=fields.keep_every_n_hours,
        )
        self.keeper = Keeper(store, self.global_step, self.team, self.journal, {})
        if self._controller.trainer is not None:  # An evaluation job's actions keep their own state.
            cure = "assign `optimizer.learning_rate = {rate}` after constructing the `Controller`"
            rates = LearningRates(list(store.graph().optimizers.values()), self.warn, cure)
            self.keeper.parts |= {"actions": self.registry, "learning_rates": rates}
        store.trains = self._controller.trainer is not None
        store.note_what_is_finite()
        self._late = LateVariables(store, self.strategy, self.global_step, self.warn)
        self.adoption = Adoption(manager, self.keeper, lambda: self.is_training, self._note_restore)

    def _note_restore(self, prefix: str) -> None:
        assert self.keeper is not None and self._late is not None
        graph = self.keeper.store.graph()
        self._late.note_restore(prefix, graph)
        holds_step = any(value.variable is self.global_step for value in graph.values.values())
        if self._controller.trainer is not None and not holds_step:
            self.warn(
                f"{prefix} was restored, but the manager's checkpoint does not hold `global_step`, so training "
                f"counts on from step {int(self.global_step.numpy())} and reuses checkpoints' names. Assign the "
                "step now, and add `global_step=` to the `tf.train.Checkpoint` of a new run."
            )

    def update_actions(self) -> None:
        lists = {"train": self._controller.train_actions, "eval": self._controller.eval_actions}
        listed = {(on, i, id(action)): action for on in lists for i, action in enumerate(lists[on])}
        for (_, index, _), action in list(listed.items()):  # One that needs both outputs may be listed once.
            needed = action.on if isinstance(action, Action) and isinstance(action.on, tuple) else ()
            listed |= {(on, index, id(action)): action for on in needed if action not in lists[on]}
        if listed.keys() == self._registered.keys():
            return
        registered = {
            key: self._registered.get(key) or self.registry.registration(action, on=key[0])
            for key, action in listed.items()
        }
        self.registry.replace(list(registered.values()))
        for action in self.registry.with_hook("before_update") + self.registry.with_hook("after_update"):
            raise ValueError(
                f"`{type(action).__name__}` works inside the training step, and a runner's step is its own. Use "
                "it with `stationkeep.Trainer`."
            )
        with self.strategy.scope():
            self.registry.build(self.run)
        self._registered = registered

    def prepare(self) -> None:
        self.adopted()
        self.update_actions()
        was_overtaken = (
            self.is_training and self.keeper and self.team.from_chief(self.keeper.directory.was_overtaken)
        )
        if was_overtaken:
            self.warn(
                f"Another run has written to {self.model_dir} since this one restored; resuming from that."
            )
        if self.keeper and (was_overtaken or self.keeper.needs_restore):
            with self.strategy.scope():
                if self.adoption and (prefix := self.keeper.resume()):
                    self.adoption.restart_interval()
                    self._note_restore(prefix)
        if self.is_training and self._late:
            self._late.load("train", self._call_trainer)

    def sinks(self) -> list[Sink]:
        if self.model_dir is None:
            return [_Logged()]
        # Not beside the checkpoints, where programs look for TensorBoard's files as `events.*`.
        return [events.EventLog(os.path.join(self.model_dir, paths.PRIVATE, events.FILE_NAME)), _Logged()]

    def loop_end(self, step: int) -> int:
        return step + _checks.integer("steps_per_loop", get_value(self._controller.steps_per_loop), minimum=1)

    def _call_trainer(self, steps: int) -> Output | None:
        controller = self._controller
        interval = controller.summary_interval
        is_recorded = (lambda: tf.equal(self.global_step % interval, 0)) if interval else False
        assert controller.trainer is not None
        with controller.summary_manager.summary_writer().as_default(), tf.summary.record_if(is_recorded):
            return controller.trainer.train(tf.constant(steps, tf.int32))

    def _call_evaluator(self, steps: int) -> Output | None:
        controller = self._controller
        if controller.evaluator is None:
            raise ValueError("`evaluator` is required to evaluate, and this `Controller` has none.")
        with controller.eval_summary_manager.summary_writer().as_default():
            return controller.evaluator.evaluate(tf.constant(steps, tf.int32))

    def inner_loop(self, steps: int) -> InnerLoop:
        output = self._call_trainer(steps)
        self.adopted()
        self.marks.evaluated_at = None  # A step that was set back by hand comes round again.
        step = int(self.global_step.numpy())
        if step <= self.step:
            raise RuntimeError(
                f"`trainer.train({steps})` took `global_step` from {self.step} to {step}. The trainer must advance "
                "it, by 1 a step; or its data has run out."
            )
        if step != self.step + steps:
            self.warn("`trainer.train(num_steps)` did not advance `global_step` by `num_steps`.")
        self._check_late_variables()
        return InnerLoop({} if output is None else output, step)

    def evaluation_loop(self, steps: int) -> Output:
        if self._late:
            self._late.load("eval", self._call_evaluator)
        output = self._call_evaluator(steps)
        self._check_late_variables()
        return {} if output is None else output

    def _check_late_variables(self) -> None:
        if self.keeper:
            self.keeper.check_late_variables()

    def evaluate_in_loop(self, steps: int) -> None:
        self.last_evaluation = self._controller.evaluate(steps)  # A subclass may have overridden it.
        self.marks.evaluation_owed = False

    def record(self, output: Output, rate: float | None) -> Output:
        controller = self._controller
        summaries = controller.summary_manager if self.phase == "train" else controller.eval_summary_manager
        recorded: Any = tf.nest.map_structure(get_value, output)
        if rate is not None:
            recorded["steps_per_second"] = rate
        summaries.write_summaries(recorded)
        summaries.flush()
        return recorded

    def went_back(self) -> bool:
        return int(self.global_step.numpy()) < self.step

    def skip_batches(self, request: Rollback) -> None:
        assert self.adoption is not None
        self.adoption.restart_interval()
        if request.skip_batches:
            self.warn(
                "`skip_batches` has no effect, since a runner owns its input. It needs `stationkeep.Trainer`."
            )

    def save_is_due(self) -> bool:
        return self.adoption is not None and self.adoption.interval_has_passed()

    def save(self) -> list[str]:
        return self.adoption.start_save(self.step)[1] if self.adoption else []
