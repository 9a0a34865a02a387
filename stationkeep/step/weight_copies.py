"""The slots that an optimizer fills with the weights as it is built, such as those of schedule-free Adam."""

import collections
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.mesh.values import to_host
from stationkeep._compat.variables import copies
from stationkeep.optimization.adapters import Adapter
from stationkeep.optimization.variables import distinct

# Slots, each with its weight.
Pairs = list[tuple[tf.Variable, tf.Variable]]


def _value(variable: tf.Variable) -> np.ndarray:
    return np.asarray(to_host(copies(variable)[0].read_value()))


def _size(variable: tf.Variable) -> int:
    return variable.shape.num_elements() or 0


def build_and_find_copies(adapter: Adapter, variables: list[Any]) -> Pairs:
    """Builds an optimizer. Returns the slots that this has filled with their weights."""
    if adapter.is_built:
        adapter.build(variables)
        return []
    weights = sorted(distinct(variables), key=_size)
    # A copy of nothing but zeros would look like any other slot.
    marked = [] if any(_value(weight).any() for weight in weights) else weights[-1:]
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
    copy_weights(found if marked else [])
    return found


def _are_copies(pairs: Pairs) -> bool:
    """The smallest come first, since most kinds of slot differ at the first weight that is not zero."""
    has_content = False
    for slot, weight in sorted(pairs, key=lambda pair: _size(pair[0])):
        own = _value(slot)
        if not np.array_equal(own, _value(weight).astype(own.dtype)):
            return False
        has_content |= bool(own.any())
    return has_content


def copy_weights(pairs: Pairs) -> None:
    for slot, weight in pairs:
        for own, other in zip(copies(slot), copies(weight), strict=True):
            own.assign(tf.cast(other.read_value(), own.dtype))
