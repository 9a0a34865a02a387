"""The keyword arguments that `fit` and `CustomLoop` share, and the actions that they stand for."""

import dataclasses
from collections.abc import Iterable

from stationkeep import _checks
from stationkeep.actions.diagnose import Diagnose
from stationkeep.actions.recovery import Recovery
from stationkeep.actions.registry import ActionFn, Registry
from stationkeep.actions.saving import SaveWhenDue
from stationkeep.actions.triggers import Every, When
from stationkeep.storage import paths

# A minute short of ten, for the loop that is under way.
_SECONDS_BETWEEN_SAVES = 540


@dataclasses.dataclass
class Protection:
    """The arguments of `fit` that `model.fit` does not have."""

    model_dir: paths.PathLike | None
    actions: Iterable[ActionFn]
    default_actions: bool
    seed: int | None
    checkpoint_interval: int | When
    max_to_keep: int | None
    keep_data: bool
    on_change: str
    signals: Iterable[int] | None

    def __post_init__(self) -> None:
        for name, minimum in (("seed", 0), ("max_to_keep", 1)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, _checks.integer(name, value, minimum=minimum))

    def add_actions(self, registry: Registry, *, can_replay: bool) -> None:
        """Adds the user's actions, the default ones that they lack, and the one that asks for checkpoints."""
        for action in _checks.actions(self.actions):
            registry.add(action)
        for kind in (Recovery, Diagnose) if can_replay else (Recovery,):
            if self.default_actions and not any(
                isinstance(each, kind) for each in registry.stateful.values()
            ):
                registry.add(kind())
        interval = self.checkpoint_interval
        registry.add(SaveWhenDue(Every(seconds=_SECONDS_BETWEEN_SAVES) if interval is None else interval))
