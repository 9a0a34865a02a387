"""Builds the text that `stationkeep explain` prints."""

from stationkeep.reporting import diagnoses, values, wording
from stationkeep.reporting.reading.overview import Overview


def as_text(overview: Overview) -> str:
    found = overview.diagnoses
    incidents = [event for event in overview.incidents if event["kind"] in ("skip", "rollback")]
    if not (found or incidents):
        return "No incidents: no step was skipped, and nothing was rolled back."
    lines = []
    for event in found:
        lines.append(f"{diagnoses.sentence(event)}.")
        if batch := event.get("batch"):
            lines.append(values.printable(f"  Its batch: {overview.run.path}/{batch}"))
    skipped = sum(event["count"] for event in incidents if type(event.get("count")) is int)
    skipped -= sum(event.get("after") == "skip" for event in found)
    rollbacks = [event for event in incidents if event["kind"] == "rollback" and not event.get("diagnoses")]
    lines += [f"Step {event['step']} {overview.describe(event)}. It has no diagnosis." for event in rollbacks]
    if skipped > 0 and found:
        lines.append(
            f"{wording.counted(skipped, 'more skipped step')} only counted: repeats, overflows that the loss scale "
            "handled, or beyond `max_incidents`."
        )
    elif skipped > 0:
        lines.append(f"{wording.counted(skipped, 'step')} skipped, with no diagnosis.")
    sections = {
        "In common": diagnoses.in_common(found, overview.layer_stats),
        "What to try": diagnoses.advice(found) or ["Add `actions.Diagnose()` to learn why."],
    }
    for title, items in sections.items():
        if items:
            lines += ["", f"{title}:", *(f"  {item}" for item in items)]
    return "\n".join(lines)
