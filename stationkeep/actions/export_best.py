"""Keeps the weights that scored best."""

import math
import os

from stationkeep import _checks
from stationkeep.actions import evaluate_averages
from stationkeep.actions.base import Output
from stationkeep.actions.exporting import ExportingAction, directory_argument, is_absolute
from stationkeep.actions.run import Run
from stationkeep.actions.scoring import Criterion
from stationkeep.checkpoints.exports import Exports, finite_snapshot
from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.files.lineage import best_last
from stationkeep.checkpoints.objects.graph import LiveGraph
from stationkeep.checkpoints.weights import BEST
from stationkeep.optimization.adapters import emas_in, showing
from stationkeep.optimization.ema import shown_average
from stationkeep.storage import paths


class ExportBest(ExportingAction):
    """Keeps the weights that scored best in `best/`: with an EMA optimizer, the averages. A NaN is never best.

    The score to beat is stored with the export, so it outlasts a crash. If `metric` or `mode` changes, or
    `begin_step` moves past that export, the next evaluation replaces it whatever it scores. A call that only
    evaluates, perhaps on other data, never replaces what training exported.

    ```python
    trainer.add_action(actions.ExportBest("accuracy", mode="max"))
    trainer.fit(steps=4000, eval_interval=500)
    sk.load_weights(model, trainer.model_dir, which="best")
    ```

    Args:
        metric: A name in the evaluation's output.
        mode: "min" or "max": which way is better. Of equal scores, the earliest stays.
        begin_step: Earlier evaluations do not count.
        directory: Where the export goes, inside `model_dir` unless the path is absolute. To load from a directory
            other than "best", give that directory itself to `load_weights`.
        among: "all", or a list of averages' names and "live": scores each, as `EvaluateAverages` does, and keeps
            the best. The `export` event has its name as `average`.
        max_to_keep: Keeps this many of the best, at most one for each step. `tf.train.get_checkpoint_state` of the
            directory lists them with the best last, and `load_weights` takes each of those paths.
    """

    _directory_argument = "directory"

    def __init__(
        self,
        metric: str,
        mode: str,
        begin_step: int = 0,
        *,
        directory: paths.PathLike = BEST,
        among: evaluate_averages.Names | None = None,
        max_to_keep: int = 1,
    ) -> None:
        self.among = None if among is None else evaluate_averages.checked_names("among", among)
        self._criterion = Criterion(metric, mode)
        self.metric, self.mode = metric, mode
        self.begin_step = _checks.integer("begin_step", begin_step, minimum=0)
        self.max_to_keep = _checks.integer("max_to_keep", max_to_keep, minimum=1)
        self._directory = directory_argument("directory", directory)

    def build(self, run: Run) -> None:
        path = self._directory
        self._path = paths.normalize(path if is_absolute(path) else os.path.join(self._model_dir(run), path))
        self._checkpoint = self._checkpoint_of(run)
        self._contest = evaluate_averages.Contest(run, self._criterion, self.among)

    def _exports(self) -> Exports:
        return Exports(self._path, self._best_of)

    def _best_of(self, entries: list[Entry]) -> list[Entry]:
        """Returns the exports to keep, with the best last. That one stays until there is one to replace it."""
        ranked = best_last(entries)
        if not ranked:
            return []
        others = self._rivals(ranked[:-1], ranked[-1].info.get("series"))
        return [*others, ranked[-1]][-self.max_to_keep :]

    def _rivals(self, ranked: list[Entry], series: int | None) -> list[Entry]:
        return [e for e in ranked if e.info.get("series") == series and e.step >= self.begin_step]

    def __call__(self, output: Output) -> None:
        counts = self.run.step >= self.begin_step
        if self._contest.entrants:
            name, value = self._contest.winner(output)
            if counts:
                with showing(emas_in(self.run.optimizer), name):
                    self._offer(value, name)
            return
        value = self._criterion.score(output)
        if counts:
            emas = emas_in(self.run.optimizer)
            scored = self.run.scored_average
            with showing(emas if scored else (), scored):
                self._offer(value, next(filter(None, map(shown_average, emas)), None))

    def _offer(self, value: float, average: str | None) -> None:
        """Exports the weights that are in the model, if `value` is among the best so far."""
        graph = LiveGraph(self._checkpoint)
        snapshot = graph.snapshot()
        if not self.run.is_chief or math.isnan(value):
            return
        with self._warning_of_failure():
            ranked = best_last(self._exports().current(self._lineage()))
            if not self.run.is_training and any(entry.info.get("in_training") for entry in ranked):
                return
            series, to_beat = self._to_beat(ranked)
            if self._criterion.beats(value, to_beat):
                if average is None and emas_in(self.run.optimizer) and self.run.phase == "eval":
                    self.run.warn(
                        "`ExportBest` exports the live weights, which the model holds when it is called. If "
                        "the evaluator scores the averages, call it inside `optimizer.averaged_weights()`."
                    )
                fields = {"metric": self.metric, "value": value, "average": average}
                self._export(finite_snapshot(graph, snapshot), series=series, mode=self.mode, **fields)

    def _to_beat(self, ranked: list[Entry]) -> tuple[int, float | None]:
        """Returns the number of the series of comparable exports, and the score that earns a place among its best."""
        if not ranked:
            return 0, None
        info = ranked[-1].info
        is_comparable = (info.get("metric"), info.get("mode")) == (self.metric, self.mode)
        if not is_comparable or ranked[-1].step < self.begin_step:
            return info.get("series", -1) + 1, None
        # A later export that outlived a crash stays the best, but a rollback would need the best before it.
        rivals = [e for e in self._rivals(ranked, info["series"]) if e.step <= self.run.step]
        kept = rivals[-self.max_to_keep :]
        # A step that is scored again, as after a crash, would replace its own export.
        if own := [e for e in kept if e.step == self.run.step]:
            return info["series"], own[0].info["value"]
        return info["series"], kept[0].info["value"] if len(kept) == self.max_to_keep else None
