"""The id of a run, which a tracker can know it by."""

import contextlib
import json
import os
import re
import uuid

from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Ledger, UnreadableLedger
from stationkeep.storage import lock, paths
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage

# A restart sets the private folder's JSON files aside with the old run, and a fork copies none of them.
_FILE = os.path.join(paths.PRIVATE, "id.json")
# The run's own lock would not do, since its writer holds that for as long as it trains.
_LOCKED_FOLDER = os.path.join(paths.PRIVATE, "id_lock")
_LOCK_SECONDS = 120
# The ids that `run_id` has returned in this process, and that a tracker may therefore be logging to.
_GIVEN_OUT: set[str] = set()


def run_id(model_dir: paths.PathLike) -> str:
    """Returns the id of the run in a directory: 32 hex digits. Give it to a tracker, so that a resume continues there.

    The first call draws the id and stores it, also before the run has begun or while it trains. Every worker gets the
    same one, and it moves with the directory. A fork has its own, and so has the new run after `on_change="restart"`.

    ```python
    name = sk.run_id("runs/mlp")  # As in `wandb.init(id=name, resume="allow")`.
    ```
    """
    found = id_of(paths.normalize(model_dir))
    _GIVEN_OUT.add(found)
    return found


def id_of(directory: str, storage: Storage = DEFAULT_STORAGE) -> str:
    """Returns the id that is stored in `directory`, after storing a new one if there is none."""
    if paths.is_local_file(directory):
        raise NotADirectoryError(f"`model_dir` must be a directory, and {directory} is a file.")
    with contextlib.suppress(UnreadableLedger):
        if _FILE in Ledger.read(directory, storage).setting_aside:
            # A kill has interrupted a restart, so the file may still be the old run's. The lock finishes the move.
            with CheckpointDirectory(directory, storage=storage, managed=False).lock(_LOCK_SECONDS):
                pass
    if found := _read(directory, storage):
        return found
    # The workers of a new run all come here at once.
    with lock.locked(os.path.join(directory, _LOCKED_FOLDER), storage, _LOCK_SECONDS):
        if not (found := _read(directory, storage)):
            found = uuid.uuid4().hex
            storage.write(os.path.join(directory, _FILE), json.dumps({"id": found}).encode())
    return found


def require_not_given_out(set_aside_in: str, storage: Storage) -> None:
    """Raises if the script holds the id of a run that has just been set aside, and would take it for the new run's."""
    old = None
    with contextlib.suppress(ValueError):
        old = _read(set_aside_in, storage) if _GIVEN_OUT else None
    if old in _GIVEN_OUT:
        raise RuntimeError(
            f"The old run has been set aside in {set_aside_in}, and the id that `run_id` gave this script has gone "
            "with it. Nothing was trained, since a tracker would mix the two runs. Start the script again, and it "
            "gets the new run's id."
        )


def _read(directory: str, storage: Storage) -> str | None:
    path = os.path.join(directory, _FILE)
    if (content := storage.read_if_present(path)) is None:
        return None
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        if re.fullmatch("[0-9a-f]{32}", found := json.loads(content)["id"]):
            return found
    raise ValueError(
        f'{path} is damaged. Write {{"id": "..."}} there with the id that your tracker has, or delete it for a new id.'
    )
