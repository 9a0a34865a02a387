"""A position in data that is read again and again."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat.layers import replaced
from stationkeep.checkpoints.extras import Extras
from stationkeep.engine.input.feed import Feed
from stationkeep.engine.input.position import Position
from stationkeep.engine.input.release import release
from stationkeep.engine.input.sources import ArraySource


class Passes(Position):
    """It counts passes and the batches in one. Where the source can seek, that is all that it saves.

    Attributes:
        repeats: Goes on with the next pass by itself, and takes each for an epoch.
    """

    def __init__(self, feed: Feed, state_bytes: int, warn: Callable[[str], None], *, is_saved: bool) -> None:
        assert feed.source is not None
        self.source, self.repeats, self._seeks = feed.source, True, feed.source.can_seek and is_saved
        is_iterator_saved = is_saved and not (self.source.can_seek or self.source.obstacle)
        super().__init__(feed, state_bytes, warn, is_saved=is_iterator_saved)
        if is_saved and self.source.obstacle:
            warn(f"`{feed.name}` {self.source.obstacle}")
        # The number of the present pass, the count of batches at its start, and the calls of its source's hooks.
        self._number = self._start = self._hooks = 0
        self._is_open = not self.source.can_seek

    @property
    def in_pass(self) -> int:
        return self.drawn - self._start

    def left_in_pass(self) -> int | None:
        length = self.source.length()
        return None if length is None else max(0, length - self.in_pass)

    def begin_epoch(self) -> None:
        self._hooks |= 1
        self.source.call_hooks(self._hooks)

    def end_epoch(self) -> None:
        self._hooks += self._hooks % 2
        self.source.call_hooks(self._hooks)

    def next_pass(self) -> None:
        self._number, self._start, self._is_open = self._number + 1, self.drawn, False
        self.source.close()
        if not self.source.can_seek:
            self._open()  # At once, since its iterator's state is the position.

    def rows_in_arrays(self, positions: list[int]) -> list[int]:
        if not (isinstance(self.source, ArraySource) and self.in_pass and positions):
            return []
        return self.source.rows_from(self._number, self.in_pass - 1)[positions].tolist()

    def goes_on(self) -> bool:
        if not (self.repeats and self.in_pass):
            return False
        self.end_epoch()
        self.next_pass()
        return True

    def batches_before_gap(self) -> int | None:
        if not self._is_open:
            if self.repeats:
                self.begin_epoch()
            self._open()
        return super().batches_before_gap()

    def _open(self) -> None:
        release(self.iterator, self._feed.dataset)
        compat.restart(self.iterator, self.source.open(self._number, self.in_pass))
        self._drop_anchor()
        self._is_open = True

    @property
    def can_return(self) -> bool:
        return self._seeks or super().can_return

    @contextlib.contextmanager
    def returning(self) -> Iterator[None]:
        with replaced(self, repeats=True), super().returning():
            yield

    def save_to(self, extras: Extras) -> None:
        super().save_to(extras)
        place = {"number": self._number, "batch": self.in_pass, "hooks": self._hooks}
        extras.values["passes"] = {**place, "seed": self.source.seed, "source": {}}

    def _replay(self, extras: Extras) -> None:
        saved = extras.values.get("passes", {"number": 0, "batch": extras.values["input"]["drawn"]})
        for _ in range(saved["number"]):  # Each start gives a shuffle its next seed.
            self._open()
        self._drop(tf.constant(saved["batch"]))

    def restore_from(self, extras: Extras) -> None:
        saved = extras.values.get("passes")
        if saved is None or (self.source.can_seek and not self._seeks):
            return super().restore_from(extras)
        if self._seeks:
            self._drawn_before_rollback, self._is_open = self.drawn, False
            self.drawn, self._left_out = (
                extras.values["input"]["drawn"],
                list(extras.values["input"]["left_out"]),
            )
            self.source.close()
        else:
            super().restore_from(extras)
        self._number, self._start, self._hooks = saved["number"], self.drawn - saved["batch"], saved["hooks"]
        self.source.seed = saved["seed"]
        self.source.call_hooks(self._hooks, is_restore=True)
