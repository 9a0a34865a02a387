"""A session whose manager and actions are a controller's attributes, which programs edit between and during calls."""

from typing import Any

from stationkeep.actions.base import Action
from stationkeep.actions.registry import Registration, Registry
from stationkeep.checkpoints.protocols import Checkpointer
from stationkeep.checkpoints.registry import StateRegistry
from stationkeep.checkpoints.saver import StoredRun
from stationkeep.optimization.adapters import rate_holders_in
from stationkeep.reporting.reporter import Sink
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.engine import Engine
from stationkeep.session.experiment.experiment import ComparedExperiment
from stationkeep.session.experiment.present import Present
from stationkeep.session.parts import Parts
from stationkeep.session.session import Session
from stationkeep.session.signals import Signals
from stationkeep.session.state import BoundaryState
from stationkeep.trainers.controller.engine import RunnerEngine
from stationkeep.trainers.controller.manager import ManagerPolicy
from stationkeep.trainers.controller.sinks import sinks_for

_NEW_RATE = "assign `optimizer.learning_rate = {rate}` after constructing the `Controller`"
_HOOKS_IN_THE_STEP = ("before_update", "after_update", "on_incident")
# The phase that an action is listed for, its place in that list, and its id.
ActionKey = tuple[str | None, int, int]


class ControllerParts:
    """Makes a controller's session, and keeps it in step with the controller's attributes.

    Attributes:
        policy: Stands for the controller's manager, if it has one.
    """

    def __init__(self, controller: Any, signals: Signals | None = None) -> None:
        self._controller = controller
        self._log, self._actions, self._registry = RunLog(), Registry(keeps_unclaimed=True), StateRegistry()
        self._registry.register("actions", self._actions.states)
        self._registered: dict[ActionKey, Registration] = {}
        self._runners = RunnerEngine(controller, self._log.warn)
        self._parts = Parts(
            self._make_engine(),
            Checkpointer(),
            self._registry,
            self._actions,
            self._log,
            signals or Signals(),
        )
        self.session = Session(self._parts, self._sinks, self.refresh)
        self.policy: ManagerPolicy | None = None
        self.refresh()

    def _make_engine(self) -> Engine:
        return self._runners

    def _sinks(self) -> list[Sink]:
        return sinks_for(self._controller, self._parts.checkpointer.model_dir)

    def refresh(self) -> None:
        """Follows a change of the controller's manager, or of its lists of actions."""
        manager = self._controller.checkpoint_manager
        if self.policy and (self.policy.manager is manager or self._parts.state.is_training):
            self.policy.claim()
        elif manager is not None or self.policy:
            self._use(manager)
        self._refresh_actions()

    def _use(self, manager: Any) -> None:
        parts, policy = self._parts, None
        if manager is not None:
            trains = self._controller.trainer is not None
            if trains:
                self._registry.register("actions", self._actions.states)
            else:  # An evaluation job's actions keep their own state.
                self._registry.unregister("actions")
            with parts.engine.strategy.scope():
                policy = ManagerPolicy(manager, parts, trains=trains, describe=self._describe)
        self.policy = policy
        self._runners.late_variables = policy.late_variables if policy else None
        parts.checkpointer = policy.checkpointer if policy else Checkpointer()
        parts.state.boundary = BoundaryState()

    def _describe(self, run: StoredRun) -> None:
        """Gives a run that trains its experiment. Of a runner's own step, only the learning rates are known."""
        if not run.store.trains:
            return
        present = Present(run.store.directory.path)
        present.add_rates(rate_holders_in(list(run.store.graph().optimizers.values())))
        run.experiment = ComparedExperiment(present, "warn", self._log, _NEW_RATE)
        run.experiment.begin_call()

    def _listed(self) -> dict[ActionKey, Any]:
        """Returns the controller's actions."""
        lists = {"train": self._controller.train_actions, "eval": self._controller.eval_actions}
        listed: dict[ActionKey, Any] = {
            (on, index, id(action)): action for on in lists for index, action in enumerate(lists[on])
        }
        for (_, index, _), action in list(listed.items()):  # One that needs both outputs may be listed once.
            needed = action.on if isinstance(action, Action) and isinstance(action.on, tuple) else ()
            listed |= {(on, index, id(action)): action for on in needed if action not in lists[on]}
        return listed

    def _refresh_actions(self) -> None:
        listed = self._listed()
        if listed.keys() == self._registered.keys():
            return
        registered = {
            key: self._registered.get(key) or self._actions.registration(action, on=key[0])
            for key, action in listed.items()
        }
        self._actions.replace(list(registered.values()))
        self._check_actions(registered)
        with self._parts.engine.strategy.scope():
            self._actions.build(self.session.run)
        self._registered = registered
        if self._parts.state.is_training:
            self._parts.prepare_training()

    def _check_actions(self, registered: dict[ActionKey, Registration]) -> None:
        for hook in _HOOKS_IN_THE_STEP:
            for action in self._actions.with_hook(hook):
                raise ValueError(
                    f"`{type(action).__name__}` works inside the training step, and a runner's step is its own. Use "
                    "it with `stationkeep.GuardedController` or `stationkeep.Trainer`."
                )
