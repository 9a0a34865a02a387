"""Reads every number that a run logged into curves, with the abandoned stretches kept apart."""

import array
import bisect
import dataclasses
import json
import math
import os

from stationkeep.reporting import values
from stationkeep.reporting.events import rewinds_to, with_floats
from stationkeep.reporting.reading.run_directory import RunDirectory
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE


class Curve:
    def __init__(self) -> None:
        # These are arrays, since a log may hold millions of points.
        self.steps = array.array("d")
        self.values = array.array("d")
        # Each stretch begins at the point that it branched from.
        self.abandoned: list[tuple[array.array, array.array]] = []

    def rewind(self, step: int) -> None:
        kept = bisect.bisect_right(self.steps, step)
        if kept < len(self.steps):
            branch = max(0, kept - 1)
            self.abandoned.append((self.steps[branch:], self.values[branch:]))
            del self.steps[kept:], self.values[kept:]


@dataclasses.dataclass
class Course:
    # By the name of what is measured, and then by "train" or "eval".
    curves: dict[str, dict[str, Curve]]
    # The step that each rollback or resume went back to, and the step that it left.
    abandoned: list[tuple[int, int]]


def read_course(run: RunDirectory) -> Course:
    logged: dict[str, dict[str, Curve]] = {"train": {}, "eval": {}}
    abandoned = []
    reached = 0
    for event in run.events():
        step = event["step"]
        curves = logged.get(event["kind"])
        metrics = event.get("metrics")
        if curves is not None and type(metrics) is dict:
            reached = step
            if "input_wait" in event:
                metrics = {"input_wait": event["input_wait"], **metrics}
            for name, value in metrics.items():
                # This is the usual case, and a shortcut for speed.
                if type(value) is float and (curve := curves.get(name)):
                    curve.steps.append(step)
                    curve.values.append(value)
                    continue
                for full_name, number in values.scalars({name: with_floats(value)}):
                    curve = curves.get(full_name) or curves.setdefault(full_name, Curve())
                    curve.steps.append(step)
                    curve.values.append(number)
        elif (target := rewinds_to(event)) is not None:
            if target < max(reached, step):
                abandoned.append((target, max(reached, step)))
                for curve in (*logged["train"].values(), *logged["eval"].values()):
                    curve.rewind(target)
            reached = target
    return Course(_paired(logged), abandoned)


def _paired(logged: dict[str, dict[str, Curve]]) -> dict[str, dict[str, Curve]]:
    """Groups the curves by measure, so that `training_loss` and `validation_loss` both come under `loss`."""
    paired: dict[str, dict[str, Curve]] = {}
    for phase, prefix in (("train", "training_"), ("eval", "validation_")):
        for name, curve in logged[phase].items():
            short = name.removeprefix("val_" if phase == "eval" and name.startswith("val_") else prefix)
            paired.setdefault(name if short in logged[phase] else short, {})[phase] = curve
    paired.pop("skipped_steps", None)  # Skips are marked as incidents.
    if "train" in paired.get("sparsity", ()):
        paired["sparsity"].pop("eval", None)  # Evaluations see the same masks, only less often.
    return paired


@dataclasses.dataclass
class Sweep:
    """The scores of one metric at several widths of the post-hoc average."""

    step: int
    metric: str
    mode: str
    # Each `sigma_rel` and its score, which is NaN if there is none.
    points: list[tuple[float, float]]

    @property
    def best(self) -> tuple[float, float] | None:
        scored = [point for point in self.points if math.isfinite(point[1])]
        return (max if self.mode == "max" else min)(scored, key=lambda point: point[1], default=None)


def read_sweep(run: RunDirectory) -> Sweep | None:
    """Returns the run's sweep, or None if it has none. Raises ValueError if the sweep cannot be read."""
    try:
        fields = json.loads(DEFAULT_STORAGE.read(os.path.join(run.path, paths.SWEEP_FILE)))
        if fields["format"] != paths.SWEEP_FORMAT:
            raise ValueError(f"it has format {fields['format']}, and this release reads {paths.SWEEP_FORMAT}")
        points = [
            (float(result["sigma_rel"]), math.nan if result["value"] is None else float(result["value"]))
            for result in fields["results"]
        ]
        return Sweep(int(fields["step"]), str(fields["metric"]), fields["mode"], sorted(points))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{paths.SWEEP_FILE} cannot be read: {cause}") from error
