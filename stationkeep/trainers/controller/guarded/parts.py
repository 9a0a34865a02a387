"""What a `GuardedController` puts into its session beyond a `Controller`'s: the guarded loop, and the experiment."""

import dataclasses
from typing import Any

import tensorflow as tf

from stationkeep._compat.checkpoints import ManagerFields
from stationkeep.actions.base import Action
from stationkeep.actions.registry import Registration
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.saver import StoredRun
from stationkeep.data.position import Kept
from stationkeep.distribute.team import team_of
from stationkeep.reporting.notices import AlreadyFinished
from stationkeep.reporting.reporter import Sink
from stationkeep.session.engine import Engine
from stationkeep.session.experiment.experiment import ComparedExperiment
from stationkeep.session.experiment.part import Part
from stationkeep.session.experiment.present import Present
from stationkeep.session.signals import Signals
from stationkeep.step.discovery import TracedStep
from stationkeep.step.loop import GuardedLoop
from stationkeep.storage import paths
from stationkeep.trainers.controller.guarded import description, finding
from stationkeep.trainers.controller.guarded.engine import GuardedRunnerEngine
from stationkeep.trainers.controller.guarded.step import RunnerStep
from stationkeep.trainers.controller.parts import ActionKey, ControllerParts


@dataclasses.dataclass(frozen=True)
class Guarding:
    """What a `GuardedController` adds to a `Controller`'s arguments, besides its own `actions`."""

    on_change: str
    signals: tuple[Any, ...]
    saving: list[Action]
    kept: Kept


class GuardedParts(ControllerParts):
    """The parts of a `GuardedController`. Without a trainer, they are a `Controller`'s."""

    def __init__(self, controller: Any, guarding: Guarding) -> None:
        self._guarding = guarding
        self._loop: GuardedLoop | None = None
        self._experiments: dict[str, ComparedExperiment] = {}
        super().__init__(controller, Signals(guarding.signals))

    def _make_engine(self) -> Engine:
        controller, warn = self._controller, self._log.warn
        if controller.trainer is None:
            return super()._make_engine()
        manager, team = controller.checkpoint_manager, team_of(controller.strategy)
        checkpoint = manager and manager.checkpoint
        with team.together(), controller.strategy.scope():
            self._python_data = description.of_python_data(controller) if manager else Part()
            models = finding.models_of(controller.trainer, checkpoint)
            model = finding.main_model(self._runners.model, models)
            setup = finding.setup_of(
                controller.trainer, checkpoint, model, controller.strategy, controller.global_step
            )
            self._traced = TracedStep.of(RunnerStep(controller.trainer, setup, models), setup, warn)
            if manager is not None:  # Another experiment is refused before any optimizer is built.
                path = team.from_chief(paths.normalize(manager.directory))
                directory = CheckpointDirectory(path, ManagerFields(manager).name)
                self._experiment_in(path).check_early(directory, team)
            self._loop = GuardedLoop(
                self._traced,
                self._registry,
                warn,
                is_resumable=manager is not None,
                kept="nothing" if manager is None else self._guarding.kept,
                checkpoint=checkpoint or tf.train.Checkpoint(),
            )
            return GuardedRunnerEngine(controller, self._runners, self._loop, self._registry, warn)

    def _experiment_in(self, path: str) -> ComparedExperiment:
        if path not in self._experiments:
            present = Present(path, self._registrations)
            data = self._python_data | description.of_datasets(self._controller, self._traced)
            present.add_step(self._traced, data)
            self._experiments[path] = ComparedExperiment(present, self._guarding.on_change, self._log)
            self._experiments[path].begin_call()
        return self._experiments[path]

    def _describe(self, run: StoredRun) -> None:
        if self._loop is None:
            return super()._describe(run)
        self._parts.engine.before_restore(training=True)
        run.policy.saves_start = True
        run.experiment = self._experiment_in(run.store.directory.path)
        run.optimizer_state = self._loop.variables.optimizer_state(adapts=self._guarding.on_change == "apply")

    def _registrations(self) -> list[Registration]:
        return [self._actions.registration(action, on=on) for (on, *_), action in self._listed().items()]

    def _listed(self) -> dict[ActionKey, Any]:
        own = [*self._controller.actions, *self._guarding.saving]
        return super()._listed() | {(None, index, id(action)): action for index, action in enumerate(own)}

    def _check_actions(self, registered: dict[ActionKey, Registration]) -> None:
        has_none = self._controller.evaluator is None
        self._actions.lacks_evaluation = "the controller has no `evaluator`" if has_none else None
        for (on, *_), added in registered.items():
            if on is None:  # Orbit accepts `eval_actions` with no evaluator.
                self._actions.refuse_if_never_called(added)

    def _sinks(self) -> list[Sink]:
        directory = self._parts.checkpointer.model_dir
        return super()._sinks() + ([] if directory is None else [AlreadyFinished(directory)])
