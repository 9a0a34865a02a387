"""Reads a run's directory from outside the run. Nothing here writes, and a disk or a bucket needs no TensorFlow."""

import functools
import heapq
import itertools
import os
import re
from collections.abc import Iterable, Iterator

from stationkeep.checkpoints import description
from stationkeep.checkpoints.files.ledger import Entry, Ledger, UnreadableLedger, ledger_path
from stationkeep.reporting import events
from stationkeep.reporting.reporter import BUILT_IN_KINDS, Event
from stationkeep.storage import lock, paths
from stationkeep.storage.storage import DEFAULT_STORAGE

_LATEST_TIME = 1e11
_QUOTED = 80


class RunDirectory:
    def __init__(self, path: paths.PathLike) -> None:
        self.path = paths.normalize(path)
        self._private = os.path.join(self.path, paths.PRIVATE)
        # A Controller's log, and a Trainer's. A run that moved from one to the other has both.
        logs = [os.path.join(directory, events.FILE_NAME) for directory in (self._private, self.path)]
        self._logs = list(filter(DEFAULT_STORAGE.exists, logs))
        # What is wrong with each ledger or log that has been read, by its path.
        self.faults: dict[str, str] = {}
        if not DEFAULT_STORAGE.exists(self.path):
            if DEFAULT_STORAGE.exists(f"{self.path}.index"):
                raise ValueError(f"{self.path} is a checkpoint, not a run. Give the run's directory.")
            raise FileNotFoundError(f"{self.path} does not exist.")
        self.ledger(self.path)  # A newer format is refused before its log is misread.
        if not DEFAULT_STORAGE.exists(self._private) and next(self.events(), None) is None:
            if self._logs:
                lack = "holds no events (lines of UTF-8 JSON with an integer `step` and a `kind`)"
            else:
                lack = "is missing"
            raise ValueError(
                f"{self.path} is not a run: its {events.FILE_NAME} {lack}. Give the `model_dir` of a Trainer, "
                "or the checkpoint directory of a Controller."
            )

    def events(self, *, skim: bool = False) -> Iterator[Event]:
        logs = [
            events.read_events(log, skim=skim, on_garbled=functools.partial(self._note_garbled, log))
            for log in self._logs
        ]
        merged = logs[0] if len(logs) == 1 else heapq.merge(*logs, key=lambda event: time_of(event) or 0)
        return self._resolved(merged)

    def _resolved(self, logged: Iterator[Event]) -> Iterator[Event]:
        """Yields the events with their paths brought up to date, in case the directory was moved or copied."""
        homes: set[str] = set()
        for event in logged:
            kind = event["kind"]
            if kind == "train":
                yield event
                continue
            home = event.get("directory") if kind == "start" else None
            # The first release logged no directory, but the paths of its checkpoints show it.
            if kind in ("save", "restore", "damaged"):
                home = os.path.dirname(str(event.get("path")))
            if isinstance(home, str) and home:
                home = home.removesuffix(f"/{paths.HIDDEN}")
                if home != self.path:
                    homes.add(home)
            if kind == "export" and not homes:
                homes.update(self._old_home_of(str(event.get("path"))))
            if homes and kind in BUILT_IN_KINDS:
                self._replace_homes(event, homes)
            yield event

    def _replace_homes(self, event: Event, homes: set[str]) -> None:
        """Replaces the run's former directories with its current one, in the fields that may hold a path."""
        for field in ("path", "reason", "message"):
            if isinstance(text := event.get(field), str):
                old = "|".join(map(re.escape, sorted({*homes, self.path}, key=len, reverse=True)))
                event[field] = re.sub(f"(?<![\\w./])({old})(?=/)", lambda _: self.path, text)

    def _old_home_of(self, export: str) -> list[str]:
        home, name = os.path.split(os.path.dirname(export))
        is_here = (
            home != self.path and name and DEFAULT_STORAGE.exists(ledger_path(os.path.join(self.path, name)))
        )
        return [home] if is_here else []

    def _note_garbled(self, log: str, line: str) -> None:
        self.faults.setdefault(
            log,
            "it has lines that are not JSON with an integer `step` and a `kind`, which were passed over. "
            f"The first begins {line[:_QUOTED]}",
        )

    def set_aside(self) -> list[str]:
        """Returns the directories of the runs that restarts have replaced here, the oldest first."""
        home = os.path.join(self.path, paths.SET_ASIDE)
        numbers = sorted(filter(str.isdecimal, DEFAULT_STORAGE.names_if_directory(home)), key=int)
        folders = (os.path.join(home, number) for number in numbers)
        return [folder for folder in folders if DEFAULT_STORAGE.exists(os.path.join(folder, paths.PRIVATE))]

    def has_writer(self) -> bool | None:
        return lock.has_writer(self.path, DEFAULT_STORAGE)

    def ledger(self, directory: str) -> Ledger:
        try:
            return Ledger.read(directory)
        except UnreadableLedger as error:
            self.faults[ledger_path(directory)] = f"it cannot be read ({error.__cause__})"
        except NotADirectoryError:
            pass
        return Ledger()

    def export_ledgers(self, logged: Iterable[str]) -> dict[str, Ledger]:
        """Returns the ledger of each of this run's export directories, by path.

        `logged` holds the directories that the log names, which may be from before the run was moved.
        """
        inside = {os.path.join(self.path, name) for name in DEFAULT_STORAGE.possible_folders_in(self.path)}
        outside = set()
        for directory in logged:
            parts = [part for part in directory.split("/") if part]
            inside.update(os.path.join(self.path, *parts[start:]) for start in range(len(parts)))
            # Reading a run must not contact another kind of server just because its log names one.
            if paths.is_local(directory) or directory.partition("://")[0] == self.path.partition("://")[0]:
                outside.add(directory)
        found = {}
        for directory in sorted(inside | outside):
            if not DEFAULT_STORAGE.exists(ledger_path(directory)):
                continue
            ledger = self.ledger(directory)
            if directory in inside:
                is_ours = ledger_path(directory) in self.faults or any(e.info for e in ledger.entries)
            else:
                is_ours = any(self._is_at(entry.info.get("run")) for entry in ledger.entries)
                self.faults.pop(ledger_path(directory), None)  # Nothing says that it is this run's.
            if is_ours:
                found[directory] = ledger
        return found

    def _is_at(self, path: str | None) -> bool:
        if path is None or not os.path.isabs(path):
            return path == self.path
        return os.path.realpath(path) == os.path.realpath(self.path)


def differing_settings(runs: list[RunDirectory]) -> tuple[dict[str, dict[str, str]], list[RunDirectory]]:
    """Returns the settings that differ, as `{setting: {run's path: value}}`, and the runs that recorded none."""
    read = {run.path: description.read(run.path, DEFAULT_STORAGE) for run in runs}
    known = {path: own for path, own in read.items() if own is not None}
    pairs = itertools.combinations(known.values(), 2)
    names = dict.fromkeys(each.name for pair in pairs for each in description.differences(*pair))
    found = {
        name: {path: str(own.settings.get(name, description.ABSENT)) for path, own in known.items()}
        for name in names
    }
    for name in (name for own in known.values() for name in own.environment):
        if name.startswith(description.VERSIONS):
            versions = {path: own.environment.get(name, description.ABSENT) for path, own in known.items()}
            if len(set(versions.values()) - {description.ABSENT}) > 1:
                found[name] = versions
    return found, [run for run in runs if run.path not in known]


def prefix_of(directory: str, entry: Entry) -> str | None:
    """Returns the prefix of a checkpoint's files, or None if they are gone or not yet in place."""
    homes = (directory, os.path.join(directory, paths.HIDDEN))
    prefixes = (os.path.join(home, entry.name) for home in homes)
    return next((prefix for prefix in prefixes if DEFAULT_STORAGE.exists(f"{prefix}.index")), None)


def time_of(event: Event) -> float | None:
    time = event.get("time")
    return time if isinstance(time, int | float) and 0 <= time < _LATEST_TIME else None
