"""How many epochs a `fit` has, and how far it has come."""

import dataclasses
from typing import Any

from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.registry import Saveable


@dataclasses.dataclass(frozen=True)
class Epochs:
    """The arguments of `fit` that say how long it is."""

    first: int
    end: int
    steps: int | None
    validation_steps: int | None
    validation_freq: int | list[int]


@dataclasses.dataclass
class EpochState(Saveable):
    """How far the epochs have come. Checkpoints hold it, by the names of these fields."""

    # How many have ended.
    epoch: int = 0
    # The step at which the present one began; None between two.
    began_at: int | None = None
    has_applied: bool = False
    # Its logs, once its steps are over. Its validation and `on_epoch_end` are then owed.
    logs: dict[str, Any] | None = None
    # The logs of the last one that has ended, for `on_train_end`.
    last_logs: dict[str, Any] | None = None
    stops: bool = False
    has_data: bool = True
    # The step at which a callback last compiled the model.
    compiled_at: int = 0

    def save_to(self, extras: Extras) -> None:
        extras.values["epoch"] = dataclasses.asdict(self)

    def restore_from(self, extras: Extras) -> None:
        if "epoch" not in extras.values:
            raise ValueError(
                "The checkpoint in `model_dir` was not written by `stationkeep.fit`, so it has no epoch. Load its "
                "weights with `stationkeep.load_weights`, and use a new directory."
            )
        vars(self).update(extras.values["epoch"])
