"""Does the parts of `model.fit` that Keras does not export, in both Keras versions.

Keras's data adapters and most of what `compile` stores are private, and only they give exactly what `fit`
gives. An argument called `keras` is the model's package: `keras` or `tf_keras`.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from stationkeep._compat.layers import keras_of, replaced

# These have batch hooks that can be left out: Keras 3's `ModelCheckpoint` has them even where it saves by
# epoch, and `TerminateOnNaN` is told of a NaN separately.
_IDLE_IN_BATCHES = ("ProgbarLogger", "ModelCheckpoint", "TerminateOnNaN")


def is_keras3(keras: Any) -> bool:
    return keras.__name__ == "keras"


def _module(keras: Any, in_keras3: str, in_tf_keras: str) -> Any:
    path = f"keras.src.{in_keras3}" if is_keras3(keras) else f"tf_keras.src.{in_tf_keras}"
    return importlib.import_module(path)


def _data_adapters(keras: Any, name: str = "") -> Any:
    return _module(keras, f"trainers.data_adapters{name}", "engine.data_adapter")


def is_compiled(model: Any) -> bool:
    return bool(model.compiled if keras_of(model, "Layer") == "keras" else model._is_compiled)


def steps_per_execution(model: Any) -> int:
    steps = model.steps_per_execution
    return int(steps if keras_of(model, "Layer") == "keras" else steps.numpy())


def loss_weights(model: Any) -> Any:
    losses = model._compile_loss if keras_of(model, "Layer") == "keras" else model.compiled_loss
    return None if losses is None else losses._user_loss_weights


def global_seed() -> int | None:
    """Returns the seed that `keras.utils.set_random_seed` or `tf.random.set_seed` was given, if any."""
    return context.global_seed()


def limits(keras: Any) -> tuple[int | None, int | None]:
    """Returns the most epochs, and steps per epoch, that Keras 3's `keras.config` allows. None means no limit."""
    if not is_keras3(keras):
        return None, None
    return keras.config.max_epochs(), keras.config.max_steps_per_epoch()


def validates(model: Any, epoch: int, validation_freq: int | list[int]) -> bool:
    return bool(model._should_eval(epoch, validation_freq))


def number_at_batch_end(keras: Any, first: int, steps: int, per_execution: int) -> int:
    """Returns the batch number that Keras gives `on_batch_end` after an execution of `steps` batches.

    tf_keras gives the last batch, and Keras 3.10 the first. Later versions give what would be the last batch
    of a whole execution.
    """
    if not is_keras3(keras):
        return first + steps - 1
    return first if keras.__version__.startswith("3.10.") else first + per_execution - 1


@contextlib.contextmanager
def output_losses_by_rows(model: Any, rows: Callable[[], tf.Tensor]) -> Iterator[None]:
    """Makes the loss metric of each of a Keras 3 model's outputs weight a batch by `rows()`.

    Keras weights it by the number of rows known at trace time, which the trace of a loop leaves open.
    """

    def update(own: Any, value: Any, sample_weight: Any = None) -> Any:
        return own(value, sample_weight=rows() if sample_weight is None else sample_weight)

    losses = model._compile_loss if keras_of(model, "Layer") == "keras" else None
    metrics = [] if losses is None else losses.metrics
    with contextlib.ExitStack() as stack:
        for metric in metrics:
            by_rows = tf.autograph.experimental.do_not_convert(functools.partial(update, metric.update_state))
            stack.enter_context(replaced(metric, update_state=by_rows))
        yield


def finalize(model: Any, keras: Any) -> None:
    """Calls the compiled optimizer's `finalize_variable_values`, as `fit` does at its end."""
    if isinstance(model.optimizer, keras.optimizers.Optimizer):
        model.optimizer.finalize_variable_values(model.trainable_weights)


def as_compiled(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which a tf_keras model's layers are as trainable as they were at `compile`."""
    if keras_of(model, "Layer") == "keras":
        return contextlib.nullcontext()
    return importlib.import_module("tf_keras.src.engine.training_utils").RespectCompiledTrainableState(model)


def build_metrics(model: Any, batch_spec: Any) -> None:
    """Builds a distributed Keras 3 model's metrics, whose variables cannot be created inside a step."""
    is_distributed = keras_of(model, "Layer") == "keras" and model._distribute_strategy is not None
    if is_distributed and (model._compile_metrics is not None or model._compile_loss is not None):
        model._symbolic_build(data_batch=batch_spec)


def count_steps(model: Any, step: int) -> None:
    """Sets the counter from which tf_keras's `TensorBoard` takes the step of its batch summaries."""
    if keras_of(model, "Layer") == "tf_keras":
        model._train_counter.assign(step)


def split_off_validation(keras: Any, arrays: tuple[Any, Any, Any], fraction: float) -> tuple[Any, Any]:
    return _data_adapters(keras, ".array_slicing").train_validation_split(arrays, validation_split=fraction)


def are_arrays(keras: Any, x: Any, y: Any) -> bool:
    if is_keras3(keras):
        return bool(_data_adapters(keras, ".array_data_adapter").can_convert_arrays((x, y)))
    kinds = (
        "TensorLikeDataAdapter",
        "GenericArrayLikeDataAdapter",
        "CompositeTensorDataAdapter",
        "ListsOfScalarsDataAdapter",
    )
    return any(getattr(_data_adapters(keras), kind).can_handle(x, y) for kind in kinds)


def dataset_of(
    keras: Any, x: Any, y: Any, weights: Any, class_weight: Any, batch_size: int | None
) -> tf.data.Dataset:
    """Returns the unshuffled dataset that Keras makes of the data, which Keras checks, converts and weights."""
    adapters = _data_adapters(keras)
    if is_keras3(keras):
        adapter = adapters.get_data_adapter(
            x, y, batch_size=batch_size, shuffle=False, sample_weight=weights, class_weight=class_weight
        )
        return adapter.get_tf_dataset()
    adapter_class = adapters.select_data_adapter(x, y)
    adapter = adapter_class(x, y, batch_size=batch_size, shuffle=False, sample_weights=weights, epochs=1)
    return with_class_weights(keras, class_weight, adapter.get_dataset())


def without_jax_sparse(keras: Any, batch: Any) -> Any:
    if not (is_keras3(keras) and "jax" in sys.modules):
        return batch
    utils = _data_adapters(keras, ".data_adapter_utils")
    return tf.nest.map_structure(
        lambda x: utils.jax_sparse_to_tf_sparse(x) if utils.is_jax_sparse(x) else x, batch
    )


def with_class_weights(keras: Any, class_weight: Any, data: Any) -> Any:
    """Returns a dataset, or one batch, with the sample weights that `class_weight` implies."""
    if not class_weight:
        return data
    if not is_keras3(keras):
        weigh = _data_adapters(keras)._make_class_weight_map_fn(class_weight)
    elif isinstance(data, tf.data.Dataset):
        weigh = _data_adapters(keras, ".tf_dataset_adapter").make_class_weight_map_fn(class_weight)
    elif len(data) != 2:
        raise ValueError(
            "`class_weight` needs batches of inputs and targets, with no sample weights of their own."
        )
    else:
        utils = _data_adapters(keras, ".data_adapter_utils")
        weights = utils.class_weight_to_sample_weights(data[1], class_weight)
        return *data, tf.convert_to_tensor(weights)
    return data.map(weigh) if isinstance(data, tf.data.Dataset) else weigh(*data)


def callback_list(
    keras: Any, model: Any, callbacks: Any, verbose: Any, epochs: int, steps: int | None
) -> Any:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    if verbose == "auto" and not is_keras3(keras):
        verbose = 1 if keras.utils.is_interactive_logging_enabled() else 2
    params = {"verbose": verbose, "epochs": epochs, "steps": steps}
    return keras.callbacks.CallbackList(
        callbacks, add_history=True, add_progbar=verbose != 0, model=model, **params
    )


def needs_batch_hooks(callback: Any, phase: str) -> bool:
    """Returns whether a callback has work to do at each batch of `phase`, which is "train" or "test"."""
    names = [f"on_{phase}_batch_begin", f"on_{phase}_batch_end"]
    if phase == "train":
        names += ["on_batch_begin", "on_batch_end"]
    hooks = [getattr(callback, name) for name in names]
    own = [hook for hook in hooks if not getattr(hook, "_is_default", False)]
    by_keras = all(getattr(hook, "__module__", "").startswith(("keras.", "tf_keras.")) for hook in own)
    if by_keras and keras_of(callback, "TensorBoard"):
        profiles = bool(callback._stop_batch)  # This is the last batch to profile, or 0 for none.
        return callback.update_freq != "epoch" or profiles
    if by_keras and any(keras_of(callback, name) for name in _IDLE_IN_BATCHES):
        return bool(own) and getattr(callback, "save_freq", "epoch") != "epoch"
    return bool(own)
