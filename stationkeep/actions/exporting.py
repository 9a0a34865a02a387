"""What the actions that export weights share: a directory of their own, which follows the run's rollbacks."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from stationkeep.actions.base import Action
from stationkeep.actions.run import Run
from stationkeep.checkpoints.exports import Exports, NotExported
from stationkeep.checkpoints.files.lineage import Lineage
from stationkeep.checkpoints.objects.graph import Snapshot
from stationkeep.storage import paths


class ExportingAction(Action):
    """Every worker takes the snapshot, since a read may be a collective. Only the chief touches the disk."""

    on = "eval"
    # The constructor's argument that moves the directory.
    _directory_argument: str
    _path: str

    def _exports(self) -> Exports:
        raise NotImplementedError

    def _model_dir(self, run: Run) -> str:
        if run.model_dir is None:
            raise ValueError(
                f"`{type(self).__name__}` has nowhere to write, because the run has no `model_dir`. Give it one, "
                f"or pass an absolute path as `{self._directory_argument}`."
            )
        return run.model_dir

    def _checkpoint_of(self, run: Run) -> tf.train.Checkpoint:
        if run.model is None:
            raise ValueError(f"`{type(self).__name__}` needs the runner or the checkpoint to have a `model`.")
        return tf.train.Checkpoint(model=run.model)

    def begin(self, run: Run) -> None:
        earlier = itertools.takewhile(lambda other: other is not self, run.actions)
        claimed = [other._path for other in earlier if isinstance(other, ExportingAction)]
        if self._path in claimed or self._path == run.model_dir:
            raise ValueError(
                f"`{type(self).__name__}` needs a directory to itself, and {self._path} is taken by the run or "
                f"by another of its actions. Pass another `{self._directory_argument}`."
            )
        if run.is_training:
            self._tidy(run)

    def after_rollback(self, run: Run) -> None:
        self._tidy(run)

    def _tidy(self, run: Run) -> None:
        if not run.is_chief:
            return
        with self._warning_of_failure():
            for fault in self._exports().tidy(self._lineage()):
                run.warn(f"Discarding the damaged export {fault}.")

    def _lineage(self) -> Lineage:
        return Lineage(self.run.rollbacks, [*self.run.checkpoint_steps, self.run.step])

    def _export(self, snapshot: Snapshot, *, series: int = 0, mode: str | None = None, **fields: Any) -> bool:
        """Writes and logs an export, on the chief. Returns whether it is shown."""
        info = {"series": series, "mode": mode, "in_training": self.run.is_training, **fields}
        if (model_dir := self.run.model_dir) is not None:
            # Readers find the run's rollbacks by this. A relative path lets the two move together.
            is_inside = self._path.startswith(os.path.join(model_dir, ""))
            info["run"] = os.path.relpath(model_dir, self._path) if is_inside else model_dir
        prefix = self._exports().add(snapshot, self.run.step, self._lineage(), **info)
        if prefix is not None:
            self.run.log_event("export", path=prefix, action=type(self).__name__, **fields)
        return prefix is not None

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except NotExported as error:
            self.run.warn(
                f"`{type(self).__name__}` failed at step {self.run.step}, and the run goes on. {error}"
            )


def directory_argument(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"`{name}` must be a path. Received: {value!r}")
    return os.path.expanduser(value)


def is_absolute(path: str) -> bool:
    return os.path.isabs(path) or not paths.is_local(path)
