"""Holds a call to the experiment in its directory: it continues that, or refuses before it changes anything."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from stationkeep import _checks
from stationkeep.checkpoints import description, protocols
from stationkeep.checkpoints.description import Description, Difference
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.files.bundles import Bundle, Damaged
from stationkeep.checkpoints.files.choosing import newest_first
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.protocols import Events, StartOver
from stationkeep.checkpoints.run_id import require_not_given_out
from stationkeep.distribute.team import Team
from stationkeep.session.experiment import messages, restart
from stationkeep.session.experiment.held import SavedValues
from stationkeep.session.experiment.present import START, Present

NEW_RATE = (
    'pass `on_change="apply"`, or assign `run.optimizer.learning_rate = {rate}` in an action\'s `begin`'
)


def checked_on_change(on_change: str) -> str:
    return _checks.one_of("on_change", on_change, ("raise", "restart", "warn", "apply"))


@dataclasses.dataclass
class _Resumed:
    """The checkpoint that a call goes on from, until the next save."""

    step: int
    extras: Extras
    saved: Description
    found: list[Difference]
    trains: bool


class ComparedExperiment(protocols.Experiment):
    """Compares the `present` experiment with a checkpoint's, and does what `on_change` says.

    Args:
        new_rate: Tells how to apply a learning rate that a restore has overridden.
    """

    def __init__(self, present: Present, on_change: str, log: Events, new_rate: str = NEW_RATE) -> None:
        self.present, self._on_change, self._log, self._new_rate = present, on_change, log, new_rate
        self._has_steps_left: Callable[[int, Extras], bool] = lambda *_: True
        self._resumed: _Resumed | None = None
        # The settings that stay on record as the checkpoint has them, until the code's are in effect.
        self._kept: description.Settings = {}
        self._record: dict[str, Any] | None = None

    def expect(self, has_steps_left: Callable[[int, Extras], bool]) -> None:
        self._has_steps_left = has_steps_left

    def check_early(self, directory: CheckpointDirectory, team: Team) -> dict[str, Any]:
        """Refuses on every worker, before the optimizer is built. The restore checks again, under the lock.

        Returns on the chief the JSON state of the checkpoint that the call will go on from, if there is one.
        """
        message = None
        values = {}
        if team.is_chief and (entries := newest_first(directory)):
            try:
                bundle = Bundle(directory.prefix(entries[0]), directory.storage)
                extras = Extras.read(directory, entries[0], bundle.fingerprint, with_input=False)
                self.admit(entries[0].step, bundle, extras or Extras())
                values = extras.values if extras else {}
            except (Damaged, StartOver):
                pass
            except ValueError as error:
                message = str(error)
        self._resumed = None
        if message := team.from_chief(message):
            raise ValueError(message)
        return values

    def _saved_in(self, extras: Extras) -> Description:
        return description.saved_in(extras.values, self.present.rate_names)

    def admit(self, step: int, bundle: Bundle, extras: Extras, *, trains: bool = True) -> None:
        saved = self._saved_in(extras)
        values = SavedValues(bundle)
        found = self.present.differences_from(saved, values)
        self._resumed = _Resumed(step, extras, saved, found, trains)
        if self.present.is_trained_beyond(step, saved, values):
            raise self._refusal([*messages.lines_of(found), messages.TRAINED_FURTHER])
        if trains and found and self._on_change in ("raise", "restart"):
            raise self._refusal(messages.lines_of(found))
        if trains:
            self._require_steps_left()

    def confirm(self) -> None:
        self.present.add_actions()
        self._record = None
        if self._resumed is None:
            return
        known = {each.name for each in self._resumed.found}
        found = description.differences(self._resumed.saved, self.present.description())
        late = [each for each in found if each.name.startswith("actions/") and each.name not in known]
        if late and self._on_change in ("raise", "restart"):
            raise self._refusal(messages.lines_of(late), may_restart=False)
        self._resumed.found += late
        self._require_steps_left()
        self._tell(late)

    def admit_late(self, causes: list[str], note: str) -> None:
        """Does what `on_change` says about differences that show only once the run has been restored."""
        if self._on_change in ("raise", "restart"):
            notes = [note, messages.TOO_LATE_TO_RESTART] if self._on_change == "restart" else [note]
            raise ValueError(messages.refusal(self.present.directory, causes, has_phases=False, notes=notes))
        if self._on_change == "warn":
            self._log.warn(
                f"The run goes on with code that has changed since the checkpoint: {'; '.join(causes)}."
            )

    def _require_steps_left(self) -> None:
        assert self._resumed is not None
        step, extras, found = self._resumed.step, self._resumed.extras, self._resumed.found
        if found and self._on_change == "apply" and not self._has_steps_left(step, extras):
            raise self._refusal(messages.lines_of(found), messages.NOTHING_TO_APPLY)

    def mismatch(self, error: ValueError) -> ValueError:
        if self._resumed is None or not (self._resumed.trains and self.present.has_step):
            return error
        return self._refusal([*messages.lines_of(self._resumed.found), str(error).replace("\n", "\n    ")])

    def _refusal(self, causes: list[str], *notes: str, may_restart: bool = True) -> ValueError:
        restarts = self._on_change == "restart" and bool(self._resumed and self._resumed.trains)
        if restarts and may_restart and self.present.is_at_step_zero:
            return StartOver()
        found = self._resumed.found if self._resumed else []
        has_phases = self.present.is_a_later_phase or any(each.name.endswith("/trainable") for each in found)
        remarks = [*notes, messages.CANNOT_RESTART] if restarts else list(notes)
        return ValueError(
            messages.refusal(self.present.directory, causes, has_phases=has_phases, notes=remarks)
        )

    def is_left_over(self, directory: CheckpointDirectory, start: Callable[[], Extras]) -> bool:
        has_results = bool(directory.ledger.rollbacks or restart.export_directories(directory))
        return has_results and bool(
            description.differences(self._saved_in(start()), self.present.description())
        )

    def start_over(self, directory: CheckpointDirectory) -> None:
        found = self._resumed.found if self._resumed else []
        self._resumed = None
        target = restart.set_aside(directory, self.present.outputs)
        self._log.emit("set_aside", path=target, reason="; ".join(messages.lines_of(found)) or None)
        self.present.forget_the_old_run()
        self._kept, self._record = {}, None
        require_not_given_out(target, directory.storage)

    @contextlib.contextmanager
    def restoring(self, extras: Extras) -> Iterator[None]:
        held, saved = self.present.held, self._saved_in(extras)
        resumed = self._resumed if self._resumed and self._resumed.extras is extras else None
        found = resumed.found if resumed else description.differences(saved, self.present.description())
        extras.changed = {each.name for each in found}
        if resumed:
            held.keep_only(extras.changed)
        yield
        if resumed and not resumed.trains:
            return
        # Another program's checkpoint has no settings, but its learning rate may be the one that was replaced.
        unknown = [name for name in self.present.rate_names if name not in saved.settings]
        overridden = held.overridden_among({*extras.changed, *unknown})
        applies = self._on_change == "apply"
        if applies:
            for name in overridden:
                held.apply(name)
        if resumed:
            in_effect = extras.changed if applies else extras.changed & {START}
            lasting = filter(self.present.is_lasting, saved.settings.keys() - in_effect)
            self._kept = {name: saved.settings[name] for name in sorted(lasting)}
            self._record = None
            self._tell(found)
        self._warn_of_rates([] if applies else overridden)

    def _tell(self, found: list[Difference]) -> None:
        for each in found:
            before, now = (str(side or description.ABSENT) for side in (each.before, each.now))
            self._log.emit("changed", setting=each.name, before=before, now=now)
        others = [each for each in found if each.name not in self.present.rate_names]
        if others and self._on_change == "warn":
            listed = "; ".join(messages.lines_of(others))
            self._log.alert(f"The run goes on with code that has changed since the checkpoint: {listed}.")

    def _warn_of_rates(self, overridden: list[str]) -> None:
        held = self.present.held
        for name in (name for name in overridden if name in self.present.rate_names):
            restored, asked = (
                f"{float(each):.6g}" for each in (held.variables[name].numpy(), held.asked[name])
            )
            self._log.warn(
                f"The checkpoint's learning rate, {restored}, overrides the {asked} that the code asks for. To apply "
                f"the new one, {self._new_rate.format(rate=asked)}."
            )

    def recorded(self) -> Description:
        now = self.present.description()
        return dataclasses.replace(now, settings=now.settings | self._kept)

    def save_to(self, extras: Extras) -> None:
        held = self.present.held
        for name in self.present.rate_names:
            if name in self._kept and self._kept[name] != held.settings[name] and held.has_asked_value(name):
                del self._kept[name]  # It has been assigned by hand since.
                self._record = None
        if self._record is None:
            self._record = {}
            self.recorded().save_to(self._record)
        extras.values |= self._record
        self._resumed = None

    def note_addition(self) -> None:
        """Has the next checkpoint record what the present experiment has gained."""
        self._record = None

    def begin_call(self) -> None:
        self.present.add_actions()
        self.present.look()
        self._record = None

    def end_call(self) -> None:
        self.present.note_left()
