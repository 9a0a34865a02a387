"""Decides which checkpoints that the ledger does not list belong to the run, and which are the user's own."""

import os
import re
import time

from stationkeep.checkpoints.files import bundles, state_file
from stationkeep.checkpoints.files.ledger import Entry, Ledger, step_in
from stationkeep.storage import paths
from stationkeep.storage.storage import Storage


def adopt(
    ledger: Ledger, path: str, name: str, present: set[str], storage: Storage, *, managed: bool
) -> None:
    """Adds the run's unlisted checkpoints to `ledger`. `name` and `managed` are as in `CheckpointDirectory`."""
    listed, times, last_preserved = state_file.read(path, storage)
    ledger.last_preserved = ledger.last_preserved or last_preserved
    known = {*(entry.name for entry in ledger.entries), *ledger.discarded, *ledger.left_alone}
    numbered = {found for found in present if re.fullmatch(rf"{re.escape(name)}-\d+", found)}
    # Only a manager records times. `save_weights` and `Checkpoint.save` rewrite the file without them.
    candidates = (numbered | set(times)) - known
    extras = bundles.files_in(os.path.join(path, paths.EXTRAS), storage) if candidates else {}
    with_extras = {found for found in candidates if f"state.{found}" in extras}
    ours = with_extras | (set(times) if managed else set())
    is_new = managed and not (ledger.entries or with_extras)
    names = {
        found
        for found in candidates
        if found in ours or is_new or _may_hold_a_run(os.path.join(path, found), storage)
    }
    if is_new and not names:
        names = set(listed) - known

    # A checkpoint that the `checkpoint` file omits was kept on purpose, or its writer died before listing it.
    order = [found for found in listed if found in names or found in known]
    newest = step_in(order[-1]) if order else max((entry.step for entry in ledger.entries), default=-1)
    older = {found for found in names - set(order) if step_in(found) < newest}
    ranked = [found for found in order if found in names] + sorted(names - set(order) - older, key=step_in)

    def entry(found: str) -> Entry:
        when = times.get(found, time.time())
        return Entry(found, step_in(found), when, preserved=found in older, foreign=found not in ours)

    ledger.entries = [*map(entry, sorted(older, key=step_in)), *ledger.entries, *map(entry, ranked)]


def _may_hold_a_run(prefix: str, storage: Storage) -> bool:
    """Returns whether a checkpoint has `global_step`, or is damaged and so must not be passed over in silence."""
    try:
        return any(key.startswith("global_step/") for key in bundles.Bundle(prefix, storage).shapes)
    except bundles.Damaged:
        return True
