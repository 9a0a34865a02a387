"""Compares the code's settings with a checkpoint's, and does what `on_change` says."""

from collections.abc import Callable

from stationkeep import _checks
from stationkeep.checkpoints import settings
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.protocols import Events
from stationkeep.checkpoints.settings import ABSENT, Settings

_NAMED = 8
_APPLY = 'With `on_change="apply"`, what matches is kept and what is new starts fresh.'


def checked_on_change(on_change: str) -> str:
    return _checks.one_of("on_change", on_change, ("warn", "raise", "apply"))


class Changes:
    """`describe` gives the code's settings."""

    def __init__(self, on_change: str, describe: Callable[[], Settings], log: Events) -> None:
        self.on_change, self.describe, self._log = on_change, describe, log

    def save_to(self, extras: Extras) -> None:
        extras.values["settings"] = sorted(self.describe().items())

    def _found(self, extras: Extras) -> dict[str, list[str]]:
        saved = extras.values.get("settings")
        return {} if saved is None else settings.differences([dict(saved), self.describe()])

    def refusal(self, error: ValueError, extras: Extras) -> ValueError:
        """For a checkpoint whose variables do not match: the same, with the settings that explain it first."""
        found = {
            name: values
            for name, values in self._found(extras).items()
            if name.startswith("optimizer") or (name.endswith("/trainable") and ABSENT not in values)
        }
        if not found:
            return error
        hint = "" if self.on_change == "apply" else f" {_APPLY}"
        return ValueError(f"The code has changed since the checkpoint: {_in_words(found)}.{hint}\n{error}")

    def check(self, extras: Extras) -> None:
        """Precedes a resume."""
        if not (found := self._found(extras)):
            return
        if self.on_change == "raise":
            raise ValueError(
                f'The code has changed since the checkpoint, and `on_change` is "raise": {_in_words(found)}. Nothing '
                "was restored or deleted."
            )
        for name, (before, now) in found.items():
            self._log.emit("changed", setting=name, before=before, now=now)
        # A new action or library is plain to its user, and the learning rate and the data have warnings of their own.
        silent = {
            name: values
            for name, values in found.items()
            if not (
                name.startswith(("versions/", "batch/")) or (name.startswith("actions/") and ABSENT in values)
            )
            and not name.endswith("/learning_rate")
        }
        if silent and self.on_change == "warn":
            self._log.alert(
                f"The run goes on with code that has changed since the checkpoint: {_in_words(silent)}."
            )


def _in_words(found: dict[str, list[str]]) -> str:
    lines = [f"{name} was {before}, and is now {now}" for name, (before, now) in found.items()]
    return "; ".join(lines[:_NAMED]) + (f"; and {len(lines) - _NAMED} more" if len(lines) > _NAMED else "")
