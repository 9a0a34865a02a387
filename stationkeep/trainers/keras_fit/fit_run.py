"""One call of `fit`: from its arguments to an engine and a session, and to another of each if a callback compiles."""

import contextlib
import dataclasses
import functools
import secrets
import warnings
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat import data as data_compat
from stationkeep._compat import keras_fit as compat
from stationkeep._compat.layers import keras_of, layers_in, strategy_of_model
from stationkeep.actions.diagnose import Diagnose
from stationkeep.actions.recovery import Recovery
from stationkeep.actions.registry import ActionFn, Registry
from stationkeep.actions.saving import SaveWhenDue
from stationkeep.actions.triggers import Every, When
from stationkeep.data.position import kept_of
from stationkeep.data.sources.python_source import PythonSource
from stationkeep.data.sources.source import default_seed
from stationkeep.distribute.team import team_of
from stationkeep.distribute.tpu import is_tpu
from stationkeep.reporting.notices import Notices
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.model_dir import ModelDir
from stationkeep.session.session import Session
from stationkeep.step.foreign_updates import optimizers_on
from stationkeep.step.setup import Setup
from stationkeep.storage import paths
from stationkeep.trainers.common import create_global_step
from stationkeep.trainers.keras_fit.callbacks import Callbacks, compiles_in
from stationkeep.trainers.keras_fit.data import source_of
from stationkeep.trainers.keras_fit.description import FitArguments, files_written_by
from stationkeep.trainers.keras_fit.engine import KerasEngine
from stationkeep.trainers.keras_fit.epochs import Epochs
from stationkeep.trainers.keras_fit.plan import EpochPlan
from stationkeep.trainers.keras_fit.restored import keep_restored
from stationkeep.trainers.result import Result

# A minute short of ten, for the loop that is under way.
_SECONDS_BETWEEN_SAVES = 540
WORKER_OPTIONS = ("max_queue_size", "workers", "use_multiprocessing")


@dataclasses.dataclass
class Protection:
    """The arguments of `fit` that `model.fit` does not have."""

    model_dir: paths.PathLike | None
    actions: Iterable[ActionFn]
    default_actions: bool
    seed: int | None
    checkpoint_interval: int | When
    max_to_keep: int | None
    keep_data: bool
    on_change: str
    signals: Iterable[int] | None

    def __post_init__(self) -> None:
        for name, minimum in (("seed", 0), ("max_to_keep", 1)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, _checks.integer(name, value, minimum=minimum))


class FitRun:
    """Constructing it checks the arguments, and writes nothing.

    Args:
        given: The arguments of `model.fit`.
        cleanup: Is closed when the call ends.
    """

    def __init__(
        self, model: Any, keras: Any, given: dict[str, Any], own: Protection, cleanup: contextlib.ExitStack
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
            checkpoint_interval=None,
            signals=own.signals,
            on_change=own.on_change,
            max_to_keep=own.max_to_keep,
            display=lambda: [Notices()] if self._verbose else [],
        )
        cleanup.callback(directory.remove_if_temporary)
        self._as_compiled = cleanup.enter_context(contextlib.ExitStack())
        self._as_compiled.enter_context(compat.as_compiled(model))
        self._setup = setup = _setup(model, keras, directory.log, None)
        described = FitArguments(given, own.seed, is_kept=own.model_dir is not None)
        _set_data(setup, keras, given, self._epochs, own.seed, cleanup)
        self._callbacks = callbacks = _without_backups(given["callbacks"], directory.log)
        _add_actions(directory.actions, own.actions, own.default_actions, setup)
        interval = own.checkpoint_interval
        directory.actions.add(
            SaveWhenDue(Every(seconds=_SECONDS_BETWEEN_SAVES) if interval is None else interval)
        )
        listed = (
            callbacks.callbacks if keras_of(callbacks, "CallbackList") else tf.nest.flatten(callbacks or [])
        )
        directory.present.is_a_later_phase = self._epochs.first > 0
        directory.present.outputs = files_written_by(listed)
        self._describe = functools.partial(
            directory.describe, data=lambda: described.part(setup), callbacks=listed, trains=True
        )

    def train(self) -> Any:
        """Returns the history."""
        directory, engine = self._directory, self._engine_after(None)
        state = engine.state  # Every later engine shares it.
        directory.ending = lambda _: f"after epoch {state.epoch}"
        if compiles := self._team.from_chief(compiles_in(directory.resumed_state)):
            engine.callbacks.compiles.repeat(compiles)
        session = None
        while session is None or engine.outdated_by():
            engine = self._engine_after(engine) if engine.outdated_by() else engine
            with self._team.together():
                session = directory.session_after(session, engine) if session else directory.session(engine)
            directory.checkpointer.earliest_step = lambda: state.compiled_at
            per_execution = compat.steps_per_execution(self._model)
            plan = EpochPlan(engine, per_execution, saves_each_epoch=self._own.checkpoint_interval is None)
            outcome = session.train(plan)
        if outcome not in ("preempted", "paused"):
            self._finish(engine, session)
        metrics = dict(session.state.boundary.metrics)
        self._model.history.result = Result(outcome, session.state.step, metrics, directory.history())
        return self._model.history

    def _engine_after(self, earlier: KerasEngine | None) -> KerasEngine:
        """The experiment is that of the first. Later ones follow from it, and from its callbacks."""
        setup, log = self._setup, self._directory.log
        if earlier:
            self._as_compiled.pop_all()  # What a callback has compiled is what the user gets back.
            setup = _setup(self._model, self._keras, log, setup)
        with self._team.together(), setup.replicas.strategy.scope():
            return KerasEngine(
                setup,
                self._epochs,
                self._make_callbacks,
                log.warn,
                is_resumable=self._own.model_dir is not None,
                kept=kept_of(self._own.keep_data),
                shows_progress=self._verbose in (1, "auto"),
                on_traced=(lambda _: None) if earlier else self._describe,
                earlier=earlier,
            )

    def _make_callbacks(self, steps: int | None) -> Callbacks:
        hooks = compat.callback_list(
            self._keras, self._model, self._callbacks, self._verbose, self._epochs.end, steps
        )
        made = Callbacks(hooks, self._model, self._directory.storage if self._team.is_chief else None)
        self._cleanup.enter_context(made.compiles.watching())
        return made

    def _finish(self, engine: KerasEngine, session: Session) -> None:
        try:
            if self._team.from_chief(engine.end_training()) and self._own.model_dir is not None:
                keep_restored(self._directory.checkpointer, self._model, is_chief=self._team.is_chief)
        finally:  # It may have put averages, or the best weights, into the model.
            session.checkpointer.experiment.end_call()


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
    strategy, compiles = strategy_of_model(model), bool(model.jit_compile) and not model.run_eagerly
    if compiles and strategy.num_replicas_in_sync > 1 and not is_tpu(strategy):
        log.warn("`jit_compile` is left out, since XLA cannot compile a guarded step across replicas.")
        compiles = False
    with strategy.scope():
        optimizers = optimizers_on(layers_in([model])) or {"unused": keras.optimizers.SGD(0.0)}
        setup = Setup(
            model, optimizers, strategy, earlier.global_step if earlier else create_global_step(),
            owns_update=True, is_foreign=True, jit_compile=compiles, run_eagerly=bool(model.run_eagerly),
        )  # fmt: skip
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
    arrays, validation = (given["x"], given["y"], given["sample_weight"]), given["validation_data"]
    if given["validation_split"] and validation is None:
        arrays, validation = compat.split_off_validation(keras, arrays, given["validation_split"])
    workers, size = {name: given[name] for name in WORKER_OPTIONS}, given["batch_size"]
    train, held_out = source_of(keras, arrays, size, epochs.steps, given["class_weight"], **workers), None
    train.shuffle, train.seed = (
        given["shuffle"],
        default_seed(otherwise=secrets.randbits(31)) if seed is None else seed,
    )
    cleanup.callback(train.close)
    if validation is not None:
        arrays, size = (
            keras.utils.unpack_x_y_sample_weight(validation),
            given["validation_batch_size"] or size,
        )
        held_out = source_of(keras, arrays, size, epochs.validation_steps, None, **workers)
    setup.set_data(train, held_out, names=("x", "validation_data"))
    assert setup.train_stream is not None
    if given["steps_per_epoch"] is None and data_compat.is_endless(setup.train_stream.dataset):
        raise ValueError("`x` repeats endlessly, so an epoch would never end. Give `steps_per_epoch`.")
    if held_out is not None:
        setup.required_eval_stream(epochs.validation_steps or -1)
    if isinstance(train, PythonSource) and not (setup.model.built or compat.is_keras3(keras)):
        with (
            setup.replicas.strategy.scope()
        ):  # The shapes of its data are open, and a layer needs them to build.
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


def _add_actions(
    registry: Registry, actions: Iterable[ActionFn], default_actions: bool, setup: Setup
) -> None:
    for action in _checks.actions(actions):
        added = registry.add(action)
        if setup.eval_stream is None:
            added.refuse_if_eval_only("`fit` has no validation data")
    defaults = [Recovery, *[Diagnose] * setup.driver.can_replay] if default_actions else []
    for kind in defaults:
        if not any(isinstance(action, kind) for action in registry.stateful.values()):
            registry.add(kind())
