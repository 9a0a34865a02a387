"""Scores post-hoc averages of several lengths, and saves the results with the run."""

import dataclasses
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stationkeep import _checks
from stationkeep.checkpoints.posthoc import Snapshots
from stationkeep.optimization.posthoc import checked_sigma_rels
from stationkeep.optimization.variables import Undo, distinct
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE


@dataclasses.dataclass(frozen=True)
class PostHocSweep:
    """What `sweep_posthoc_average` found.

    Attributes:
        step: Where the averages end.
        results: A dict of `sigma_rel`, `value` (None if it was not finite) and `fit_error` for each average.
    """

    step: int
    metric: str
    mode: str
    results: list[dict[str, Any]]

    @property
    def best_sigma_rel(self) -> float:
        """Returns the `sigma_rel` with the best score. Of equal scores, the first wins."""
        scored = [result for result in self.results if result["value"] is not None]
        if not scored:
            raise ValueError(f"No average of the sweep has a finite {self.metric!r}.")
        best_of = max if self.mode == "max" else min
        return float(best_of(scored, key=lambda result: result["value"])["sigma_rel"])


def sweep_posthoc_average(
    model: Any,
    model_dir: paths.PathLike,
    score: Callable[[Any], Any],
    *,
    metric: str,
    mode: str,
    sigma_rels: Iterable[float] = (0.03, 0.05, 0.075, 0.10, 0.125, 0.15),
    step: int | None = None,
) -> PostHocSweep:
    """Loads and scores a post-hoc average for each of `sigma_rels`, and writes `posthoc_sweep.json` in the run.

    The model has its own weights again afterwards. It takes no lock, so the run may be live.

    ```python
    score = lambda model: model.evaluate(validation, return_dict=True)
    sweep = sk.sweep_posthoc_average(model, "runs/mlp", score, metric="accuracy", mode="max")
    sk.load_posthoc_average(model, "runs/mlp", sweep.best_sigma_rel, sweep.step)
    ```

    Args:
        model: A built model, with the layers of the one that was trained.
        model_dir: The directory of a run with `actions.PostHocSnapshots`.
        score: From the model, which holds an average, to a number or to a dict with `metric` in it.
        metric: The score's name.
        mode: "min" or "max": which way is better.
        sigma_rels: The widths to try.
        step: Where all the averages end. By default at the snapshot that is the newest when the sweep begins.
    """
    if not callable(score):
        raise TypeError(f"`score` must be a function of the model. Received: {score!r}")
    if not (isinstance(metric, str) and metric):
        raise TypeError(f"`metric` must be the name of the score. Received: {metric!r}")
    _checks.one_of("mode", mode, ("min", "max"))
    sigma_rels = checked_sigma_rels(sigma_rels)
    snapshots = Snapshots(model, model_dir)
    results = []
    variables = (value.variable for value in snapshots.graph.values.values() if value.variable is not None)
    with Undo(distinct(variables)).restoring():
        for sigma_rel in sigma_rels:
            step, fit_error = snapshots.load(sigma_rel, step)
            results.append(
                {"sigma_rel": sigma_rel, "value": _value(score(model), metric), "fit_error": fit_error}
            )
    assert step is not None
    sweep = PostHocSweep(step, metric, mode, results)
    content = json.dumps(
        {"format": paths.SWEEP_FORMAT, **dataclasses.asdict(sweep)}, indent=1, allow_nan=False
    )
    DEFAULT_STORAGE.write(os.path.join(snapshots.model_dir, paths.SWEEP_FILE), content.encode())
    values = {result["value"] for result in results}
    if len(results) > 2 and len(values) == 1 and None not in values:
        warnings.warn(
            f"Every average has the same {metric!r}. `score` must use the weights that the model holds, which "
            "`Trainer.evaluate` may replace with a checkpoint's or with its optimizer's average.",
            stacklevel=2,
        )
    return sweep


def _value(scored: Any, metric: str) -> float | None:
    if isinstance(scored, Mapping):
        if metric not in scored:
            raise ValueError(f"`score` returned no metric {metric!r}. It returned: {list(scored)}")
        scored = scored[metric]
    try:
        value = float(scored)
    except (TypeError, ValueError):
        raise TypeError(
            f"`score` must return a number, or a dict with one under {metric!r}. It returned: {scored!r}"
        ) from None
    return value if math.isfinite(value) else None
