"""What an outer loop needs from its subclass, and what it offers to the `Run` handle."""

import abc
import contextlib
import dataclasses
from typing import Any

import tensorflow as tf

from stationkeep.actions.base import Output
from stationkeep.actions.registry import Registry
from stationkeep.actions.run import Rollback, Run
from stationkeep.distribute.team import team_of
from stationkeep.reporting.reporter import Sink
from stationkeep.trainers.journal import Journal
from stationkeep.trainers.keeper import Keeper, Marks
from stationkeep.trainers.requests import Requests
from stationkeep.trainers.signals import Signals


@dataclasses.dataclass(frozen=True)
class InnerLoop:
    """How an inner loop ended."""

    output: Output
    step: int
    exhausted: bool = False


class LoopBase(abc.ABC):
    # Whether a loop that a signal cut short can be taken up again.
    resumes_mid_loop = False
    evaluates = False
    model: Any = None
    optimizer: Any = None
    model_dir: str | None = None

    def __init__(self, global_step: tf.Variable, strategy: tf.distribute.Strategy) -> None:
        self.global_step, self.strategy = global_step, strategy
        self.team = team_of(strategy)
        self.is_chief = self.team.is_chief
        self.registry, self.journal, self.run = Registry(), Journal(), Run(self)
        self.keeper: Keeper | None = None
        self.step, self.phase, self.skipped_in_a_row = 0, "train", 0
        self.is_training = self._is_open = False
        self.requests = Requests()
        self._signals = Signals()
        self._marks = Marks()
        self._spoiled: list[str] = []
        # The inner loop has checked the weights, and no action has run since.
        self.known_finite = False
        self._output: Output = {}
        self.eval_steps = -1

    @abc.abstractmethod
    def prepare(self) -> None:
        """Builds and restores. It holds the lock if the call trains."""

    @abc.abstractmethod
    def sinks(self) -> list[Sink]: ...

    @abc.abstractmethod
    def loop_end(self, step: int) -> int:
        """The next boundary, if nothing else falls due before it."""

    @abc.abstractmethod
    def inner_loop(self, steps: int) -> InnerLoop: ...

    @abc.abstractmethod
    def evaluation_loop(self, steps: int) -> Output | None:
        """None if a signal cut it short."""

    @abc.abstractmethod
    def save_is_due(self) -> bool: ...

    def interrupt(self) -> None:  # noqa: B027
        """Ends the running inner loop early, from another thread."""

    def update_actions(self) -> None:  # noqa: B027
        """Brings the registry in line with lists that the user may have edited."""

    def writing(self) -> contextlib.AbstractContextManager[Any]:
        return self.keeper.writing() if self.keeper else contextlib.nullcontext()

    def scored_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Puts into the model the weights that an evaluation scores."""
        return contextlib.nullcontext()

    def record(self, output: Output, rate: float | None) -> Output:
        """Takes an output that the actions have finished with, and returns it as callers get it."""
        return output

    def skip_batches(self, request: Rollback) -> None:  # noqa: B027
        """Leaves out data after a rollback."""

    def went_back(self) -> bool:
        """Whether the action that just ran has lowered the step."""
        return False

    def save(self) -> list[str]:
        return self.keeper.save() if self.keeper else []

    @property
    def marks(self) -> Marks:
        return self.keeper.marks if self.keeper else self._marks

    def checkpoint_steps(self) -> list[int]:
        return self.keeper.checkpoint_steps() if self.keeper else []

    def rollbacks(self) -> list[int]:
        return list(self.keeper.rollbacks) if self.keeper else []

    def non_finite(self) -> list[str]:
        if self._spoiled or self.known_finite or not self.keeper:
            return self._spoiled
        return self.keeper.store.non_finite_weights(self.team)

    def score(self) -> Output:
        self.team.meet()
        return self.evaluation_loop(self.eval_steps) or {}

    def emit(self, kind: str, /, **fields: Any) -> None:
        self.journal.emit(kind, self.step, **fields)

    def warn(self, message: str) -> None:
        self.journal.warn(self.step, message)

    def ask(self, *, stop: str | None = None, save: bool = False, rollback: Rollback | None = None) -> None:
        self.requests = self.requests.merged_with(Requests(stop, save, rollback))
