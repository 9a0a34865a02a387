"""Builds what `stationkeep inspect` prints: text for people, or JSON for scripts."""

import dataclasses
import json
import time

from stationkeep.reporting import values, wording
from stationkeep.reporting.events import strict_json
from stationkeep.reporting.reading.overview import Overview, numbers_of
from stationkeep.reporting.reading.run_directory import RunDirectory, differing_settings, time_of

JSON_FORMAT = 1
_INCIDENTS_SHOWN = 15
_CHECKPOINTS_SHOWN = 10


def as_json(overview: Overview, damage: dict[str, str]) -> str:
    evaluation = overview.last_evaluation
    return strict_json(
        {
            "format": JSON_FORMAT,
            "state": overview.state,
            "reason": overview.reason,
            "step": overview.step,
            "target": overview.target,
            "updated": overview.updated,
            "evaluation": evaluation and {"step": evaluation["step"], "metrics": numbers_of(evaluation)},
            "best": [dataclasses.asdict(best) for best in overview.best],
            "checkpoints": [dataclasses.asdict(checkpoint) for checkpoint in overview.checkpoints],
            "set_aside": overview.set_aside,
            "incidents": [
                {"time": time_of(e), "step": e["step"], "kind": e["kind"], "text": overview.describe(e)}
                for e in overview.incidents
            ],
            "diagnoses": overview.diagnoses,
            "seconds": overview.time_spent.seconds(),
            "damage": [{"path": path, "reason": reason} for path, reason in damage.items()],
        }
    )


def as_text(overview: Overview, damage: dict[str, str], intact: int | None) -> str:
    """Returns a run's overview as text. `intact` counts the verified checkpoints and exports, or is None."""
    reason = f": {overview.shortened(overview.reason)}" if overview.reason else ""
    target = "" if overview.target is None else f" of {overview.target}"
    rows = [
        ("run", overview.run.path),
        ("state", overview.state_in_words + reason),
        ("step", f"{overview.step}{target}, after {wording.duration(overview.seconds)}"),
    ]
    if any(overview.time_spent.seconds().values()):
        rows.append(("time", overview.time_spent.shares()))
    if overview.updated is not None:
        ago = wording.duration(max(0, time.time() - overview.updated))
        rows.append(("last event", f"{wording.moment(overview.updated)} ({ago} ago)"))
    for best in overview.best:
        where = f"in {overview.shortened(best.path)}" if best.path else "not exported"
        rows.append(("best", f"{best.metric} {wording.number(best.value)} at step {best.step}, {where}"))
    for label, event in (("last train", overview.last_train), ("last eval", overview.last_evaluation)):
        if event and (numbers := numbers_of(event)):
            rows.append((label, f"{wording.metrics(numbers)} (step {event['step']})"))
    rows.append(("checkpoints", _checkpoints(overview)))
    rows += [("" if index else "set aside", path) for index, path in enumerate(overview.set_aside)]
    rows += _incidents(overview)
    if intact is not None:
        rows.append(("verified", f"checkpoints and exports: {intact} intact, {len(damage)} damaged"))
    rows += [("DAMAGED", overview.shortened(f"{path}: {fault}")) for path, fault in damage.items()]
    return "\n".join(f"{label:<13}{values.printable(text)}" for label, text in rows)


def comparison_as_text(runs: list[RunDirectory]) -> str:
    found, lacking = differing_settings(runs)
    lines = [f"settings     not recorded by {run.path}" for run in lacking]
    if len(lacking) < len(runs) - 1:
        verb = "differs" if len(found) == 1 else "differ"
        lines.append(f"settings     {len(found) or 'none'} {verb}")
    for name, each in found.items():
        lines += [f"  {name}", *(f"    {value}  in {path}" for path, value in each.items())]
    return "\n".join(map(values.printable, lines))


def comparison_as_json(runs: list[RunDirectory], each: list[str]) -> str:
    return strict_json(
        {"format": JSON_FORMAT, "runs": list(map(json.loads, each)), "settings": differing_settings(runs)[0]}
    )


def _checkpoints(overview: Overview) -> str:
    names = [overview.shortened(checkpoint.path) for checkpoint in overview.checkpoints]
    if len(names) > _CHECKPOINTS_SHOWN:
        names[:-_CHECKPOINTS_SHOWN] = [f"{len(names) - _CHECKPOINTS_SHOWN} earlier"]
    return ", ".join(names) or "none"


def _incidents(overview: Overview) -> list[tuple[str, str]]:
    shown = overview.notable(_INCIDENTS_SHOWN)
    lines = []
    for event in shown:
        lines.append(f"step {event['step']}: {overview.describe(event)}")
        lines += [f"  {sentence}" for sentence in event.get("diagnoses", ())]
    if hidden := len(overview.incidents) - len(shown):
        lines.append(f"and {hidden:,} more, which --json lists")
    if tally := overview.tally():
        lines.insert(0, ", ".join(tally))
    return [("" if index else "incidents", line) for index, line in enumerate(lines or ["none"])]
