"""Scores each of an optimizer's averages and the live weights, side by side."""

import math
from collections.abc import Sequence
from typing import Any

from stationkeep import _checks
from stationkeep.actions.base import Action, Output
from stationkeep.actions.run import Run
from stationkeep.actions.scoring import Criterion
from stationkeep.optimization.adapters import emas_in, showing
from stationkeep.optimization.ema import shown_average
from stationkeep.optimization.ema_config import LIVE

# "all", or the names of averages and "live".
Names = str | Sequence[str]


class EvaluateAverages(Action):
    """Scores the optimizer's other averages and the live weights after each evaluation.

    The output gains each metric once for each of them, as in `accuracy/slow` and `accuracy/live`.

    ```python
    actions.EvaluateAverages()
    actions.EvaluateAverages(["slow", "live"])
    ```

    Args:
        names: "all", or a list of the names in `average_decay` and "live".
    """

    on = "eval"

    def __init__(self, names: Names = "all") -> None:
        self.names = checked_names("names", names)

    def build(self, run: Run) -> None:
        self._names = chosen_names(run, "names", self.names)

    def __call__(self, output: Output) -> None:
        add_scores(self.run, self._names, output)


class Contest:
    """Finds which of the averages and the live weights scores best by a criterion.

    Attributes:
        entrants: Maps each candidate's name to the key of its score in the output. A metric such as `accuracy/slow`
            has one candidate, and a plain metric has none unless `among` names them.
    """

    def __init__(self, run: Run, criterion: Criterion, among: Names | None) -> None:
        self._run, self._criterion = run, criterion
        metric, _, name = criterion.metric.rpartition("/")
        self.entrants = {name: criterion.metric} if metric and name in available_names(run) else {}
        if among is not None:
            if self.entrants:
                raise ValueError(f"With `among`, the metric is {metric!r}. Received: {criterion.metric!r}")
            self.entrants = {name: f"{criterion.metric}/{name}" for name in chosen_names(run, "among", among)}

    def winner(self, output: Output) -> tuple[str, float]:
        """Returns the name and score of the best candidate, or of the first in a tie.

        It evaluates the candidates whose scores `output` lacks.
        """
        add_scores(self._run, [name for name, key in self.entrants.items() if key not in output], output)
        winner = next(iter(self.entrants))
        best = None
        for name, key in self.entrants.items():
            value = Criterion(key, self._criterion.mode).score(output)
            if self._criterion.beats(value, best):
                winner, best = name, value
        return winner, math.nan if best is None else best


def checked_names(argument: str, names: Any) -> Names:
    if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
        return tuple(dict.fromkeys(names))
    if not isinstance(names, str) or names != "all":
        raise ValueError(
            f'`{argument}` must be "all", or a list of averages\' names and "live". Received: {names!r}'
        )
    return names


def available_names(run: Run) -> list[str]:
    """Returns the names of the averages that all of the run's averaging optimizers have, and "live".

    The list is empty if no optimizer keeps averages.
    """
    each = [[*ema.average_names, LIVE] for ema in emas_in(run.optimizer)]
    return [name for name in each[0] if all(name in names for names in each)] if each else []


def chosen_names(run: Run, argument: str, names: Names) -> list[str]:
    available = available_names(run)
    if len(available) < 2:
        raise ValueError(
            "There are no averages to compare. The optimizer must be an `optimization.ExponentialMovingAverage`, "
            f"and several such must have an average's name in common. Received: {run.optimizer!r}"
        )
    return available if names == "all" else [_checks.one_of(argument, name, available) for name in names]


def add_scores(run: Run, names: Sequence[str], output: Output) -> None:
    """Adds `<metric>/<name>` entries to `output`, reusing its scores for the average that it was computed with."""
    shown = {shown_average(ema) for ema in emas_in(run.optimizer)}
    scores = {}
    for name in names:
        if shown != {name} or len(names) == 1 or run.phase != "eval":
            with showing(emas_in(run.optimizer), name):
                scores[name] = run.evaluate()
    metrics = next(iter(scores.values()), {})
    for name in names:
        own = scores.get(name, output)
        output.update({f"{metric}/{name}": own[metric] for metric in metrics if metric in own})
