"""A session whose manager and actions are a controller's attributes, which programs edit between and during calls."""

import dataclasses
import logging
import os
from typing import Any

from stationkeep.actions.base import Action
from stationkeep.actions.registry import Registration, Registry
from stationkeep.checkpoints.manager import ManagerPolicy
from stationkeep.checkpoints.protocols import NullCheckpointer
from stationkeep.distribute.team import team_of
from stationkeep.engine.learning_rates import LearningRates
from stationkeep.engine.orbit_runner.engine import GuardedRunnerEngine
from stationkeep.engine.protocol import Engine, Hooks
from stationkeep.engine.runner_engine import RunnerEngine
from stationkeep.reporting import events, wording
from stationkeep.reporting.diagnoses import layer_scalars
from stationkeep.reporting.reporter import Event, Sink
from stationkeep.reporting.run_log import RunLog
from stationkeep.reporting.time_spent import TimeReport
from stationkeep.session.session import Session
from stationkeep.session.settings import follow_settings
from stationkeep.session.signals import Signals
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage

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


class ControllerParts:
    def __init__(
        self, controller: Any, storage: Storage = DEFAULT_STORAGE, *, guarding: Guarding | None = None
    ) -> None:
        self._controller, self._guards, log = controller, guarding, RunLog()
        self._runners = RunnerEngine(controller, log.warn)
        self._engine: Engine = self._runners
        if guarding and controller.trainer is not None:
            with team_of(controller.strategy).together(), controller.strategy.scope():
                self._engine = GuardedRunnerEngine(controller, self._runners, log.warn, guarding.on_change)
        actions = Registry(keeps_unclaimed=True)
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
        self._registered: dict[Any, Registration] = {}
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
                optimizers = list(checkpointer.store.graph().optimizers.values())
                rates = LearningRates(optimizers, session.log.warn, _NEW_RATE)
                checkpointer.saveables |= {"actions": session.actions, "learning_rates": rates}
                checkpointer.saveables |= self._engine.saveables(training=True)
            if isinstance(self._engine, GuardedRunnerEngine):
                follow_settings(checkpointer, self._engine, session.actions, session.log)
        session.use(checkpointer)

    def _refresh_actions(self) -> None:
        actions = self.session.actions
        lists = {"train": self._controller.train_actions, "eval": self._controller.eval_actions}
        listed: dict[Any, Any] = {
            (on, i, id(action)): action for on in lists for i, action in enumerate(lists[on])
        }
        for (_, index, _), action in list(listed.items()):  # One that needs both outputs may be listed once.
            needed = action.on if isinstance(action, Action) and isinstance(action.on, tuple) else ()
            listed |= {(on, index, id(action)): action for on in needed if action not in lists[on]}
        own = [*self._controller.actions, *self._guards.saving] if self._guards else ()
        listed |= {(None, index, id(action)): action for index, action in enumerate(own)}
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
        return [events.EventLog(path, storage), *sinks, *times]
