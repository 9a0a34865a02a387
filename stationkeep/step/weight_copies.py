"""The slots that an optimizer fills with the weights as it is built, such as those of schedule-free Adam."""

import collections
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.variables import copies
from stationkeep.optimization.adapters import Adapter
from stationkeep.optimization.masks import as_array
from stationkeep.optimization.variables import distinct

# Slots, each with its weight.
Pairs = list[tuple[tf.Variable, tf.Variable]]


def _size(variable: tf.Variable) -> int:
    return variable.shape.num_elements() or 0


def build_and_find_copies(adapter: Adapter, variables: list[Any]) -> Pairs:
    """Builds an optimizer, and returns the (slot, weight) pairs in which the slot is a copy of the weight."""
    if adapter.is_built:
        adapter.build(variables)
        return []
    weights = sorted(distinct(variables), key=_size)
    # If all weights are zero, a copy would look like any other slot. So the largest is set to ones for a moment.
    marked = [] if any(as_array(weight).any() for weight in weights) else weights[-1:]
    for weight in marked:
        weight.assign(tf.ones(weight.shape, weight.dtype))
    try:
        adapter.build(variables)
        kinds: dict[str, Pairs] = collections.defaultdict(list)
        for role, owner, slot in adapter.roles():
            if owner is not None and not role.startswith("average") and slot.shape == owner.shape:
                kinds[role].append((slot, owner))
        found = [pair for pairs in kinds.values() if _are_copies(pairs) for pair in pairs]
    finally:
        for weight in marked:
            weight.assign(tf.zeros(weight.shape, weight.dtype))
    if marked:
        copy_weights(found)
    return found


def _are_copies(pairs: Pairs) -> bool:
    """Returns whether every slot equals its weight, and at least one of them is not all zeros."""
    has_content = False
    # The smallest come first, since most kinds of slot differ at the first weight that is not zero.
    for slot, weight in sorted(pairs, key=lambda pair: _size(pair[0])):
        own = as_array(slot)
        if not np.array_equal(own, as_array(weight).astype(own.dtype)):
            return False
        has_content |= bool(own.any())
    return has_content


def copy_weights(pairs: Pairs) -> None:
    for slot, weight in pairs:
        for own, other in zip(copies(slot), copies(weight), strict=True):
            own.assign(tf.cast(other.read_value(), own.dtype))
