"""`Trainer`: a model, its data and some actions, trained under every protection."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.layers import strategy_of_model
from stationkeep._compat.tracing import with_autograph
from stationkeep.actions.registry import ActionFn
from stationkeep.actions.triggers import When
from stationkeep.reporting import history
from stationkeep.storage import paths
from stationkeep.trainers import outputs
from stationkeep.trainers.feed import Data
from stationkeep.trainers.objective import Objective
from stationkeep.trainers.orbit_runner import runner_for
from stationkeep.trainers.outer_loop import Plan
from stationkeep.trainers.recipe import Recipe
from stationkeep.trainers.result import Result
from stationkeep.trainers.trainer_loop import Settings, TrainerLoop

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
        eval_data: The same, for evaluation.
        model_dir: Where the run is kept. With None, nothing outlasts the trainer.
        actions: Each is passed to `add_action`.
        strategy: By default, the one that the model was built under.
        steps_per_loop: How many steps run between boundaries, where actions are called.
        checkpoint_interval: Saves at multiples of this step. The last step is always saved.
        max_to_keep: How many checkpoints to keep. None keeps all.
        init_checkpoint: Weights to start from if `model_dir` has no checkpoint: a run's directory, a
            checkpoint prefix, a `.weights.h5` or a `.keras` file.
        accumulation_steps: How many batches make one step, and so one update.
        jit_compile: Compiles the forward and gradient pass with XLA.
        run_eagerly: Runs steps as plain Python, for debugging.
        progress: False prints nothing but warnings.
        save_data_position: False keeps shuffle buffers out of checkpoints. A resumed run then starts its data
            again, and a rollback goes on with the next batch.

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
        checkpoint_interval: int | None = 1000,
        max_to_keep: int | None = 5,
        init_checkpoint: paths.PathLike | None = None,
        accumulation_steps: int = 1,
        jit_compile: bool = False,
        run_eagerly: bool = False,
        progress: bool = True,
        save_data_position: bool = True,
    ) -> None:
        self.model, self.optimizer, self.metrics = model, optimizer, metrics
        self.strategy = strategy or strategy_of_model(model)
        overridden = {
            name
            for name in ("compute_loss", "train_step", "apply_gradients")
            if getattr(type(self), name) != getattr(Trainer, name)
        }
        self._recipe = recipe = Recipe(
            self,
            overridden,
            metrics=metrics,
            train_data=train_data,
            eval_data=eval_data,
            accumulation_steps=accumulation_steps,
            jit_compile=jit_compile,
            run_eagerly=run_eagerly,
        )
        self.global_step = recipe.global_step
        self.loss = None if loss is None else Objective(loss, model, recipe.keras, lambda: recipe.scope.share)
        settings = Settings(
            model_dir,
            _checks.integer("steps_per_loop", steps_per_loop, minimum=1),
            _positive_or_none("checkpoint_interval", checkpoint_interval),
            _positive_or_none("max_to_keep", max_to_keep),
            init_checkpoint,
            progress,
            save_data_position,
        )
        self._outer_loop = TrainerLoop(recipe, settings)
        self.model_dir = self._outer_loop.model_dir
        if callable(actions):
            raise TypeError(f"`actions` must be a list of actions. Received one: {actions!r}")
        for action in actions:
            self.add_action(action)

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
        registry = self._outer_loop.registry
        added = registry.add(action, on=on, when=when, name=name)
        if added.phases == ("eval",) and self._recipe.eval_feed is None:
            registry.replace(registry.registrations[:-1])
            raise ValueError(
                f"The action `{added.name}` runs after evaluations, but the trainer has no `eval_data`."
            )

    def fit(self, steps: int, eval_interval: int | None = None, eval_steps: int = -1) -> Result:
        """Trains up to step `steps`, from the newest checkpoint in `model_dir` if there is one.

        Args:
            steps: The absolute target. A run that is there already trains nothing.
            eval_interval: Evaluates at multiples of this step. The last step is always evaluated.
            eval_steps: The batches in an evaluation; -1 is all of them.
        """
        steps, eval_steps = (
            _checks.integer("steps", steps, minimum=1),
            _checks.batches("eval_steps", eval_steps),
        )
        eval_interval = _positive_or_none("eval_interval", eval_interval)
        recipe, loop = self._recipe, self._outer_loop
        recipe.required_train_feed()
        if recipe.eval_feed or eval_interval:
            recipe.required_eval_feed(eval_steps)
        outcome = loop.train(Plan(steps, eval_steps if recipe.eval_feed else None, eval_interval))
        return Result(outcome, loop.step, dict(loop.marks.metrics), history.read_history(loop.log_path))

    def evaluate(self, steps: int = -1) -> dict[str, Any]:
        """Scores `steps` batches of `eval_data`, or all of it, and runs the eval actions.

        Before any `fit` it first restores the newest checkpoint, without the lock, so the run may be live.
        """
        self._recipe.required_eval_feed(steps := _checks.batches("steps", steps))
        return self._outer_loop.evaluate(steps)

    def as_orbit(self) -> Any:
        """A trainer and evaluator for a real `orbit.Controller`, with a `global_step` and a `checkpoint`."""
        return runner_for(self._outer_loop)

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
        self._recipe.default_train_step(batch)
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
        self._recipe.scope.submit(self._recipe.adapters, optimizer, grads_and_vars, loss)

    @_as_written
    def update_metrics(self, y: Any, prediction: Any, sample_weight: Any = None) -> None:
        """Updates the metrics. If your own step does not, they cost a second forward pass."""
        self._recipe.metrics.update(y, prediction, sample_weight)


def _positive_or_none(name: str, value: int | None) -> int | None:
    return None if value is None else _checks.integer(name, value, minimum=1)
