"""Finds the channels that a model's current weights make unnecessary, and cuts them from configs and weights."""

import collections
from typing import Any

import numpy as np

from stationkeep.optimization.channels.graph import FIXED, ChannelGraph, Role, Slices, values_of


class Removal:
    """The channels to remove from a model: those that no kernel gets any information from.

    That is so where the channel is always zero, where the kernel's weights for it are zero, and where it is a
    constant that the kernel's bias can take over.
    """

    def __init__(self, graph: ChannelGraph) -> None:
        self._graph = graph
        self._slices: dict[int, list[Slices]] = collections.defaultdict(list)
        for slices in graph.slices:
            self._slices[id(slices.layer)].append(slices)
        roots = graph.roots()
        is_needed = np.arange(len(roots)) == FIXED
        for slices in graph.slices:
            if slices.role is Role.READS:
                is_spare = (slices.constants == 0) | ~_rows(slices).any(axis=1)
                if self._can_fold(slices):
                    is_spare |= ~np.isnan(slices.constants)
                is_needed[roots[slices.numbers[~is_spare]]] = True
        for tensor in graph.tensors:  # Keras has no layer of width 0.
            if not is_needed[roots[tensor.numbers]].any():
                is_needed[roots[tensor.numbers[0]]] = True
        self._stays = is_needed[roots]

    def count(self, numbers: np.ndarray) -> int:
        return int(np.count_nonzero(self._stays[numbers]))

    def zeros_that_stay(self) -> int:
        """Returns the number of channels that have to stay although their kernel is all zeros."""
        made = {id(slices.variable): slices for slices in self._graph.slices if slices.role is Role.MAKES}
        return sum(self.count(slices.numbers[~_rows(slices).any(axis=1)]) for slices in made.values())

    def shape_of_input(self, tensor: Any) -> tuple[int | None, ...]:
        shape = list(tensor.shape)
        channels = self._graph.inputs.get(id(tensor))
        if channels is not None and shape[channels.axis] is not None:
            shape[channels.axis] = self.count(channels.numbers)
        return tuple(shape)

    def settings(self, layer: Any) -> dict[str, Any]:
        """Returns the entries of the layer's config that the removal changes."""
        settings = self._graph.settings[id(layer)](self.count) if id(layer) in self._graph.settings else {}
        return settings if self._folded(layer) is None else {**settings, "use_bias": True}

    def weights(self, layer: Any) -> list[np.ndarray]:
        """Returns the layer's weights without the removed channels, in the order of `get_weights`."""
        arrays = dict(zip(map(id, layer.weights), layer.get_weights(), strict=True))
        # A shared layer has slices for each of its calls, but each axis must be cut only once.
        by_axis = {(id(each.variable), each.axis): each for each in self._slices[id(layer)]}
        for slices in by_axis.values():
            key = id(slices.variable)
            arrays[key] = arrays[key].compress(self._stays[slices.numbers], slices.axis)
        if (folded := self._folded(layer)) is not None:
            bias = arrays.get(id(layer.bias), 0)
            arrays[id(layer.bias)] = (bias + folded).astype(arrays[id(layer.kernel)].dtype)
        return list(arrays.values())

    def _can_fold(self, slices: Slices) -> bool:
        """Returns whether constant inputs can be folded into the layer's bias.

        They cannot if the layer is called twice, since it then has one bias for two sets of constants.
        """
        if not slices.can_fold:
            return False
        return sum(each.role is Role.READS for each in self._slices[id(slices.layer)]) == 1

    def _folded(self, layer: Any) -> np.ndarray | None:
        """Returns what the removed channels added to each of the layer's remaining outputs, or None if nothing."""
        by_role = {slices.role: slices for slices in self._slices[id(layer)]}
        reads = by_role.get(Role.READS)
        if reads is None or not self._can_fold(reads):
            return None
        constants = np.where(self._stays[reads.numbers], 0, np.nan_to_num(reads.constants))
        if not constants.any():
            return None
        kernel = values_of(layer, reads.variable).astype(np.float64)
        added = constants @ kernel.reshape(-1, *kernel.shape[-2:]).sum(axis=0)
        return added[self._stays[by_role[Role.MAKES].numbers]] if added.any() else None


def _rows(slices: Slices) -> np.ndarray:
    return slices.by_channel(values_of(slices.layer, slices.variable))
