"""Groups of channels that are pruned together, and the masks that set them to zero."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import tensorflow as tf

from stationkeep._compat.variables import plain
from stationkeep.optimization.channels.graph import FIXED, ChannelGraph, Role, Slices
from stationkeep.optimization.masks import Mask, Pattern, as_array, highest


@dataclasses.dataclass(frozen=True)
class Group:
    """Channels that the same kernels make: those of one layer, or of all the layers that sums and products join."""

    kernels: frozenset[int]
    channels: np.ndarray


class ChannelGroups:
    """The groups of channels that can be pruned. A variable is identified by the id of its plain variable.

    Args:
        graph: The result of `trace` with `as_if_silenced=True`.
        chosen: The kernels that may be pruned. A group is pruned only if all of its kernels are among them.

    Attributes:
        left_out: The kernels that keep a group from being pruned, though others of it are chosen.
        size: How many channels the groups have.
    """

    def __init__(self, graph: ChannelGraph, chosen: Collection[int]) -> None:
        self._roots = graph.roots()
        self._kernels = [slices for slices in graph.slices if slices.role is Role.MAKES]
        groups = [group for group in self._all_groups() if len(group.channels) > 1]
        self.groups = [group for group in groups if group.kernels.issubset(chosen)]
        in_part = [group.kernels for group in groups if not group.kernels.isdisjoint(chosen)]
        self.left_out = set().union(*in_part).difference(chosen)
        self.size = sum(len(group.channels) for group in self.groups)
        is_prunable = np.zeros(len(self._roots), bool)
        for group in self.groups:
            is_prunable[group.channels] = True
        # For each variable: its axes, each with the channel that silences a slice, or `FIXED` if none does.
        self.silenced: dict[int, list[tuple[int, np.ndarray]]] = collections.defaultdict(list)
        for slices in graph.slices:
            channels = self._roots[slices.numbers]
            # A pruned channel that is still not zero, as after a sigmoid, is masked in the kernels that read it.
            applies = slices.constants != 0 if slices.role is Role.READS else slices.role.silences
            channels = np.where(is_prunable[channels] & applies, channels, FIXED)
            if channels.any():
                self.silenced[_key(slices)].append((slices.axis, channels))
        self._kernels = [slices for slices in self._kernels if _key(slices) in self.silenced]

    def _all_groups(self) -> list[Group]:
        makers = collections.defaultdict(set)
        members = collections.defaultdict(list)
        for slices in self._kernels:
            for channel in self._roots[slices.numbers].tolist():
                makers[channel].add(_key(slices))
        makers.pop(FIXED, None)
        for channel, kernels in makers.items():
            members[frozenset(kernels)].append(channel)
        return [Group(kernels, np.array(channels)) for kernels, channels in members.items()]

    def prune(
        self,
        masks: Iterable[Mask],
        sparsity: float,
        followers: Callable[[tf.Variable], Iterable[tf.Variable]],
        *,
        global_threshold: bool,
    ) -> int:
        """Brings the groups to `sparsity`, and returns how many channels that prunes."""
        by_weight = _by_weight(masks)
        magnitudes = self._magnitudes(by_weight)
        was_kept = self._kept(by_weight)
        is_kept = np.ones(len(self._roots), bool)
        ranked_together = [self.groups] if global_threshold else [[group] for group in self.groups]
        for groups in ranked_together:
            scores = [
                Pattern().scores(magnitudes[each.channels], was_kept[each.channels], ()) for each in groups
            ]
            for group, kept in zip(groups, highest(scores, sparsity), strict=True):
                is_kept[group.channels] = kept
        for key, axes in self.silenced.items():
            kept = np.array(True)
            for axis, channels in axes:
                kept = kept & is_kept[channels].reshape(-1, *[1] * (-axis - 1))
            by_weight[key].set(kept, followers(by_weight[key].weight))
        return int(np.count_nonzero(~is_kept))

    def count_pruned(self, masks: Iterable[Mask]) -> int:
        is_kept = self._kept(_by_weight(masks))
        return sum(int(np.count_nonzero(~is_kept[group.channels])) for group in self.groups)

    def _magnitudes(self, masks: Mapping[int, Mask]) -> np.ndarray:
        """Returns, for each channel, the root mean square of all the kernel weights that produce it."""
        squares, counts = np.zeros((2, len(self._roots)))
        for slices in self._kernels:
            rows = slices.by_channel(as_array(masks[_key(slices)].weight)).astype(np.float64)
            np.add.at(squares, self._roots[slices.numbers], np.square(rows).sum(axis=1))
            np.add.at(counts, self._roots[slices.numbers], rows.shape[1])
        return np.sqrt(squares / np.maximum(counts, 1))

    def _kept(self, masks: Mapping[int, Mask]) -> np.ndarray:
        """Returns whether each channel is kept. It reads the masks, since a resume or a rollback restores them."""
        is_kept = np.zeros(len(self._roots), bool)
        for slices in self._kernels:
            rows = slices.by_channel(as_array(masks[_key(slices)].variable))
            np.logical_or.at(is_kept, self._roots[slices.numbers], rows.any(axis=1))
        return is_kept


def _by_weight(masks: Iterable[Mask]) -> dict[int, Mask]:
    return {id(mask.weight): mask for mask in masks}


def _key(slices: Slices) -> int:
    return id(plain(slices.variable))
