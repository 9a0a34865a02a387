"""The passes that training makes over its data, and the data's own hooks between them."""

import contextlib

from stationkeep._compat.layers import replaced
from stationkeep.data.reader import Reader


class Passes:
    """Counts the passes of a stream's readers.

    Attributes:
        number: The number of the present pass, from 0.
        batch: How many of its batches have been drawn.
        hooks: How often the source's `on_epoch_begin` and `on_epoch_end` have been called, in turn.
        repeats: Whether the next pass follows by itself, each counting as an epoch.
    """

    def __init__(self, readers: list[Reader]) -> None:
        self._readers, self._source = readers, readers[0].source
        self.number = self.batch = self.hooks = 0
        self.repeats = self._has_passes = self._source.can_seek

    def leave_to_the_caller(self) -> None:
        """Leaves it to the caller to call `begin_epoch`, `end_epoch` and `next_pass`, whatever the data."""
        self.repeats, self._has_passes = False, True

    def repeating(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which one pass follows another, even if the caller usually sees to that."""
        return replaced(self, repeats=self._has_passes)

    def batches_left(self) -> int | None:
        """Returns how many batches the present pass still has, if its length is known."""
        length = self._source.length()
        return None if length is None else max(0, length - self.batch)

    def begin_epoch(self) -> None:
        self.hooks |= 1
        self._source.call_hooks(self.hooks)

    def end_epoch(self) -> None:
        self.hooks += self.hooks % 2
        self._source.call_hooks(self.hooks)

    def next_pass(self) -> None:
        self.number += 1
        self.batch = 0
        for reader in self._readers:
            reader.begin_pass(self.number)

    def go_on(self) -> bool:
        """Begins the next pass at the end of data that repeats, and returns whether it has."""
        if not (self.repeats and self.batch):
            return False
        self.end_epoch()
        self.next_pass()
        return True
