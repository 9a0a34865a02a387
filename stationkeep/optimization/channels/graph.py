"""A model's channels, and the parts of its variables that belong to each.

Every channel that a kernel makes gets a number, which follows it through the layers. Channels that can only be
removed together, such as the terms of a sum, are joined. A channel that has to stay is joined to `FIXED`.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import numpy as np

FIXED = 0
# Takes the numbers of some channels, and returns how many of them stay.
Count = Callable[[np.ndarray], int]


@dataclasses.dataclass(frozen=True, eq=False)
class Channels:
    """The channels of one tensor."""

    # Counted from the end, so that it survives broadcasting.
    axis: int
    numbers: np.ndarray
    # The value that each has at inference, at every position and for every input; NaN if it has none.
    constants: np.ndarray


class Role(enum.Enum):
    """What a variable does for the channels along one of its axes."""

    MAKES = enum.auto()  # A kernel's outputs.
    SCALES = enum.auto()  # A depthwise kernel.
    SHIFTS = enum.auto()  # A bias, and BatchNorm's gamma and beta.
    FOLLOWS = enum.auto()  # Has an entry for each channel, which need not be zero for the channel to be zero.
    READS = enum.auto()  # A kernel's inputs.

    @property
    def silences(self) -> bool:
        return self in (Role.MAKES, Role.SCALES, Role.SHIFTS)


@dataclasses.dataclass(frozen=True, eq=False)
class Slices:
    """A variable that has one slice along `axis` for each of the channels `numbers`."""

    layer: Any
    variable: Any
    axis: int
    numbers: np.ndarray
    role: Role
    # For `Role.READS`: the constants that the kernel receives, and whether they can be folded into its bias.
    constants: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    can_fold: bool = False

    def by_channel(self, array: np.ndarray) -> np.ndarray:
        """Rearranges an array of the variable's shape so that it has one row for each slice."""
        return np.moveaxis(array, self.axis, 0).reshape(len(self.numbers), -1)


class ChannelGraph:
    """The channels that tracing has found in a model, and the ties between them.

    Attributes:
        tensors: The channels of every tensor that has any.
        slices: One entry for each call, so a shared layer's appear several times.
        settings: By a layer's id, the entries of its config that depend on how many channels stay.
        inputs: The channels that a nested model takes, by the id of its input tensor.
        obstacles: Channels that have to stay because no rule covers what a layer does with them, with that layer.
        unknown: The layers that keep channels for that reason alone.
    """

    def __init__(self, *, as_if_silenced: bool) -> None:
        self._as_if_silenced = as_if_silenced
        self._parents = [FIXED]
        self.tensors: list[Channels] = []
        self.slices: list[Slices] = []
        self.settings: dict[int, Callable[[Count], dict[str, Any]]] = {}
        self.inputs: dict[int, Channels] = {}
        self.obstacles: list[tuple[Any, Channels]] = []
        self.unknown: list[Any] = []

    def new_channels(self, count: int) -> np.ndarray:
        numbers = np.arange(len(self._parents), len(self._parents) + count)
        self._parents += numbers.tolist()
        return numbers

    def join(self, numbers: np.ndarray, others: np.ndarray | int) -> None:
        left, right = np.broadcast_arrays(numbers, others)
        for pair in set(zip(left.tolist(), right.tolist(), strict=True)):
            low, high = sorted(map(self._root, pair))
            self._parents[high] = low

    def fix(self, channels: Channels | None) -> None:
        if channels is not None:
            self.join(channels.numbers, FIXED)

    def add(self, slices: Slices) -> np.ndarray:
        """Records `slices`, and returns the variable's values with one row for each channel."""
        self.slices.append(slices)
        if self._as_if_silenced:
            return np.full((len(slices.numbers), 1), 0 if slices.role.silences else np.nan)
        return slices.by_channel(values_of(slices.layer, slices.variable))

    def roots(self) -> np.ndarray:
        """Returns, for each channel, the lowest number among the channels that are joined to it."""
        return np.array([self._root(number) for number in range(len(self._parents))])

    def _root(self, number: int) -> int:
        while (parent := self._parents[number]) != number:
            self._parents[number] = self._parents[parent]
            number = parent
        return number


def values_of(layer: Any, variable: Any) -> np.ndarray:
    return layer.get_weights()[[id(weight) for weight in layer.weights].index(id(variable))]
