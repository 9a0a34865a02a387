"""Inspects `tf.data` pipelines, and saves and moves their iterators.

A dataset has no public view of its inputs, arguments or functions, and the only public way to save an
iterator is to write a checkpoint. A "stage" is one transformation or source of a pipeline.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import config

_IGNORE_EXTERNAL_STATE = 1
_READER = re.compile(r"ReadFile|MatchingFiles|(TFRecord|TextLine|FixedLengthRecord|CSV)Dataset")
# The arguments that decide which batches come. A stage keeps each as a private attribute.
_ARGUMENTS = (
    "batch_size",
    "drop_remainder",
    "count",
    "start",
    "stop",
    "step",
    "num_shards",
    "index",
    "block_length",
    "size",
    "shift",
    "stride",
    "padding_values",
    "padded_shapes",
    "stop_on_empty_dataset",
    "reshuffle_each_iteration",
    "header",
    "field_delim",
    "select_cols",
    "exclude_cols",
    "record_defaults",
)
# The stages that change no element.
_PASSING_ON = {
    "Prefetch",
    "Options",
    "Cache",
    "Snapshot",
    "AssertCardinality",
    "CopyToDevice",
    "Restructured",
    "DatasetV1Adapter",
    "AutoShard",
    "Rebatch",
    "LegacyRebatch",
}


def read_state(iterator: tf.data.Iterator) -> tf.Tensor:
    """Returns an iterator's buffers and counts as variants, or raises an `OpError` if they cannot be saved."""
    return tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=_IGNORE_EXTERNAL_STATE
    )


def save_position(iterator: tf.data.Iterator) -> tf.Tensor:
    return tf.io.serialize_tensor(read_state(iterator))


def load_position(iterator: tf.data.Iterator, position: tf.Tensor) -> None:
    """Moves an iterator to a saved position in place, so that a graph which captured it needs no new trace."""
    state = tf.io.parse_tensor(position, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=state)


def restart(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    tf.raw_ops.MakeIterator(
        dataset=tf.data.experimental.to_variant(dataset), iterator=iterator._iterator_resource
    )


def length(dataset: Any) -> int | None:
    """Returns a dataset's length, or None if that is unknown or infinite, or if `dataset` is a function."""
    cardinality = int(dataset.cardinality()) if isinstance(dataset, tf.data.Dataset) else -1
    return cardinality if cardinality >= 0 else None


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the dataset with autotuning off, since ending an iterator can wait many seconds for the tuner."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def is_tuned(dataset: tf.data.Dataset) -> bool:
    return dataset.options().autotune.enabled is not False


def undistributed(data: Any) -> Any:
    """Returns the dataset or function that a distributed dataset was made from, and any other value unchanged."""
    if not isinstance(data, tf.distribute.DistributedDataset):
        return data
    return data._dataset_fn if hasattr(data, "_dataset_fn") else data._original_dataset


def batch_spec(batches: list[Any], *, any_shape: bool) -> Any:
    """Returns a spec that fits these batches with any number of rows. With `any_shape`, it fixes only ranks."""

    def common(*parts: Any) -> Any:
        if parts[0] is None:
            return tf.data.DatasetSpec.from_value(tf.data.Dataset.from_tensors(None)).element_spec
        first, *others = map(tf.type_spec_from_value, parts)
        spec = first.most_specific_common_supertype(others)
        if spec is None:
            raise ValueError(f"The first two batches do not have the same types: {first} and {others[0]}.")
        if any_shape or not spec.shape.rank:
            return spec._with_tensor_ranks_only()
        return spec._unbatch()._batch(None)

    return tf.nest.map_structure(common, *batches)


def stages(dataset: tf.data.Dataset) -> Iterator[Any]:
    """Yields every transformation and source of a pipeline, the last one first."""
    yield dataset
    for source in dataset._inputs():
        yield from stages(source)


def stage_name(stage: Any) -> str:
    """Returns the short name of a stage's class, such as "Shuffle" or "TensorSlice"."""
    return type(stage).__name__.strip("_").removesuffix("Dataset")


def stage_size(stage: Any) -> int | None:
    """Returns the size of a source or of a shuffle's buffer, on which a saved position depends, or else None."""
    if stage_name(stage) == "Shuffle":
        return int(stage._buffer_size)
    return None if stage._inputs() else int(stage.cardinality())


def is_op_determinism_enabled() -> bool:
    """Returns whether op determinism is on, for which TensorFlow has a public setter but no getter.

    If it is on, a parallel stage with state takes one element at a time.
    """
    return config.is_op_determinism_enabled()


def is_unordered(stage: Any) -> bool:
    """Returns whether a parallel stage was given `deterministic=False`."""
    return getattr(stage, "_deterministic", None) == "false"


def is_unseeded(stage: Any) -> bool:
    """Returns whether a random stage draws a new seed in every process, which TensorFlow marks as seed (0, 0)."""
    return hasattr(stage, "_seed2") and int(stage._seed) == int(stage._seed2) == 0


def is_endless(dataset: tf.data.Dataset) -> bool:
    cardinality = dataset.cardinality()
    if cardinality != tf.data.UNKNOWN_CARDINALITY:
        return bool(cardinality == tf.data.INFINITE_CARDINALITY)
    # These stages hide the length of their input, but cannot end it.
    passes_on = stage_name(dataset) not in ("Take", "TakeWhile") and len(dataset._inputs()) == 1
    return passes_on and is_endless(dataset._inputs()[0])


def stages_with_file_lists(dataset: tf.data.Dataset) -> Iterator[Any]:
    """Yields every stage, including the pipeline of file names inside a reader such as `TextLineDataset`."""
    for stage in stages(dataset):
        yield stage
        names = getattr(stage, "_filenames", None)
        if not stage._inputs() and isinstance(names, tf.data.Dataset):
            yield from stages_with_file_lists(names)


def reads_files(stage: Any, ops: list[str]) -> bool:
    return hasattr(stage, "_filenames") or any(_READER.match(op) for op in ops)


def source_tensors(stage: Any) -> list[tf.Tensor]:
    """Returns the arrays or file names that a source holds."""
    return list(filter(tf.is_tensor, [*getattr(stage, "_tensors", ()), getattr(stage, "_filenames", None)]))


def source_values(stage: Any) -> list[Any]:
    """Returns the tensors that a source holds, with ragged and sparse ones decoded and nested datasets left out."""
    tensors = source_tensors(stage)
    if all(each.dtype != tf.variant for each in tensors):
        return tensors
    values = []
    rest = iter(tensors)
    for spec in tf.nest.flatten(stage.element_spec):
        own = list(itertools.islice(rest, len(spec._flat_tensor_specs)))
        if isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
            whole = spec._batch(None) if stage_name(stage) == "TensorSlice" else spec
            values.append(whole._from_compatible_tensor_list(own))
    return [each for each in values if each.dtype != tf.variant]


def stage_kind(stage: Any) -> str:
    """Returns a stage's name without its version or parallelism, so that a parallel map is a "Map"."""
    return re.sub(r"^(Legacy)?Parallel|(Dataset)?V\d$", "", stage_name(stage))


def shapes_batches(stage: Any) -> bool:
    """Returns whether a stage affects what the batches hold, and not only how fast they come."""
    return stage_kind(stage) not in _PASSING_ON


def input_of(stage: Any) -> Any:
    """Returns the only input of a stage, or None if the stage has none or several."""
    inputs = stage._inputs()
    return inputs[0] if len(inputs) == 1 else None


def stage_arguments(stage: Any) -> dict[str, Any]:
    """Returns the arguments of a stage that decide which batches come, keyed by name."""
    names = (*_ARGUMENTS, "buffer_size") if stage_kind(stage) == "Shuffle" else _ARGUMENTS
    return {name: vars(stage)[f"_{name}"] for name in names if f"_{name}" in vars(stage)}


def stage_seed(stage: Any) -> int | None:
    """Returns a random stage's seed, whether given or drawn from the global seed, or None if there is none."""
    return None if not hasattr(stage, "_seed2") or is_unseeded(stage) else int(stage._seed2)


def keeps_its_order(stage: Any) -> bool:
    """Returns whether a stage is a shuffle with `reshuffle_each_iteration=False`."""
    return getattr(stage, "_reshuffle_each_iteration", True) is False


def functions_of(stage: Any) -> list[Any]:
    """Returns the concrete functions of a stage such as `map`."""
    return [wrapper.function for wrapper in stage._functions()]


def python_functions_of(stage: Any) -> list[Any]:
    """Returns the Python functions that were given to a stage such as `map`."""
    return [wrapper._func for wrapper in stage._functions()]


def strings_in_functions(stage: Any) -> tuple[list[str], list[tf.Tensor]]:
    """Returns the ops in a stage's functions, and the string constants that those functions use."""
    ops, constants = [], []
    for function in functions_of(stage):
        graph = function.graph.as_graph_def()
        # The library's order follows its functions' names, which differ between processes.
        bodies = sorted((f.node_def for f in graph.library.function), key=lambda body: [n.op for n in body])
        nodes = [node for body in (graph.node, *bodies) for node in body]
        ops += [node.op for node in nodes]
        values = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
        constants += [tf.constant(tf.make_ndarray(each)) for each in values if each.string_val]
        constants += [captured for captured in function.captured_inputs if captured.dtype == tf.string]
    return ops, constants


def first_pass(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a copy of a pipeline that yields the order of the pipeline's first pass.

    A shuffle counts its passes and seeds each from the count, so the copy gets a count of its own. Raises an
    `OpError` or a `ValueError` if the pipeline cannot be copied.
    """
    if not any(hasattr(stage, "_seed2") for stage in stages_with_file_lists(dataset)):
        return dataset
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    serialized = dataset._as_serialized_graph(external_state_policy=policy)
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    for node in graph.node:
        if node.op in ("ShuffleDatasetV3", "RandomDatasetV2"):
            node.input[-1] = "new_seed_generator"
    graph.node.add(name="new_seed_generator", op="DummySeedGenerator")
    with tf.device(tf.data.experimental.to_variant(dataset).device):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, dataset.element_spec)
