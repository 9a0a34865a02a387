"""Lines up labels, predictions and weights for a model with one output or several."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf


def unpack(batch: Any) -> tuple[Any, Any, Any]:
    """Splits a batch into `x`, `y` and the sample weights. A part that the batch lacks is None."""
    if not isinstance(batch, tuple):
        return batch, None, None
    if not 1 <= len(batch) <= 3:
        raise ValueError(
            f"A batch must be `x`, `(x, y)` or `(x, y, weight)`. Received a tuple of {len(batch)}. For another "
            "form, override `compute_loss`."
        )
    x, y, weight = (*batch, None, None)[:3]
    return x, y, weight


def names_of(model: Any, prediction: Any) -> list[str]:
    """Returns the names of the outputs: a dict's keys, the model's `output_names`, or else "output_1" and so on."""
    if isinstance(prediction, Mapping):
        return list(prediction)
    count = len(prediction) if isinstance(prediction, list | tuple) else 1
    names = list(getattr(model, "output_names", None) or ())
    return names if len(set(names)) == len(names) == count else [f"output_{i + 1}" for i in range(count)]


def by_name(what: str, values: Any, names: list[str]) -> dict[str, Any]:
    """Returns a value for each output name, from a dict, a list in the outputs' order, or one value for all."""
    if isinstance(values, Mapping):
        return {name: values[name] for name in names if name in values}
    if not isinstance(values, list | tuple):
        return dict.fromkeys(names, values)
    if len(values) != len(names):
        raise ValueError(f"The model has the outputs {names}, but there are {len(values)} {what}.")
    return dict(zip(names, values, strict=True))


def lined_up(
    model: Any, wanted: Any, what: str, y: Any, prediction: Any, weight: Any
) -> dict[str, tuple[Any, Any, Any, Any]]:
    """Returns (item, labels, prediction, weights) for each output that has an item in `wanted`, by name."""
    names = names_of(model, prediction)
    if isinstance(wanted, Mapping) and (unknown := [name for name in wanted if name not in names]):
        raise ValueError(f"There are {what} for {unknown}, but the model's outputs are {names}.")
    chosen = {name: item for name, item in by_name(what, wanted, names).items() if item is not None}
    labels = by_name("labels", y, names)
    weights = by_name("sample weights", weight, names)
    predictions = by_name("predictions", prediction, names)
    if missing := [name for name in chosen if labels.get(name) is None]:
        raise ValueError(f"The batch has no labels for the outputs {missing}, which have {what}.")
    return {name: (item, labels[name], predictions[name], weights.get(name)) for name, item in chosen.items()}


def with_rank(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    return tensor[(..., *[tf.newaxis] * (rank - tensor.shape.rank))]


def product(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Multiplies two tensors in float32, with their leading axes aligned."""
    rank = max(first.shape.rank, second.shape.rank)
    return with_rank(tf.cast(first, tf.float32), rank) * with_rank(tf.cast(second, tf.float32), rank)


def is_single(prediction: Any) -> bool:
    return not tf.nest.is_nested(prediction)
