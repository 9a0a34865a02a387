"""A run that has a directory to itself: its session, and when it saves and restores."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from stationkeep._compat.layers import keras_of
from stationkeep.actions.registry import Registry
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.files.bundles import Bundle, Damaged
from stationkeep.checkpoints.files.choosing import newest_first
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.protocols import Checkpointer, Experiment, Policy
from stationkeep.checkpoints.registry import StateRegistry
from stationkeep.checkpoints.restorer import DirectoryRestorer
from stationkeep.checkpoints.saver import DirectorySaver, StoredRun
from stationkeep.checkpoints.store import CheckpointStore
from stationkeep.checkpoints.weights import times_loaded, warm_start
from stationkeep.checkpoints.writer import BackgroundWriter
from stationkeep.distribute.team import Team
from stationkeep.reporting import events, history, summaries
from stationkeep.reporting.notices import AlreadyFinished
from stationkeep.reporting.reading.time_spent import TimeReport
from stationkeep.reporting.reporter import Sink
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.engine import Engine
from stationkeep.session.experiment.data import of_streams
from stationkeep.session.experiment.experiment import ComparedExperiment, checked_on_change
from stationkeep.session.experiment.part import Part
from stationkeep.session.experiment.present import Present
from stationkeep.session.parts import Parts
from stationkeep.session.session import Session
from stationkeep.session.signals import Signals, checked_signals
from stationkeep.session.supervision import telling_errors
from stationkeep.step.discovery import TracedStep
from stationkeep.step.setup import Setup
from stationkeep.step.variables import RunVariables
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage
from stationkeep.trainers.result import Result


def described_data(setup: Setup) -> Part:
    """Describes the datasets of a run that trains for a number of steps."""
    training = of_streams([setup.train_stream], is_cut_by_steps=True)
    return training | of_streams([setup.eval_stream], is_cut_by_steps=False)


class ModelDir:
    """Makes the parts of a session that depend on the directory. It checks its arguments, and writes no file.

    Args:
        path: With None, the run lives in a temporary directory.
        display: Makes what shows a training call's progress.

    Attributes:
        path: The absolute path, which is the chief's; or None.
        present: The experiment that the code asks for.
        experiment: Compares that with the stored one. It is None without a `path`.
        ending: Words where a finished run has ended, from its last step. With None, nothing is said of that.
    """

    def __init__(
        self,
        path: paths.PathLike | None,
        model: Any,
        team: Team,
        *,
        checkpoint_interval: int | None = None,
        max_to_keep: int | None = 5,
        display: Callable[[], list[Sink]] = list,
        signals: Iterable[int] | None = None,
        on_change: str = "raise",
        init_checkpoint: paths.PathLike | None = None,
        storage: Storage = DEFAULT_STORAGE,
    ) -> None:
        self.team, self._display, self._max_to_keep = team, display, max_to_keep
        self._signals = Signals(checked_signals(signals))
        self._on_change = checked_on_change(on_change)
        self.path = None if path is None else team.from_chief(paths.normalize(path))
        if self.path is None and team.size > 1:
            raise ValueError("Several workers need a `model_dir` that all of them can read.")
        if (home := self.path) is None:  # Rollbacks and the history still need somewhere to live.
            home = tempfile.mkdtemp(prefix="stationkeep-")
            weakref.finalize(self, storage.remove_tree, home)
        if paths.is_local_file(home):
            raise NotADirectoryError(f"`model_dir` must be a directory, and {home} is a file.")
        self.directory = CheckpointDirectory(home, storage=storage, managed=False)
        self.policy = ResumePolicy(model, self.directory.name, checkpoint_interval, init_checkpoint)
        self.log, self.actions, self.registry = RunLog(), Registry(), StateRegistry()
        self.registry.register("actions", self.actions.states)
        load_start = self.policy.load_start if init_checkpoint else None
        self.present = Present(home, lambda: self.actions.registrations, load_start)
        # Nothing outlasts a run with no directory, so there is nothing to compare it with.
        self.experiment: Any = (
            None if self.path is None else ComparedExperiment(self.present, self._on_change, self.log)
        )
        self._callbacks: list[Any] = []
        self.ending: Callable[[int], str] | None = "at step {}".format

    def saved_values(self, *, or_the_start: bool) -> dict[str, Any]:
        """Returns the JSON state of the newest checkpoint that has one to read, or {}. Every worker calls it.

        Args:
            or_the_start: Whether the state before the first step counts as a checkpoint, if there is no other.
        """

        def read(entry: Entry) -> dict[str, Any]:
            fingerprint = Bundle(self.directory.prefix(entry), self.directory.storage).fingerprint
            return (Extras.read(self.directory, entry, fingerprint, with_input=False) or Extras()).values

        entries = newest_first(self.directory) or (self.directory.entries if or_the_start else [])
        for entry in entries if self.team.is_chief else ():
            with contextlib.suppress(Damaged):  # The restore reports it.
                return self.team.from_chief(read(entry))
        return self.team.from_chief({})

    @telling_errors()
    def describe(
        self,
        traced: TracedStep,
        data: Callable[[], Part] | None = None,
        callbacks: Iterable[Any] = (),
        *,
        trains: bool = True,
    ) -> dict[str, Any]:
        """Describes the experiment, and if the call `trains`, refuses one that is not the directory's.

        Call it before the loop is made, which builds the optimizers. On the chief, it returns the JSON state of the
        checkpoint that the call will go on from.

        Args:
            data: Describes the data, if there is more to it than the setup's datasets.
        """
        self._callbacks = list(callbacks)
        if self.experiment is None:
            return {}
        with traced.setup.replicas.strategy.scope():
            self.present.add_step(traced, data() if data else described_data(traced.setup), self._callbacks)
            if not trains:
                return {}
            self.experiment.begin_call()
            self.policy.has_looked = True
            return self.experiment.check_early(self.directory, self.team)

    def session(self, engine: Engine, variables: RunVariables) -> Session:
        """Returns a session that keeps the engine's run here."""
        writer = BackgroundWriter(self.directory, self._max_to_keep)
        self._stored = stored = StoredRun(
            store=CheckpointStore(variables.checkpoint, writer, complete=True),
            registry=self.registry,
            policy=self.policy,
            experiment=self.experiment or Experiment(),
            global_step=engine.global_step,
            team=self.team,
            log=self.log,
            optimizer_state=variables.optimizer_state(adapts=self._on_change == "apply"),
        )
        saver = DirectorySaver(stored)
        restorer = DirectoryRestorer(stored, saver)
        self.policy.use(stored, restorer, variables, is_kept=self.path is not None)
        checkpointer = Checkpointer(saver, restorer, stored.experiment, self.path)
        parts = Parts(engine, checkpointer, self.registry, self.actions, self.log, self._signals)
        return Session(parts, self._sinks)

    def extend(self, variables: RunVariables, trace: str) -> None:
        """Has the session keep a step that has gained the trace of that name, and perhaps variables with it."""
        self._stored.store.use(variables.checkpoint)
        self._stored.optimizer_state = variables.optimizer_state(adapts=self._on_change == "apply")
        if self.experiment is not None:
            self.present.add_trace(variables.traced, trace)
            self.experiment.note_addition()

    def result(self, session: Session) -> Result:
        """Returns how the session's last training call has ended, with the history of the whole run."""
        past = history.read_history(self._log_path, self.directory.storage)
        return Result(str(session.outcome), session.state.step, dict(session.state.boundary.metrics), past)

    def remove_if_temporary(self) -> None:
        if self.path is None:
            self.directory.storage.remove_tree(self.directory.path)

    @property
    def _log_path(self) -> str:
        return os.path.join(self.directory.path, events.FILE_NAME)

    def _summary_directory(self, path: str) -> str:
        """Avoids a `TensorBoard` callback's folder, whose points our marks of restarts would purge."""
        in_actions = (getattr(action, "callback", None) for action in self.actions.stateful.values())
        boards: list[Any] = [
            each for each in (*self._callbacks, *in_actions) if keras_of(each, "TensorBoard")
        ]
        is_shared = any(paths.normalize(board.log_dir) == path for board in boards)
        return os.path.join(path, "stationkeep") if is_shared else path

    def _sinks(self) -> list[Sink]:
        storage = self.directory.storage
        sinks: list[Sink] = [events.EventLog(self._log_path, storage)]
        if self.path is not None:
            sinks.append(summaries.Summaries(self._summary_directory(self.path), storage))
        if shown := self._display():
            sinks += [TimeReport(self._log_path, storage, print), *shown]
        if self.ending:
            sinks.append(AlreadyFinished(self.path, self.ending))
        return sinks


class ResumePolicy(Policy):
    """Resumes from the newest checkpoint, or else starts from `init_checkpoint`, and saves at an interval.

    Attributes:
        has_looked: The experiment has read the variables for the coming call already.
        instead_of_restore: If it is set, a call runs it, and goes on from what is in memory.
    """

    saves_start = True

    def __init__(
        self, model: Any, name: str, interval: int | None, init_checkpoint: paths.PathLike | None
    ) -> None:
        self._model, self._name, self._interval, self._init = model, name, interval, init_checkpoint
        self._own_loads = times_loaded(model)
        self._has_trained = self.has_looked = False
        self.instead_of_restore: Callable[[], None] | None = None

    def use(
        self, run: StoredRun, restorer: DirectoryRestorer, variables: RunVariables, *, is_kept: bool
    ) -> None:
        self._run, self.restorer, self._variables, self._is_kept = run, restorer, variables, is_kept

    def load_start(self, model: Any) -> None:
        """Loads `init_checkpoint` into a model, unless the run has begun."""
        if self._init is not None:
            warm_start(model, self._init)

    def prepare(self, *, training: bool) -> bool:
        if self.instead_of_restore is not None:
            self.instead_of_restore()
            return True
        if not training and times_loaded(self._model) != self._own_loads:
            return False
        # With no directory, or after a `fit` that only an evaluation follows, memory has the latest state.
        is_current = self._has_trained and not (self._is_kept and training)
        self._run.store.trains = training
        if self.restorer.needs_restore or not is_current:
            self._resume(training=training)
        self._has_trained |= training
        self._own_loads = times_loaded(self._model)
        self._init = None
        return True

    def _resume(self, *, training: bool) -> None:
        has_looked, self.has_looked = self.has_looked, False
        if not has_looked:
            self._run.experiment.begin_call()
        if not self.restorer.resume(training=training):
            self.start_afresh()
        if not training:
            self._run.experiment.end_call()

    def start_afresh(self) -> None:
        self.load_start(self._model)
        self._variables.optimizers.start_from_weights(even_the_users=self._init is not None)
        self._init = None

    def is_due(self, step: int) -> bool:
        return self._interval is not None and step % self._interval == 0

    def next_name(self, step: int) -> str:
        return f"{self._name}-{step}"
