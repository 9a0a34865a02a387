"""A run's place in its training data: saving it, returning to it, and the batches that rollbacks leave out."""

import json
from collections.abc import Callable
from typing import Any, Literal

import tensorflow as tf

from stationkeep import _checks
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.registry import PutBack, Saveable
from stationkeep.data import outline
from stationkeep.data.passes import Passes
from stationkeep.data.randomness import GlobalState
from stationkeep.data.reader import Reader
from stationkeep.data.replay import Replay
from stationkeep.data.sources.buffers import Buffers
from stationkeep.data.sources.dataset_source import DatasetSource
from stationkeep.data.stream import Stream
from stationkeep.distribute.team import team_of

# What a checkpoint holds of the data: nothing, the integers and seeds of its place, or its buffers too.
Kept = Literal["nothing", "place", "buffers"]


def kept_of(keep_data: bool) -> Kept:
    return "buffers" if _checks.one_of("keep_data", keep_data, (False, True)) else "place"


class Position(Saveable):
    """A count of batches and of passes. A stream's readers are moved there when a loop needs them.

    Args:
        model: Identifies the run. NumPy's and Python's global random state is saved with the position.

    Attributes:
        drawn: The batches since the start of the run, those left out included.
    """

    def __init__(
        self, stream: Stream, model: Any, replay: Replay, warn: Callable[[str], None], kept: Kept
    ) -> None:
        self.replay, self._warn, self._kept = replay, warn, kept
        self._team = team_of(stream.replicas.strategy)
        self._randomness = GlobalState(model)
        self.use(stream)

    def use(self, stream: Stream) -> None:
        """Starts at the beginning of other data, and counts from 0."""
        self.drawn = self._drawn_before_rollback = 0
        self._left_out: list[list[int]] = []  # From, and up to.
        self.go_on_in(stream)

    def go_on_in(self, stream: Stream) -> None:
        """Starts at the beginning of other data, whose batches count on from those that have been drawn."""
        self._readers = stream.readers
        self.source = stream.readers[0].source
        self.passes = Passes(stream.readers)
        # The number of the pass in which every worker's readers are known to be at the position.
        self._arrived_in: int | None = None
        self._drop = stream.dropping(self.replay)
        self._inexact: list[str] = []
        for reader in self._readers:
            source = reader.source
            if not isinstance(source, DatasetSource):
                continue
            reader.keeps_buffers = self._kept == "buffers" and source.can_save_buffers
            if obstacle := source.obstacle(replays=not reader.keeps_buffers):
                self._inexact.append(f"`{reader.name}` {obstacle}")

    def warn_if_inexact(self) -> None:
        """Warns of data that a resume cannot repeat, unless its position is not saved at all."""
        if self._kept == "nothing":
            return
        for cause in self._inexact:
            self._warn(
                f"A resumed or rolled-back run will not see the same batches as an unbroken one, because {cause}"
            )

    def advance(self, batches: int) -> None:
        self.drawn += batches
        self.passes.batch += batches

    def rows_in_arrays(self, positions: list[int]) -> list[int]:
        """Returns which rows of the user's arrays are at these positions of the last batch; none for other data."""
        passes = self.passes
        rows = self.source.rows_of(passes.number, passes.batch - 1) if passes.batch and positions else None
        return [] if rows is None else rows[positions].tolist()

    def lose_place(self) -> None:
        """Has the readers find their place again, since a failed loop may have drawn batches that no step took."""
        self._arrived_in = None
        for reader in self._readers:
            reader.is_open &= self._kept == "nothing"

    def arrive(self) -> bool:
        """Takes the readers to the position. Returns False if a signal has cut that short on any worker."""
        self._randomness.note_training()
        if self._arrived_in == self.passes.number:
            return True
        for reader in self._readers:
            if not reader.is_open:
                if self.passes.repeats:
                    self.passes.begin_epoch()
                reader.open(self.passes.batch, self.replay)
        if self._team.any(not all(reader.is_open for reader in self._readers)):
            return False
        self._arrived_in = self.passes.number
        return True

    def batches_before_gap(self) -> int | None:
        """Passes over what is left out here, and returns how many batches come before the next such stretch."""
        for start, end in sorted(self._left_out):
            if start > self.drawn:
                return start - self.drawn
            if end > self.drawn:
                self.advance(self._drop(end - self.drawn))
        return None

    @property
    def can_return(self) -> bool:
        """Whether the same batches come again after a rollback."""
        can_rewind = all(reader.source.can_rewind for reader in self._readers)
        return can_rewind and self._kept != "nothing" and not self._inexact

    def snapshot(self) -> PutBack:
        here = Extras()
        self.save_to(here)
        here.encode_positions()
        before_rollback = self._drawn_before_rollback

        def put_back() -> None:
            self.restore_from(here)
            self._drawn_before_rollback = before_rollback

        return put_back

    def leave_out(self, batches: int, culprits: list[range], *, replay: bool) -> None:
        """Marks the batches to leave out after a rollback. A later one that goes further back leaves them out too."""
        self._left_out += [[each.start, each.stop] for each in culprits]
        end = max(self.drawn + batches, 0 if replay else self._drawn_before_rollback)
        if end > self.drawn:
            self._left_out.append([self.drawn, end])

    def carried(self) -> list[list[int]]:
        return self._left_out[:]

    def set_carried(self, carried: list[list[int]]) -> None:
        self._left_out = list(carried)

    def save_to(self, extras: Extras) -> None:
        worker = self._team.index
        extras.positions[f"{worker}/random"] = tf.constant(json.dumps(self._randomness.save()))
        extras.values["passes"] = {
            "number": self.passes.number,
            "batch": self.passes.batch,
            "hooks": self.passes.hooks,
        }
        for index, reader in enumerate(self._readers):
            record = {"drawn": self.drawn, "pipeline": reader.outline, "left_out": self._left_out[:]}
            extras.values |= {f"input/{index}": {"input": record}} if index else {"input": record}
            if self._kept != "nothing":
                reader.save_to(extras, _prefix(index, worker), self.passes.batch)

    def restore_count_from(self, extras: Extras) -> None:
        """Goes back in the count of batches alone, since the checkpoint is in other data than the present."""
        self._drawn_before_rollback = self.drawn
        self.drawn, self._left_out = extras.values["input"]["drawn"], list(extras.values["input"]["left_out"])

    def restore_from(self, extras: Extras) -> None:
        record = extras.values.get("input")
        first_pass = {"number": 0, "batch": record["drawn"] if record else 0, "hooks": 0}
        passes = extras.values.get("passes") or first_pass
        batches_before = self.passes.batch
        self._drawn_before_rollback = self.drawn
        self._arrived_in = None
        moves = [self._move(index, extras, passes, batches_before) for index in range(len(self._readers))]
        # After the readers have stopped, since their threads may draw.
        if (states := extras.positions.get(f"{self._team.index}/random")) is not None:
            self._randomness.restore(json.loads(states.numpy()))
        if record and any(moves):
            self.drawn, self._left_out = record["drawn"], list(record["left_out"])
        else:  # The data goes on from where it is, so no old count may point into it.
            ends = [end for _, end in self._left_out + (record["left_out"] if record else [])]
            self.drawn = max([self.drawn, record["drawn"] if record else 0, *ends])
        self.passes.number, self.passes.hooks = passes["number"], passes["hooks"]
        self.passes.batch = passes["batch"]
        self.source.call_hooks(self.passes.hooks, is_restore=True)
        for move in filter(None, moves):
            move()

    def _move(
        self, index: int, extras: Extras, passes: dict[str, int], batches_before: int
    ) -> Callable[[], None] | None:
        """Closes a reader that has to move. Returns what finishes that, or None if it goes on from where it is."""
        reader, batches = self._readers[index], passes["batch"]
        record = (extras.values.get(f"input/{index}", {}) if index else extras.values).get("input")
        has_own = any(key.startswith(f"{_prefix(index, self._team.index)}/") for key in extras.positions)
        prefix = _prefix(index, self._team.index if has_own else 0)
        place = reader.saved_place(extras, prefix, batches)
        edits = outline.edits_of(reader.name, extras.changed)
        if record and passes["number"] == reader.number and reader.is_at(place, batches_before):
            reader.set_elements(place["elements"], batches)
            return lambda: None
        if not (record and self._can_reach(reader, record, place, edits)):
            if not (record or self.drawn or self._kept == "nothing"):
                self._warn(
                    f"The checkpoint holds no position in `{reader.name}`, so the data starts from its beginning."
                )
            reader.set_elements(reader.elements(batches_before), batches)
            return None
        reader.close()
        reader.source.seed = place["seed"]
        # Buffers would bring back the rows from before an edit, and a cache would keep them for the rest of the run.
        fits = reader.outline and not edits and not outline.obstacle(record["pipeline"], reader.outline)

        def elements_at(behind: int) -> int:
            return place["elements"] - behind * reader.per_batch()

        buffers = Buffers.saved_in(extras, prefix, elements_at, record.get("behind", 0)) if fits else None
        return lambda: reader.go_to(place, passes["number"], batches, buffers)

    def _can_reach(
        self, reader: Reader, record: dict[str, Any], place: dict[str, Any], edits: list[str]
    ) -> bool:
        if self._kept == "nothing" or not reader.source.can_reach(place["origin"] or {}, place["elements"]):
            return False
        obstacle = (
            "it is other data" if outline.has_other_rows(edits) and not reader.source.can_seek else None
        )
        if reader.outline and record["pipeline"]:
            obstacle = obstacle or outline.obstacle(record["pipeline"], reader.outline, ignoring_speed=True)
        if obstacle:
            self._warn(
                f"The saved position in `{reader.name}` does not carry over, because {obstacle}. The data starts "
                "from its beginning; all else is restored."
            )
        return obstacle is None


def _prefix(reader: int, worker: int) -> str:
    return f"input/{reader}/{worker}" if reader else str(worker)
