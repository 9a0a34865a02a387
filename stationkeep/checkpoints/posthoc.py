"""Builds an average of any length from the snapshots of a run.

A snapshot is an ordinary checkpoint of the live model, with a tensor more for each average of each weight.
Its entry records `t`, the `gammas` of its averages, and as `series` the step at which they began.
"""

import os
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.variables import plain
from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.files.lineage import Lineage
from stationkeep.checkpoints.objects import provenance
from stationkeep.checkpoints.objects.graph import LiveGraph, read
from stationkeep.checkpoints.objects.matching import Match
from stationkeep.checkpoints.weights import load_prefix, require_built
from stationkeep.optimization import posthoc
from stationkeep.optimization.batch_statistics import batch_norms_in
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE

DIRECTORY = "posthoc"
# With the default averages at 20 times, the fit is within this from sigma_rel 0.025 to 0.24.
POOR_FIT = 0.05


def average_key(index: int, weight_key: bundles.Key) -> str:
    return f"_posthoc/{index}/{weight_key}"


def load_posthoc_average(
    model: Any, model_dir: paths.PathLike, sigma_rel: float, step: int | None = None
) -> int:
    """Loads the power average that a run would have kept with `PowerDecay(sigma_rel)`.

    It combines the snapshots of `actions.PostHocSnapshots`, and warns if they fit that profile poorly. BatchNorm
    gets the statistics of that average. Other state comes from the nearest snapshot, and a weight that is zero there,
    as pruned ones are, stays zero. It takes no lock, so the run may be live.

    ```python
    sk.load_posthoc_average(model, "runs/mlp", sigma_rel=0.08)
    ```

    Args:
        model: A built model, with the layers of the one that was trained.
        model_dir: The run's directory.
        sigma_rel: The width of the average, as a share of the run up to `step`.
        step: Where the average ends. By default at the newest snapshot, which it cannot be after.

    Returns:
        The step.
    """
    return Snapshots(model, model_dir).load(sigma_rel, step)[0]


class Snapshots:
    """A run's post-hoc snapshots, except for abandoned and damaged ones."""

    def __init__(self, model: Any, model_dir: paths.PathLike) -> None:
        require_built(model)
        self.model_dir = paths.normalize(model_dir)
        if not DEFAULT_STORAGE.exists(self.model_dir):
            raise FileNotFoundError(f"There is no directory {self.model_dir}.")
        self._model = model
        self.graph = LiveGraph(tf.train.Checkpoint(model=model))
        # Coefficients may be negative, so variances are combined as standard deviations.
        self._variances = {id(plain(norm.moving_variance)) for norm in batch_norms_in(self.graph.objects)}
        self._list()

    def _list(self) -> None:
        self._directory = CheckpointDirectory(os.path.join(self.model_dir, DIRECTORY))
        # The run's own ledger decides which snapshots count, since the run may have been killed in a rollback.
        lineage = Lineage(CheckpointDirectory(self.model_dir).ledger.rollbacks)
        entries = [entry for entry in lineage.surviving(self._directory.entries) if "gammas" in entry.info]
        self._entries = sorted(entries, key=lambda entry: entry.step)

    def load(self, sigma_rel: float, step: int | None) -> tuple[int, float]:
        """Loads an average, and returns its step and the fit's error. The model changes only once all is read."""
        posthoc.gamma_of(sigma_rel)
        step = None if step is None else _checks.integer("step", step, minimum=1)
        while True:
            entries = self._needed(step)
            end = step or entries[-1].step
            steps = [entries[0].info["series"], *(entry.step for entry in entries)]
            t = float(np.interp(end, steps, [0, *(entry.info["t"] for entry in entries)]))
            averages = [(entry.info["t"], gamma) for entry in entries for gamma in entry.info["gammas"]]
            fit = posthoc.fit(averages, sigma_rel, t)
            sums: dict[int, np.ndarray] = {}
            lacking: set[int] = set()
            try:
                per_entry = np.split(fit.coefficients, len(entries))
                for entry, coefficients in zip(entries, per_entry, strict=True):
                    lacking |= self._add(entry, coefficients, sums)
                entry = min(reversed(entries), key=lambda entry: abs(entry.step - end))
                load_prefix(self._model, self._directory.prefix(entry))
                break
            except bundles.Damaged as error:
                self._pass_over(entry, error)
        for node in sums.keys() - lacking:
            variable = self.graph.values[node].variable
            assert variable is not None
            total = sums[node] ** 2 if id(variable) in self._variances else sums[node]
            average = np.where(read(variable).numpy() == 0, 0, total)  # Pruned weights stay zero.
            variable.assign(average.astype(variable.dtype.as_numpy_dtype))
        provenance.note_loaded(self._model, self.model_dir)
        if fit.error > POOR_FIT:
            warnings.warn(
                f"The {len(entries)} snapshots up to step {entries[-1].step} fit sigma_rel={sigma_rel:g} at step "
                f"{end} poorly: the profile is off by {fit.error:.0%}. Take snapshots more often, or with "
                "`sigma_rels` nearer to it.",
                stacklevel=3,
            )
        return end, fit.error

    def _needed(self, step: int | None) -> list[Entry]:
        """Returns the snapshots up to the first one at or after `step`. Later ones would add nothing to the fit."""
        if not self._entries:
            raise FileNotFoundError(
                f"{self.model_dir} has no readable post-hoc snapshots. `actions.PostHocSnapshots` writes them."
            )
        newest = self._entries[-1]
        last = newest if step is None else next((e for e in self._entries if e.step >= step), None)
        if last is None:
            raise ValueError(
                f"`step` cannot be after the newest snapshot, which is of step {newest.step}. Received: {step}"
            )
        series = last.info["series"]
        if step is not None and step <= series:
            raise ValueError(f"`step` must be after {series}, where the averages began. Received: {step}")
        return [e for e in self._entries if e.info["series"] == series and e.step <= last.step]

    def _add(self, entry: Entry, coefficients: np.ndarray, sums: dict[int, np.ndarray]) -> set[int]:
        """Adds a snapshot's averages, times their coefficients, to `sums`, one weight at a time.

        Coefficients of both signs cancel, so the sums are in double precision. It returns the nodes that have no
        average in this snapshot, as BatchNorm's statistics have none in an older one.
        """
        bundle = bundles.Bundle(self._directory.prefix(entry))
        match = Match(self.graph, bundle)
        match.check(complete=True, weights_only=True)
        lacking = set()
        for node, value in self.graph.values.items():
            saved = match.partner(value)
            if saved is None or average_key(0, saved.keys[0]) not in bundle.shapes:
                lacking.add(node)
                continue
            keys = [average_key(index, saved.keys[0]) for index in range(len(coefficients))]
            for coefficient, tensor in zip(coefficients, bundle.read(keys), strict=True):
                average = tensor.numpy().astype(np.complex128 if tensor.dtype.is_complex else np.float64)
                average = np.sqrt(average) if id(value.variable) in self._variances else average
                sums[node] = sums.get(node, 0) + coefficient * average
        return lacking

    def _pass_over(self, entry: Entry, error: bundles.Damaged) -> None:
        if self._directory.changed_on_disk():  # A live run may have deleted the snapshot meanwhile.
            self._list()
            return
        warnings.warn(
            f"Passing over the damaged snapshot {self._directory.prefix(entry)}: {error}.", stacklevel=4
        )
        self._entries.remove(entry)
