"""The interface through which a stream reads any kind of data, in passes that can be opened again."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat.keras_fit import global_seed
from stationkeep.data.replay import Replay

# Everything besides its number that decides the batches of a pass. It is JSON, and holds no rows of the data.
Origin = dict[str, Any]


def default_seed(*, otherwise: int) -> int:
    return otherwise if (seed := global_seed()) is None else seed % 2**63


class Source:
    """The base class of sources. Its defaults suit data that can be opened at any batch.

    Attributes:
        dataset: A dataset with the types and shapes of the batches.
        shuffle: The `shuffle` argument of `model.fit`.
        seed: The seed that, with the number of a pass, decides the order of that pass.
    """

    # Whether the data is read by index, so that any batch can be read again.
    can_seek = True
    can_rewind = True
    shuffle: bool | str = False
    # Further random generators that the run saves, and that the data's Python code may draw from.
    other_generators: Sequence[Any] = ()

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.seed = default_seed(otherwise=secrets.randbits(31))

    @property
    def generators(self) -> list[Any]:
        """Returns the random generators that the data's Python code may draw from."""
        return []

    def first_batch(self) -> Any:
        """Returns the first batch, or None if there is none, without changing the order of any pass."""
        return next(iter(self.open(0, 0, {}, None)), None)

    def length(self) -> int | None:
        """Returns the number of batches in the current pass, or None if that is unknown."""
        return compat.length(self.dataset)

    def origin(self, number: int) -> Origin:
        """Returns the origin of the pass `number`, which begins now."""
        return {}

    def can_reach(self, origin: Origin, start: int) -> bool:
        return True

    def nearest(self, origin: Origin, start: int, *, has_drawn: bool) -> int:
        """Returns the batch to open a pass at, from which reading on leads to `start` exactly.

        Args:
            has_drawn: Whether one of `generators` has been used since the pass began.
        """
        return 0 if has_drawn else start

    def open(self, number: int, start: int, origin: Origin, replay: Replay | None) -> tf.data.Dataset:
        """Returns the pass `number`, from the batch `start` on. `replay` is required unless `start` is 0."""
        raise NotImplementedError

    def call_hooks(self, count: int, *, is_restore: bool = False) -> None:
        """Calls `on_epoch_begin` and `on_epoch_end` in turn, until there have been `count` calls."""

    def close(self) -> None:
        """Stops the threads or processes that read the current pass."""

    def rows_of(self, number: int, batch: int) -> np.ndarray | None:
        """Returns the indices of the rows in a batch, or None unless the data consists of arrays."""
        return None

    def _order(self, number: int, size: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(size)
        return np.random.default_rng([self.seed, number]).permutation(size)


def prefetched(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return compat.untuned(dataset.prefetch(2))
