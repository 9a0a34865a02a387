"""Starts a new run from a step of another, and copies the event log that leads up to that step."""

import os
import time
from typing import Any

from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.fork import copy_run
from stationkeep.reporting import events
from stationkeep.reporting.reading.overview import Overview
from stationkeep.reporting.reading.run_directory import RunDirectory
from stationkeep.reporting.reporter import Event
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE


def fork(
    model_dir: paths.PathLike, new_dir: paths.PathLike, step: int | None = None, *, keep_data: bool = False
) -> int:
    """Starts `new_dir` from a kept step of a run, with all its state, its exports and its history. Returns the step.

    The same call in `new_dir` ends bit for bit as the parent does. The parent is only read, and may be training.

    ```python
    sk.fork("runs/mlp", "runs/lower_rate")  # Then train there, with `on_change="apply"`.
    ```

    Args:
        new_dir: It must be empty, or not exist.
        step: By default that of the newest checkpoint.
        keep_data: True also copies the training rows that a run with `keep_data=True` has saved.
    """
    source, target = paths.normalize(model_dir), paths.normalize(new_dir)
    if not DEFAULT_STORAGE.exists(source):
        raise FileNotFoundError(f"{source} does not exist.")
    home = os.path.join(source, "")
    is_ours = DEFAULT_STORAGE.exists(os.path.join(source, paths.PRIVATE))
    found = Overview(RunDirectory(source)).exports if is_ours else ()
    exports = [path.removeprefix(home) for path in found if path.startswith(home)]
    return copy_run(
        source, target, step, exports, lambda chosen: _copy_log(source, target, chosen), keep_data
    )


def _copy_log(source: str, target: str, chosen: Entry) -> None:
    # A `Controller` keeps its log in the private folder.
    is_public = DEFAULT_STORAGE.exists(os.path.join(source, events.FILE_NAME))
    log_name = events.FILE_NAME if is_public else os.path.join(paths.PRIVATE, events.FILE_NAME)
    has_log = is_public or DEFAULT_STORAGE.exists(os.path.join(source, log_name))
    kept = _leading_to(list(RunDirectory(source).events()), chosen) if has_log else []
    now: dict[str, Any] = {"time": time.time(), "step": chosen.step}
    kept += [
        {**now, "kind": "fork", "parent": source},
        {**now, "kind": "end", "outcome": "paused", "reason": "it is a fork that has not trained yet"},
    ]
    lines = "".join(f"{events.strict_json(event)}\n" for event in kept)
    DEFAULT_STORAGE.write(os.path.join(target, log_name), lines.encode())


def _leading_to(logged: list[Event], chosen: Entry) -> list[Event]:
    """Returns the events that lead up to the checkpoint `chosen`, without their batches.

    A save is logged once it is written, which may be after the events of later steps.
    """
    saves = (i for i, event in enumerate(logged) if event["kind"] == "save" and event["step"] == chosen.step)
    logged = logged[: max(saves, default=len(logged)) + 1]
    rewound = max((i for i, event in enumerate(logged) if events.rewinds_to(event) is not None), default=0)
    kept = [event for i, event in enumerate(logged) if i <= rewound or event["step"] <= chosen.step]
    return [{name: value for name, value in event.items() if name != "batch"} for event in kept]
