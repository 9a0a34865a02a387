"""The messages for a call whose experiment differs from the one stored in its directory."""

from collections.abc import Sequence

from stationkeep.checkpoints.description import Difference, Setting
from stationkeep.reporting.values import printable
from stationkeep.session.experiment.step import STEP, VALIDATION_STEP

_MOST_ALIKE, _MOST_LINES = 3, 30
TRAINED_FURTHER = (
    "the model has been trained further since this directory's last save, or its weights were changed"
)
CANNOT_RESTART = (
    '`on_change="restart"` needs a new trainer or runner: this one has been restored or has trained.'
)
TOO_LATE_TO_RESTART = (
    '`on_change="restart"` needs the data before the loop begins. Assign it to a variable there.'
)
NOTHING_TO_APPLY = (
    '`on_change="apply"` has nothing to apply this to, since that run has no steps left. Ask for more.'
)
_GO_BACK = (
    "To resume and drop what it has learnt since, build the model anew or call `stationkeep.load_weights`."
)
_TWO_PHASES = """Training in two phases takes a directory for each. A rerun then finds each phase where it was:
  sk.fit(model, ..., epochs=5, model_dir="runs/a/frozen")
  base.trainable = True
  model.compile(...)
  sk.fit(model, ..., initial_epoch=5, epochs=10, model_dir="runs/a/fine_tuned")"""
_WAYS_ON = """There are three ways on:
  1. Use another directory: one `model_dir` for each fold, trial or variant.
  2. Pass `on_change="restart"` to set the old run aside, whole, and train from the start.
  3. Pass `on_change="apply"` to go on from the last checkpoint with the new settings."""


def lines_of(found: Sequence[Difference]) -> list[str]:
    """Returns a line for each difference. Of many similar differences, as between layers, it shows only a few."""
    groups: dict[tuple[str, str], list[Difference]] = {}
    names = {name for each in found for name in (each.name, (each.now or each.before or Setting("")).within)}
    for each in found:
        # Validation mostly runs the same code as training, so it would repeat the step's difference.
        if each.name.startswith(VALIDATION_STEP) and STEP in names:
            continue
        part, _, rest = each.name.partition("/")
        if part == "model":
            kind = rest.partition("/")[2]
        elif part.startswith("weights"):
            kind = ""
        else:
            kind = rest
        groups.setdefault((part, kind), []).append(each)
    lines = []
    for group in groups.values():
        lines += [printable(str(each)) for each in group[:_MOST_ALIKE]]
        if len(group) > _MOST_ALIKE:
            lines[-1] += f"; and {len(group) - _MOST_ALIKE} more like these"
    if len(lines) <= _MOST_LINES:
        return lines
    return [*lines[:_MOST_LINES], f"and {len(lines) - _MOST_LINES} more"]


def refusal(directory: str, causes: Sequence[str], *, has_phases: bool, notes: Sequence[str]) -> str:
    lines = [f"{printable(directory)} holds another experiment than this call's. Nothing was changed."]
    lines += [f"  - {cause}" for cause in causes]
    lines += notes
    if TRAINED_FURTHER in causes:
        lines.append(_GO_BACK)
    if has_phases:
        lines.append(_TWO_PHASES)
    return "\n".join([*lines, _WAYS_ON])
