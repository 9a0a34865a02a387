"""A runner's own `train_step`, with its optimizer calls led through the guard."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat import graphs
from stationkeep._compat.layers import keras_of
from stationkeep._compat.tracing import functions_inlined, with_autograph
from stationkeep.distribute.tpu import is_tpu
from stationkeep.optimization.update import HOW_TO_SHOW_THE_LOSS
from stationkeep.step.calls import Call
from stationkeep.step.discovery import DryRuns, Step
from stationkeep.step.foreign_updates import ForeignUpdates
from stationkeep.step.setup import Setup
from stationkeep.trainers.controller.guarded.finding import Unguardable
from stationkeep.trainers.controller.guarded.input import RunnerStream


class RunnerStep(Step):
    """Calls `train_step` in cross-replica context. The runner keeps its metrics and advances the step itself."""

    def __init__(self, runner: Any, setup: Setup, attributes: dict[str, Any]) -> None:
        self._runner, self._setup, self._attributes = runner, setup, attributes
        self._method = runner.train_step
        self.updates = ForeignUpdates(setup)
        self._inlines = False

    def build(self, dry_runs: DryRuns, warn: Callable[[str], None]) -> list[Call]:
        try:
            self.updates.dry_run(dry_runs, self.train)
        except AttributeError:  # It may need what the start of a loop sets.
            self._runner.train_loop_begin()
            self.updates.dry_run(dry_runs, self.train)
        if self._hides_an_update(dry_runs):  # Perhaps only in a `tf.function`.
            self._inlines = True
            dry_runs.written = []
            wants_xla = any(map(graphs.asks_for_xla, dry_runs.nodes)) and not is_tpu(
                self._setup.replicas.strategy
            )
            self.updates.dry_run(dry_runs, self.train)
            if self._hides_an_update(dry_runs):
                raise Unguardable(
                    "`train_step` updates its weights inside a `tf.cond` or a loop, or not with a Keras optimizer "
                    "that is an attribute of the runner or part of the manager's checkpoint"
                )
            if wants_xla and (obstacle := self._obstacle_to_xla(dry_runs)):
                warn(
                    "`train_step` calls its optimizer inside a `tf.function`. That is traced into the step, so that "
                    f"the update can be guarded, and its `jit_compile` is left out, because {obstacle}."
                )
            self._setup.jit_compile = self._setup.compiles_whole_step = wants_xla and not obstacle
        self.updates.keep_used_optimizers(dry_runs, warn)
        if dry_runs.counting == "never":
            raise Unguardable("`train_step` does not advance `global_step`")
        if not self.updates.has_seen_losses:
            warn(f"The guard checks the gradients, but not the loss. {HOW_TO_SHOW_THE_LOSS}")
        return dry_runs.calls

    def _obstacle_to_xla(self, dry_runs: DryRuns) -> str | None:
        """Returns what keeps XLA from compiling the whole step in place of a part."""
        if not self._setup.is_on_one_device:
            return "the step spans several devices"
        if not self._setup.required_train_stream().is_drawn_ahead:
            return "the step draws batches in a loop or a branch"
        # The draws will precede the step.
        draws = [node for node in dry_runs.nodes if node.op == "IteratorGetNext"]
        dtypes = [dtype for node in draws for dtype in node.attr["output_types"].list.type]
        if any(dtype in (tf.string, tf.variant) for dtype in dtypes):
            return "its batches hold strings"
        # Of a name or a summary's tag, XLA compiles only the use.
        ops = graphs.beyond_xla(
            node for node in dry_runs.nodes if node.op not in ("IteratorGetNext", "Const")
        )
        return f"the step also uses {', '.join(ops)}" if ops else None

    def _hides_an_update(self, dry_runs: DryRuns) -> bool:
        return not dry_runs.calls or self.updates.hides_an_update(dry_runs)

    def train(self, batch: Any) -> None:
        stream, method = self._setup.train_stream, self._method
        assert isinstance(stream, RunnerStream)
        with contextlib.ExitStack() as stack:
            for index, part in enumerate(stream.parts):
                part.begin_step(batch[index] if batch else None)
                stack.callback(part.end_step)
            stack.enter_context(self.updates.diverted())
            if self._inlines:
                stack.enter_context(functions_inlined())
            with tf.name_scope(""):  # The loop's own would stand before the tag of every summary.
                with_autograph(getattr(method, "python_function", method))(stream.iterators)

    def settings(self) -> dict[str, Any]:
        losses = {
            f"loss/{name}": value for name, value in vars(self._runner).items() if keras_of(value, "Loss")
        }
        task: Any = getattr(getattr(self._runner, "config", None), "task", None)  # Model Garden's.
        return {
            "train_step": self._method,
            **losses,
            **({"task": task.as_dict()} if hasattr(task, "as_dict") else {}),
        }

    def attributes(self) -> dict[str, Any]:
        return self._attributes
