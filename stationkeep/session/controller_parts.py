"""A session whose manager and actions are a controller's attributes, which programs edit between and during calls."""

import dataclasses
import logging
import os
from typing import Any

from stationkeep.actions.base import Action
from stationkeep.actions.registry import Registration, Registry
from stationkeep.checkpoints.manager import ManagerPolicy
from stationkeep.checkpoints.protocols import NullCheckpointer
from stationkeep.engine.learning_rates import LearningRates
from stationkeep.engine.protocol import Hooks
from stationkeep.engine.runner_engine import RunnerEngine
from stationkeep.reporting import events, wording
from stationkeep.reporting.reporter import Event, Sink
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.session import Session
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
        if text:
            _LOGGER.info("step %d, %s", event["step"], text)


class ControllerParts:
    def __init__(self, controller: Any, storage: Storage = DEFAULT_STORAGE) -> None:
        self._controller, log = controller, RunLog()
        self._engine = RunnerEngine(controller, log.warn)
        actions = Registry(keeps_unclaimed=True)
        self.session = Session(
            self._engine, NullCheckpointer(), storage, actions, log, self._sinks, self.refresh
        )
        self.policy: ManagerPolicy | None = None
        self._registered: dict[tuple[str, int, int], Registration] = {}
        self.refresh()

    def refresh(self) -> None:
        manager = self._controller.checkpoint_manager
        if self.policy and (self.policy.manager is manager or self.session.state.is_training):
            self.policy.claim()
        elif manager is not None:
            self._use(manager)
        elif self.policy:
            self.policy = self._engine.late_variables = None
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
                in_run=lambda: session.state.is_training,
            )
            checkpointer, self._engine.late_variables = self.policy.checkpointer, self.policy.late_variables
            if trains:  # An evaluation job's actions keep their own state.
                optimizers = list(checkpointer.store.graph().optimizers.values())
                rates = LearningRates(optimizers, session.log.warn, _NEW_RATE)
                checkpointer.saveables |= {"actions": session.actions, "learning_rates": rates}
        session.use(checkpointer)

    def _refresh_actions(self) -> None:
        actions = self.session.actions
        lists = {"train": self._controller.train_actions, "eval": self._controller.eval_actions}
        listed = {(on, i, id(action)): action for on in lists for i, action in enumerate(lists[on])}
        for (_, index, _), action in list(listed.items()):  # One that needs both outputs may be listed once.
            needed = action.on if isinstance(action, Action) and isinstance(action.on, tuple) else ()
            listed |= {(on, index, id(action)): action for on in needed if action not in lists[on]}
        if listed.keys() == self._registered.keys():
            return
        registered = {
            key: self._registered.get(key) or actions.registration(action, on=key[0])
            for key, action in listed.items()
        }
        actions.replace(list(registered.values()))
        for action in (each for hook in dataclasses.fields(Hooks) for each in actions.with_hook(hook.name)):
            raise ValueError(
                f"`{type(action).__name__}` works inside the training step, and a runner's step is its own. Use "
                "it with `stationkeep.Trainer`."
            )
        with self._engine.strategy.scope():
            actions.build(self.session.run)
        self._registered = registered

    def _sinks(self, storage: Storage) -> list[Sink]:
        if (directory := self.session.checkpointer.model_dir) is None:
            return [_Logged()]
        # Not beside the checkpoints, where programs look for TensorBoard's files as `events.*`.
        return [events.EventLog(os.path.join(directory, paths.PRIVATE, events.FILE_NAME), storage), _Logged()]
