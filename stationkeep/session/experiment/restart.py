"""Sets a run aside, with its log, its summaries and its exports. The user's own files stay where they are."""

import os
import re
from collections.abc import Iterable

from stationkeep.checkpoints.files import set_aside as set_aside_files
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.reporting import events
from stationkeep.reporting.reading.overview import Overview
from stationkeep.reporting.reading.run_directory import RunDirectory
from stationkeep.storage import paths

_BY_FOLDER = {
    "": rf"{re.escape(events.FILE_NAME)}|{re.escape(paths.SWEEP_FILE)}|events\.out\.tfevents\..*",
    paths.parts_of(events.FILE_NAME): events.PART_NAME,
    "train": r"events\.out\.tfevents\..*",
    "validation": r"events\.out\.tfevents\..*",
    "incidents": r"step-\d+(-\d+)?\.npz",
}


def export_directories(directory: CheckpointDirectory) -> list[str]:
    return list(Overview(RunDirectory(directory.path)).exports)


def set_aside(directory: CheckpointDirectory, outputs: Iterable[str]) -> str:
    """Moves the run into a folder of its directory, and returns that folder. The caller must hold the lock.

    Args:
        outputs: The files that callbacks write, which the next run would overwrite. `{...}` stands for a number.
    """
    storage = directory.storage
    home = os.path.join(directory.path, "")
    files = []
    for path in export_directories(directory):
        exports = CheckpointDirectory(path, storage=storage)
        if path.startswith(home):
            files += [os.path.join(path.removeprefix(home), name) for name in set_aside_files.of(exports)]
        else:  # The old run's best score would keep the next run from exporting.
            with exports.lock():
                set_aside_files.move(exports, [])
    patterns = list(_BY_FOLDER.items())
    for folder, name in (os.path.split(p.removeprefix(home)) for p in outputs if p.startswith(home)):
        pattern = r"(-?[\d.e+-]+|nan|inf)".join(map(re.escape, re.split(r"\{[^}]*\}", name)))
        patterns.append((folder, rf"{pattern}(\.index|\.data-\d+-of-\d+)?"))
    for folder, pattern in patterns:
        inside = storage.names_if_directory(os.path.join(directory.path, folder).rstrip("/"))
        files += [os.path.join(folder, name) for name in inside if re.fullmatch(pattern, name)]
    return set_aside_files.move(directory, files)
