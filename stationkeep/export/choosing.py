"""Decides which of a run's weights an export gets, loads them, and finds their score."""

import contextlib
import dataclasses
import json
import math
import numbers
import os
from typing import Any

from stationkeep._compat.checkpoints import GRAPH_KEY, TrackableObjectGraph
from stationkeep._compat.optimizers import BUILT_IN_AVERAGES
from stationkeep.checkpoints.extras import RESTORED, RESTORED_EVALUATION, Extras
from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.choosing import newest_first
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.files.lineage import Lineage, best_last
from stationkeep.checkpoints.posthoc import load_posthoc_average
from stationkeep.checkpoints.posthoc_sweep import PostHocSweep
from stationkeep.checkpoints.weights import BEST, load_weights
from stationkeep.optimization.decay import PowerDecay
from stationkeep.optimization.ema_config import LIVE, UNNAMED
from stationkeep.optimization.posthoc import sigma_rel_of
from stationkeep.storage import paths

Which = str | int | None
Averaged = bool | str | PowerDecay | PostHocSweep | None


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What was loaded: the step, the name of the weights, and their logged metrics."""

    step: int
    weights: str
    score: dict[str, float] = dataclasses.field(default_factory=dict)


def check_choice(which: Which, averaged: Averaged) -> None:
    if not (averaged is None or isinstance(averaged, bool | str | PowerDecay | PostHocSweep)):
        raise TypeError(
            "`averaged` must be True, False, an average's name, or for a post-hoc average a `PowerDecay` or the "
            f"result of `sweep_posthoc_average`. Received: {averaged!r}"
        )
    if isinstance(averaged, PostHocSweep) and which is not None:
        raise ValueError(f"A sweep has its own step, so leave out `which`. Received: {which!r}")
    if isinstance(averaged, PowerDecay) and isinstance(which, str) and which != "latest":
        raise ValueError(f'A post-hoc average ends at a step, or at "latest". Received: which={which!r}')


def load(model: Any, model_dir: paths.PathLike, which: Which, averaged: Averaged) -> Loaded:
    """Loads the chosen weights into `model`. An argument that is None stands for what the run has scored."""
    if isinstance(averaged, PostHocSweep):
        best = averaged.best_sigma_rel
        [value] = (result["value"] for result in averaged.results if result["sigma_rel"] == best)
        return _load_posthoc(model, model_dir, best, averaged.step, {averaged.metric: value})
    if isinstance(averaged, PowerDecay):
        assert averaged.gamma is not None
        step = None if isinstance(which, str) else which
        return _load_posthoc(model, model_dir, sigma_rel_of(averaged.gamma), step, {})
    run = _Run(model_dir)
    if which is None:
        which = (
            "best" if averaged is None and (run.best_exports() or run.has_restored_weights()) else "latest"
        )
    if averaged is None:
        averaged = run.scored_weights(which)
    return run.describe(load_weights(model, model_dir, which, averaged), which, averaged)


def _load_posthoc(
    model: Any, model_dir: paths.PathLike, sigma_rel: float, step: int | None, score: dict[str, float]
) -> Loaded:
    step = load_posthoc_average(model, model_dir, sigma_rel, step)
    return Loaded(step, f"post-hoc average with sigma_rel {sigma_rel:.3g}", score)


class _Run:
    """What a directory records of its checkpoints. Like `load_weights`, it also takes the path of one of them."""

    def __init__(self, model_dir: paths.PathLike) -> None:
        self._directory = directory = CheckpointDirectory(model_dir)
        self._name = None
        if not directory.storage.exists(directory.path):
            self._directory = CheckpointDirectory(os.path.dirname(directory.path))
            self._name = os.path.basename(directory.path)

    def _entries(self, step: Which) -> list[Entry]:
        """Returns the checkpoints of a step, or all of them for anything else, with the newest first."""
        self._directory.refresh()  # The run may be live.
        named = [entry for entry in newest_first(self._directory) if self._name in (None, entry.name)]
        return [entry for entry in named if isinstance(step, str | None) or entry.step == step]

    def best_exports(self) -> list[Entry]:
        """Returns what `ExportBest` has kept and no rollback has abandoned, with the best first."""
        if self._name:
            return []
        entries = CheckpointDirectory(os.path.join(self._directory.path, BEST)).entries
        return best_last(Lineage(self._directory.ledger.rollbacks).surviving(entries))[::-1]

    def has_restored_weights(self) -> bool:
        """Returns whether a callback has ended `fit` by restoring its best weights."""
        prefixes = [self._directory.extras_prefix(entry, RESTORED) for entry in self._entries(None)[:1]]
        return not self._name and any(self._directory.storage.exists(f"{each}.index") for each in prefixes)

    def _recorded(self, step: Which) -> tuple[list[str], dict[str, Any]]:
        """Returns the names of the averages in the newest readable checkpoint, and its record of the last score."""
        for entry in self._entries(step):
            with contextlib.suppress(bundles.Damaged):
                bundle = bundles.Bundle(self._directory.prefix(entry))
                extras = Extras.read(self._directory, entry, bundle.fingerprint, with_input=False) or Extras()
                return _average_names_in(bundle), extras.values.get("marks", {})
        return [], {}

    def scored_weights(self, which: Which) -> bool | str:
        """Returns the `averaged` that loads what the run scores. A run that does not say gives its first average."""
        # An action's export has them in the model's place.
        if any(entry.info for entry in self._entries(which)):
            return False
        names, record = self._recorded(which)
        scored = record.get("scored")
        return scored if scored in names else bool(names) and scored != LIVE

    def describe(self, step: int, which: Which, averaged: bool | str) -> Loaded:
        """Describes the weights that `load_weights` has loaded for these arguments."""
        exports = self.best_exports() if which == "best" else [] if averaged else self._entries(step)
        if export := next((entry for entry in exports if entry.step == step and entry.info), None):
            info = export.info
            return Loaded(
                step, info.get("average") or LIVE, {info["metric"]: info["value"]} if "value" in info else {}
            )
        if (which == "best" or (which == "latest" and averaged is True)) and self.has_restored_weights():
            return self._describe_restored(step)
        names, record = self._recorded(step)
        name = names[0] if averaged is True else averaged or LIVE
        return Loaded(step, name, _score_of(name, record) if record.get("evaluated_at") == step else {})

    def _describe_restored(self, step: int) -> Loaded:
        bundle = bundles.Bundle(self._directory.extras_prefix(self._entries(step)[0], RESTORED))
        stored = bundle.read([RESTORED_EVALUATION] if RESTORED_EVALUATION in bundle.shapes else [])
        evaluation = json.loads(stored[0].numpy()) if stored else {}
        return Loaded(
            evaluation.get("step", step), "restored by a callback", _finite(evaluation.get("metrics", {}))
        )


def _average_names_in(bundle: bundles.Bundle) -> list[str]:
    """Returns the names of a checkpoint's averages, with the one that `averaged=True` loads first."""
    nodes = TrackableObjectGraph.FromString(bundle.read([GRAPH_KEY])[0].numpy()).nodes
    slots = dict.fromkeys(slot.slot_name for node in nodes for slot in node.slot_variables)
    names = [slot.removeprefix(f"{UNNAMED}_") for slot in slots if slot.partition("_")[0] == UNNAMED]
    lists = (
        nodes[child.node_id]
        for node in nodes
        for child in node.children
        if child.local_name == BUILT_IN_AVERAGES
    )
    return names or ([UNNAMED] if any(each.children for each in lists) else [])


def _finite(metrics: dict[str, Any]) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in metrics.items()
        if isinstance(value, numbers.Real) and math.isfinite(value)
    }


def _score_of(name: str, record: dict[str, Any]) -> dict[str, float]:
    """Returns the metrics of an evaluation that belong to the weights of this name."""
    metrics = _finite(record["metrics"])
    # `EvaluateAverages` adds such entries as "accuracy/live".
    if own := {
        key.removesuffix(f"/{name}"): value for key, value in metrics.items() if key.endswith(f"/{name}")
    }:
        return own
    return metrics if record.get("scored") == name else {}
