"""The action that requests a checkpoint whenever `checkpoint_interval` is due."""

import numbers
from typing import Any

from stationkeep import _checks
from stationkeep.actions.base import Action, Output
from stationkeep.actions.triggers import Cadence, Every


class SaveWhenDue(Action):
    def __init__(self, when: Any) -> None:
        if isinstance(when, numbers.Number):
            when = Every(steps=_checks.integer("checkpoint_interval", when, minimum=1))
        try:
            Cadence(when)
        except TypeError:
            raise ValueError(
                "`checkpoint_interval` must be an integer of at least 1, or a trigger such as "
                f"`actions.Every(seconds=600)`. Received: {when!r}"
            ) from None
        self.when = when

    def __call__(self, output: Output) -> None:
        self.run.request_checkpoint()
