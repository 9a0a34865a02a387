"""Turns the data arguments of `model.fit` into a source."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat import data as data_compat
from stationkeep._compat import keras_fit as compat
from stationkeep._compat.layers import keras_of
from stationkeep.data.sources.array_source import ArraySource, InPlace
from stationkeep.data.sources.dataset_source import DatasetSource
from stationkeep.data.sources.python_source import as_tensors, python_source
from stationkeep.data.sources.source import Source

_DEFAULT_BATCH_SIZE = 32
# A smaller array is copied into a tensor, from which a batch comes without Python.
_LARGEST_COPIED_BYTES = 32 << 20


def source_of(
    keras: Any,
    arrays: tuple[Any, Any, Any],
    batch_size: int | None,
    steps: int | None,
    class_weight: Any,
    **workers: Any,
) -> Source:
    """Returns the source for the data arguments of `fit`. `arrays` holds `x`, `y` and the sample weights."""
    x, y, weights = arrays
    if batch_size is not None:
        _checks.integer("batch_size", batch_size, minimum=1)
    x = data_compat.undistributed(x)
    if x is None:
        raise ValueError("There is nothing to train on: `x` is None.")
    if not isinstance(x, tf.data.Dataset) and compat.are_arrays(keras, x, y):
        rows = _rows_of(x)
        if not rows:
            raise ValueError("The data is empty: its arrays have no rows.")
        whole = _converted(keras, arrays, class_weight, rows)
        size = batch_size or (-(-rows // steps) if steps else _DEFAULT_BATCH_SIZE)
        return ArraySource(whole, rows, size)
    if y is not None or weights is not None:
        raise ValueError(
            f"Leave out `y` and `sample_weight`: the batches of a {type(x).__name__} hold the targets and weights."
        )
    weigh = functools.partial(compat.with_class_weights, keras, class_weight)
    if isinstance(x, tf.data.Dataset):
        return DatasetSource(weigh(x))
    if keras_of(x, "DatasetCreator") or callable(x):
        return DatasetSource((lambda context: weigh(x(context))) if class_weight else x)
    # Keras 3 leaves it to the layers to convert a batch.
    float64_as = "float64" if compat.is_keras3(keras) else keras.backend.floatx()

    def prepare(batch: Any) -> Any:
        return weigh(as_tensors(compat.without_jax_sparse(keras, batch), float64_as))

    source = python_source(x, prepare, any_shape=not compat.is_keras3(keras), **workers)
    return source or DatasetSource(compat.dataset_of(keras, x, None, None, class_weight, None))


def _converted(keras: Any, arrays: tuple[Any, Any, Any], class_weight: Any, rows: int) -> Any:
    """Returns the arrays as Keras converts them, with large ones wrapped in `InPlace`.

    Keras gets an empty stand-in for each large array. The stand-in's shape encodes which array it replaces.
    """
    large: list[Any] = []

    def stand_in(array: Any) -> Any:
        if (dtype := _dtype_if_read_in_place(array)) is None:
            return _in_memory(array)
        large.append(array)
        return np.empty([len(array), 0, len(large), 0], dtype)

    def put_back(part: Any) -> Any:
        is_stand_in = large and isinstance(part, tf.Tensor) and part.shape.as_list()[1::2] == [0, 0]
        return InPlace(large[part.shape[2] - 1], part.dtype) if is_stand_in else part

    x, y, weights = arrays
    x = tf.nest.map_structure(stand_in, x)
    if not class_weight and weights is None:
        y = tf.nest.map_structure(stand_in, y)
    y, weights = tf.nest.map_structure(_in_memory, (y, weights))
    whole = next(iter(data_compat.untuned(compat.dataset_of(keras, x, y, weights, class_weight, rows))))
    return tf.nest.map_structure(put_back, whole)


def _in_memory(array: Any) -> Any:
    return np.asarray(array[:]) if _is_lazy(array) else array


def _is_lazy(array: Any) -> bool:
    """Returns whether `array` belongs to a library such as h5py or Zarr, which reads rows only on request."""
    is_known = isinstance(array, np.ndarray) or tf.is_tensor(array)
    is_known |= type(array).__module__.partition(".")[0] in ("pandas", "scipy", "jax", "jaxlib", "torch")
    return not is_known and all(hasattr(array, name) for name in ("shape", "__getitem__", "__len__"))


def _dtype_if_read_in_place(array: Any) -> np.dtype | None:
    is_large = isinstance(array, np.ndarray) and array.nbytes > _LARGEST_COPIED_BYTES
    if not (is_large or _is_lazy(array)) or len(array.shape) < 2:
        return None
    dtype = np.asarray(array[:1]).dtype
    return dtype if dtype.kind in "biuf" else None


def _rows_of(x: Any) -> int:
    first = next(leaf for leaf in tf.nest.flatten(x) if leaf is not None)
    if isinstance(first, tf.RaggedTensor):
        return int(first.nrows())
    return int(first.shape[0]) if getattr(first, "shape", ()) != () else len(x)
