"""Writes and reads `events.jsonl`, which has one strict JSON object per line. It needs no TensorFlow.

In a bucket, the log goes on in the numbered files of `events.jsonl.parts/`.
"""

import contextlib
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from stationkeep.reporting.reporter import Event, Sink, flush_seconds_for
from stationkeep.storage import paths
from stationkeep.storage.growing import GrowingLog
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage

FILE_NAME = "events.jsonl"
PART_NAME = r"[0-9]{8}\.jsonl"

# A line that nests deeper than this counts as damaged. Python itself gives up at about a thousand levels.
DEEPEST = 100
# A line of more characters than this counts as damaged too.
LONGEST = 16 << 20
_STRINGS = re.compile(r'"(?:[^"\\]|\\.)*"?')
_BRACKETS = re.compile(r"[][{}]")
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# Any line but a `train` or `save` one as `EventLog` writes it, with the newline before it.
_NOT_ROUTINE = re.compile(r'\n(?!\{"time":[^,]*,"step":[^,]*,"kind":"(?:train|save)").+')
_encode_strictly = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":")).encode


def strict_json(value: Any) -> str:
    """Returns `value` as one line of JSON, with NaN and the infinities as strings."""
    try:
        return _encode_strictly(value)
    except ValueError:
        return _encode_strictly(json.loads(json.dumps(value), parse_constant=str))


class EventLog(Sink):
    """Appends events to a file. Events that a full disk or an outage keeps out are written later."""

    def __init__(self, path: paths.PathLike, storage: Storage = DEFAULT_STORAGE) -> None:
        self._path = paths.normalize(path)
        # Training must not wait for the log, and the next flush tries again.
        self._storage = storage.without_retries()
        # A local write takes microseconds, so every line goes out at once and a kill loses none.
        self.flush_seconds = flush_seconds_for(self._path, local=0.0)
        self._unwritten = bytearray()
        self._has_looked = self._has_ended = False
        # A run that was copied from a bucket goes on in its last part.
        self._last_file = self._path
        self._in_bucket: GrowingLog[bytes] | None = None
        if paths.is_bucket(self._path):
            self._in_bucket = GrowingLog(
                self._path, storage, lambda _: (self._next_part(storage), b""), bytes
            )

    def write(self, event: Event) -> None:
        self._unwritten += f"{strict_json(event)}\n".encode()
        self._has_ended = event["kind"] in ("end", "stalled")

    def flush(self) -> None:
        if self._in_bucket is None:
            return self._append()
        lines, self._unwritten = bytes(self._unwritten), bytearray()
        self._in_bucket.add(lines.splitlines(keepends=True))
        if self._has_ended:  # The next sink reads the log, or the process is about to end.
            self._in_bucket.finish()

    def close(self) -> None:
        if self._in_bucket:
            self._in_bucket.finish()

    def _next_part(self, storage: Storage) -> str:
        if not storage.exists(self._path):
            return self._path
        numbers = [int(os.path.basename(part).partition(".")[0]) for part in _parts(self._path, storage)]
        return os.path.join(paths.parts_of(self._path), f"{max(numbers, default=0) + 1:08d}.jsonl")

    def _append(self) -> None:
        while self._unwritten:
            if not self._has_looked:
                self._storage.make_directory(os.path.dirname(self._path))
                self._last_file = [self._path, *_parts(self._path, self._storage)][-1]
                self._end_torn_line()
            # An upload that fails may have stored a part. A local write tells how far it got.
            self._has_looked = paths.is_local(self._path)
            written = self._storage.append(self._last_file, bytes(self._unwritten))
            del self._unwritten[:written]
            self._has_looked = True

    def _end_torn_line(self) -> None:
        size = self._storage.size(self._last_file) if self._storage.exists(self._last_file) else 0
        if size and self._storage.read(self._last_file, size - 1) != b"\n":
            self._unwritten[:0] = b"\n"


def _parts(path: str, storage: Storage) -> list[str]:
    folder = paths.parts_of(path)
    names = storage.names_if_directory(folder)
    return [os.path.join(folder, name) for name in names if re.fullmatch(PART_NAME, name)]


def read_events(
    path: paths.PathLike,
    storage: Storage = DEFAULT_STORAGE,
    *,
    skim: bool = False,
    on_garbled: Callable[[str], None] = lambda _: None,
) -> Iterator[Event]:
    """Yields a log's events as they were written, passing over lines that are blank, torn or not events.

    Non-finite numbers are still strings: see `with_floats`. A missing file raises `FileNotFoundError`.

    Args:
        skim: Leaves out most `train` and `save` lines, unparsed, but never the last of each in a `fit`.
        on_garbled: Is called with each bad line that an interrupted write cannot explain, such as a whole object
            that is not an event, or a lone field.
    """
    path = paths.normalize(path)
    # A part is complete before the next begins, so on a live run, listing first leaves no gap.
    for file in [path, *_parts(path, storage)]:
        yield from _events_in(file, storage, skim, on_garbled)


def _events_in(path: str, storage: Storage, skim: bool, on_garbled: Callable[[str], None]) -> Iterator[Event]:
    with (
        storage.open(path) as binary,
        io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace") as text,
    ):
        while block := text.read(1 << 18) + text.readline(LONGEST):
            start = block.rfind("\n", 0, -1) + 1
            if len(block) - start > LONGEST:
                on_garbled(block[start : start + 200])
                rest = block[-1]
                block = f"{block[:start]}\n"
                while rest and not rest.endswith("\n"):
                    rest = text.readline(LONGEST)
            lines = _skimmed(f"\n{block}") if skim else block.split("\n")
            lines = [line for line in lines if line and not line.isspace()]
            for line, event in zip(lines, _parse(lines), strict=True):
                if type(event) is dict and type(event.get("step")) is int and type(event.get("kind")) is str:
                    yield event
                elif (
                    0 < line.count("{") <= line.count("}")
                    or line.lstrip().startswith('"')
                    or _is_too_deep(line)
                ):
                    on_garbled(line.strip())
            # On a live run the rest of this line may be on its way, and it is not a line of its own.
            if not block.endswith("\n"):
                return


def _skimmed(block: str) -> list[str]:
    """Returns the lines that are not routine, and the last `train` and `save` lines of each `fit`.

    Each line, in `block` and in the result, has a newline before it.
    """
    kept = {found.start(): found[0] for found in _NOT_ROUTINE.finditer(block)}
    restarts = [start for start, line in kept.items() if '"start"' in line]
    for begin, end in itertools.pairwise([0, *restarts, len(block)]):
        for kind in ("train", "save"):
            start = end
            while (found := block.rfind(f'"kind":"{kind}"', begin, start)) >= 0:
                start = block.rfind("\n", 0, found)
                stop = block.find("\n", found)
                line = block[start : stop if stop > 0 else None]
                [event] = _parse([line])
                if type(event) is dict and event.get("kind") == kind:
                    kept[start] = line
                    break
    return [kept[start] for start in sorted(kept)]


def _parse(lines: list[str]) -> list[Any]:
    """Returns each line's value, or None for a line that is not JSON."""
    return _parse_together(["null" if len(line) > DEEPEST and _is_too_deep(line) else line for line in lines])


def _parse_together(lines: list[str]) -> list[Any]:
    """Parses many lines in one call, which is faster and lets their keys share memory. It bisects on an error."""
    with contextlib.suppress(ValueError, RecursionError):  # The open brackets of torn lines add up.
        parsed = json.loads(f"[{','.join(lines)}]")
        if len(parsed) == len(lines):
            return list(parsed)
    half = len(lines) // 2
    return _parse_together(lines[:half]) + _parse_together(lines[half:]) if half else [None]


def _is_too_deep(line: str) -> bool:
    if line.count("[") + line.count("{") <= DEEPEST:
        return False
    changes = (1 if found[0] in "[{" else -1 for found in _BRACKETS.finditer(_STRINGS.sub("", line)))
    return any(depth > DEEPEST for depth in itertools.accumulate(changes))


def with_floats(value: Any) -> Any:
    """Turns the log's spellings of NaN and the infinities back into floats, at any depth."""
    if isinstance(value, str):
        return _NON_FINITE.get(value, value)
    if isinstance(value, list):
        return [with_floats(item) for item in value]
    if isinstance(value, dict):
        return {name: with_floats(item) for name, item in value.items()}
    return value


def rewinds_to(event: Event) -> int | None:
    """Returns the step that a `start` or `rollback` event goes back to, or None for any other event.

    Everything that was logged earlier for later steps is abandoned.
    """
    kind = event["kind"]
    step = event["step"] if kind == "start" else event.get("to_step") if kind == "rollback" else None
    return step if type(step) is int else None
