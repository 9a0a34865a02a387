"""`fit`: `model.fit`, under every protection."""

import contextlib
import functools
import importlib
import inspect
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
from stationkeep.checkpoints.restored import keep_restored
from stationkeep.data.position import kept_of
from stationkeep.data.python_source import PythonSource
from stationkeep.data.source import default_seed
from stationkeep.distribute.team import team_of
from stationkeep.distribute.tpu import is_tpu
from stationkeep.engine.foreign_updates import optimizers_on
from stationkeep.engine.keras_fit.callbacks import Callbacks
from stationkeep.engine.keras_fit.data import source_of
from stationkeep.engine.keras_fit.engine import Epochs, KerasEngine
from stationkeep.engine.setup import Setup
from stationkeep.reporting.notices import Notices
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.epoch_plan import EpochPlan
from stationkeep.session.experiment.fit_arguments import FitArguments, files_written_by
from stationkeep.session.model_dir import ModelDir
from stationkeep.storage import paths
from stationkeep.trainers.common import create_global_step
from stationkeep.trainers.result import Result

# A minute short of ten, for the loop that is under way.
_SECONDS_BETWEEN_SAVES = 540
_WORKER_OPTIONS = ("max_queue_size", "workers", "use_multiprocessing")


def fit(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: Any = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    max_queue_size: int = 10,
    workers: int = 1,
    use_multiprocessing: bool = False,
    *,
    model_dir: paths.PathLike | None = None,
    actions: Iterable[ActionFn] = (),
    default_actions: bool = True,
    seed: int | None = None,
    checkpoint_interval: int | When = None,
    max_to_keep: int | None = 5,
    keep_data: bool = False,
    on_change: str = "raise",
    signals: Iterable[int] | None = None,
    **kwargs: Any,
) -> Any:
    """Does what `model.fit` does, and skips bad steps, rolls back a divergence and resumes exactly.

    ```python
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    history = sk.fit(model, train, epochs=2, steps_per_epoch=10, model_dir="runs/fit")  # Run it again, and it resumes.
    ```

    The arguments before `model_dir` are those of `model.fit`. The last three of them are tf_keras's.

    Args:
        model: A compiled model of tf_keras or Keras 3.
        model_dir: Where the run is kept. With None, nothing outlasts the call.
        actions: Functions of the output, or `Action`s. They may name a metric as Keras does.
        default_actions: False leaves out `Recovery` and `Diagnose`, which are added unless `actions` has them.
        seed: Decides the order of arrays, a `PyDataset`, a `Sequence` or an unseeded shuffle.
            By default it is that of
            `keras.utils.set_random_seed`, or else random. A resumed run keeps its own.
        checkpoint_interval: Saves at multiples of this step, or on a trigger. By default it saves after each epoch,
            and at least every 10 minutes. The last step is always saved.
        max_to_keep: How many checkpoints to keep. None keeps all.
        keep_data: True saves the buffers of a `tf.data` pipeline, rows included, so that a resume need not read up to
            its position again. Only their owner can read those files.
        on_change: What happens if the directory holds another experiment. "raise" refuses, and "restart" sets the
            old run aside. "warn" goes on from it, and "apply" also lets the code's learning rate and optimizer win.
        signals: Those that save and end the call. By default SIGTERM and SIGINT. Another that would kill the
            process, such as SIGUSR1, pauses instead. `()` installs no handlers.
        **kwargs: For a model that overrides `fit` with arguments of its own.

    Returns:
        Keras's `History` of the whole run, with the `Result` as `result`.
    """
    given = dict(locals())
    if not keras_of(model, "Model"):
        raise TypeError(f"`model` must be a compiled Keras model. Received: {model!r}")
    keras = importlib.import_module(str(keras_of(model, "Model")))
    if compat.is_keras3(keras) and (backend := keras.config.backend()) != "tensorflow":
        raise ValueError(
            f"stationkeep needs Keras's TensorFlow backend, not {backend}. Set KERAS_BACKEND=tensorflow."
        )
    parameters = inspect.signature(fit).parameters
    own = {name: given[name] for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    defaults = {
        name: each.default for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD
    }
    del defaults["model"]
    # An override has defaults of its own, so it gets only what the caller chose.
    chosen = {n: given[n] for n, d in defaults.items() if type(given[n]) is not type(d) or given[n] != d}
    if compat.is_keras3(keras) and (unknown := [name for name in _WORKER_OPTIONS if name in chosen]):
        raise TypeError(f"Keras 3's `fit` has no `{unknown[0]}`. Pass it to the `PyDataset`'s constructor.")
    histories: list[Any] = []

    def protected(*args: Any, **named: Any) -> Any:
        if unknown := [name for name in named if name not in defaults]:
            raise TypeError(f"`fit` got an unexpected argument `{unknown[0]}`.")
        if histories and model_dir is not None:
            raise ValueError(f"`{type(model).__name__}.fit` trains twice, and one `model_dir` holds one run.")
        with compat.as_compiled(model), contextlib.ExitStack() as cleanup:
            arguments = defaults | dict(zip(defaults, args, strict=False)) | named
            histories.append(_run(model, keras, arguments, cleanup, **own))
        return histories[-1]

    with compat.base_fit_replaced(model, keras, protected):
        returned = model.fit(**chosen, **kwargs)
    if not histories:
        warnings.warn(
            f"`{type(model).__name__}.fit` never calls `super().fit`, so nothing was guarded or saved.",
            stacklevel=2,
        )
    return returned


def _run(
    model: Any,
    keras: Any,
    given: dict[str, Any],
    cleanup: contextlib.ExitStack,
    *,
    model_dir: paths.PathLike | None,
    actions: Iterable[ActionFn],
    default_actions: bool,
    seed: int | None,
    checkpoint_interval: int | When,
    max_to_keep: int | None,
    keep_data: bool,
    on_change: str,
    signals: Iterable[int] | None,
) -> Any:
    if not compat.is_compiled(model):
        raise ValueError("The model is not compiled. Call `model.compile(...)` before `fit`.")
    epochs, verbose = _epochs(given), given["verbose"]
    team = team_of(strategy_of_model(model))
    directory = ModelDir(
        model_dir,
        model,
        team,
        checkpoint_interval=None,
        signals=signals,
        on_change=on_change,
        max_to_keep=None if max_to_keep is None else _checks.integer("max_to_keep", max_to_keep, minimum=1),
        display=lambda: [Notices()] if verbose else [],
    )
    cleanup.callback(directory.remove_if_temporary)
    log, registry = directory.log, directory.actions
    setup = _setup(model, keras, log)
    described = FitArguments(given, seed, is_kept=model_dir is not None)
    _set_data(
        setup,
        keras,
        given,
        epochs,
        None if seed is None else _checks.integer("seed", seed, minimum=0),
        cleanup,
    )
    callbacks = _without_backups(given["callbacks"], log)
    _add_actions(registry, actions, default_actions, setup)
    listed = callbacks.callbacks if keras_of(callbacks, "CallbackList") else tf.nest.flatten(callbacks or [])
    directory.present.is_a_later_phase, directory.present.outputs = epochs.first > 0, files_written_by(listed)
    describe = functools.partial(
        directory.describe, data=lambda: described.part(setup), callbacks=listed, trains=True
    )

    def make_callbacks(variables: list[tf.Variable], steps: int | None) -> Callbacks:
        hooks = compat.callback_list(keras, model, callbacks, verbose, epochs.end, steps)
        return Callbacks(hooks, model.history, variables, directory.storage if team.is_chief else None)

    registry.add(
        SaveWhenDue(
            Every(seconds=_SECONDS_BETWEEN_SAVES) if checkpoint_interval is None else checkpoint_interval
        )
    )
    with team.together():
        with setup.replicas.strategy.scope():
            engine = KerasEngine(
                setup, epochs, make_callbacks, log.warn,
                is_resumable=model_dir is not None, kept=kept_of(keep_data),
                shows_progress=verbose in (1, "auto"), on_traced=describe,
            )  # fmt: skip
        session = directory.session(engine)
    directory.ending = lambda _: f"after epoch {engine.state.epoch}"
    per_execution = compat.steps_per_execution(model)
    outcome = session.train(EpochPlan(engine, per_execution, saves_each_epoch=checkpoint_interval is None))
    state = session.state
    if outcome not in ("preempted", "paused"):
        try:
            if team.from_chief(engine.end_training()) and model_dir is not None:
                keep_restored(directory.checkpointer, model, is_chief=team.is_chief)
        finally:  # It may have put averages, or the best weights, into the model.
            session.checkpointer.experiment.end_call()
    model.history.result = Result(outcome, state.step, dict(state.boundary.metrics), directory.history())
    return model.history


def _epochs(given: dict[str, Any]) -> Epochs:
    def count(name: str) -> int | None:
        return None if given[name] in (None, -1) else _checks.integer(name, given[name], minimum=1)

    every = given["validation_freq"]
    return Epochs(
        _checks.integer("initial_epoch", given["initial_epoch"], minimum=0),
        _checks.integer("epochs", given["epochs"], minimum=0),
        count("steps_per_epoch"),
        count("validation_steps"),
        list(every) if isinstance(every, Iterable) else _checks.integer("validation_freq", every, minimum=1),
    )


def _setup(model: Any, keras: Any, log: RunLog) -> Setup:
    strategy, compiles = strategy_of_model(model), bool(model.jit_compile) and not model.run_eagerly
    if compiles and strategy.num_replicas_in_sync > 1 and not is_tpu(strategy):
        log.warn("`jit_compile` is left out, since XLA cannot compile a guarded step across replicas.")
        compiles = False
    with strategy.scope():
        optimizers = optimizers_on(layers_in([model])) or {"unused": keras.optimizers.SGD(0.0)}
        return Setup(
            model, optimizers, strategy, create_global_step(),
            owns_update=True, is_foreign=True, jit_compile=compiles, run_eagerly=bool(model.run_eagerly),
        )  # fmt: skip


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
    workers, size = {name: given[name] for name in _WORKER_OPTIONS}, given["batch_size"]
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
