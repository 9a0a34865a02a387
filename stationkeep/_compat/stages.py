"""Copies of a pipeline's stages over other inputs, and the count of passes that orders a shuffle."""

import copy
import functools
import inspect
import re
from typing import Any

import tensorflow as tf

from stationkeep._compat import data
from stationkeep._compat.iterator_state import with_number

_OPS = {
    **{
        name: f"{name}Dataset" for name in ("Map", "FlatMap", "Interleave", "Filter", "TakeWhile", "Prefetch")
    },
    **{
        name: f"{name}Dataset"
        for name in ("Repeat", "Take", "Skip", "Shard", "Zip", "Concatenate", "Unbatch")
    },
    **{name: f"{name}Dataset" for name in ("ParallelBatch", "AssertCardinality", "IgnoreErrors")},
    **{name: f"{name}DatasetV2" for name in ("Batch", "PaddedBatch", "ParallelMap", "Cache", "Random")},
    "Shuffle": "ShuffleDatasetV3",
    "ParallelInterleave": "ParallelInterleaveDatasetV4",
    "DirectedInterleave": "DirectedInterleaveDataset",
}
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
    """Returns it and all that it reads, the last one first, each once."""
    stage = unwrapped(stage)
    return list(
        {id(each): each for each in (stage, *(s for own in inputs_of(stage) for s in below(own)))}.values()
    )


def can_copy(stage: Any) -> bool:
    return data.stage_name(stage) in (*_OPS, "Options", "Restructured")


def copied(stage: Any, inputs: list[Any], seed: tuple[int, int] | None = None) -> Any:
    """Returns the same stage over `inputs`. Its function is not traced again, and a shuffle counts its own passes."""
    if data.stage_name(stage) == "Options":
        return inputs[0].with_options(stage.options())
    twin = copy.copy(stage)
    if data.stage_name(stage) == "Restructured":  # It only declares other shapes.
        vars(twin).update(
            _input_dataset=inputs[0], _variant_tensor_attr=tf.data.experimental.to_variant(inputs[0])
        )
        return twin
    op = getattr(tf.raw_ops, _OPS[data.stage_name(stage)])
    if seed is not None:
        twin._seed, twin._seed2 = (tf.constant(each, tf.int64) for each in seed)
    variants, own = (
        [tf.data.experimental.to_variant(each) for each in inputs],
        {**_special_arguments(stage), **stage._flat_structure},
    )
    vars(twin).update({"_input_dataset": inputs[0]} if len(inputs) == 1 else {})
    arguments = {}
    for name in inspect.signature(op).parameters.keys() - {"name", "metadata"}:
        if name in own or hasattr(twin, attribute := _ATTRIBUTES.get(name, f"_{name}")):
            arguments[name] = own[name] if name in own else getattr(twin, attribute)
    for name in inspect.signature(op).parameters:
        if name in _INPUTS:
            arguments[name] = variants if name.endswith("s") else variants.pop(0)
    with tf.device(tf.data.experimental.to_variant(stage).device):
        if data.stage_name(stage) == "Shuffle":  # Its input may have lost its maps.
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
    """Returns whether each pass over it has another order, which follows from how many passes came before."""
    return is_random(stage) and bool(
        getattr(stage, "_reshuffle_each_iteration", getattr(stage, "_rerandomize", 0))
    )


def holds_datasets(stage: Any) -> bool:
    """Returns whether its functions or its rows hold datasets, whose stages are out of sight."""
    captured = (tensor for function in data.functions_of(stage) for tensor in function.captured_inputs)
    has_nested = any(isinstance(leaf, tf.data.DatasetSpec) for leaf in tf.nest.flatten(stage.element_spec))
    return (has_nested and not stage._inputs()) or any(tensor.dtype == tf.variant for tensor in captured)


def probe(stage: Any) -> tf.data.Iterator:
    """Returns an iterator that is never read, for `passes_seen_by`. Making it counts as a pass."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = options.experimental_warm_start = False
    return iter(stage.with_options(options))


def passes_seen_by(iterator: tf.data.Iterator) -> int:
    """Returns how many passes a probe's stage has begun. It takes 20 µs for each slot that a buffer declares."""
    return _passes_in(data.read_state(iterator))


def passes_in(position: tf.Tensor) -> int:
    """As `passes_seen_by`, from a probe's saved position."""
    return _passes_in(tf.io.parse_tensor(position, tf.variant))


def _passes_in(state: tf.Tensor) -> int:
    text = next(part for part in tf.as_string(state).numpy() if _PASSES_KEY in part)
    keys, values = re.findall(rb"@@[^@ ]*?(\w+)(?=@@| )", text), re.findall(rb"values: ([^>]*)>", text)
    return int(values[keys.index(_PASSES_KEY)]) // _DRAWS_PER_PASS


def set_passes(stage: Any, count: int, iterator: tf.data.Iterator | None = None) -> None:
    """Has the stage's next pass take the order of the one that follows `count` others, whatever its buffer's size."""
    is_shuffle = data.stage_name(stage) == "Shuffle"
    unread = _unread_shuffle() if is_shuffle else data.save_position(probe(stage))
    position = with_number(unread, _PASSES_KEY, count * _DRAWS_PER_PASS)
    data.load_position(probe(stage) if iterator is None else iterator, position)


@functools.cache
def _unread_shuffle() -> tf.Tensor:
    """Returns the position of a shuffle that has yet to be read, which fits any other."""
    return data.save_position(probe(tf.data.Dataset.range(1).shuffle(1, seed=1)))
