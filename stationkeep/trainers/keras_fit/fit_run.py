"""One call of `fit`: from its arguments to an engine and a session, and to another of each if a callback compiles."""

import contextlib
import secrets
import warnings
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat import data as data_compat
from stationkeep._compat import keras_fit as compat
from stationkeep._compat.layers import keras_of, layers_in, strategy_of_model
from stationkeep.checkpoints.registry import Stage
from stationkeep.data.position import Position, kept_of
from stationkeep.data.replay import only_a_warning
from stationkeep.data.sources.python_source import PythonSource
from stationkeep.data.sources.source import default_seed
from stationkeep.distribute.replicas import Replicas
from stationkeep.distribute.team import team_of
from stationkeep.distribute.tpu import is_tpu
from stationkeep.reporting.notices import Notices
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.state import RunState
from stationkeep.step.discovery import TracedStep
from stationkeep.step.foreign_updates import optimizers_on
from stationkeep.step.loop import GuardedLoop
from stationkeep.step.setup import Setup
from stationkeep.trainers.common import create_global_step
from stationkeep.trainers.keras_fit.data import source_of
from stationkeep.trainers.keras_fit.description import FitArguments, callbacks_in, files_written_by
from stationkeep.trainers.keras_fit.epochs.callbacks import Callbacks, compiles_in
from stationkeep.trainers.keras_fit.epochs.engine import KerasEngine
from stationkeep.trainers.keras_fit.epochs.plan import EpochPlan
from stationkeep.trainers.keras_fit.epochs.state import Epochs, EpochState
from stationkeep.trainers.keras_fit.epochs.steps import Fit
from stationkeep.trainers.keras_fit.restored import evaluation_restored, keep_restored
from stationkeep.trainers.keras_fit.step import KerasStep
from stationkeep.trainers.model_dir import ModelDir
from stationkeep.trainers.protection import Protection
from stationkeep.trainers.result import Result

WORKER_OPTIONS = ("max_queue_size", "workers", "use_multiprocessing")


class FitRun:
    """One call of `fit`. Constructing it checks the arguments, and writes nothing.

    Args:
        given: The arguments of `model.fit`.
        cleanup: Is closed when the call ends.
        before_hooks: Describes the arguments as they were before the hooks on `Model.fit`.
    """

    def __init__(
        self,
        model: Any,
        keras: Any,
        given: dict[str, Any],
        own: Protection,
        cleanup: contextlib.ExitStack,
        before_hooks: FitArguments | None = None,
    ) -> None:
        if not compat.is_compiled(model):
            raise ValueError("The model is not compiled. Call `model.compile(...)` before `fit`.")
        self._model, self._keras, self._own, self._cleanup = model, keras, own, cleanup
        self._epochs, self._verbose = _epochs(given, keras), given["verbose"]
        self._team = team_of(strategy_of_model(model))
        self._directory = directory = ModelDir(
            own.model_dir,
            model,
            self._team,
            signals=own.signals,
            on_change=own.on_change,
            max_to_keep=own.max_to_keep,
            display=lambda: [Notices()] if self._verbose else [],
        )
        cleanup.callback(directory.remove_if_temporary)
        self._as_compiled = cleanup.enter_context(contextlib.ExitStack())
        self._as_compiled.enter_context(compat.as_compiled(model))
        self._setup = _setup(model, keras, directory.log, None)
        self._described = FitArguments(given, before_hooks, is_kept=own.model_dir is not None)
        _set_data(self._setup, keras, given, self._epochs, own.seed, cleanup)
        self._callbacks = _without_backups(given["callbacks"], directory.log)
        if self._setup.eval_stream is None:
            directory.actions.lacks_evaluation = "`fit` has no validation data"
        own.add_actions(directory.actions, can_replay=self._setup.driver.can_replay)

    def train(self) -> Any:
        """Trains, and returns Keras's history."""
        with self._team.together():
            engine, resumed = self._first_engine()
        if compiles := self._team.from_chief(compiles_in(resumed)):
            engine.fit.callbacks.compiles.repeat(compiles)
            engine = self._next_engine(engine)
        self._train_with(engine)
        while engine.is_outdated:
            engine = self._next_engine(engine)
            self._go_on_from_memory(self._session.state)
            self._train_with(engine)
        is_cut_short = self._session.outcome in ("preempted", "paused")
        result = self._directory.result(self._session) if is_cut_short else self._finish(engine)
        self._model.history.result = result
        return self._model.history

    def _train_with(self, engine: KerasEngine) -> None:
        """Trains until the call ends, or until a callback compiles the model again."""
        with self._team.together():
            self._session = session = self._directory.session(engine, engine.loop.variables)
        self._directory.policy.restorer.earliest_step = lambda: engine.fit.state.compiled_at
        with session.training(EpochPlan(engine, saves_each_epoch=self._own.checkpoint_interval is None)):
            while session.outcome is None:
                if not engine.is_outdated:
                    session.advance()
                session.boundary()

    def _first_engine(self) -> tuple[KerasEngine, dict[str, Any]]:
        """Returns it, with the JSON state of the checkpoint to go on from. Its step is that of the experiment."""
        directory, setup, epochs = self._directory, self._setup, self._epochs
        listed = callbacks_in(self._callbacks)
        directory.present.is_a_later_phase = epochs.first > 0
        directory.present.outputs = files_written_by(listed)
        step = KerasStep(setup)
        traced = TracedStep.of(step, setup, directory.log.warn)
        compared = self._described.compared_among(listed)
        resumed = directory.describe(traced, lambda: self._described.part(setup, self._own.seed), compared)
        state = EpochState()
        directory.ending = lambda _: f"after epoch {state.epoch}"
        # It comes before the data, since it refuses a checkpoint that `fit` has not written.
        directory.registry.register("epoch", state, Stage.EVALUATION)
        loop = self._loop_for(traced, None)
        loop.position.passes.leave_to_the_caller()
        shows_progress = self._verbose in (1, "auto")
        if not shows_progress:
            loop.position.replay.display = only_a_warning
        with setup.replicas.strategy.scope():
            callbacks = self._make_callbacks(epochs.steps or loop.position.source.length())
        directory.registry.register("callbacks", callbacks, Stage.EVALUATION)
        fit = Fit(epochs, state, callbacks, shows_progress, directory.log.warn)
        return KerasEngine(fit, loop, step), resumed

    def _next_engine(self, earlier: KerasEngine) -> KerasEngine:
        """Returns an engine for the model as a callback has compiled it, which goes on in the same data."""
        log = self._directory.log
        self._as_compiled.pop_all()  # What a callback has compiled is what the user gets back.
        setup = _setup(self._model, self._keras, log, self._setup)
        with self._team.together():
            step = KerasStep(setup)
            loop = self._loop_for(TracedStep.of(step, setup, log.warn), earlier.loop.position)
            earlier.fit.state.compiled_at = int(setup.global_step.numpy())
            return KerasEngine(earlier.fit, loop, step)

    def _loop_for(self, traced: TracedStep, position: Position | None) -> GuardedLoop:
        return GuardedLoop(
            traced,
            self._directory.registry,
            self._directory.log.warn,
            is_resumable=self._own.model_dir is not None,
            kept=kept_of(self._own.keep_data),
            position=position,
        )

    def _go_on_from_memory(self, earlier: RunState) -> None:
        """Has the next session take over an earlier one's state and that of its actions, and save at once."""
        directory = self._directory
        put_actions_back = directory.actions.states.snapshot()
        directory.actions.states.forget_builds()

        def take_over() -> None:
            directory.policy.restorer.refresh()
            self._session.state.boundary = earlier.boundary
            put_actions_back()
            if earlier.step:
                self._session.parts.checkpointer.saver.save()

        directory.policy.instead_of_restore = take_over
        directory.ending = None

    def _make_callbacks(self, steps: int | None) -> Callbacks:
        hooks = compat.callback_list(
            self._keras, self._model, self._callbacks, self._verbose, self._epochs.end, steps
        )
        made = Callbacks(
            hooks, self._model, self._directory.directory.storage if self._team.is_chief else None
        )
        self._cleanup.enter_context(made.compiles.watching())
        return made

    def _finish(self, engine: KerasEngine) -> Result:
        checkpointer = self._session.parts.checkpointer
        try:
            has_restored = self._team.from_chief(engine.end_training())
            result = self._directory.result(self._session)
            if has_restored and self._own.model_dir is not None:
                model, directory = self._model, self._directory.directory
                scored = evaluation_restored(engine.fit.callbacks.hooks.callbacks, model, result.history)
                keep_restored(checkpointer.saver, directory, model, scored, is_chief=self._team.is_chief)
        finally:  # It may have put averages, or the best weights, into the model.
            checkpointer.experiment.end_call()
        return result


def _epochs(given: dict[str, Any], keras: Any) -> Epochs:
    most_epochs, most_steps = compat.limits(keras)

    def limited(name: str, asked: Any, most: int | None) -> Any:
        if not most or (asked is not None and asked <= most):
            return asked
        warnings.warn(f"Limiting {name} to {most}, as `keras.config` asks.", stacklevel=2)
        return most

    def count(name: str) -> int | None:
        asked = None if given[name] in (None, -1) else _checks.integer(name, given[name], minimum=1)
        is_used = (
            name == "steps_per_epoch" or given["validation_split"] or given["validation_data"] is not None
        )
        return limited(name, asked, most_steps) if is_used else asked

    every = given["validation_freq"]
    return Epochs(
        _checks.integer("initial_epoch", given["initial_epoch"], minimum=0),
        limited("epochs", _checks.integer("epochs", given["epochs"], minimum=0), most_epochs),
        count("steps_per_epoch"),
        count("validation_steps"),
        list(every) if isinstance(every, Iterable) else _checks.integer("validation_freq", every, minimum=1),
    )


def _setup(model: Any, keras: Any, log: RunLog, earlier: Setup | None) -> Setup:
    strategy = strategy_of_model(model)
    compiles = bool(model.jit_compile) and not model.run_eagerly
    if compiles and strategy.num_replicas_in_sync > 1 and not is_tpu(strategy):
        log.warn("`jit_compile` is left out, since XLA cannot compile a guarded step across replicas.")
        compiles = False
    with strategy.scope():
        optimizers = optimizers_on(layers_in([model])) or {"unused": keras.optimizers.SGD(0.0)}
        setup = Setup(
            model,
            optimizers,
            Replicas(strategy),
            earlier.global_step if earlier else create_global_step(),
            jit_compile=compiles,
            run_eagerly=bool(model.run_eagerly),
        )
    if earlier:
        setup.go_on_from(earlier)
    return setup


def _set_data(
    setup: Setup,
    keras: Any,
    given: dict[str, Any],
    epochs: Epochs,
    seed: int | None,
    cleanup: contextlib.ExitStack,
) -> None:
    arrays = given["x"], given["y"], given["sample_weight"]
    validation = given["validation_data"]
    if given["validation_split"] and validation is None:
        arrays, validation = compat.split_off_validation(keras, arrays, given["validation_split"])
    workers = {name: given[name] for name in WORKER_OPTIONS}
    train = source_of(keras, arrays, given["batch_size"], epochs.steps, given["class_weight"], **workers)
    train.shuffle = given["shuffle"]
    train.seed = default_seed(otherwise=secrets.randbits(31)) if seed is None else seed
    cleanup.callback(train.close)
    held_out = None
    if validation is not None:
        arrays = keras.utils.unpack_x_y_sample_weight(validation)
        size = given["validation_batch_size"] or given["batch_size"]
        held_out = source_of(keras, arrays, size, epochs.validation_steps, None, **workers)
    setup.set_data(train, held_out, names=("x", "validation_data"))
    assert setup.train_stream is not None
    if given["steps_per_epoch"] is None and data_compat.is_endless(setup.train_stream.dataset):
        raise ValueError("`x` repeats endlessly, so an epoch would never end. Give `steps_per_epoch`.")
    if held_out is not None:
        setup.required_eval_stream(epochs.validation_steps or -1)
    if isinstance(train, PythonSource) and not (setup.model.built or compat.is_keras3(keras)):
        # The shapes of its data are open, and a layer needs them to build.
        with setup.replicas.strategy.scope():
            setup.model(keras.utils.unpack_x_y_sample_weight(train.first_batch())[0], training=False)


def _without_backups(callbacks: Any, log: RunLog) -> Any:
    if keras_of(callbacks, "CallbackList") or not callbacks:
        return callbacks
    kept = [callback for callback in tf.nest.flatten(callbacks) if not keras_of(callback, "BackupAndRestore")]
    if len(kept) < len(tf.nest.flatten(callbacks)):
        log.warn(
            "`BackupAndRestore` is left out, since it would restore over this run. `model_dir` does its job."
        )
    return kept
