"""Formats events as single lines of plain text, whatever users put in them."""

import time
from typing import Any

from stationkeep.reporting import diagnoses, values
from stationkeep.reporting.events import with_floats
from stationkeep.reporting.reporter import Event

# Far more than any run takes, and far less than overflows in a sum.
_LONGEST_SECONDS = 1e11


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def metrics(named: Any) -> str:
    return values.printable(", ".join(f"{name} {number(value)}" for name, value in values.scalars(named)))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def moment(seconds: float) -> str:
    """Formats seconds since the epoch as a date and time in the local time zone."""
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def line(event: Event, text: str, target: int | None = None) -> str:
    """Returns `text` with the event's step in front, except for a diagnosis, whose text names its step."""
    if event["kind"] == "diagnosis":
        return text
    return f"step {event['step']}{'' if target is None else f'/{target}'}: {text}"


def seconds_lost(event: Event) -> float | None:
    """Returns the time that a `restart` event has cost, or None for any other event."""
    lost = event.get("seconds_lost") if event["kind"] == "restart" else None
    return lost if isinstance(lost, int | float) and 0 <= lost < _LONGEST_SECONDS else None


def describe(event: Event) -> str | None:
    """Returns what happened, without the step, or None for routine events, warnings and users' own events."""
    field = event.get
    match event["kind"]:
        case "restore":
            text = f"resumed from {field('path')}"
        case "damaged":
            text = f"passed over the damaged checkpoint {field('path')}"
        case "skip":
            text = f"skipped {field('count')} step{'' if field('count') == 1 else 's'}"
        case "left_out" if "batches" in event:
            text = f"left out {field('batches')} batch{'' if field('batches') == 1 else 'es'} with outsize gradients"
        case "rollback":
            text = f"rolled back to step {field('to_step')}"
        case "diagnosis" if diagnoses.is_diagnosis(event):
            return diagnoses.sentence(event)
        case "changed" if "setting" in event:
            text = f"{field('setting')} was {field('before')}, and is now {field('now')}"
        case "stalled" if "stacks" in event:
            text = f"stalled in the phase {field('phase')!r}"
        case "restart" if (lost := seconds_lost(event)) is not None:
            text = f"restarted, with {duration(lost)} lost"
        case "fork" if "parent" in event:
            text = f"forked from {field('parent')}"
        case "set_aside" if "path" in event:
            text = f"set the old run aside in {field('path')}"
        case "slow_input" if type(field("share")) is float:
            text = (
                f"the steps wait for their input {field('share'):.0%} of the time. A `prefetch`, a `cache` or "
                "`num_parallel_calls` in the pipeline may shorten that"
            )
        case "save_failed":
            text = "could not save a checkpoint"
        case "export":
            score = f" ({field('metric')} {number(with_floats(field('value')))})" if field("metric") else ""
            text = f"exported {field('path')}{score}"
        case "signal":
            text = f"received {field('name')}"
        case "end":
            text = str(field("outcome")).replace("_", " ")
        case _:
            return None
    return values.printable(f"{text}: {field('reason')}" if field("reason") else text)
