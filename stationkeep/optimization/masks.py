"""Sparsity masks on plain variables: which weights to keep, and holding the others at zero."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.mesh.values import to_host
from stationkeep._compat.variables import copies, strategy_of
from stationkeep.optimization.products import hold_at_zero
from stationkeep.optimization.variables import distinct, scope_of

# Weights that are already pruned score below every magnitude, and weights that have to stay score above.
_PRUNED = -1.0
_PROTECTED = np.inf


@dataclasses.dataclass(frozen=True)
class Pattern:
    """The unit of pruning: single weights, a `block` of weights, whole channels, or all but `keep` of a `group`."""

    channels: bool = False
    # Whether pruning a channel also prunes the channels and variables that the model's graph ties to it.
    structured: bool = False
    keep: int = 0
    group: int = 0
    block: int = 0

    @classmethod
    def parse(cls, text: Any) -> "Pattern":
        if text is None or text in ("channels", "structured"):
            return cls(channels=text is not None, structured=text == "structured")
        if isinstance(text, str) and re.fullmatch(r"1x[1-9]\d*", text):
            return cls(block=int(text[2:]))
        found = re.fullmatch(r"(\d+):(\d+)", text) if isinstance(text, str) else None
        if not (found and 0 < int(found[1]) < int(found[2])):
            raise ValueError(
                '`pattern` must be None, "structured", "channels", "1xN" such as "1x4", or "N:M" with 0 < N < M, '
                f'such as "2:4". Received: {text!r}'
            )
        return cls(keep=int(found[1]), group=int(found[2]))

    def obstacle(self, shape: Sequence[int], channel_axes: Sequence[int]) -> str | None:
        """Returns the reason why a variable of this shape cannot be pruned with the pattern, or None."""
        run = self.group or self.block
        if (self.channels or run) and len(shape) < 2:
            return "has fewer than two axes"
        if self.channels and math.prod(shape[axis] for axis in channel_axes) < 2:
            return "has only one channel"
        if run and shape[-2] % run:
            return f"has {shape[-2]} weights along axis -2, which is not a multiple of {run}"
        return None

    def scores(self, weight: np.ndarray, mask: np.ndarray, channel_axes: Sequence[int]) -> np.ndarray:
        """Returns one score for each weight, block or channel, in a shape that `spread` accepts."""
        magnitude = np.abs(weight.astype(np.float64 if weight.itemsize > 4 else np.float32, copy=False))
        within: tuple[int, ...] | None = None
        if self.channels:
            within = tuple(set(range(weight.ndim)) - {axis % weight.ndim for axis in channel_axes})
        elif self.block:
            magnitude = magnitude.reshape(-1, self.block, weight.shape[-1])
            mask = mask.reshape(-1, self.block, weight.shape[-1])
            within = (1,)
        if within is not None:
            # A mean, not a sum, so that layers of different widths compare under one threshold.
            magnitude = np.sqrt(np.mean(np.square(magnitude, dtype=np.float64), within, keepdims=True))
            mask = np.asarray(mask.any(within, keepdims=True))
        scores = np.asarray(magnitude, order="C")
        # A NaN ranks high, so that pruning hides no divergence from the guards.
        np.fmin(scores, np.finfo(scores.dtype).max, out=scores)
        scores *= mask  # `np.where` is several times slower on a mask that looks random.
        scores -= ~mask
        if self.group:
            groups = scores.reshape(-1, self.group, weight.shape[-1])
            best = np.argsort(-groups, axis=1, kind="stable")[:, : self.keep]
            np.put_along_axis(groups, best, _PROTECTED, axis=1)
        else:
            scores.flat[scores.argmax()] = _PROTECTED
        return scores

    def spread(self, kept: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Expands `kept`, which has one value for each score, to a shape that broadcasts to the weight's."""
        return kept.repeat(self.block, axis=1).reshape(shape) if self.block else kept


def ramp(sparsity: float, step: int, begin_step: int, end_step: int) -> float:
    """Returns the sparsity at `step` on Zhu and Gupta's cubic schedule.

    The schedule rises from 0 at `begin_step` to `sparsity` at `end_step`.
    """
    if step >= end_step:
        return sparsity
    if step <= begin_step:
        return 0.0
    progress = (step - begin_step) / (end_step - begin_step)
    return sparsity * (1 - (1 - progress) ** 3)


def highest(scores: Sequence[np.ndarray], sparsity: float) -> list[np.ndarray]:
    """Marks the round(n (1 - sparsity)) highest of all n scores, and no fewer than are protected.

    Of equal scores, the first are kept.
    """
    flat = np.concatenate([part.ravel() for part in scores]) if len(scores) > 1 else scores[0].ravel()
    count = max(round(flat.size * (1 - sparsity)), int(np.count_nonzero(flat == _PROTECTED)))
    left = flat.compress(flat != _PRUNED)  # Selection is slow among many equal scores.
    threshold = _PRUNED
    rank = left.size - count
    if rank >= 0:
        left.partition(rank)
        threshold = left[rank]
    kept = flat > threshold
    kept[np.flatnonzero(flat == threshold)[: count - np.count_nonzero(kept)]] = True
    pieces = np.split(kept, np.cumsum([part.size for part in scores])[:-1])
    return [piece.reshape(part.shape) for piece, part in zip(pieces, scores, strict=True)]


class Mask:
    """A boolean variable beside a plain weight, on the same devices, which is True where the weight is kept.

    Args:
        widened: Whether `set` also stores the mask in the weight's dtype, which saves a cast in each step.
    """

    def __init__(self, weight: tf.Variable, channel_axes: Sequence[int], *, widened: bool) -> None:
        self.weight = weight
        self.channel_axes = channel_axes
        name = f"{weight.name.partition(':')[0]}/mask"
        with scope_of(weight), strategy_of(weight).extended.colocate_vars_with(weight):
            self.variable = tf.Variable(tf.ones(weight.shape, tf.bool), trainable=False, name=name)
            self._factor = self.variable
            if widened:
                self._factor = tf.Variable(tf.ones(weight.shape, weight.dtype), trainable=False, name=name)

    def scores(self, pattern: Pattern) -> np.ndarray:
        return pattern.scores(as_array(self.weight), as_array(self.variable), self.channel_axes)

    def count_pruned(self) -> int:
        return int(np.count_nonzero(~as_array(self.variable)))

    def set(self, kept: np.ndarray, followers: Iterable[tf.Variable]) -> int:
        """Sets the mask to `kept`, and returns the number of pruned weights. Call it outside `tf.function`.

        The pruned positions are zeroed in the weight and in its `followers`.
        """
        kept = np.broadcast_to(kept, tuple(self.weight.shape))
        mask = tf.constant(kept)
        factor = tf.cast(mask, self.weight.dtype)
        for variable in distinct([self.variable, self._factor]):
            for part in copies(variable):
                part.assign(mask if part.dtype == tf.bool else factor, read_value=False)
        pruned = kept.size - int(np.count_nonzero(kept))
        if pruned:
            for variable in (self.weight, *followers):
                for part in copies(variable):
                    hold_at_zero(part, factor)
        return pruned

    def apply(self, followers: Iterable[tf.Variable] = ()) -> None:
        """Zeroes the pruned positions in the weight and its `followers`. Call it in cross-replica context."""
        for variable in (self.weight, *followers):
            strategy_of(variable).extended.update(variable, hold_at_zero, (self._factor,), group=False)


def prune(
    masks: Sequence[Mask],
    pattern: Pattern,
    sparsity: float,
    followers: Callable[[tf.Variable], Iterable[tf.Variable]],
) -> int:
    """Brings `masks` to `sparsity` under one threshold, and returns how many weights they prune.

    Pruned weights rank lowest, so they stay pruned unless the sparsity falls, and a second call changes nothing.
    """
    kept = highest([mask.scores(pattern) for mask in masks], sparsity)
    return sum(
        mask.set(pattern.spread(part, mask.weight.shape), followers(mask.weight))
        for mask, part in zip(masks, kept, strict=True)
    )


def as_array(variable: tf.Variable) -> np.ndarray:
    return np.asarray(to_host(copies(variable)[0].read_value()))  # `numpy()` would copy.
