"""Copies a pipeline's stages onto other inputs, and reads and sets the count of passes that orders a shuffle.

Building a stage again through the public API would trace its function again, and needs arguments that the
stage keeps private. So a copy is made from the stage's attributes and its raw op.
"""

import copy
import functools
import inspect
import re
from typing import Any

import tensorflow as tf

from stationkeep._compat import data
from stationkeep._compat.iterator_state import with_number

# Maps each stage that can be copied to its op in `tf.raw_ops`.
_OPS = {
    "AssertCardinality": "AssertCardinalityDataset",
    "Batch": "BatchDatasetV2",
    "Cache": "CacheDatasetV2",
    "Concatenate": "ConcatenateDataset",
    "DirectedInterleave": "DirectedInterleaveDataset",
    "Filter": "FilterDataset",
    "FlatMap": "FlatMapDataset",
    "IgnoreErrors": "IgnoreErrorsDataset",
    "Interleave": "InterleaveDataset",
    "Map": "MapDataset",
    "PaddedBatch": "PaddedBatchDatasetV2",
    "ParallelBatch": "ParallelBatchDataset",
    "ParallelInterleave": "ParallelInterleaveDatasetV4",
    "ParallelMap": "ParallelMapDatasetV2",
    "Prefetch": "PrefetchDataset",
    "Random": "RandomDatasetV2",
    "Repeat": "RepeatDataset",
    "Shard": "ShardDataset",
    "Shuffle": "ShuffleDatasetV3",
    "Skip": "SkipDataset",
    "Take": "TakeDataset",
    "TakeWhile": "TakeWhileDataset",
    "Unbatch": "UnbatchDataset",
    "Zip": "ZipDataset",
}
# A stage keeps an argument `x` of its op as `_x`, except for these.
_ATTRIBUTES = {"rerandomize_each_iteration": "_rerandomize", "cardinality": "_expected_cardinality"}
_INPUTS = {
    "input_dataset",
    "another_dataset",
    "selector_input_dataset",
    "input_datasets",
    "data_input_datasets",
}
_PASSES_KEY = b"epoch_num_random_samples"
# Each pass takes this many numbers from a stage's generator of seeds.
_DRAWS_PER_PASS = 2


def unwrapped(stage: Any) -> Any:
    """Returns the stage behind a wrapper, such as the `flat_map` over file names that a `TFRecordDataset` is."""
    inner = vars(stage).get("_dataset" if data.stage_name(stage) == "DatasetV1Adapter" else "_impl")
    return unwrapped(inner) if isinstance(inner, tf.data.Dataset) else stage


def inputs_of(stage: Any) -> list[Any]:
    return [unwrapped(each) for each in stage._inputs()]


def below(stage: Any) -> list[Any]:
    """Returns a stage and every stage that feeds it, the last one first, each once."""
    stage = unwrapped(stage)
    found = {id(stage): stage}
    for source in inputs_of(stage):
        found |= {id(each): each for each in below(source)}
    return list(found.values())


def can_copy(stage: Any) -> bool:
    return data.stage_name(stage) in (*_OPS, "Options", "Restructured")


def copied(stage: Any, inputs: list[Any], seed: tuple[int, int] | None = None) -> Any:
    """Returns a copy of a stage that reads `inputs`.

    The stage's function is not traced again, and a copied shuffle counts its own passes.
    """
    if data.stage_name(stage) == "Options":
        return inputs[0].with_options(stage.options())
    twin = copy.copy(stage)
    if data.stage_name(stage) == "Restructured":  # This stage has no op, and only declares other shapes.
        variant = tf.data.experimental.to_variant(inputs[0])
        vars(twin).update(_input_dataset=inputs[0], _variant_tensor_attr=variant)
        return twin
    op = getattr(tf.raw_ops, _OPS[data.stage_name(stage)])
    if seed is not None:
        twin._seed, twin._seed2 = (tf.constant(each, tf.int64) for each in seed)
    variants = [tf.data.experimental.to_variant(each) for each in inputs]
    own = {**_special_arguments(stage), **stage._flat_structure}
    if len(inputs) == 1:
        vars(twin).update(_input_dataset=inputs[0])
    arguments = {}
    for name in inspect.signature(op).parameters.keys() - {"name", "metadata"}:
        attribute = _ATTRIBUTES.get(name, f"_{name}")
        if name in own:
            arguments[name] = own[name]
        elif hasattr(twin, attribute):
            arguments[name] = getattr(twin, attribute)
    for name in inspect.signature(op).parameters:
        if name in _INPUTS:
            arguments[name] = variants if name.endswith("s") else variants.pop(0)
    with tf.device(tf.data.experimental.to_variant(stage).device):
        if data.stage_name(stage) == "Shuffle":  # The new input may lack the maps of the old one.
            arguments |= inputs[0]._flat_structure
        vars(twin).update(_variant_tensor_attr=op(**arguments), _inputs=lambda: inputs)
    return twin


def _special_arguments(stage: Any) -> dict[str, Any]:
    special = {"seed_generator": tf.raw_ops.DummySeedGenerator(), "cache": tf.raw_ops.DummyMemoryCache()}
    for function in data.functions_of(stage):
        special |= {"f": function, "predicate": function, "other_arguments": function.captured_inputs}
    if data.stage_name(stage) == "PaddedBatch":
        special["padded_shapes"] = [tf.cast(each, tf.int64) for each in tf.nest.flatten(stage._padded_shapes)]
        special["padding_values"] = tf.nest.flatten(stage._padding_values)
    return special


def is_random(stage: Any) -> bool:
    return hasattr(stage, "_seed2")


def reshuffles(stage: Any) -> bool:
    """Returns whether each pass over a stage has a new order, which follows from the number of earlier passes."""
    is_asked_to = getattr(stage, "_reshuffle_each_iteration", getattr(stage, "_rerandomize", False))
    return is_random(stage) and bool(is_asked_to)


def holds_datasets(stage: Any) -> bool:
    """Returns whether a stage's functions or elements hold datasets, whose own stages cannot be inspected."""
    captured = (tensor for function in data.functions_of(stage) for tensor in function.captured_inputs)
    has_nested = any(isinstance(leaf, tf.data.DatasetSpec) for leaf in tf.nest.flatten(stage.element_spec))
    return (has_nested and not stage._inputs()) or any(tensor.dtype == tf.variant for tensor in captured)


def probe(stage: Any) -> tf.data.Iterator:
    """Returns an iterator for `passes_seen_by` that is never read. Creating the iterator counts as a pass."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_warm_start = False
    return iter(stage.with_options(options))


def passes_seen_by(iterator: tf.data.Iterator) -> int:
    """Returns how many passes the stage behind a `probe` has begun, in 20 µs per slot of the declared buffers."""
    return _passes_in(data.read_state(iterator))


def passes_in(position: tf.Tensor) -> int:
    """Returns how many passes a stage had begun, given the saved position of its `probe`."""
    return _passes_in(tf.io.parse_tensor(position, tf.variant))


def _passes_in(state: tf.Tensor) -> int:
    text = next(part for part in tf.as_string(state).numpy() if _PASSES_KEY in part)
    keys = re.findall(rb"@@[^@ ]*?(\w+)(?=@@| )", text)
    values = re.findall(rb"values: ([^>]*)>", text)
    return int(values[keys.index(_PASSES_KEY)]) // _DRAWS_PER_PASS


def set_passes(stage: Any, count: int, iterator: tf.data.Iterator | None = None) -> None:
    """Makes a stage's next pass take the order that follows `count` passes, whatever the size of its buffer."""
    is_shuffle = data.stage_name(stage) == "Shuffle"
    unread = _unread_shuffle() if is_shuffle else data.save_position(probe(stage))
    position = with_number(unread, _PASSES_KEY, count * _DRAWS_PER_PASS)
    data.load_position(probe(stage) if iterator is None else iterator, position)


@functools.cache
def _unread_shuffle() -> tf.Tensor:
    """Returns the position of a shuffle that has yet to be read, which can be loaded into any other shuffle."""
    return data.save_position(probe(tf.data.Dataset.range(1).shuffle(1, seed=1)))
