"""The inputs that an export is traced with, calibrated on and checked on."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import layers_in
from stationkeep._compat.model_graphs import graph_of
from stationkeep.optimization.inputs import UNKNOWN_SIZES, declared_inputs, input_batches, random_input

# Reading stops at the batch that brings this many rows. That is enough to calibrate, and `data` may be endless.
MOST_ROWS = 512
_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Samples:
    """Some batches of a model's inputs.

    Attributes:
        specs: A named `TensorSpec` for each input, nested like a batch. Only a stateful model has a fixed batch size.
    """

    batches: list[Any]
    specs: Any

    @property
    def rows(self) -> int:
        return sum(map(rows_in, self.batches))


def rows_in(batch: Any) -> int:
    return int(tf.nest.flatten(batch)[0].shape[0])


def samples_for(model: Any, data: Any) -> Samples:
    """Returns the first batches of `data`, or without data one random batch."""
    declared = declared_inputs(model)
    is_stateful = any(getattr(layer, "stateful", False) for layer in layers_in([model]))
    size = tf.nest.flatten(declared)[0].shape[0] if is_stateful and declared is not None else None
    batches = [_random_batch(model)] if data is None else _first_batches(model, data, size)
    columns = list(zip(*map(tf.nest.flatten, batches), strict=True))
    # A model without a graph of layers knows its inputs less well than the data does.
    is_declared = data is None or graph_of(model) is not None
    shapes = (
        [spec.shape for spec in tf.nest.flatten(declared)] if is_declared else map(_common_shape, columns)
    )
    names = _names_of(declared if is_declared else batches[0])
    specs = [
        tf.TensorSpec([size, *shape[1:]], column[0].dtype, name)
        for shape, column, name in zip(shapes, columns, names, strict=True)
    ]
    return Samples(batches, tf.nest.pack_sequence_as(batches[0], specs))


def _first_batches(model: Any, data: Any, size: int | None) -> list[Any]:
    batches, rows = [], 0
    for batch in input_batches(model, data, size or _BATCH_SIZE):
        if rows_in(batch) and size in (None, rows_in(batch)):
            batches.append(batch)
        rows += max(1, rows_in(batch))
        if rows >= MOST_ROWS:
            break
    if not batches:
        raise ValueError(
            f"`data` has no batch{f' of {size} rows, which a stateful model needs' if size else ''}."
        )
    return batches


def _random_batch(model: Any) -> Any:
    if declared_inputs(model) is None:
        raise ValueError(
            f"This {type(model).__name__} does not declare its inputs. Pass a sample of them as `data`."
        )
    for size in UNKNOWN_SIZES:
        try:
            batch = random_input(model, size)
            model(batch, training=False)
            return batch
        except Exception as error:  # A layer may ask anything of its input, and refuse in any way.
            refusal = error
    raise ValueError(
        "The model refuses a random input, so the export could not be checked. Pass a sample of its inputs as `data`."
    ) from refusal


def _common_shape(tensors: tuple[Any, ...]) -> list[int | None]:
    """Returns the shape of some batches of one input. An axis in which they differ is free."""
    return [
        sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(t.shape for t in tensors), strict=True)
    ]


def _names_of(inputs: Any) -> list[str]:
    """Returns the name of each input in a signature: its key, the name of its layer, or else its position."""
    leaves = tf.nest.flatten(inputs)
    if isinstance(inputs, Mapping) and len(inputs) == len(leaves):
        given = sorted(inputs)
    else:
        given = [leaf.name if isinstance(leaf, tf.TensorSpec) else None for leaf in leaves]
    names = [re.sub(r"\W", "_", str(name or ""), flags=re.ASCII).lstrip("_") for name in given]
    is_usable = len(set(names)) == len(names) and all(name.isidentifier() for name in names)
    return names if is_usable else [f"input_{index}" for index in range(len(names))]
