"""What a stream reads: any kind of data, as passes that can be opened again."""

import secrets
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat.keras_fit import global_seed
from stationkeep.data.replay import Replay

# Besides its number, all that decides the batches of a pass. It is JSON, and holds no row.
Origin = dict[str, Any]


def default_seed(*, otherwise: int) -> int:
    return otherwise if (seed := global_seed()) is None else seed % 2**63


class Source:
    """The defaults are those of data that can begin at any batch.

    Attributes:
        dataset: It tells the types and shapes of the batches.
        shuffle: As in `model.fit`.
        seed: With the number of a pass, it decides the order.
    """

    # Whether it is read by index, so that it can be read again and again.
    can_seek = True
    can_rewind = True
    shuffle: bool | str = False

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.seed = default_seed(otherwise=secrets.randbits(31))

    @property
    def generators(self) -> list[Any]:
        """The random generators that its Python code may draw from."""
        return []

    def first_batch(self) -> Any:
        """Returns it, or None if there is none, and leaves the order of the passes as it is."""
        return next(iter(self.open(0, 0, {}, None)), None)

    def length(self) -> int | None:
        """Returns the batches in the present pass, if that is known."""
        return compat.length(self.dataset)

    def origin(self, number: int) -> Origin:
        """Returns that of a pass that begins now."""
        return {}

    def can_reach(self, origin: Origin, start: int) -> bool:
        return True

    def nearest(self, origin: Origin, start: int, *, has_drawn: bool) -> int:
        """Returns the batch to open a pass at, from which reading on leads to `start` exactly.

        Args:
            has_drawn: One of `generators` has been used since the pass began.
        """
        return 0 if has_drawn else start

    def open(self, number: int, start: int, origin: Origin, replay: Replay | None) -> tf.data.Dataset:
        """Returns the pass of that number, from the batch `start` on. `replay` is needed unless that is 0."""
        raise NotImplementedError

    def call_hooks(self, count: int, *, is_restore: bool = False) -> None:
        """Calls `on_epoch_begin` and `on_epoch_end` in turn, until there have been `count` calls."""

    def close(self) -> None:
        """Ends the workers of the present pass."""

    def rows_of(self, number: int, batch: int) -> np.ndarray | None:
        """Returns which rows of the user's arrays are in a batch. None for other data."""
        return None

    def _order(self, number: int, size: int) -> np.ndarray:
        return (
            np.random.default_rng([self.seed, number]).permutation(size) if self.shuffle else np.arange(size)
        )


def prefetched(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return compat.untuned(dataset.prefetch(2))
