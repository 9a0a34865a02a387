"""Which channels a model's present weights let it do without, and its layers' configs and weights without them."""

import collections
from typing import Any

import numpy as np

from stationkeep.optimization.channels.graph import FIXED, ChannelGraph, Role, Slices, values_of


class Removal:
    """A channel can go if no kernel learns anything from it.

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
        """How many channels have a kernel of zeros, and have to stay all the same."""
        made = {id(slices.variable): slices for slices in self._graph.slices if slices.role is Role.MAKES}
        return sum(self.count(slices.numbers[~_rows(slices).any(axis=1)]) for slices in made.values())

    def shape_of_input(self, tensor: Any) -> tuple[int | None, ...]:
        shape, channels = list(tensor.shape), self._graph.inputs.get(id(tensor))
        if channels is not None and shape[channels.axis] is not None:
            shape[channels.axis] = self.count(channels.numbers)
        return tuple(shape)

    def settings(self, layer: Any) -> dict[str, Any]:
        """The entries of its config that change."""
        settings = self._graph.settings[id(layer)](self.count) if id(layer) in self._graph.settings else {}
        return settings if self._folded(layer) is None else {**settings, "use_bias": True}

    def weights(self, layer: Any) -> list[np.ndarray]:
        """As `get_weights` would give them."""
        arrays = dict(zip(map(id, layer.weights), layer.get_weights(), strict=True))
        for slices in {(id(each.variable), each.axis): each for each in self._slices[id(layer)]}.values():
            key = id(slices.variable)
            arrays[key] = arrays[key].compress(self._stays[slices.numbers], slices.axis)
        if (folded := self._folded(layer)) is not None:
            bias = arrays.get(id(layer.bias), 0)
            arrays[id(layer.bias)] = (bias + folded).astype(arrays[id(layer.kernel)].dtype)
        return list(arrays.values())

    def _can_fold(self, slices: Slices) -> bool:
        """A layer that is called twice has one bias for two sets of constants."""
        return (
            slices.can_fold and sum(each.role is Role.READS for each in self._slices[id(slices.layer)]) == 1
        )

    def _folded(self, layer: Any) -> np.ndarray | None:
        """What the removed channels added to each of the layer's remaining outputs, if anything."""
        by_role = {slices.role: slices for slices in self._slices[id(layer)]}
        if (reads := by_role.get(Role.READS)) is None or not self._can_fold(reads):
            return None
        constants = np.where(self._stays[reads.numbers], 0, np.nan_to_num(reads.constants))
        if not constants.any():
            return None
        kernel = values_of(layer, reads.variable).astype(np.float64)
        added = constants @ kernel.reshape(-1, *kernel.shape[-2:]).sum(axis=0)
        return added[self._stays[by_role[Role.MAKES].numbers]] if added.any() else None


def _rows(slices: Slices) -> np.ndarray:
    return slices.by_channel(values_of(slices.layer, slices.variable))
