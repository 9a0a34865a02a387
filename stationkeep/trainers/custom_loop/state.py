"""Where a loop is, with its data and its Python state, as one part of the run's state."""

import dataclasses
from typing import Any

from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.registry import PutBack, Saveable
from stationkeep.trainers.custom_loop.data import LoopData
from stationkeep.trainers.custom_loop.tracked import Tracked

PLACE = "loop_place"


@dataclasses.dataclass
class Place(Saveable):
    """How far the epochs have come. A loop over steps has one. Checkpoints hold it, by the names of these fields."""

    # How many have ended.
    epoch: int = 0
    # The step at which the present one has asked for its batches, if it has.
    began_at: int | None = None
    # The steps in a pass, if that is known.
    length: int | None = None

    def save_to(self, extras: Extras) -> None:
        extras.values[PLACE] = dataclasses.asdict(self)

    def restore_from(self, extras: Extras) -> None:
        if PLACE not in extras.values:
            raise ValueError(
                "The checkpoint in `model_dir` was not written by a `CustomLoop`. Load its weights with "
                "`stationkeep.load_weights`, and use a new directory."
            )
        vars(self).update(extras.values[PLACE])


class LoopState(Saveable):
    """It can be held, so that a checkpoint has it as it was before a batch was drawn."""

    def __init__(self, data: LoopData, tracked: Tracked) -> None:
        self.place, self.data, self.tracked = Place(), data, tracked
        self._held: Extras | None = None

    @property
    def _parts(self) -> tuple[Saveable, ...]:
        return self.place, self.data, self.tracked

    def hold(self) -> None:
        self.release()
        self.save_to(held := Extras())
        self._held = held

    def release(self) -> None:
        self._held = None

    def save_to(self, extras: Extras) -> None:
        if self._held is None:
            for part in self._parts:
                part.save_to(extras)
            return
        extras.values |= self._held.values
        extras.positions |= self._held.positions
        extras.unencoded |= self._held.unencoded

    def restore_from(self, extras: Extras) -> None:
        self.release()
        for part in self._parts:
            part.restore_from(extras)

    def snapshot(self) -> PutBack:
        snapshots = [part.snapshot() for part in self._parts]

        def put_back() -> None:
            for put_part_back in snapshots:
                put_part_back()

        return put_back

    def carried(self) -> Any:
        return self.data.position.carried()

    def set_carried(self, carried: Any) -> None:
        self.data.position.set_carried(carried)
