"""Rolls a diverged run back to its last good state."""

import math
import statistics

import numpy as np
import tensorflow as tf

from stationkeep import _checks
from stationkeep.actions.base import Action, Output
from stationkeep.actions.divergence import Divergence, Ruin
from stationkeep.actions.run import Run
from stationkeep.optimization.adapters import Adapter, rate_holders_in
from stationkeep.step.protocol import SKIP_LIMIT

# The loops that a loss is compared with, and how many of them it takes to judge a spike.
_RECENT_LOOPS, _FEWEST_LOOPS = 32, 5
# The trials are refilled after this many healthy loops beyond the step of the last failure.
_HEALTHY_LOOPS = 10


class Recovery(Action):
    """A guard that rolls back on ruined or non-finite weights, on 50 skipped steps in a row, or on a high loss.

    Ruined weights have grown since the last healthy checkpoint, and do far worse than its own on the same batch. The
    run goes back there, and on without the batches that were out of line. After any other fault, the first rollback
    replays the same batches, since the cause may have been passing. If the run fails again without getting past that
    point, it goes back one more checkpoint and leaves out the batches since then.

    ```python
    actions.Recovery(loss_upper_bound=10.0, learning_rate_factor=0.5)
    ```

    Args:
        loss_upper_bound: The highest `training_loss` that is not a divergence.
        spike_threshold: How many standard deviations above the last 32 loops' a loss may be, once 5 are known.
        begin_step: The tests of the loss apply from this step on.
        max_trials: How many rollbacks it makes, across restarts, before it raises RuntimeError. The trials are
            refilled after 10 healthy loops beyond the last failure.
        min_steps_back: Goes back at least this far, as far as checkpoints are kept.
        skip_batches: Leaves out this many batches after each rollback.
        learning_rate_factor: Multiplies the learning rate, or its schedule, at each rollback.
    """

    changes_training = True
    guard = True
    rewinds = False

    def __init__(
        self,
        *,
        loss_upper_bound: float | None = None,
        spike_threshold: float | None = None,
        begin_step: int = 0,
        max_trials: int = 3,
        min_steps_back: int = 0,
        skip_batches: int = 0,
        learning_rate_factor: float = 1.0,
    ) -> None:
        if loss_upper_bound is not None:
            loss_upper_bound = _checks.number("loss_upper_bound", loss_upper_bound)
        if spike_threshold is not None:
            spike_threshold = _checks.number("spike_threshold", spike_threshold, 0, ends="()")
        self.loss_upper_bound, self.spike_threshold = loss_upper_bound, spike_threshold
        self.begin_step = _checks.integer("begin_step", begin_step, minimum=0)
        self.max_trials = _checks.integer("max_trials", max_trials, minimum=0)
        self.min_steps_back = _checks.integer("min_steps_back", min_steps_back, minimum=0)
        self.skip_batches = _checks.integer("skip_batches", skip_batches, minimum=0)
        self.learning_rate_factor = _checks.number("learning_rate_factor", learning_rate_factor, 0, ends="()")
        self.state = {"trials": 0, "failed_at": None, "rollback": None, "healthy_loops": 0, "rate_scale": 1.0}
        self._course = _Course()
        self.nested_actions = (self._course,)
        self._adapters: list[Adapter] = []
        # The error that is raised once the ruined checkpoints are gone.
        self._giving_up: RuntimeError | None = None

    def build(self, run: Run) -> None:
        if run.optimizer is None and self.learning_rate_factor != 1:
            raise ValueError(
                "`learning_rate_factor` needs the runner or the checkpoint to have an `optimizer`."
            )
        self._adapters = rate_holders_in(run.optimizer)
        run.checkpoints.keep_last_batch()
        self._schedule_scale = tf.Variable(1.0, trainable=False, name="learning_rate_scale")
        for adapter in self._adapters:
            if self.learning_rate_factor != 1 and adapter.learning_rate.variable is None:
                adapter.learning_rate.scale_schedule(self._schedule_scale)

    @property
    def _divergence(self) -> Divergence:
        return Divergence(self.run, self._course.state.setdefault("divergence", {}))

    def begin(self, run: Run) -> None:
        self._lower_learning_rates()
        if run.is_training:
            self._divergence.begin()

    def after_rollback(self, run: Run) -> None:
        error, self._giving_up = self._giving_up, None
        if error:
            raise error
        self.begin(run)
        if run.checkpoints.culprits:
            self.state["is_cured"] = True

    def _lower_learning_rates(self) -> None:
        """Lowers the restored learning rates by the rollbacks that have come since their checkpoint."""
        wanted, applied = self.state["rate_scale"], self._course.state["rate_scale"]
        self._schedule_scale.assign(wanted)
        for adapter in self._adapters:
            if wanted != applied and (rate := adapter.learning_rate.variable) is not None:
                rate.assign(rate * (wanted / applied))
        self._course.state["rate_scale"] = wanted

    def __call__(self, output: Output) -> None:
        loss = self._loss_in(output)
        if fault := self._fault(loss):
            return self._roll_back(fault)
        if ruin := self._ruin(loss):
            return self._roll_back(ruin.fault, ruin)
        recent = self._course.state["losses"]
        if loss is not None and self.spike_threshold is not None:
            recent[:] = [*recent[1 - _RECENT_LOOPS :], loss]
        if self.state["trials"] and self.run.step > self.state["failed_at"]:
            self.state["healthy_loops"] += 1
            if self.state["healthy_loops"] >= _HEALTHY_LOOPS:
                self.state.update(trials=0, healthy_loops=0)

    def _ruin(self, reported: float | None) -> Ruin | None:
        if (loss := self.run.loss) is None:  # A runner's own may differ between workers.
            loss = self.run.from_chief(reported)
        if loss is None or not math.isfinite(loss):
            return None
        return self._divergence.look(loss, may_doubt=self.run.step >= self.begin_step)

    def _loss_in(self, output: Output) -> float | None:
        if "training_loss" in output:
            loss = output["training_loss"]
            return loss if type(loss) is float else float(np.max(loss))
        needs_loss = self.loss_upper_bound is not None or self.spike_threshold is not None
        if needs_loss and output and "skipped_steps" not in output:
            raise KeyError(f"`Recovery` needs 'training_loss' in the output. It has: {list(output)}")
        return None

    def _fault(self, loss: float | None) -> str | None:
        if non_finite := self.run.non_finite():
            return f"{non_finite[0]} is not finite"
        if self.run.skipped_in_a_row >= SKIP_LIMIT:
            return f"{self.run.skipped_in_a_row} steps in a row were skipped"
        if loss is not None and not math.isfinite(loss):
            return f"the loss is {loss}"
        if loss is None or self.run.step < self.begin_step:
            return None
        if self.loss_upper_bound is not None and loss > self.loss_upper_bound:
            return f"the loss {loss:.4g} is over the bound {self.loss_upper_bound:g}"
        recent = self._course.state["losses"]
        if self.spike_threshold is not None and len(recent) >= _FEWEST_LOOPS:
            mean = statistics.fmean(recent)
            # Losses that happen to be equal must not make a spike of a rounding error.
            deviation = max(statistics.stdev(recent), 1e-3 * abs(mean))
            if loss > mean + self.spike_threshold * deviation:
                return f"the loss {loss:.4g} is a spike above the recent {mean:.4g}"
        return None

    def _roll_back(self, fault: str, ruin: Ruin | None = None) -> None:
        state, step, rollbacks = self.state, self.run.step, self.run.rollbacks
        steps_back = max(self.min_steps_back, step - ruin.healthy_step if ruin else 0)
        # A bad row comes again in each epoch, and each time that it is found the run gets further.
        if state.pop("is_cured", False) and step > state["failed_at"]:
            state["trials"] = 0
        if state["trials"] >= self.max_trials:
            error = RuntimeError(
                f"Training diverged at step {step}: {fault}. `Recovery` has used its trials "
                f"(`max_trials={self.max_trials}`). The checkpoints from before the divergence are intact."
            )
            if not ruin:
                raise error
            self._giving_up = error  # The model, and the newest checkpoint, are left healthy.
            return self.run.request_rollback(fault, min_steps_back=step - ruin.healthy_step)
        is_repeat = state["trials"] > 0 and step <= state["failed_at"]
        if is_repeat and state["rollback"] < len(rollbacks) and not ruin:
            steps_back = max(steps_back, step - rollbacks[state["rollback"]] + 1)
        state.update(
            trials=state["trials"] + 1,
            failed_at=max(step, state["failed_at"]) if is_repeat else step,
            rollback=len(rollbacks),
            healthy_loops=0,
            rate_scale=state["rate_scale"] * self.learning_rate_factor,
        )
        self.run.request_rollback(
            fault,
            min_steps_back=steps_back,
            skip_batches=self.skip_batches,
            replay=not is_repeat,
            find_culprits=bool(ruin),
        )


class _Course(Action):
    """The part of `Recovery`'s state that does go back with the model."""

    def __init__(self) -> None:
        self.state = {"losses": [], "rate_scale": 1.0}
