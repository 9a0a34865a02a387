"""A run's place in its training data: saving it, returning to it, and the batches that rollbacks leave out."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat.iterator_state import with_moved_paths
from stationkeep.actions.run import Rollback
from stationkeep.checkpoints.extras import Extras
from stationkeep.distribute.team import team_of
from stationkeep.engine.input import pipeline, release
from stationkeep.engine.input.anchor import SECONDS_PER_ELEMENT, Anchor
from stationkeep.engine.input.feed import Feed

# A position is worth a warning when it is over this, and larger than the rest of the checkpoint.
_NOTABLE_BYTES = 32 << 20


class Position:
    """It counts batches from the start of the run, those left out included."""

    def __init__(self, feed: Feed, state_bytes: int, warn: Callable[[str], None], *, is_saved: bool) -> None:
        self._feed, self._state_bytes, self._warn = feed, state_bytes, warn
        self._worker = team_of(feed.replicas.strategy).index
        self.iterator = feed.iterator
        self._inexact = (
            "A resumed or rolled-back run will not see the same batches as an unbroken one, "
            f"because `{feed.name}`"
        )
        self.drawn = 0
        # Tried in turn: `exact`, then not, since a random map costs only the exactness. Empty saves nothing.
        self._modes = [True, False] if is_saved else []
        self._left_out: list[list[int]] = []  # From, and up to.
        self._drawn_before_rollback = 0
        self._is_known_large = False
        # The last state that was saved or restored, with its count. After an error, the iterator's own is unusable.
        self._anchor: Anchor | None = None
        # Whether the batches since the anchor are known to come again, and `drawn` to count them.
        self._is_lost, self._is_repeatable, self._is_counted = False, False, True
        stages = list(compat.stages(feed.pipeline))
        buffers = (compat.stage_size(stage) or 0 for stage in stages if compat.stage_name(stage) == "Shuffle")
        # A guess, until a save has measured it.
        self._seconds_to_read = SECONDS_PER_ELEMENT * sum(buffers)
        self._drop = tf.function(self._dropped, autograph=False)
        if is_saved:
            self._warn_if_inexact(stages)
        self._counters = compat.pass_counters(feed.pipeline) if self._modes else []
        self._outline = pipeline.outline(feed.pipeline)
        self._outline["replicas"] = (
            [feed.replicas.workers, feed.replicas.count] if feed.is_per_replica else None
        )
        self._paths = pipeline.paths_read(feed.pipeline) if self._modes else []
        self._described = tf.constant(json.dumps({"outline": self._outline, "paths": self._paths}))

    def _warn_if_inexact(self, stages: list[Any]) -> None:
        self._saved()
        if self._modes != [True, False]:
            return
        if any(map(compat.is_unseeded, stages)):
            self._warn(
                f"{self._inexact} has an unseeded shuffle. Pass `seed=` to it, or call `tf.random.set_seed` first."
            )
        elif any(map(compat.is_unordered, stages)) or self._feed.pipeline.options().deterministic is False:
            self._warn(
                f"{self._inexact} has `deterministic=False`. Leave that option out for an exact resume."
            )
        else:
            self._is_repeatable = True

    def _saved(self) -> Callable[[], tf.Tensor] | None:
        while self._modes:
            try:
                return compat.read_position(self.iterator, exact=self._modes[0])
            except (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError):
                self._modes.pop(0)
                self._warn(
                    f"{self._inexact} has state that TensorFlow cannot save: a generator, a Python function or a "
                    "stateful random op. A generator starts again from its first batch. For an exact resume, read "
                    "from tensors or files, and use `tf.random.stateless_*` with seeds from `Dataset.random`."
                )
        return None

    def _passes(self) -> list[tf.Tensor]:
        return [compat.save_position(counter, exact=False) for counter in self._counters]

    def _drop_anchor(self) -> None:
        while True:  # Prefetching may begin a pass in between.
            passes, saved = self._passes(), self._saved()
            if all(map(tf.equal, passes, self._passes())):
                self._anchor, self._is_counted = Anchor(self.drawn, passes, saved), True
                return

    def lose_place(self) -> None:
        """Follows an error in a draw, which has used up some of the batch that a resume has to get again."""
        self._is_lost = True

    def lose_count(self) -> None:
        """Follows any error in a loop, which has not said how many batches it drew."""
        self._is_counted = False

    def _keeps_anchor(self) -> bool:
        """Where reading the state holds training up, a restore draws the batches since the last one again."""
        if self._anchor is None or self._is_lost:
            return self._anchor is not None
        can_draw_again = self._is_repeatable and self._modes == [True, False] and self._feed.is_drawn_ahead
        return can_draw_again and self._is_counted and self._anchor.is_worth_keeping(self._seconds_to_read)

    def save_to(self, extras: Extras) -> None:
        if not self._keeps_anchor():
            began = time.thread_time()  # Not the wall clock, which other load would stretch.
            self._drop_anchor()
            if self.drawn:  # Until then the buffers are empty.
                self._seconds_to_read = time.thread_time() - began
            self._warn_if_costly()
        anchor, worker = self._anchor, self._worker
        assert anchor is not None
        behind = self.drawn - anchor.drawn if anchor.encode else 0
        extras.values["input"] = {
            "drawn": self.drawn,
            "pipeline": self._outline,
            "left_out": self._left_out[:],
            **({"behind": behind} if behind > 0 else {}),
        }
        if anchor.encode:
            # Workers may read different files, and each has its own anchor.
            extras.unencoded[f"{worker}/iterator"] = anchor.encode
            extras.positions |= {
                f"{worker}/pipeline": self._described,
                **{f"{worker}/passes/{index}": count for index, count in enumerate(anchor.passes)},
                **({f"{worker}/behind": tf.constant(max(0, behind))} if worker else {}),
            }

    def _warn_if_costly(self) -> None:
        """It encodes the state to learn its size, until it has once found it large."""
        if self._is_known_large or not (self._anchor and self._anchor.encode):
            return
        size = int(tf.strings.length(self._anchor.encode()))
        self._is_known_large = size > _NOTABLE_BYTES
        if size > max(_NOTABLE_BYTES, self._state_bytes):
            self._warn(
                f"The position in `{self._feed.name}` takes {size / 1e6:.0f} MB of each checkpoint, beside "
                f"{self._state_bytes / 1e6:.1f} MB for the model: it includes every shuffle buffer and in-memory "
                "cache. Shuffle file names, or permute the indices of each epoch in one `map`; or give a `Trainer` "
                "`save_data_position=False` and give up the exact resume."
            )

    def restore_from(self, extras: Extras) -> None:
        self._drawn_before_rollback, self._is_lost = self.drawn, False
        record = extras.values.get("input")
        worker = self._worker if f"{self._worker}/iterator" in extras.positions else 0
        saved, described = (extras.positions.get(f"{worker}/{name}") for name in ("iterator", "pipeline"))
        if record and saved is not None and self._modes:
            before = {"outline": record["pipeline"]} if described is None else json.loads(described.numpy())
            if pipeline.has_other_rows(self._feed.name, extras.changed, self._outline):
                obstacle: str | None = "it is other data"
            else:
                obstacle = self._return_to(saved, before, extras, worker)
            if obstacle is None:
                self.drawn, self._left_out = record["drawn"], list(record["left_out"])
                return
            self._warn(
                f"The saved position in `{self._feed.name}` does not carry over, because {obstacle}. The data starts "
                "from its beginning; all else is restored."
            )
        elif self._modes == [True, False] and not self.drawn:
            self._warn(
                f"The checkpoint holds no position in `{self._feed.name}`, so the data starts from its beginning."
            )
        # The data goes on from where it is, so no old count may point into it.
        ends = [end for _, end in self._left_out + (record["left_out"] if record else [])]
        self.drawn = max([self.drawn, record["drawn"] if record else 0, *ends])
        self._drop_anchor()

    def _return_to(self, saved: tf.Tensor, before: dict[str, Any], extras: Extras, worker: int) -> str | None:
        """Goes to the position that `worker` has saved. Returns None, or else what keeps it from there."""
        record, moves = extras.values["input"], pipeline.moves(before, self._paths)
        saved = with_moved_paths(saved, moves) if moves else saved
        if not pipeline.obstacle(before["outline"], self._outline) and self._moved_to(saved):
            for index, counter in enumerate(self._counters):
                if (count := extras.positions.get(f"{worker}/passes/{index}")) is not None:
                    compat.load_position(counter, count)
            behind = int(extras.positions.get(f"{worker}/behind", record.get("behind", 0)))
            self._anchor, self._is_counted = (
                Anchor(record["drawn"] - behind, self._passes(), lambda: saved),
                True,
            )
            if behind:
                self._drop(tf.constant(behind))
            return None
        obstacle = pipeline.obstacle(before["outline"], self._outline, ignoring_speed=True)
        if obstacle or self.drawn or not pipeline.obstacle(before["outline"], self._outline):
            return obstacle or "the input pipeline has changed"
        # The same batches come with another prefetch or parallelism, but TensorFlow cannot load their state.
        self._replay(extras)
        self.drawn = record["drawn"]
        self._drop_anchor()
        return None

    def _replay(self, extras: Extras) -> None:
        """Draws the batches from the start of the data up to the saved position."""
        self._drop(tf.constant(extras.values["input"]["drawn"]))

    def _moved_to(self, saved: tf.Tensor) -> bool:
        release.rewind(self.iterator, self._feed.dataset)
        try:
            compat.load_position(self.iterator, saved)
        except tf.errors.OpError:
            compat.restart(self.iterator, self._feed.dataset)  # The failure has left it at an end.
            return False
        return True

    @property
    def can_return(self) -> bool:
        """Whether the same batches come again after a restore."""
        return self._modes == [True, False]

    @contextlib.contextmanager
    def returning(self) -> Iterator[None]:
        """Comes back here afterwards."""
        self.save_to(here := Extras())
        here.encode_positions()
        before_rollback = self._drawn_before_rollback
        try:
            yield
        finally:
            self.restore_from(here)
            self._drawn_before_rollback = before_rollback

    def carried(self) -> list[list[int]]:
        return self._left_out[:]

    def set_carried(self, carried: list[list[int]]) -> None:
        self._left_out = list(carried)

    def leave_out(self, request: Rollback) -> None:
        """Follows a rollback. A later one that goes further back leaves these batches out again."""
        end = max(self.drawn + request.skip_batches, 0 if request.replay else self._drawn_before_rollback)
        if end > self.drawn:
            self._left_out.append([self.drawn, end])

    def batches_before_gap(self) -> int | None:
        """Passes over what is left out here, and returns how many batches come before the next such stretch."""
        if self._is_lost and self.can_return:  # The same call has been made again, with no restore.
            with self.returning():
                pass
        self._is_lost = False
        for start, end in sorted(self._left_out):
            if start > self.drawn:
                return start - self.drawn
            if end > self.drawn:
                self.drawn += int(self._drop(tf.constant(end - self.drawn)))
        return None

    def rows_in_arrays(self, positions: list[int]) -> list[int]:
        """Returns which rows of the user's arrays are at these positions of the last batch; none for other data."""
        return []

    def goes_on(self) -> bool:
        """Follows the end of the data. Returns whether there is more after all."""
        return False

    def _dropped(self, count: tf.Tensor) -> tf.Tensor:
        """Returns how many there were."""

        def drop(done: tf.Tensor, _: tf.Tensor) -> list[tf.Tensor]:
            has_data = self._feed.drop_one(self.iterator)
            return [done + tf.cast(has_data, tf.int32), has_data]

        return tf.while_loop(
            lambda done, more: more & (done < count), drop, [0, True], parallel_iterations=1
        )[0]
