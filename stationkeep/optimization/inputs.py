"""The inputs of a model: what it declares, batches from any data that `fit` takes, and a random batch."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat.layers import keras_of, layers_in
from stationkeep._compat.model_graphs import graph_of, input_layer_of

# The sizes to try for axes of unknown size. A small input is quick, but some models need a large input.
UNKNOWN_SIZES = (32, 224)


def declared_inputs(model: Any) -> Any:
    """Returns a `TensorSpec` for each input, nested as the model takes them, or None if the model does not say."""
    if graph := graph_of(model):
        specs = tf.nest.map_structure(
            lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype, input_layer_of(tensor).name),
            graph.inputs,
        )
        return specs[0] if isinstance(specs, list) and len(specs) == 1 else specs
    if keras_of(model, "Model") == "tf_keras":
        arguments = model.save_spec()
        return arguments[0][0] if arguments else None
    # Keras 3 remembers the shapes of a first call, and not its types.
    shapes = (model.get_build_config() or {}).get("input_shape") if keras_of(model, "Layer") else None
    return _specs_of(shapes, model.input_dtype) if shapes else None


def _specs_of(shapes: Any, dtype: str) -> Any:
    if isinstance(shapes, Mapping):
        return {name: _specs_of(each, dtype) for name, each in shapes.items()}
    if all(size is None or isinstance(size, int) for size in shapes):
        return tf.TensorSpec([None, *shapes[1:]], dtype)
    return [_specs_of(each, dtype) for each in shapes]


def random_input(model: Any, size: int) -> Any:
    """Returns a batch of the declared inputs, always the same. Axes of unknown length get `size`."""
    random = np.random.default_rng(0)
    lookups = [layer for layer in layers_in([model]) if keras_of(layer, "StringLookup")]
    words = ["a", *(word for layer in lookups for word in layer.get_vocabulary() if word)]

    def like(spec: tf.TensorSpec) -> tf.Tensor:
        batch, *others = spec.shape
        shape = [batch or 2, *(each or size for each in others)]
        if spec.dtype == tf.string:
            return tf.gather(words, random.integers(len(words), size=shape))
        return tf.cast(random.uniform(0, 1 if spec.dtype.is_floating else 2, shape), spec.dtype)

    return tf.nest.map_structure(like, declared_inputs(model))


def source_of(data: Any) -> Any:
    """Returns the ordinary dataset behind a distributed one or a function, and any other data unchanged."""
    data = compat.undistributed(data)
    return data(tf.distribute.InputContext()) if callable(data) else data


def is_endless(source: Any) -> bool:
    if isinstance(source, tf.data.Dataset):
        return compat.is_endless(source)
    return bool(keras_of(source, "PyDataset")) and source.num_batches is None


def input_batches(model: Any, data: Any, batch_size: int) -> Iterator[Any]:
    """Yields the `x` of each batch of `data`, in the form that the model is called with.

    Arrays are read in a fixed random order, so that the first batches stand for all rows even if these are sorted.

    Args:
        data: Arrays, as `x`, `(x, y)` or `(x, y, weight)`; or batches of these from a dataset, a function of an
            `InputContext`, a `PyDataset`, a `Sequence`, a generator or a list.
        batch_size: The rows in a batch of arrays.
    """
    batches = _inputs_in(model, data, batch_size)
    if graph_of(model):
        specs = declared_inputs(model)
        return (_conformed_to(x, specs) for x in batches)

    def narrowed(tensor: Any) -> Any:
        is_too_wide = tensor is not None and tensor.dtype == tf.float64 and model.dtype != "float64"
        return tf.cast(tensor, tf.float32) if is_too_wide else tensor

    return (tf.nest.map_structure(narrowed, x) for x in batches)


def _inputs_in(model: Any, data: Any, batch_size: int) -> Iterator[Any]:
    data = source_of(data)
    count = len(tf.nest.flatten(declared_inputs(model)))
    if (arrays := _as_arrays(data, count)) is not None:
        return _batches_of(arrays, batch_size)
    if keras_of(data, "PyDataset") or keras_of(data, "Sequence"):
        length = data.num_batches if keras_of(data, "PyDataset") else len(data)
        data = map(data.__getitem__, itertools.count() if length is None else range(length))
    try:
        batches = iter(data)
    except TypeError:
        raise TypeError(
            f"`data` must be arrays, a dataset, a `PyDataset`, a `Sequence` or a generator. Received: {data!r}"
        ) from None
    return (tf.nest.map_structure(_as_tensor, _x_of(batch, count)) for batch in batches)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape")


def _x_of(batch: Any, count: int) -> Any:
    """Returns the inputs among `batch`. A tuple of as many arrays as the model has inputs holds nothing else."""
    is_all_inputs = (
        count > 1 and isinstance(batch, tuple) and len(batch) == count and all(map(_is_array, batch))
    )
    return batch[0] if isinstance(batch, tuple) and batch and not is_all_inputs else batch


def _as_arrays(data: Any, count: int) -> Any:
    """Returns the arrays of `data` for a model of `count` inputs, or None if `data` is a source of batches."""
    if isinstance(data, tuple) and len(data) > max(3, count):
        return None
    x = _x_of(data, count)
    if not (_is_array(x) or isinstance(x, list | tuple | Mapping)):
        return None
    if isinstance(x, Mapping):
        return {name: np.asarray(each) if isinstance(each, list) else each for name, each in x.items()}
    leaves = tf.nest.flatten(x)
    if leaves and not any(map(_is_array, leaves)):  # Rows of Python's numbers or strings.
        return np.asarray(x)
    if isinstance(x, list) and (len(leaves) != count or any(isinstance(item, tuple) for item in x)):
        return None
    return x[0] if isinstance(x, list) and count == 1 else x


def _batches_of(arrays: Any, batch_size: int) -> Iterator[Any]:
    lengths = {_rows_in(array) for array in tf.nest.flatten(arrays)}
    if len(lengths) != 1:
        raise ValueError(
            f"The arrays in `data` must have the same number of rows. They have {sorted(lengths)}."
        )
    order = np.random.default_rng(0).permutation(lengths.pop())
    # A library such as h5py accepts only ascending indices.
    batches = (np.sort(order[start : start + batch_size]) for start in range(0, len(order), batch_size))
    return (tf.nest.map_structure(lambda array, rows=rows: _gather(array, rows), arrays) for rows in batches)


def _rows_in(array: Any) -> int:
    return int(array.nrows() if isinstance(array, tf.RaggedTensor) else array.shape[0])


def _gather(array: Any, rows: np.ndarray) -> Any:
    if isinstance(array, tf.SparseTensor):
        start, size = [0] * (array.shape.rank - 1), array.dense_shape.numpy()[1:]
        return tf.sparse.concat(0, [tf.sparse.slice(array, [row, *start], [1, *size]) for row in rows])
    if tf.is_tensor(array):
        return tf.gather(array, rows)
    if hasattr(array, "tocsr"):  # A SciPy sparse matrix.
        array = array.tocsr()
    return _as_tensor(getattr(array, "iloc", array)[rows])


def _as_tensor(array: Any) -> Any:
    if array is None or tf.is_tensor(array):
        return array
    if hasattr(array, "tocoo"):
        entries = array.tocoo()
        positions = np.stack([entries.row, entries.col], 1)
        return tf.sparse.reorder(tf.SparseTensor(positions, _as_tensor(entries.data), entries.shape))
    return tf.constant(np.asarray(array))


def _conformed_to(x: Any, specs: Any) -> Any:
    """Returns a batch with the nesting, types and ranks of `specs`, as `fit` would hand it to the model."""
    expected = tf.nest.flatten(specs)
    if isinstance(x, Mapping):
        names = sorted(specs) if isinstance(specs, Mapping) else [spec.name for spec in expected]
        x = [x[name] for name in names if name in x] or x
    given = tf.nest.flatten(x)
    tensors = [_conformed(tensor, spec) for tensor, spec in zip(given, expected, strict=False)]
    fits = (
        spec.shape[1:].is_compatible_with(t.shape[1:]) for t, spec in zip(tensors, expected, strict=False)
    )
    if len(given) != len(expected) or not all(fits):
        raise ValueError(
            f"`data` does not fit the model, which takes {_described(expected)}. A batch has {_described(given)}."
        )
    return tf.nest.pack_sequence_as(specs, tensors)


def _conformed(tensor: Any, spec: tf.TensorSpec) -> Any:
    if tf.string not in (tensor.dtype, spec.dtype):
        tensor = tf.cast(tensor, spec.dtype)
    lacks_last_axis = spec.shape.rank == tensor.shape.rank + 1 and spec.shape[-1] == 1
    return tf.expand_dims(tensor, -1) if lacks_last_axis else tensor


def _described(tensors: list[Any]) -> str:
    return ", ".join(f"{tensor.dtype.name} {tensor.shape}" for tensor in tensors)
