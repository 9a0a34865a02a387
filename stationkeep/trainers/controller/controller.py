"""`Controller`: Orbit's interface to a session."""

import collections
from collections.abc import Callable, Iterable

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.variables import is_variable, plain
from stationkeep.actions.registry import ActionFn
from stationkeep.checkpoints.files import bundles
from stationkeep.distribute.team import team_of
from stationkeep.reporting.summary_manager import SummaryManager, SummaryManagerInterface
from stationkeep.session.state import StepPlan
from stationkeep.session.supervision import telling_errors
from stationkeep.storage import paths
from stationkeep.trainers.common import get_value
from stationkeep.trainers.controller.manager import ManagerPolicy
from stationkeep.trainers.controller.parts import ControllerParts
from stationkeep.trainers.controller.watching import new_checkpoints
from stationkeep.trainers.runner import AbstractEvaluator, AbstractTrainer, Output

Action = ActionFn


class Controller:
    """Drives a trainer and an evaluator of your own, and looks after checkpoints, summaries and actions.

    It restores the newest checkpoint that verifies when it is constructed. It holds the directory's lock while
    it trains; with no `trainer` it locks and deletes nothing. SIGTERM and SIGINT save at the next boundary.

    ```python
    class Runner(sk.StandardTrainer):
        def train_step(self, iterator):
            x, y = next(iterator)
            with tf.GradientTape() as tape:
                value = loss(y, model(x, training=True))
            weights = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(value, weights), weights))
            step.assign_add(1)


    step = utils.create_global_step()
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, global_step=step)
    manager = tf.train.CheckpointManager(checkpoint, "runs/orbit", 3, step_counter=step, checkpoint_interval=50)
    sk.Controller(trainer=Runner(train), global_step=step, steps_per_loop=50, checkpoint_manager=manager).train(100)
    ```

    Args:
        global_step: The step counter, which the trainer advances.
        trainer: Needed to train.
        evaluator: Needed to evaluate.
        strategy: The strategy that restored variables are created under. By default, the current one.
        train_actions: Called in order with each inner loop's output.
        eval_actions: Called in order with each evaluation's output.
        steps_per_loop: The length of an inner loop, or a function from the step to it. Needed to train.
        checkpoint_manager: Names, times and retains checkpoints. Without a `checkpoint_interval`, it saves only
            on request, on a stop and on a signal.
        enable_async_checkpointing: Has no effect: checkpoints are always written in the background.
        summary_interval: Records the `tf.summary` calls inside the training step at multiples of this step.
        summary_dir: Where training summaries go. None writes none.
        eval_summary_dir: Where evaluation summaries go. By default, `summary_dir`.
        summary_manager: Takes the place of `summary_dir`.
        eval_summary_manager: Takes the place of `eval_summary_dir`.
    """

    def __init__(
        self,
        *,
        global_step: tf.Variable,
        trainer: AbstractTrainer | None = None,
        evaluator: AbstractEvaluator | None = None,
        strategy: tf.distribute.Strategy | None = None,
        train_actions: Iterable[Action] | None = None,
        eval_actions: Iterable[Action] | None = None,
        steps_per_loop: int | Callable[[int], int] | None = None,
        checkpoint_manager: tf.train.CheckpointManager | None = None,
        enable_async_checkpointing: bool = False,
        summary_interval: int | None = None,
        summary_dir: paths.PathLike | None = None,
        eval_summary_dir: paths.PathLike | None = None,
        summary_manager: SummaryManagerInterface | None = None,
        eval_summary_manager: SummaryManagerInterface | None = None,
    ) -> None:
        if trainer is None and evaluator is None:
            raise ValueError("A `Controller` needs a `trainer`, an `evaluator` or both. Both are None.")
        if not is_variable(global_step):
            raise ValueError(f"`global_step` must be a `tf.Variable`. Received: {global_step!r}")
        if trainer is not None and not callable(steps_per_loop):
            steps_per_loop = _checks.integer("steps_per_loop", steps_per_loop, minimum=1)
            if summary_interval is not None and summary_interval % steps_per_loop:
                raise ValueError(
                    f"`summary_interval` ({summary_interval}) must be a multiple of `steps_per_loop` "
                    f"({steps_per_loop})."
                )
        if trainer is not None and summary_interval is not None:
            _checks.integer("summary_interval", summary_interval, minimum=1)
        global_step = plain(global_step)
        self.global_step, self.trainer, self.evaluator = global_step, trainer, evaluator
        self.strategy = strategy or tf.distribute.get_strategy()
        self.train_actions, self.eval_actions = list(train_actions or ()), list(eval_actions or ())
        self.checkpoint_manager, self.summary_interval = checkpoint_manager, summary_interval
        self._steps_per_loop = steps_per_loop
        eval_summary_dir = eval_summary_dir or summary_dir
        if not team_of(self.strategy).is_chief:
            summary_dir = eval_summary_dir = None
        self.summary_manager = summary_manager or SummaryManager(summary_dir, tf.summary.scalar, global_step)
        if eval_summary_manager is None and trainer is not None and eval_summary_dir == summary_dir:
            eval_summary_manager = self.summary_manager  # Two writers in one directory would hide each other.
        self.eval_summary_manager = eval_summary_manager or SummaryManager(
            eval_summary_dir, tf.summary.scalar, global_step
        )
        tf.summary.experimental.set_step(global_step)
        with telling_errors():
            self._parts = self._make_parts()
            self._session = self._parts.session
            if checkpoint_manager is not None:
                self.restore_checkpoint()

    def _make_parts(self) -> ControllerParts:
        return ControllerParts(self)

    @property
    def steps_per_loop(self) -> int | None:
        """The length of the next inner loop."""
        length = self._steps_per_loop
        return length(int(self.global_step.numpy())) if callable(length) else length

    def train(self, steps: int, checkpoint_at_completion: bool = True) -> None:
        """Trains until `global_step` is `steps`."""
        self._require("trainer", "train")
        save_at_end = checkpoint_at_completion and self._saves
        self._session.train(StepPlan(_count("steps", steps, 0), self._loop_end, save_at_end=save_at_end))

    def evaluate(self, steps: int = -1) -> Output | None:
        """Evaluates `steps` batches, or all of them if it is -1, and returns the output as NumPy values."""
        self._require("evaluator", "evaluate")
        return self._session.evaluate(_checks.batches("steps", _count("steps", steps, -1)))

    def train_and_evaluate(
        self, train_steps: int, eval_steps: int = -1, eval_interval: int | None = None
    ) -> Output | None:
        """Trains until `global_step` is `train_steps`, evaluating after each `eval_interval` and at the end.

        Returns the last evaluation's output, or None if there was none.
        """
        self._require("trainer", "train_and_evaluate")
        self._require("evaluator", "train_and_evaluate")
        last: collections.deque[Output | None] = collections.deque([None], maxlen=1)
        train_steps = _count("train_steps", train_steps, 0)
        eval_interval = _count("eval_interval", eval_interval, 1) if eval_interval else None
        self._session.train(
            StepPlan(
                train_steps,
                self._loop_end,
                _checks.batches("eval_steps", _count("eval_steps", eval_steps, -1)),
                eval_interval,
                origin=self._evaluations_origin(train_steps, eval_interval),
                save_at_end=self._saves,
                evaluates_if_finished=False,
                own_evaluate=lambda steps: last.append(self.evaluate(steps)),  # A subclass's, too.
            )
        )
        return last[0]

    def _evaluations_origin(self, train_steps: int, eval_interval: int | None) -> int:
        return int(self.global_step.numpy())

    def evaluate_continuously(
        self,
        steps: int = -1,
        timeout: int | float | None = None,
        timeout_fn: Callable[[], bool] | None = None,
    ) -> Output | None:
        """Evaluates each new checkpoint that another job writes, and returns the last output.

        It ends when none has come for `timeout` seconds, unless `timeout_fn` then returns False, or when an
        action requests a stop.
        """
        self._require("evaluator", "evaluate_continuously")
        directory = self._policy("evaluate_continuously").directory
        output = None
        with self._session.reading():
            for _ in new_checkpoints(directory, self._restores, timeout, timeout_fn):
                output = self.evaluate(steps)
                if self._session.state.requests.stop is not None:
                    break
        return output

    def _restores(self, prefix: str) -> bool:
        try:
            self.restore_checkpoint(prefix)
        except (bundles.Damaged, tf.errors.NotFoundError) as error:  # The writer may delete it meanwhile.
            self._session.parts.log.warn(f"Passing over a checkpoint: {error}")
            return False
        return True

    def restore_checkpoint(self, checkpoint_path: paths.PathLike | None = None) -> str | None:
        """Restores a checkpoint, by default the newest that verifies, and returns its path.

        With no checkpoint at all, it calls the manager's `init_fn` and returns None.
        """
        policy = self._policy("restore_checkpoint")
        assert self.checkpoint_manager is not None
        with self.strategy.scope():
            if checkpoint_path is None:
                restored = self.checkpoint_manager.restore_or_initialize()
            else:
                restored = paths.normalize(checkpoint_path)
                try:
                    with self._session.parts.team.together():
                        policy.restorer.restore(restored)
                except bundles.Damaged as error:
                    raise bundles.Damaged(f"{restored} cannot be restored: {error}.") from error
                policy.note_restore(restored)
        if not self._session.state.is_training:
            self._session.parts.read_step()
        return restored

    def save_checkpoint(self) -> None:
        """Saves now, whatever the interval, and waits until the checkpoint is safe."""
        self._policy("save_checkpoint").save(self.global_step.numpy(), check_interval=False)

    @property
    def _saves(self) -> bool:
        return self.checkpoint_manager is not None and bool(self.checkpoint_manager.checkpoint_interval)

    def _require(self, attribute: str, method: str) -> None:
        if getattr(self, attribute) is None:
            raise ValueError(f"`{attribute}` is required to call `{method}`, and this `Controller` has none.")

    def _policy(self, method: str) -> ManagerPolicy:
        self._require("checkpoint_manager", method)
        self._parts.refresh()
        assert self._parts.policy is not None
        return self._parts.policy

    def _loop_end(self, step: int) -> int:
        return step + _checks.integer("steps_per_loop", get_value(self.steps_per_loop), minimum=1)


def _count(name: str, value: object, minimum: int) -> int:
    return _checks.integer(name, value.numpy() if hasattr(value, "numpy") else value, minimum=minimum)
