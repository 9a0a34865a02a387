"""Shows a run's progress: as a bar on a terminal or in a notebook, and as plain lines in a log file."""

import collections
import math
import sys
import time
from collections.abc import Callable
from typing import Any, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stationkeep.reporting import wording
from stationkeep.reporting.events import rewinds_to
from stationkeep.reporting.reporter import Event, Sink

_REDRAW_SECONDS = 0.5
_LINE_SECONDS = 30.0
# The kinds that can come at every step, and how many lines of each are printed before the rate is limited.
_BURSTS = {"train": 1, "eval": 20, "skip": 10, "export": 10}
_STYLES = {
    "damaged": "yellow",
    "skip": "yellow",
    "diagnosis": "yellow",
    "rollback": "yellow",
    "restart": "yellow",
    "signal": "yellow",
    "save_failed": "red",
}


class Progress(Sink):
    """Shows the step, the rate, the time left, the latest metrics and each incident on `file` (stdout).

    Args:
        is_kept: Whether the run has a `model_dir`, from which it can resume.
    """

    def __init__(
        self,
        file: TextIO | None = None,
        *,
        is_kept: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._file = file
        self._clock = clock
        self._status = _Status(is_kept)
        self._display: _Lines | _Bar | None = None

    def write(self, event: Event) -> None:
        now = self._clock()
        self._status.update(event, now)
        if self._display is None:
            self._display = self._choose_display()
        self._display.show(event, now)

    def close(self) -> None:
        if self._display is not None:
            self._display.close()

    def _choose_display(self) -> "_Lines | _Bar":
        file = self._file or sys.stdout
        # The live display also relays users' own prints, which must not be read as markup.
        console = Console(file=file, markup=False, emoji=False, highlight=False)
        if console.is_jupyter and self._file is None:
            return _NotebookBar(self._status, console)
        if file.isatty() and console.is_interactive:
            return _TerminalBar(self._status, console)
        return _Lines(self._status, file)


class _Status:
    """Tracks the run's step, its latest metrics and its speed."""

    def __init__(self, is_kept: bool) -> None:
        self._is_kept = is_kept
        self.step = 0
        self.target: int | None = None
        self.latest: dict[str, Event] = {}
        self.ended = False
        # Times and steps, a second or more apart. They span evaluations and saves, but not the first tracing.
        self._marks: collections.deque[tuple[float, int]] = collections.deque(maxlen=300)

    def update(self, event: Event, now: float) -> None:
        kind = event["kind"]
        if kind in ("train", "eval"):
            self.step = event["step"]
            self.latest[kind] = event
            if kind == "train" and (not self._marks or now - self._marks[-1][0] >= 1):
                self._marks.append((now, self.step))
        elif kind == "end":
            self.step = event["step"]
            self.ended = True
        elif (step := rewinds_to(event)) is not None:
            self.step = step
            self.target = event.get("target", self.target)
            self.latest = {name: seen for name, seen in self.latest.items() if seen["step"] <= step}
            self._marks.clear()

    def describe(self, event: Event) -> str | None:
        """Returns an incident in words, with what to do next after an unexpected end. Returns None otherwise."""
        text = wording.describe(event)
        match event["kind"] == "end" and event["outcome"]:
            case "data_exhausted":
                return f"{text}. To read it more than once, add `.repeat()` to `train_data`."
            case "preempted" | "paused" if self._is_kept:
                return f"{text}. This step is saved: run it again to resume."
        return text

    def position(self) -> str:
        return f"step {self.step}" if self.target is None else f"step {self.step}/{self.target}"

    def pace(self) -> str:
        if len(self._marks) > 1:
            first_time, first_step = self._marks[0]
            last_time, last_step = self._marks[-1]
            rate = (last_step - first_step) / (last_time - first_time)
        else:
            rate = self.latest.get("train", {}).get("steps_per_second") or 0
        if not 0 < rate < math.inf:
            return ""
        text = f"{rate:.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s"
        if self.target is None or self.step >= self.target or self.ended:
            return text
        return f"{text}, {wording.duration((self.target - self.step) / rate)} left"

    def metrics(self, kind: str) -> str:
        return wording.metrics(self.latest.get(kind, {}).get("metrics"))


def _encodable(text: str, file: Any) -> str:
    encoding = getattr(file, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _Lines:
    """Prints plain lines. The newest event of a rate-limited kind is held back until the next incident."""

    def __init__(self, status: _Status, file: TextIO) -> None:
        self._status = status
        self._file = file
        self._paid_until = dict.fromkeys(_BURSTS, -math.inf)
        self._held: dict[str, Event] = {}

    def show(self, event: Event, now: float) -> None:
        kind = event["kind"]
        if kind in _BURSTS:
            earlier = self._held.pop(kind, None)
            if kind == "skip" and earlier:
                event = {**event, "count": earlier["count"] + event["count"]}
            if self._paid_until[kind] - now > (_BURSTS[kind] - 1) * _LINE_SECONDS:
                self._held[kind] = event
            else:
                self._paid_until[kind] = max(self._paid_until[kind], now) + _LINE_SECONDS
                self._print(event)
        elif kind == "start" or wording.describe(event):
            self.close()
            self._print(event)

    def close(self) -> None:
        held, self._held = self._held, {}
        for event in held.values():
            self._print(event)

    def _print(self, event: Event) -> None:
        match event["kind"]:
            case "start":
                text = "started"
            case "train":
                text = "; ".join(filter(None, [wording.metrics(event.get("metrics")), self._status.pace()]))
            case "eval":
                text = f"evaluated: {wording.metrics(event.get('metrics'))}"
            case _:
                text = str(self._status.describe(event))
        self._file.write(_encodable(f"{wording.line(event, text, self._status.target)}\n", self._file))
        self._file.flush()


class _Bar:
    """A bar over the latest metrics, redrawn in place, and a line for each incident."""

    def __init__(self, status: _Status, console: Console) -> None:
        self._status = status
        self._console = console
        self._redraw_due = -math.inf

    def show(self, event: Event, now: float) -> None:
        kind = event["kind"]
        if text := self._status.describe(event):
            style = "red" if event.get("outcome") == "failed" else _STYLES.get(kind, "")
            self._print(self._text(wording.line(event, text), style))
        # Until there are numbers to show, drawing does not count against the rate.
        if now >= self._redraw_due or kind in ("rollback", "end"):
            self._redraw_due = now + (_REDRAW_SECONDS if self._status.latest else 0)
            self._draw()

    def close(self) -> None:
        self._draw()

    def _text(self, text: str, style: str = "") -> Text:
        return Text(_encodable(text, self._console), style)

    def _picture(self) -> Table:
        status = self._status
        bar = ProgressBar(total=status.target, completed=status.step, width=30)
        top = Table.grid(padding=(0, 1))
        top.add_row(
            Text(status.position(), "bold"), "" if status.target is None else bar, Text(status.pace())
        )
        rows = Table.grid(padding=(0, 1))
        for kind in ("train", "eval"):
            if text := status.metrics(kind):
                rows.add_row(Text(kind, "dim"), self._text(text))
        picture = Table.grid()
        picture.add_row(Group(top, rows))
        return picture

    def _print(self, line: Text) -> None:
        raise NotImplementedError

    def _draw(self) -> None:
        raise NotImplementedError


class _TerminalBar(_Bar):
    def __init__(self, status: _Status, console: Console) -> None:
        super().__init__(status, console)
        # Prints and warnings go above the bar, unless the user sent them somewhere else.
        self._live = Live(
            console=console,
            auto_refresh=False,
            redirect_stdout=console.file is sys.stdout,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._live.start()
        console.show_cursor(True)  # A killed run could not give a hidden cursor back.

    def close(self) -> None:
        self._live.update(self._picture())
        self._live.stop()

    def _print(self, line: Text) -> None:
        self._console.print(line)

    def _draw(self) -> None:
        self._live.update(self._picture(), refresh=True)


class _NotebookBar(_Bar):
    """Updates one output of the cell. Rich's own live display would need ipywidgets."""

    def __init__(self, status: _Status, console: Console) -> None:
        from IPython.display import display

        super().__init__(status, console)
        self._output = display(self._picture(), display_id=True)

    def _print(self, line: Text) -> None:
        print(line.plain, flush=True)

    def _draw(self) -> None:
        self._output.update(self._picture())
