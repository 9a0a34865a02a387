"""A run that has a directory to itself: its session, and when it saves and restores."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from stationkeep._compat.layers import keras_of
from stationkeep.actions.registry import Registry
from stationkeep.checkpoints.checkpointer import DirectoryCheckpointer
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.protocols import Policy
from stationkeep.checkpoints.store import CheckpointStore
from stationkeep.checkpoints.weights import times_loaded, warm_start
from stationkeep.distribute.team import Team
from stationkeep.reporting import events, history, summaries
from stationkeep.reporting.notices import AlreadyFinished
from stationkeep.reporting.reading.time_spent import TimeReport
from stationkeep.reporting.reporter import Sink
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.experiment.experiment import Experiment, checked_on_change
from stationkeep.session.experiment.part import Part
from stationkeep.session.experiment.present import Present
from stationkeep.session.session import Session
from stationkeep.session.signals import Signals, checked_signals
from stationkeep.step.guarded_engine import GuardedEngine
from stationkeep.step.step import TracedStep
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage


class ModelDir(Policy):
    """It checks the path at once. The session has to wait for the engine, which builds the model."""

    saves_start = True

    def __init__(
        self,
        path: paths.PathLike | None,
        model: Any,
        team: Team,
        *,
        checkpoint_interval: int | None,
        max_to_keep: int | None,
        display: Callable[[], list[Sink]],
        signals: Iterable[int] | None,
        on_change: str,
        init_checkpoint: paths.PathLike | None = None,
        storage: Storage = DEFAULT_STORAGE,
    ) -> None:
        self._team, self._display, self.storage = team, display, storage
        self._signals, self._on_change = Signals(checked_signals(signals)), checked_on_change(on_change)
        self._own_loads, self._has_trained = times_loaded(model), False
        self._interval, self._max_to_keep, self._init = checkpoint_interval, max_to_keep, init_checkpoint
        self.path = None if path is None else team.from_chief(paths.normalize(path))
        if self.path is None and team.size > 1:
            raise ValueError("Several workers need a `model_dir` that all of them can read.")
        if (home := self.path) is None:  # Rollbacks and the history still need somewhere to live.
            home = tempfile.mkdtemp(prefix="stationkeep-")
            weakref.finalize(self, storage.remove_tree, home)
        if paths.is_local_file(home):
            raise NotADirectoryError(f"`model_dir` must be a directory, and {home} is a file.")
        self._directory = CheckpointDirectory(home, storage=storage, managed=False)
        self._log_path = os.path.join(home, events.FILE_NAME)
        self.log, self.actions = RunLog(), Registry()
        # Nothing outlasts a run with no directory, so there is nothing to compare it with.
        self.present = Present(
            home, lambda: self.actions.registrations, self._initial_weights if init_checkpoint else None
        )
        self._experiment = None if self.path is None else Experiment(self.present, self._on_change, self.log)
        self._has_looked = False
        # On the chief, the JSON state of the checkpoint that a call which trains will go on from.
        self.resumed_state: dict[str, Any] = {}
        self._callbacks: list[Any] = []
        self._hand_over: Callable[[], None] | None = None
        # Tells where a finished run has ended, from its last step.
        self.ending: Callable[[int], str] = "at step {}".format

    def describe(
        self, traced: TracedStep, data: Callable[[], Part], callbacks: Iterable[Any] = (), *, trains: bool
    ) -> None:
        """Describes the experiment, and if the call `trains`, refuses one that is not the directory's."""
        self._callbacks = list(callbacks)
        if self._experiment is not None:
            self.present.add_step(traced, data(), self._callbacks)
            if trains:
                self._experiment.begin_call()
                self.resumed_state = self._experiment.check_early(self._directory, self._team)
                self._has_looked = True

    def _initial_weights(self, model: Any) -> None:
        """Loads `init_checkpoint`, so that the frozen weights which it gives can be described."""
        if self._init is not None:
            warm_start(model, self._init)

    def session(self, engine: GuardedEngine) -> Session:
        actions, log = self.actions, self.log
        store = CheckpointStore(
            engine.checkpoint, self._directory, max_to_keep=self._max_to_keep, complete=True
        )
        checkpointer = DirectoryCheckpointer(store, self, engine.global_step, self._team, log, self.path)
        checkpointer.saveables["actions"], self._engine, self.checkpointer = actions, engine, checkpointer
        checkpointer.experiment = self._experiment or checkpointer.experiment
        checkpointer.optimizer_state = engine.optimizer_state(adapts=self._on_change == "apply")
        return Session(engine, checkpointer, self.storage, actions, log, self._sinks, signals=self._signals)

    def session_after(self, earlier: Session, engine: GuardedEngine) -> Session:
        """Returns one that goes on where `earlier` has found its engine outdated."""
        extras, checkpointer = Extras(), self.checkpointer
        for part in (earlier.state, self.actions):
            part.save_to(extras)
        self.actions.forget_builds()
        self._hand_over = lambda: self.checkpointer.take_over(checkpointer, extras)
        return self.session(engine)

    def prepare(self, *, training: bool) -> bool:
        checkpointer = self.checkpointer
        if self._hand_over is not None:
            self._hand_over()
            return True
        if not training and times_loaded(self._engine.model) != self._own_loads:
            return False
        # With no directory, or after a `fit` that only an evaluation follows, memory has the latest state.
        is_current = self._has_trained and (self.path is None or not training)
        checkpointer.store.trains = training
        if checkpointer.needs_restore or not is_current:
            has_looked, self._has_looked = self._has_looked, False
            if not has_looked:
                checkpointer.experiment.begin_call()
            if not checkpointer.resume(with_input=training):
                self.start_afresh()
            if not training:
                checkpointer.experiment.end_call()
        self._has_trained |= training
        self._own_loads, self._init = times_loaded(self._engine.model), None
        return True

    def start_afresh(self) -> None:
        if self._init is not None:
            warm_start(self._engine.model, self._init)
        self._engine.start_averages(even_the_users=self._init is not None)
        self._init = None

    def is_due(self, step: int) -> bool:
        return self._interval is not None and step % self._interval == 0

    def next_name(self, step: int) -> str:
        return f"{self._directory.name}-{step}"

    def remove_if_temporary(self) -> None:
        if self.path is None:
            self.storage.remove_tree(self._directory.path)

    def history(self) -> list[dict[str, Any]]:
        return history.read_history(self._log_path, self.storage)

    def _summary_directory(self, path: str) -> str:
        """Ours mark restarts, which would purge the points of a `TensorBoard` callback in the same folders."""
        in_actions = (getattr(action, "callback", None) for action in self.actions.stateful.values())
        boards: list[Any] = [
            each for each in (*self._callbacks, *in_actions) if keras_of(each, "TensorBoard")
        ]
        is_shared = any(paths.normalize(board.log_dir) == path for board in boards)
        return os.path.join(path, "stationkeep") if is_shared else path

    def _sinks(self, storage: Storage) -> list[Sink]:
        sinks: list[Sink] = [events.EventLog(self._log_path, storage)]
        if self.path is not None:
            sinks.append(summaries.Summaries(self._summary_directory(self.path), storage))
        shown = self._display()
        return (
            sinks
            + [TimeReport(self._log_path, storage, print)] * bool(shown)
            + shown
            + [AlreadyFinished(self.path, self.ending)] * (self._hand_over is None)
        )
