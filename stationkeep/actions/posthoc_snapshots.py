"""Keeps what it takes to choose the length of an average after the run."""

import os
from collections.abc import Iterable

import tensorflow as tf

from stationkeep import _checks
from stationkeep.actions.base import Output
from stationkeep.actions.exporting import ExportingAction
from stationkeep.actions.run import Run
from stationkeep.actions.triggers import Every
from stationkeep.checkpoints.exports import Exports, finite_snapshot
from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.objects.graph import LiveGraph, read, variables_by_path
from stationkeep.checkpoints.posthoc import DIRECTORY, average_key
from stationkeep.optimization.averages import Averages
from stationkeep.optimization.batch_statistics import batch_norms_in
from stationkeep.optimization.decay import PowerDecay
from stationkeep.optimization.posthoc import checked_sigma_rels


class PostHocSnapshots(ExportingAction):
    """Keeps power averages of the trainable weights, with any optimizer, and stores them in `posthoc/`.

    From these snapshots, `sk.load_posthoc_average` builds an average of any other length (Karras et al.,
    arXiv 2312.02696). About 20 over a run are enough. Each average has BatchNorm statistics of its own.

    ```python
    trainer.add_action(actions.PostHocSnapshots(every_steps=200))
    trainer.fit(steps=4000)
    sk.load_posthoc_average(model, trainer.model_dir, sigma_rel=0.08)
    ```

    Args:
        every_steps: Stores a snapshot at each multiple of this, and at the last step of each `fit`.
        sigma_rels: The widths of the averages that it keeps. Each is one more copy of the weights.
    """

    on = "train"
    _directory_argument = "directory"

    def __init__(self, every_steps: int, sigma_rels: Iterable[float] = (0.05, 0.10)) -> None:
        self.every_steps = _checks.integer("every_steps", every_steps, minimum=1)
        self.sigma_rels = checked_sigma_rels(sigma_rels)
        self.when = Every(steps=self.every_steps)

    def build(self, run: Run) -> None:
        if run.model_dir is None:
            raise ValueError("`PostHocSnapshots` has nowhere to write, because the run has no `model_dir`.")
        if any(isinstance(other, PostHocSnapshots) and other is not self for other in run.actions):
            raise ValueError(
                "A run takes one `PostHocSnapshots`. For more averages, give it more `sigma_rels`."
            )
        self._path, self._checkpoint = os.path.join(run.model_dir, DIRECTORY), self._checkpoint_of(run)
        weights = [weight for model in tf.nest.flatten(run.model) for weight in model.trainable_variables]
        norms = batch_norms_in(tf.nest.flatten(run.model))
        self._averages = [
            Averages(weights, PowerDecay(width), name="posthoc", norms=norms) for width in self.sigma_rels
        ]
        self._t = tf.Variable(0, dtype=tf.int64, trainable=False, name="posthoc_updates")
        paths = variables_by_path(self._checkpoint)
        saved = [
            {
                path + suffix: kept
                for suffix, kept_for in (("", averages.of), ("/previous", averages.statistics.previous_of))
                for path, variable in paths.items()
                if (kept := kept_for(variable)) is not None
            }
            for averages in self._averages
        ]
        # `since` is the step at which t was 0, and `due` the last one to be given a snapshot.
        self.state.update(averages=saved, t=self._t, sigma_rels=list(self.sigma_rels), since=None, due=None)

    def _exports(self) -> Exports:
        return Exports(self._path, self._reached)

    def _reached(self, entries: list[Entry]) -> list[Entry]:
        """Drops the snapshots after this step, since a run that resumes before one may take another course."""
        return sorted(
            (entry for entry in entries if entry.step <= self.run.step), key=lambda entry: entry.step
        )

    def begin(self, run: Run) -> None:
        if run.is_training:
            self._check_state()
        super().begin(run)

    def after_rollback(self, run: Run) -> None:
        self._check_state()
        super().after_rollback(run)

    def _check_state(self) -> None:
        if (saved := tuple(self.state["sigma_rels"])) != self.sigma_rels:
            raise ValueError(
                f"This run's post-hoc averages have `sigma_rels={saved}`. Pass those, or add the action under "
                f"another `name` to start new averages from this step. Received: {self.sigma_rels}"
            )
        if self.state["since"] is None:
            self.state["since"] = self.run.step
        for averages in self._averages:
            if averages.statistics.are_unseen():  # They were made before the restore, which held none.
                averages.statistics.reset()

    def after_update(self, step: tf.Tensor) -> None:
        t = self._t.read_value() + 1
        self._t.assign(t)
        for averages in self._averages:
            averages.update(t)

    def __call__(self, output: Output) -> None:
        # The snapshot waits for the end of the boundary, at which a later action may yet prune.
        self.state["due"] = self.run.step

    def before_loop(self, run: Run) -> None:
        if self.state["due"] == run.step:
            self._store()

    def end(self, outcome: str) -> None:
        # Such a run goes on later, and should end with the snapshots of an unbroken one.
        is_due = outcome not in ("preempted", "paused") or self.state["due"] == self.run.step
        if self.run.is_training and outcome != "failed" and is_due:
            self._store()

    def _store(self) -> None:
        graph, t = LiveGraph(self._checkpoint), int(self._t.numpy())
        snapshot, series = graph.snapshot(), self.state["since"]
        for index, averages in enumerate(self._averages):
            for value in graph.values.values():
                if value.variable is not None and (average := averages.of(value.variable)) is not None:
                    snapshot[average_key(index, value.keys[0])] = read(average)
        if not (t and self.run.is_chief):
            return
        with self._warning_of_failure():
            stored = {(e.step, e.info.get("series")) for e in self._exports().current(self._lineage())}
            if (self.run.step, series) not in stored:
                gammas = [averages.decay.gamma for averages in self._averages]
                self._export(finite_snapshot(graph, snapshot), series=series, t=t, gammas=gammas)
