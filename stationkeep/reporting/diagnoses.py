"""Puts `diagnosis` events into words: what happened, what several have in common, and what to try next."""

import collections
import itertools
import math
from typing import Any

from stationkeep.reporting import values
from stationkeep.reporting.reporter import Event

_ROWS_NAMED = 6
_ADVICE = {
    "input": "Find those rows in the source, and drop or fill them in the input pipeline.",
    "label": "Find those rows in the source, and drop them or mask them in the loss, before any arithmetic on them.",
    "activation": "Guard that layer's log, root, division or exponential with a small constant or a clip. In float16, "
    "give it `dtype='float32'`.",
    "loss": "Compute the loss from logits, or keep the argument of its log and its divisor away from zero.",
    "gradient": "A root, norm or power has no gradient at zero: add a small constant inside it. `tf.where` does not "
    "hide a NaN of its other branch from the gradient.",
    "update": "Lower the learning rate, or raise the optimizer's `epsilon`.",
    "spike": "Look at those rows. With none, lower or warm up the learning rate, or add `actions.ZClip()`.",
    "transient": "If one worker comes up again, move the job off its machine. Otherwise look for an action or callback "
    "that changes the weights, and for random ops whose state is not saved.",
}
_HOW_TO_FIND_ROWS = (
    "A number within a batch is no index into your data. `actions.Diagnose(save_batches=True)` stores such a batch, "
    "so that you can see the record."
)
_PLACES = {"input": "input", "label": "label", "activation": "layer", "gradient": "layer", "loss": "output"}


def is_diagnosis(event: Event) -> bool:
    """Returns whether an event is a built-in diagnosis. Older logs may hold users' own events of that kind."""
    return event["kind"] == "diagnosis" and isinstance(event.get("cause"), str) and event["cause"] in _ADVICE


def _rows_of(event: Event) -> list[Any]:
    """Returns the rows of the user's arrays where those are known, and else the positions in the batch."""
    rows = event.get("array_rows", event.get("rows"))
    return rows if isinstance(rows, list) else []


def _listed(numbers: list[Any], noun: str) -> str:
    rows = list(map(str, numbers))
    if len(rows) > _ROWS_NAMED:
        rows[_ROWS_NAMED - 1 :] = [f"{len(rows) - _ROWS_NAMED + 1} more"]
    if len(rows) > 1:
        return f"{noun}s {', '.join(rows[:-1])} and {rows[-1]}"
    return f"{noun} {rows[0]}" if rows else ""


def sentence(event: Event) -> str:
    where = event.get("where")
    value = event.get("value", "not finite")
    rows = _listed(_rows_of(event), "row")
    in_rows = f" in {rows}" if rows else ""
    match event["cause"]:
        case "input" | "label" if rows:
            verb = "are" if len(_rows_of(event)) > 1 else "is"
            text = f"{rows} of {event['cause']} {where!r} {verb} {value}"
        case "input" | "label":
            text = f"{event['cause']} {where!r} is {value}"
        case "activation":
            text = f"layer {where!r} makes finite inputs {value}{f', because of {rows}' if rows else ''}"
        case "loss":
            text = f"the loss{f' of {where!r}' if where else ''} is {value}{in_rows}, from finite outputs"
        case "gradient":
            text = f"the loss is finite, but the gradient at {where!r} is {value}{in_rows}"
        case "update":
            text = f"the update left {where!r} or its slots not finite, from finite gradients"
        case "spike":
            growth = event.get("growth")
            times = f" ({growth:.3g} times)" if isinstance(growth, float) else ""
            text = f"a spike; the gradient of {where!r} grew most{times}"
            text += f", and the loss is largest in {rows}" if rows else ", and no row is to blame"
        case _ if event.get("after") == "rollback":
            text = f"a replay stays healthy, so suspect the hardware of {where}, or an action that changes the model"
        case _:
            text = f"it is finite when run again, so suspect the hardware of {where}"
    if rows and "array_rows" in event and isinstance(event.get("rows"), list):
        text += f" ({_listed(event['rows'], 'position')} in the batch)"
    elif rows:
        text += " (counted within the batch)"
    outcome = "skipped" if event.get("after") == "skip" and event["cause"] != "update" else "diverged"
    return values.printable(f"Step {event['step']} {outcome}: {text}")


def in_common(events: list[Event], layer_stats: list[Event]) -> list[str]:
    lines = []
    counts = collections.Counter((event["cause"], str(event.get("where"))) for event in events)
    for (cause, where), count in counts.most_common():
        if count > 1:
            place = where if cause == "transient" else f"{_PLACES.get(cause, 'variable')} {where!r}"
            lines.append(f"{count} of {len(events)} have the cause {cause!r}, at {place}.")
    if rising := sum(_is_rising(_norms_before(event, layer_stats)) for event in events):
        lines.append(
            f"The gradient norm was rising before {'each' if rising == len(events) else rising} of them."
        )
    return list(map(values.printable, lines))


def _norms_before(event: Event, layer_stats: list[Event]) -> list[float]:
    if isinstance(own := event.get("earlier_gradient_norms"), list):
        return [norm for norm in own if isinstance(norm, float)]
    earlier = {each["step"]: each for each in layer_stats if each["step"] < event["step"]}
    columns = (layer_values(earlier[step], "gradient_norm") for step in sorted(earlier)[-4:])
    return [math.hypot(*column.values()) for column in columns if column]


def _is_rising(norms: list[float]) -> bool:
    last = norms[-4:]
    return len(last) >= 3 and all(a < b for a, b in itertools.pairwise(last)) and last[-1] > 2 * last[0]


def advice(events: list[Event]) -> list[str]:
    lines = [f"{cause}: {_ADVICE[cause]}" for cause in dict.fromkeys(event["cause"] for event in events)]
    if any(_rows_of(event) and not ("array_rows" in event or "batch" in event) for event in events):
        lines.append(f"rows: {_HOW_TO_FIND_ROWS}")
    return lines


def layer_values(event: Event, measure: str) -> dict[str, float]:
    """Returns one measure of a `layer_stats` event, by the name of the layer."""
    layers = event.get("layers")
    if type(layers) is not dict:
        return {}
    found = {name: own.get(measure) for name, own in layers.items() if type(own) is dict}
    return {n: float(v) for n, v in found.items() if isinstance(v, float) or v in ("NaN", "Infinity")}


def layer_scalars(event: Event) -> dict[str, float]:
    """Returns the values of a `layer_stats` event by TensorBoard tag, in the form `<measure>/<layer>`."""
    measures = ("weight_norm", "gradient_norm", "update_ratio")
    return {f"{m}/{layer}": value for m in measures for layer, value in layer_values(event, m).items()}
