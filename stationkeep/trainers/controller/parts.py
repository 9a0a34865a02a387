"""A session whose manager and actions are a controller's attributes, which programs edit between and during calls."""

import dataclasses
import functools
import logging
import os
from typing import Any

from stationkeep._compat.checkpoints import ManagerFields
from stationkeep.actions.base import Action
from stationkeep.actions.registry import Registration, Registry
from stationkeep.checkpoints.checkpointer import DirectoryCheckpointer
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.protocols import NullCheckpointer
from stationkeep.data.position import Kept
from stationkeep.distribute.team import team_of
from stationkeep.optimization.adapters import rate_holders_in
from stationkeep.reporting import events, wording
from stationkeep.reporting.diagnoses import layer_scalars
from stationkeep.reporting.notices import AlreadyFinished
from stationkeep.reporting.reading.time_spent import TimeReport
from stationkeep.reporting.reporter import Event, Sink
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.experiment.experiment import Experiment
from stationkeep.session.experiment.part import Part
from stationkeep.session.experiment.present import Present
from stationkeep.session.session import Session
from stationkeep.session.signals import Signals
from stationkeep.step.protocol import Engine, Hooks
from stationkeep.step.step import TracedStep
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage
from stationkeep.trainers.controller.engine import RunnerEngine
from stationkeep.trainers.controller.guarded import description as runner_data
from stationkeep.trainers.controller.guarded.engine import GuardedRunnerEngine
from stationkeep.trainers.controller.manager import ManagerPolicy

_LOGGER = logging.getLogger("stationkeep")
_NEW_RATE = "assign `optimizer.learning_rate = {rate}` after constructing the `Controller`"


class _Logged(Sink):
    def write(self, event: Event) -> None:
        kind = event["kind"]
        text = (
            f"{kind}: {wording.metrics(event['metrics'])}"
            if kind in ("train", "eval")
            else wording.describe(event)
        )
        if text and kind == "diagnosis":
            _LOGGER.warning("%s", text)
        elif text:
            _LOGGER.info("step %d, %s", event["step"], text)


class _LayerSummaries(Sink):
    def __init__(self, controller: Any) -> None:
        self._controller = controller

    def write(self, event: Event) -> None:
        if event["kind"] == "layer_stats":
            self._controller.summary_manager.write_summaries(layer_scalars(event))


@dataclasses.dataclass(frozen=True)
class Guarding:
    """What a `GuardedController` adds to a `Controller`'s arguments, besides its own `actions`."""

    on_change: str
    signals: tuple[Any, ...]
    saving: list[Action]
    kept: Kept


class ControllerParts:
    def __init__(
        self, controller: Any, storage: Storage = DEFAULT_STORAGE, *, guarding: Guarding | None = None
    ) -> None:
        self._controller, self._guards, log = controller, guarding, RunLog()
        self._runners = RunnerEngine(controller, log.warn)
        self._engine: Engine = self._runners
        self._log, self._storage, self._actions = log, storage, Registry(keeps_unclaimed=True)
        actions = self._actions
        self._registered: dict[Any, Registration] = {}
        # A guarded step, and its data, once they have been traced and read.
        self._described: tuple[TracedStep, Part] | None = None
        self._experiments: dict[str, Experiment] = {}
        if guarding and controller.trainer is not None:
            with team_of(controller.strategy).together(), controller.strategy.scope():
                unread = runner_data.of_python_data(controller) if controller.checkpoint_manager else Part()
                check = functools.partial(self._check_early, unread)
                self._engine = GuardedRunnerEngine(controller, self._runners, log.warn, check, guarding.kept)
        self.session = Session(
            self._engine,
            NullCheckpointer(),
            storage,
            actions,
            log,
            self._sinks,
            self.refresh,
            Signals(guarding.signals) if guarding else None,
        )
        self.policy: ManagerPolicy | None = None
        self.refresh()

    def refresh(self) -> None:
        manager = self._controller.checkpoint_manager
        if self.policy and (self.policy.manager is manager or self.session.state.is_training):
            self.policy.claim()
        elif manager is not None:
            self._use(manager)
        elif self.policy:
            self.policy = self._runners.late_variables = None
            self.session.use(NullCheckpointer())
        self._refresh_actions()

    def _use(self, manager: Any) -> None:
        session, step, trains = self.session, self._engine.global_step, self._controller.trainer is not None
        with self._engine.strategy.scope():
            self.policy = ManagerPolicy(
                manager,
                step,
                session.storage,
                session.log,
                trains=trains,
                saves_start=self._engine.is_guarded,
                in_run=lambda: session.state.is_training,
            )
            checkpointer, self._runners.late_variables = self.policy.checkpointer, self.policy.late_variables
            if trains:  # An evaluation job's actions keep their own state.
                checkpointer.saveables |= {
                    "actions": session.actions,
                    **self._engine.saveables(training=True),
                }
                checkpointer.experiment = self._experiment_in(checkpointer)
            if self._guards and isinstance(engine := self._engine, GuardedRunnerEngine):
                checkpointer.optimizer_state = engine.optimizer_state(
                    adapts=self._guards.on_change == "apply"
                )
        session.use(checkpointer)

    def _check_early(self, python_data: Part, traced: TracedStep) -> None:
        """Refuses another experiment than that in the manager's directory, before any optimizer is built."""
        self._described, team = (traced, python_data), team_of(self._controller.strategy)
        if (manager := self._controller.checkpoint_manager) is not None:
            path = team.from_chief(paths.normalize(manager.directory))
            directory = CheckpointDirectory(path, ManagerFields(manager).name, self._storage)
            self._guarded_experiment(path).check_early(directory, team)

    def _guarded_experiment(self, path: str) -> Experiment:
        assert self._described is not None and self._guards is not None
        if path not in self._experiments:
            (traced, python_data), present = self._described, Present(path, self._registrations)
            present.add_step(traced, python_data | runner_data.of_datasets(self._controller, traced))
            self._experiments[path] = Experiment(present, self._guards.on_change, self._log)
            self._experiments[path].begin_call()
        return self._experiments[path]

    def _experiment_in(self, checkpointer: DirectoryCheckpointer) -> Experiment:
        if self._described is not None:
            return self._guarded_experiment(checkpointer.directory.path)
        optimizers = rate_holders_in(list(checkpointer.store.graph().optimizers.values()))
        (present := Present(checkpointer.directory.path)).add_rates(optimizers)
        (experiment := Experiment(present, "warn", self._log, _NEW_RATE)).begin_call()
        return experiment

    def _registrations(self) -> list[Registration]:
        return [self._actions.registration(action, on=on) for (on, *_), action in self._listed().items()]

    def _listed(self) -> dict[Any, Any]:
        """Returns the controller's actions, by their phase, their place in its list and their id."""
        lists = {"train": self._controller.train_actions, "eval": self._controller.eval_actions}
        listed: dict[Any, Any] = {
            (on, i, id(action)): action for on in lists for i, action in enumerate(lists[on])
        }
        for (_, index, _), action in list(listed.items()):  # One that needs both outputs may be listed once.
            needed = action.on if isinstance(action, Action) and isinstance(action.on, tuple) else ()
            listed |= {(on, index, id(action)): action for on in needed if action not in lists[on]}
        own = [*self._controller.actions, *self._guards.saving] if self._guards else ()
        return listed | {(None, index, id(action)): action for index, action in enumerate(own)}

    def _refresh_actions(self) -> None:
        actions, listed = self.session.actions, self._listed()
        if listed.keys() == self._registered.keys():
            return
        registered = {
            key: self._registered.get(key) or actions.registration(action, on=key[0])
            for key, action in listed.items()
        }
        actions.replace(list(registered.values()))
        self._check_actions(registered)
        with self._engine.strategy.scope():
            actions.build(self.session.run)
        self._registered = registered
        if self.session.state.is_training:
            self.session.prepare_engine()

    def _check_actions(self, registered: dict[Any, Registration]) -> None:
        in_step = (
            each for hook in dataclasses.fields(Hooks) for each in self.session.actions.with_hook(hook.name)
        )
        for action in () if self._guards else in_step:
            raise ValueError(
                f"`{type(action).__name__}` works inside the training step, and a runner's step is its own. Use "
                "it with `stationkeep.GuardedController` or `stationkeep.Trainer`."
            )
        for (on, *_), added in registered.items():
            if on is None and self._controller.evaluator is None:
                added.refuse_if_eval_only("the controller has no `evaluator`")

    def _sinks(self, storage: Storage) -> list[Sink]:
        sinks = [_Logged(), _LayerSummaries(self._controller)]
        if (directory := self.session.checkpointer.model_dir) is None:
            return sinks
        # Not beside the checkpoints, where programs look for TensorBoard's files as `events.*`.
        path = os.path.join(directory, paths.PRIVATE, events.FILE_NAME)
        times = [TimeReport(path, storage, _LOGGER.info)] * _LOGGER.isEnabledFor(logging.INFO)
        finished = [AlreadyFinished(directory)] if self._guards else []
        return [events.EventLog(path, storage), *sinks, *times, *finished]
