"""The inside of `model.fit`, in both Keras versions. `keras` is the module of the model's."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from stationkeep._compat.layers import keras_of

# Keras 3's `ModelCheckpoint` has batch hooks even where it saves by epoch. A NaN never reaches the last.
_IDLE_IN_BATCHES = ("ProgbarLogger", "ModelCheckpoint", "TerminateOnNaN")


def is_keras3(keras: Any) -> bool:
    return keras.__name__ == "keras"


def _module(keras: Any, in_keras3: str, in_tf_keras: str) -> Any:
    return importlib.import_module(
        f"keras.src.{in_keras3}" if is_keras3(keras) else f"tf_keras.src.{in_tf_keras}"
    )


def _data_adapters(keras: Any, name: str = "") -> Any:
    return _module(keras, f"trainers.data_adapters{name}", "engine.data_adapter")


def is_compiled(model: Any) -> bool:
    return bool(model.compiled if keras_of(model, "Layer") == "keras" else model._is_compiled)


def steps_per_execution(model: Any) -> int:
    return int(
        model.steps_per_execution
        if keras_of(model, "Layer") == "keras"
        else model._steps_per_execution.numpy()
    )


def loss_weights(model: Any) -> Any:
    losses = model._compile_loss if keras_of(model, "Layer") == "keras" else model.compiled_loss
    return getattr(losses, "_user_loss_weights", None)


def global_seed() -> int | None:
    """What `keras.utils.set_random_seed` or `tf.random.set_seed` was given."""
    return context.global_seed()


@contextlib.contextmanager
def base_fit_replaced(model: Any, keras: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """A model's own `fit` reaches `replacement` when it calls `super().fit`. Other models are not affected."""
    base = next(cls for cls in keras.Model.__mro__ if "fit" in vars(cls))
    original = base.fit

    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs) if self is model else original(self, *args, **kwargs)

    base.fit = fit
    try:
        yield
    finally:
        base.fit = original


def as_compiled(model: Any) -> contextlib.AbstractContextManager[Any]:
    """tf_keras trains the layers that were trainable at `compile`."""
    if keras_of(model, "Layer") == "keras":
        return contextlib.nullcontext()
    return importlib.import_module("tf_keras.src.engine.training_utils").RespectCompiledTrainableState(model)


def build_metrics(model: Any, batch_spec: Any) -> None:
    """Keras 3 cannot create a distributed metric's variables inside a step."""
    is_distributed = keras_of(model, "Layer") == "keras" and model._distribute_strategy is not None
    if is_distributed and (model._compile_metrics is not None or model._compile_loss is not None):
        model._symbolic_build(data_batch=batch_spec)


def count_steps(model: Any, step: int) -> None:
    """tf_keras's `TensorBoard` takes the step of its batch summaries from this."""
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
    """What Keras makes of some data, in order. It checks, converts and weights it."""
    adapters = _data_adapters(keras)
    if is_keras3(keras):
        options = {"sample_weight": weights, "class_weight": class_weight}
        return adapters.get_data_adapter(
            x, y, batch_size=batch_size, shuffle=False, **options
        ).get_tf_dataset()
    options = {"sample_weights": weights, "epochs": 1}
    dataset = adapters.select_data_adapter(x, y)(
        x, y, batch_size=batch_size, shuffle=False, **options
    ).get_dataset()
    return dataset.map(class_weighting(keras, class_weight)) if class_weight else dataset


def class_weighting(keras: Any, class_weight: Any) -> Callable[..., Any]:
    """From the parts of a batch, to the batch with sample weights."""
    if is_keras3(keras):
        return _data_adapters(keras, ".tf_dataset_adapter").make_class_weight_map_fn(class_weight)
    return _data_adapters(keras)._make_class_weight_map_fn(class_weight)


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
    """`phase` is "train" or "test"."""
    names = [f"on_{phase}_batch_{edge}" for edge in ("begin", "end")]
    names += ["on_batch_begin", "on_batch_end"] if phase == "train" else []
    own = [hook for name in names if not getattr(hook := getattr(callback, name), "_is_default", False)]
    by_keras = all(getattr(hook, "__module__", "").startswith(("keras.", "tf_keras.")) for hook in own)
    if by_keras and keras_of(callback, "TensorBoard"):
        return callback.update_freq != "epoch" or bool(callback._start_batch or callback._stop_batch)
    if by_keras and any(keras_of(callback, name) for name in _IDLE_IN_BATCHES):
        return bool(own) and getattr(callback, "save_freq", "epoch") != "epoch"
    return bool(own)
