"""Saves an optimizer's moving averages as a model's weights."""

import contextlib
import os
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.garden import is_garden_ema
from stationkeep.actions.base import Output
from stationkeep.actions.exporting import ExportingAction, directory_argument
from stationkeep.actions.run import Run
from stationkeep.checkpoints.exports import Exports, finite_snapshot
from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.files.lineage import Lineage
from stationkeep.checkpoints.objects.graph import LiveGraph, Snapshot, read
from stationkeep.optimization.adapters import adapt, is_optimizer, showing
from stationkeep.optimization.ema import ExponentialMovingAverage, shown_average
from stationkeep.optimization.nesting import unwrap
from stationkeep.storage import paths

_DIRECTORY = "ema_checkpoints"
_NAME = "average_weights"


class EMACheckpointing(ExportingAction):
    """Saves the moving averages as the model's weights after each evaluation, in `ema_checkpoints/`.

    `tf.train.latest_checkpoint` and `tf.train.Checkpoint(model=model)` read the result. In a `Trainer` it needs
    no arguments, and a failed write is a warning. Given the first three arguments it also works outside a run,
    where a failed write raises:

    ```python
    export = actions.EMACheckpointing("runs/mlp", optimizer, tf.train.Checkpoint(model=model))
    export({})
    ```

    Args:
        export_dir: Where `ema_checkpoints/` goes. By default the run's `model_dir`.
        optimizer: An `ExponentialMovingAverage`, this package's or Model Garden's; one with `use_ema=True`; or
            a dict with at least one of these. By default the run's.
        checkpoint: What to save. By default the run's model.
        max_to_keep: How many exports stay. None keeps all.
        average: The name of the average. By default the first.
    """

    _directory_argument = "export_dir"

    def __init__(
        self,
        export_dir: paths.PathLike | None = None,
        optimizer: Any = None,
        checkpoint: tf.train.Checkpoint | None = None,
        max_to_keep: int | None = 1,
        *,
        average: str | None = None,
    ) -> None:
        if not (checkpoint is None or isinstance(checkpoint, tf.train.Checkpoint)):
            raise TypeError(
                f"`checkpoint` must be a `tf.train.Checkpoint`, such as one of `model=`. Received: {checkpoint!r}"
            )
        if export_dir is not None:
            export_dir = paths.normalize(directory_argument("export_dir", export_dir))
            self._path = os.path.join(export_dir, _DIRECTORY)
        if max_to_keep is not None:
            max_to_keep = _checks.integer("max_to_keep", max_to_keep, minimum=1)
        self.max_to_keep = max_to_keep
        self.average = average
        self._given = {"export_dir": export_dir, "optimizer": optimizer, "checkpoint": checkpoint}
        self._checkpoint = checkpoint
        self._emas = [] if optimizer is None else self._emas_in(optimizer)

    def _emas_in(self, optimizer: Any) -> list[Any]:
        nestings = [unwrap(each) for each in tf.nest.flatten(optimizer) if is_optimizer(each)]
        emas = [
            n.ema or n.garden or n.core
            for n in nestings
            if n.ema is not None or n.garden is not None or _uses_ema(n.core)
        ]
        if not emas:
            raise ValueError(
                "Optimizer has to be instance of `optimization.ExponentialMovingAverage` for "
                f"`EMACheckpointing`. Received: {optimizer!r}"
            )
        if self.average is not None:
            for ema in emas:
                _checks.one_of("average", self.average, getattr(ema, "average_names", ("average",)))
        return emas

    def build(self, run: Run) -> None:
        if self._given["optimizer"] is None:
            self._emas = self._emas_in(run.optimizer)
        if self._given["export_dir"] is None:
            self._path = os.path.join(self._model_dir(run), _DIRECTORY)
        if self._given["checkpoint"] is None:
            self._checkpoint = self._checkpoint_of(run)

    def _exports(self) -> Exports:
        return Exports(self._path, self._newest, _NAME)

    def _newest(self, entries: list[Entry]) -> list[Entry]:
        # Outside a run the action is told of no restore or rollback, so the last export written is the newest.
        ordered = sorted(entries, key=lambda entry: entry.step) if hasattr(self, "run") else entries
        return ordered[-(self.max_to_keep or len(ordered)) :]

    def __call__(self, output: Output) -> None:
        if not hasattr(self, "run"):
            self._export_alone()
            return
        with self._warning_of_failure():
            snapshot, average = self._snapshot()
            is_hidden = self.run.is_chief and not self._export(snapshot, average=average)
            if is_hidden and os.path.dirname(self._path) != self.run.model_dir:
                self.run.warn(
                    f"{self._path} holds exports of later steps, which stay the newest until this run passes "
                    "them. If they are another run's, pass another `export_dir`."
                )

    def _export_alone(self) -> None:
        if missing := [f"`{name}`" for name, value in self._given.items() if value is None]:
            raise ValueError(
                f"Outside a `Trainer` or `Controller`, `EMACheckpointing` needs {', '.join(missing)}."
            )
        snapshot, average = self._snapshot()
        self._exports().add(snapshot, int(self._emas[0].iterations.numpy()), Lineage(), average=average)

    def _snapshot(self) -> tuple[Snapshot, str]:
        """Returns the checkpoint's values with the averages in place of the weights, and the average's name."""
        ours = [ema for ema in self._emas if isinstance(ema, ExponentialMovingAverage)]
        with showing(ours, self.average):
            graph = LiveGraph(self._checkpoint)
            snapshot = graph.snapshot()
            name = next(map(shown_average, ours), None)
        for ema in filter(is_garden_ema, self._emas):
            snapshot |= _model_gardens_averages(ema, graph)
        for optimizer in (ema for ema in self._emas if ema not in ours and _uses_ema(ema)):
            keys = {id(value.variable): value.keys[0] for value in graph.weights()}
            pairs = adapt(optimizer).averages.built_in_pairs([value.variable for value in graph.weights()])
            snapshot |= {keys[id(weight)]: read(average) for average, weight in pairs if id(weight) in keys}
        return finite_snapshot(graph, snapshot), name or "average"


def _uses_ema(optimizer: Any) -> bool:
    return any(getattr(part.optimizer, "use_ema", False) for part in adapt(optimizer).parts())


def _model_gardens_averages(ema: Any, graph: LiveGraph) -> Snapshot:
    """Reads the averages from the slots of Model Garden's optimizer.

    Its `swap_weights` is avoided because it adds and subtracts, which changes the weights by rounding.
    """
    if not ema.has_shadow_copy:
        raise ValueError("There are no averages yet. Call `shadow_copy(model)` on the optimizer first.")
    averages: Snapshot = {}
    for value in graph.weights():
        with contextlib.suppress(KeyError):
            averages[value.keys[0]] = read(ema.get_slot(value.variable, "average"))
    return averages
