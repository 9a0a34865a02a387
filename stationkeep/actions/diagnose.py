"""Finds out why a step was skipped or a run was rolled back."""

import io
import itertools
import os
import re

import numpy as np

from stationkeep import _checks
from stationkeep.actions.base import Action, Output
from stationkeep.actions.incident import Diagnosis, Incident
from stationkeep.storage.storage import DEFAULT_STORAGE

_DIRECTORY = "incidents"


class Diagnose(Action):
    """Runs a skipped step again under inspection, and logs its `cause`, `where` it lies and which `rows` cause it.

    After a guard's rollback it replays the lost steps, to find the first that was out of line. It changes nothing
    in the run, and only warns if it fails. `stationkeep explain` prints what it has found.

    ```python
    trainer.add_action(actions.Diagnose())
    ```

    Args:
        max_incidents: How many incidents it diagnoses, across restarts. Later ones are only counted.
        save_batches: True keeps each batch in `incidents/`, for `numpy.load`. That puts your data on the disk.
    """

    rewinds = False

    def __init__(self, max_incidents: int = 10, save_batches: bool = False) -> None:
        self.max_incidents = _checks.integer("max_incidents", max_incidents, minimum=0)
        self.save_batches = _checks.one_of("save_batches", save_batches, (False, True))
        self.state = {"found": [], "failures": 0}
        self._pending: Diagnosis | None = None

    def __call__(self, output: Output) -> None:
        self._report_pending()

    def end(self, outcome: str) -> None:
        self._report_pending()

    def _report_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self._report(pending, "skip")

    def on_incident(self, incident: Incident) -> None:
        if len(self.state["found"]) + self.state["failures"] >= self.max_incidents:
            return
        if incident.kind == "skip" and self._pending:
            return
        try:
            found = incident.diagnose()
            if found and found.cause == "update" and incident.kind == "skip":
                # The fault may have begun earlier. If a rollback follows, its replay can tell when.
                self._pending = found
            elif found:
                self._pending = None
                self._report(found, incident.kind)
        except Exception as error:
            self.state["failures"] += 1
            self.run.warn(f"`Diagnose` failed, and the run goes on. {type(error).__name__}: {error}")

    def _report(self, found: Diagnosis, kind: str) -> None:
        # A rollback repeats steps, and the same finding is logged only once.
        key = [found.step, found.cause, found.where, found.rows]
        if key not in self.state["found"]:
            self.state["found"].append(key)
            fields = {"cause": found.cause, "where": found.where, "rows": found.rows, "after": kind}
            self.run.log_event_at(found.step, "diagnosis", **fields, **found.details, **self._saved(found))

    def _saved(self, found: Diagnosis) -> dict[str, str]:
        """Saves the batch if `save_batches` asks for it, and returns the event's field that names the file, or {}."""
        model_dir = self.run.model_dir
        if not (self.save_batches and model_dir):
            return {}
        batch = found.batch()
        if not (batch and self.run.is_chief):
            return {}
        directory = os.path.join(model_dir, _DIRECTORY)
        try:
            DEFAULT_STORAGE.make_directory(directory)
            taken = DEFAULT_STORAGE.names_in(directory)
            # The files are counted too, since a killed run may have lost the count in `state`.
            if sum(bool(re.fullmatch(r"step-\d+(-\d+)?\.npz", name)) for name in taken) >= self.max_incidents:
                return {}
            names = (f"step-{found.step}{f'-{n}' if n > 1 else ''}.npz" for n in itertools.count(1))
            name = next(name for name in names if name not in taken)
            content = io.BytesIO()
            np.savez(content, **batch)
            DEFAULT_STORAGE.write(os.path.join(directory, name), content.getvalue())
        except OSError as error:
            self.run.warn(f"`Diagnose` could not save a batch, and the run goes on: {error}")
            return {}
        return {"batch": f"{_DIRECTORY}/{name}"}
