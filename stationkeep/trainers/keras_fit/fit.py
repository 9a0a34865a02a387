"""`fit`: `model.fit`, under every protection."""

import contextlib
import importlib
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

from stationkeep._compat import keras_fit as compat
from stationkeep._compat.fit_hooks import through_fit
from stationkeep._compat.layers import keras_of
from stationkeep.actions.registry import ActionFn
from stationkeep.actions.triggers import When
from stationkeep.storage import paths
from stationkeep.trainers.keras_fit.description import FitArguments
from stationkeep.trainers.keras_fit.fit_run import WORKER_OPTIONS, FitRun
from stationkeep.trainers.protection import Protection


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

    The arguments before `model_dir` are those of `model.fit`. The last three of them are tf_keras's. The call
    goes through an override of `fit`, and through what hooks `Model.fit`, such as MLflow's `autolog`.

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
    if compat.is_keras3(keras) and (unknown := [name for name in WORKER_OPTIONS if name in chosen]):
        raise TypeError(f"Keras 3's `fit` has no `{unknown[0]}`. Pass it to the `PyDataset`'s constructor.")
    histories: list[Any] = []
    described_early: list[FitArguments] = []

    def bound(args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        return defaults | dict(zip(defaults, args, strict=False)) | named

    def before_hooks(*args: Any, **named: Any) -> None:
        described_early[:] = [FitArguments(bound(args, named), is_kept=model_dir is not None)]

    def protected(*args: Any, **named: Any) -> Any:
        if unknown := [name for name in named if name not in defaults]:
            raise TypeError(f"`fit` got an unexpected argument `{unknown[0]}`.")
        if histories and model_dir is not None:
            raise ValueError(f"`{type(model).__name__}.fit` trains twice, and one `model_dir` holds one run.")
        with contextlib.ExitStack() as cleanup:
            run = FitRun(model, keras, bound(args, named), Protection(**own), cleanup, *described_early)
            histories.append(run.train())
        return histories[-1]

    returned = through_fit(model, keras, chosen | kwargs, before_hooks, protected)
    if not histories:
        warnings.warn(
            f"`{type(model).__name__}.fit` never calls `super().fit`, or a hook on `Model.fit` never calls Keras's, "
            "so nothing was guarded or saved.",
            stacklevel=2,
        )
    return returned
