"""Gathers the settings of a run from its engine and its actions."""

import importlib.metadata
import sys
from typing import Any

from stationkeep.actions.registry import Registry
from stationkeep.actions.saving import SaveWhenDue
from stationkeep.actions.watching_thread import WatchingAction
from stationkeep.checkpoints.changes import Changes
from stationkeep.checkpoints.checkpointer import DirectoryCheckpointer
from stationkeep.checkpoints.settings import Settings
from stationkeep.engine.describing import described
from stationkeep.engine.guarded_engine import GuardedEngine
from stationkeep.reporting.run_log import RunLog


def follow_settings(
    checkpointer: DirectoryCheckpointer, engine: GuardedEngine, actions: Registry, log: RunLog
) -> None:
    """Has the checkpointer record them, and compare them on a resume."""
    checkpointer.changes = Changes(engine.on_change, _RunSettings(engine, actions), log)
    checkpointer.optimizer_state = engine.optimizer_state


class _RunSettings:
    """Each action is described once, since it may change its own attributes as it runs."""

    def __init__(self, engine: GuardedEngine, actions: Registry) -> None:
        self._engine, self._actions = engine, actions
        self._known: dict[tuple[str, int], tuple[Any, Settings]] = {}
        self._versions = {
            f"versions/{name}": sys.modules[name].__version__ for name in ("tensorflow", engine.keras)
        }
        for distribution in importlib.metadata.distributions(
            name="stationkeep"
        ):  # None, if it is not installed.
            self._versions["versions/stationkeep"] = distribution.version

    def __call__(self) -> Settings:
        found = self._engine.settings() | self._versions
        triggers = {id(each.action): each.when for each in self._actions.registrations}
        for name, action in self._actions.stateful.items():
            if isinstance(
                action, SaveWhenDue | WatchingAction
            ):  # They decide when it saves, not what it learns.
                continue
            if (key := (name, id(action))) not in self._known:
                own = described(f"actions/{name}", action)
                self._known[key] = action, own | described(f"actions/{name}/when", triggers.get(id(action)))
            found |= self._known[key][1]
        return found
