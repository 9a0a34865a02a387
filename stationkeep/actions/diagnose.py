"""Tells why a step was skipped, or a run rolled back."""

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
    in the run, and a failure of its own is a warning. `stationkeep explain` prints what it has found.

    ```python
    trainer.add_action(actions.Diagnose())
    ```

    Args:
        max_incidents: How many it diagnoses, across restarts. Later ones are only counted.
        save_batches: Keeps each batch in `incidents/`, for `numpy.load`. False keeps your data off the disk.
    """

    rewinds = False

    def __init__(self, max_incidents: int = 10, save_batches: bool = True) -> None:
        self.max_incidents = _checks.integer("max_incidents", max_incidents, minimum=0)
        self.save_batches = _checks.one_of("save_batches", save_batches, (False, True))
        self.state = {"found": [], "failures": 0}

    def __call__(self, output: Output) -> None:
        return None

    def on_incident(self, incident: Incident) -> None:
        if len(self.state["found"]) + self.state["failures"] >= self.max_incidents:
            return
        try:
            found = incident.diagnose()
            # Steps come round again after a rollback, and a NaN weight fails one step after another.
            if (
                found is None
                or (key := [found.step, found.cause, found.where, found.rows]) in self.state["found"]
            ):
                return
            self.state["found"].append(key)
            fields = {"cause": found.cause, "where": found.where, "rows": found.rows, "after": incident.kind}
            self.run.log_event_at(found.step, "diagnosis", **fields, **found.details, **self._saved(found))
        except Exception as error:
            self.state["failures"] += 1
            self.run.warn(f"`Diagnose` failed, and the run goes on. {type(error).__name__}: {error}")

    def _saved(self, found: Diagnosis) -> dict[str, str]:
        """The event's field for the batch's file, if it gets one."""
        model_dir, storage = self.run.model_dir, DEFAULT_STORAGE
        if not (self.save_batches and model_dir and (batch := found.batch()) and self.run.is_chief):
            return {}
        try:
            storage.make_directory(directory := os.path.join(model_dir, _DIRECTORY))
            taken = storage.names_in(directory)
            # A kill may have lost the count, but not the files.
            if sum(bool(re.fullmatch(r"step-\d+(-\d+)?\.npz", name)) for name in taken) >= self.max_incidents:
                return {}
            names = (f"step-{found.step}{f'-{n}' if n > 1 else ''}.npz" for n in itertools.count(1))
            name = next(name for name in names if name not in taken)
            np.savez(content := io.BytesIO(), **batch)
            storage.write(os.path.join(directory, name), content.getvalue())
        except OSError as error:
            self.run.warn(f"`Diagnose` could not save a batch, and the run goes on: {error}")
            return {}
        return {"batch": f"{_DIRECTORY}/{name}"}
