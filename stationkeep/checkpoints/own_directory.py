"""The policy of a run that has a directory to itself: it saves at multiples of a step, and resumes at each call."""

from collections.abc import Callable
from typing import Any

from stationkeep.checkpoints.checkpointer import DirectoryCheckpointer
from stationkeep.checkpoints.protocols import Policy
from stationkeep.checkpoints.weights import times_loaded, warm_start
from stationkeep.storage import paths


class OwnDirectoryPolicy(Policy):
    """It also decides what a run with no checkpoint starts from.

    Args:
        loads: How often weights had been loaded into the model when the run was set up.
        start_averages: Is called when there is nothing to resume, with whether `init_checkpoint` was loaded.
    """

    saves_start = True

    def __init__(
        self,
        checkpointer: DirectoryCheckpointer,
        model: Any,
        loads: int,
        interval: int | None,
        init_checkpoint: paths.PathLike | None,
        start_averages: Callable[[bool], None],
    ) -> None:
        self._checkpointer, self._model, self._own_loads, self._interval = (
            checkpointer,
            model,
            loads,
            interval,
        )
        self._init_checkpoint, self._start_averages = init_checkpoint, start_averages
        self._has_trained = False

    def prepare(self, *, training: bool) -> bool:
        checkpointer = self._checkpointer
        if not training and times_loaded(self._model) != self._own_loads:
            return False
        # With no directory, or after a `fit` that only an evaluation follows, memory has the latest state.
        is_current = self._has_trained and (checkpointer.model_dir is None or not training)
        checkpointer.store.trains = training
        if (is_current and not checkpointer.needs_restore) or checkpointer.resume(with_input=training):
            self._init_checkpoint = None
        else:
            self.start_afresh()
        self._has_trained |= training
        self._own_loads = times_loaded(self._model)
        return True

    def start_afresh(self) -> None:
        if self._init_checkpoint is not None:
            warm_start(self._model, self._init_checkpoint)
        self._start_averages(self._init_checkpoint is not None)
        self._init_checkpoint = None

    def is_due(self, step: int) -> bool:
        return self._interval is not None and step % self._interval == 0

    def next_name(self, step: int) -> str:
        return f"{self._checkpointer.directory.name}-{step}"

    def restart_interval(self) -> None:
        pass
