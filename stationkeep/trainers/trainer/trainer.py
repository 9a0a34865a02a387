"""`Trainer`: a model, its data and some actions, trained under every protection."""

import functools
import numbers
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.layers import strategy_of_model
from stationkeep._compat.tracing import with_autograph
from stationkeep.actions.registry import ActionFn
from stationkeep.actions.saving import SaveWhenDue
from stationkeep.actions.triggers import When, next_multiple
from stationkeep.data.position import Kept, kept_of
from stationkeep.data.stream import Data
from stationkeep.distribute.replicas import Replicas
from stationkeep.distribute.team import team_of
from stationkeep.reporting.progress import Progress
from stationkeep.session.experiment import data
from stationkeep.session.experiment.part import Part
from stationkeep.session.session import Session
from stationkeep.session.state import StepPlan
from stationkeep.step.discovery import TracedStep
from stationkeep.step.loop import GuardedLoop
from stationkeep.step.setup import Setup
from stationkeep.storage import paths
from stationkeep.trainers.common import create_global_step
from stationkeep.trainers.model_dir import ModelDir, described_data
from stationkeep.trainers.result import Result
from stationkeep.trainers.trainer.as_orbit import runner_for
from stationkeep.trainers.trainer.engine import TrainerEngine
from stationkeep.trainers.trainer.scoring import outputs
from stationkeep.trainers.trainer.scoring.objective import Objective
from stationkeep.trainers.trainer.step import TrainerStep

_as_written = tf.autograph.experimental.do_not_convert


class Trainer:
    """Trains a model in a compiled loop that skips bad steps, saves in the background and resumes exactly.

    ```python
    trainer = sk.Trainer(model, optimizer=optimizer, loss=loss, train_data=train, model_dir="runs/mlp")
    result = trainer.fit(steps=1000)  # Run it again, and it resumes.
    ```

    Override `compute_loss` or `train_step` to change the step. Layers, variables and `tf.random.Generator`s
    that a subclass keeps as attributes are saved with the model.

    Args:
        model: A tf_keras or Keras 3 model, built or not. With your own step, also a `tf.Module` or a dict.
        optimizer: An optimizer of the model's Keras version, or a dict of them for your own `train_step`.
        loss: A Keras loss or a `fn(y, prediction)`; for several outputs, also a list or dict of them.
        metrics: Keras metric objects or functions, or a dict of them by output.
        train_data: A batched dataset of `x`, `(x, y)` or `(x, y, weight)`, whose batches are split between
            the replicas; or a function of an `InputContext`, whose dataset gives each replica whole batches.
            Or a generator, or a `PyDataset` or `Sequence`, which is read in order, again and again.
        eval_data: The same, for evaluation.
        model_dir: Where the run is kept. With None, nothing outlasts the trainer.
        actions: Each is passed to `add_action`.
        strategy: By default, the one that the model was built under.
        steps_per_loop: How many steps run between boundaries, where actions are called.
        checkpoint_interval: Saves at multiples of this step, or on a trigger such as `Every(seconds=600)`. The last
            step is always saved.
        max_to_keep: How many checkpoints to keep. None keeps all.
        init_checkpoint: Weights to start from if `model_dir` has no checkpoint: a run's directory, a
            checkpoint prefix, a `.weights.h5` or a `.keras` file.
        accumulation_steps: How many batches make one step, and so one update.
        jit_compile: Compiles the step with XLA: all of it on one device, and else the forward and gradient pass.
        run_eagerly: Runs steps as plain Python, for debugging.
        progress: False prints nothing but warnings.
        save_data_position: False is for data that cannot be read twice, such as a live stream. A resumed run then
            starts its data again, and a rollback goes on with the next batch.
        keep_data: True saves the buffers of a `tf.data` pipeline, rows included, so that a resume need not read up to
            its position again. Only their owner can read those files.
        on_change: What happens if the directory holds another experiment. "raise" refuses, and "restart" sets the
            old run aside. "warn" goes on from it, and "apply" also lets the code's learning rate and optimizer win.
        signals: Those that save and end the call. By default SIGTERM and SIGINT. Another that would kill the
            process, such as SIGUSR1, pauses instead. `()` installs no handlers.

    Attributes:
        loss: `loss(y, prediction, sample_weight=None)` gives the mean over a replica's rows, under any strategy.
        global_step: The step, as a variable.
        model_dir: As an absolute path; the chief's, with several workers.
    """

    def __init__(
        self,
        model: Any,
        *,
        optimizer: Any,
        loss: Any = None,
        metrics: Any = (),
        train_data: Data | None = None,
        eval_data: Data | None = None,
        model_dir: paths.PathLike | None = None,
        actions: Iterable[ActionFn] = (),
        strategy: tf.distribute.Strategy | None = None,
        steps_per_loop: int = 100,
        checkpoint_interval: int | When = 1000,
        max_to_keep: int | None = 5,
        init_checkpoint: paths.PathLike | None = None,
        accumulation_steps: int = 1,
        jit_compile: bool = False,
        run_eagerly: bool = False,
        progress: bool = True,
        save_data_position: bool = True,
        keep_data: bool = False,
        on_change: str = "raise",
        signals: Iterable[int] | None = None,
    ) -> None:
        self.model, self.optimizer, self.metrics = model, optimizer, metrics
        self.strategy = strategy or strategy_of_model(model)
        overridden = {
            name
            for name in ("compute_loss", "train_step", "apply_gradients")
            if getattr(type(self), name) != getattr(Trainer, name)
        }
        with self.strategy.scope():
            self.global_step = create_global_step()
        self._setup = setup = Setup(
            model,
            optimizer,
            Replicas(self.strategy),
            self.global_step,
            accumulation_steps=accumulation_steps,
            jit_compile=jit_compile,
            run_eagerly=run_eagerly,
        )
        self._trainer_step = TrainerStep(self, overridden, setup, loss, metrics)
        self._python_data = Part()
        if model_dir is not None:
            self._python_data |= data.of_python_data("train_data", train_data)
            self._python_data |= data.of_python_data("eval_data", eval_data)
        setup.set_data(train_data, eval_data)
        self.loss = None if loss is None else Objective(loss, model, setup.keras, lambda: setup.scope.share)
        saving = []
        if not isinstance(checkpoint_interval, numbers.Number | None):
            saving, checkpoint_interval = [SaveWhenDue(checkpoint_interval)], None
        interval = _positive_or_none("checkpoint_interval", checkpoint_interval)
        self._loop_ends = [_checks.integer("steps_per_loop", steps_per_loop, minimum=1), interval]
        self._model_dir = ModelDir(
            model_dir,
            model,
            team_of(self.strategy),
            checkpoint_interval=interval,
            signals=signals,
            on_change=on_change,
            max_to_keep=_positive_or_none("max_to_keep", max_to_keep),
            init_checkpoint=init_checkpoint,
            display=lambda: [Progress(is_kept=model_dir is not None)] if progress else [],
        )
        self.model_dir, self._registry = self._model_dir.path, self._model_dir.actions
        if eval_data is None:
            self._registry.lacks_evaluation = "the trainer has no `eval_data`"
        if keep_data and not save_data_position:
            raise ValueError(
                "`keep_data=True` saves the position in the data, which `save_data_position=False` forbids."
            )
        self._kept: Kept = kept_of(keep_data) if save_data_position else "nothing"
        self._has_begun_to_fit = False
        for action in [*_checks.actions(actions), *saving]:
            self.add_action(action)

    @functools.cached_property
    def _session(self) -> Session:
        """The session is built on first use, when a subclass's constructor has set its attributes."""
        directory, warn = self._model_dir, self._model_dir.log.warn
        with team_of(self.strategy).together():
            traced = TracedStep.of(self._trainer_step, self._setup, warn)
            directory.describe(traced, self._data, trains=self._has_begun_to_fit)
            is_kept = self.model_dir is not None
            loop = GuardedLoop(traced, directory.registry, warn, is_resumable=is_kept, kept=self._kept)
            self._engine = TrainerEngine(loop)
            return directory.session(self._engine, loop.variables)

    def _data(self) -> Part:
        return described_data(self._setup) | self._python_data

    def add_action(
        self,
        action: ActionFn,
        *,
        on: str | tuple[str, ...] | None = None,
        when: When = None,
        name: str | None = None,
    ) -> None:
        """Adds an `Action`, or any `fn(output)`. Actions run in the order added, guards first.

        Args:
            on: "train", "eval" or both. By default the action's own, or else "train".
            when: `Every`, `At`, a predicate on the output, or a list of which any may be due.
            name: What its state is saved under. By default the name of its class or function.
        """
        self._registry.add(action, on=on, when=when, name=name)

    def fit(self, steps: int, eval_interval: int | None = None, eval_steps: int = -1) -> Result:
        """Trains up to step `steps`, from the newest checkpoint in `model_dir` if there is one.

        Args:
            steps: The absolute target. A run that is there already trains nothing.
            eval_interval: Evaluates at multiples of this step. The last step is always evaluated.
            eval_steps: The batches in an evaluation; -1 is all of them.
        """
        steps = _checks.integer("steps", steps, minimum=1)
        eval_steps = _checks.batches("eval_steps", eval_steps)
        eval_interval = _positive_or_none("eval_interval", eval_interval)
        setup = self._setup
        setup.required_train_stream()
        if setup.eval_stream or eval_interval:
            setup.required_eval_stream(eval_steps)
        self._has_begun_to_fit = True
        self._session.train(
            StepPlan(steps, self._loop_end, eval_steps if setup.eval_stream else None, eval_interval)
        )
        return self._model_dir.result(self._session)

    def _loop_end(self, step: int) -> int:
        return min(next_multiple(step, interval) for interval in self._loop_ends if interval)

    def evaluate(self, steps: int = -1) -> dict[str, Any]:
        """Scores `steps` batches of `eval_data`, or all of it, and runs the eval actions.

        Before any `fit` it first restores the newest checkpoint, without the lock, so the run may be live.
        """
        steps = _checks.batches("steps", steps)
        self._setup.required_eval_stream(steps)
        return self._session.evaluate(steps)

    def as_orbit(self) -> Any:
        """Returns a trainer and evaluator for a real `orbit.Controller`, with a `global_step` and a `checkpoint`."""
        if names := [added.name for added in self._registry.registrations]:
            raise ValueError(
                f"The trainer's actions {names} run only in its own `fit`, under stationkeep's controller. For "
                "`as_orbit()`, construct it without them, and give the other controller those that need no `run`."
            )
        self._session  # noqa: B018  It builds the engine.
        self._model_dir.policy.start_afresh()
        return runner_for(self._engine)

    @_as_written
    def compute_loss(self, batch: Any, training: bool) -> tf.Tensor:
        """Returns the mean loss over `batch`, which is one replica's rows. It serves training and evaluation."""
        x, y, weight = outputs.unpack(batch)
        prediction = with_autograph(self.model)(x, training=training)
        self.update_metrics(y, prediction, weight)
        losses = [tf.reduce_sum(tf.cast(extra, tf.float32)) for extra in getattr(self.model, "losses", ())]
        if self.loss is not None:
            losses.append(self.loss(y, prediction, weight))
        elif y is not None or not losses:
            raise ValueError("The trainer has no `loss`. Pass one, or override `compute_loss`.")
        return tf.add_n(losses)

    @_as_written
    def train_step(self, batch: Any) -> dict[str, tf.Tensor] | None:
        """Computes gradients from one replica's rows, and passes them to `apply_gradients`.

        An override may return a dict of scalars, whose means join the train output.
        """
        self._trainer_step.default_train_step(batch)
        return None

    @_as_written
    def apply_gradients(
        self, optimizer: Any, grads_and_vars: Iterable[tuple[Any, Any]], loss: tf.Tensor
    ) -> None:
        """Updates the variables, unless this or any other loss or gradient of the step is not finite.

        Args:
            optimizer: One of the trainer's.
            grads_and_vars: The gradients of the mean loss over this replica's rows. With loss scaling, they
                are as the optimizer's own `apply_gradients` takes them.
            loss: That loss, unscaled.
        """
        self._trainer_step.submit(optimizer, grads_and_vars, loss)

    @_as_written
    def update_metrics(self, y: Any, prediction: Any, sample_weight: Any = None) -> None:
        """Updates the metrics. If your own step does not, they cost a second forward pass."""
        self._trainer_step.metrics.update(y, prediction, sample_weight)


def _positive_or_none(name: str, value: Any) -> int | None:
    return None if value is None else _checks.integer(name, value, minimum=1)
