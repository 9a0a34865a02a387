"""A trainer once it is built: its variables, its checkpoint and its compiled loops."""

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from stationkeep._compat import checkpoints, layers, preprocessing
from stationkeep._compat.variables import is_variable, plain
from stationkeep.actions.base import Output
from stationkeep.checkpoints.graph import variables_by_path
from stationkeep.distribute.replicas import Shards
from stationkeep.optimization.adapters import rate_holders_in
from stationkeep.optimization.variables import distinct
from stationkeep.trainers import discovery
from stationkeep.trainers.accumulation import Accumulation
from stationkeep.trainers.guarded_step import Call, GuardedStep, Hooks, reported_scalars, scalar_names
from stationkeep.trainers.inner_loops import EvalLoop, Step, TrainLoop
from stationkeep.trainers.metrics import compares
from stationkeep.trainers.position import Position
from stationkeep.trainers.side_effects import (
    EvaluationSeeds,
    LooseVariables,
    Undo,
    named_by_use,
    seeds_in,
    statistics_in,
)
from stationkeep.trainers.tally import Tally

if TYPE_CHECKING:
    from stationkeep.trainers.recipe import Recipe


class Program:
    """Build it in the strategy's scope. Every variable of the run exists afterwards."""

    def __init__(self, recipe: "Recipe", warn: Callable[[str], None]) -> None:
        self._recipe, self._warn = recipe, warn
        self._calls: list[Call] = []
        self._reported: list[str] = []
        self._rates: list[Any] = []
        self.random_ops: set[str] = set()
        self._written: list[tf.Variable] = []
        self._train_step, self._train_metrics = self._discover(
            recipe.train_step, recipe.dry_train_step, "train"
        )
        self._eval_step: Callable[[Any], Any] = recipe.eval_step
        self._eval_metrics = set(map(id, recipe.comparing_metrics()))
        if recipe.eval_feed and recipe.overrides_loss:
            self._eval_step, self._eval_metrics = self._discover(recipe.eval_step, recipe.eval_step, "eval")
        self._check_what_was_found()
        self._trainable = recipe.trainable_ids()
        self._shadowed = self._build_optimizers()
        self.checkpoint = self._checkpoint()
        metrics, statistics = recipe.metrics.variables(), statistics_in(self.checkpoint)
        statistics = {
            path: v for path, v in statistics.items() if path not in ("global_step", "save_counter")
        }
        seeds = {f"seeds/{path}": seed for path, seed in seeds_in(self.checkpoint).items()}
        listed = [*statistics.values(), *seeds.values(), *metrics.values()]
        written = [variable for variable in distinct(self._written) if variable is not recipe.global_step]
        saved = [*listed, *variables_by_path(self.checkpoint).values()]
        saved += [variable for adapter in recipe.adapters.values() for variable in adapter.variables()]
        saved_ids = set(map(id, distinct(saved)))
        found = named_by_use(variable for variable in written if id(variable) not in saved_ids)
        self._state = Undo([*listed, *written])
        # A metric that the user keeps outside the trainer is there to be read after an evaluation.
        totals = {id(v) for v in found.values() if v.aggregation == tf.VariableAggregation.SUM}
        self._eval_state = Undo(v for v in self._state.variables if id(v) not in totals)
        self._eval_seeds = EvaluationSeeds(self._state.variables)
        for metric in recipe.metrics.named.values():
            metric.reset_state()
        self._metric_state = Undo(metrics.values())
        self._fresh_metrics = self._metric_state.read()
        self._tally = Tally(scalar_names(self._calls, self._reported))
        loose = {
            "tally": self._tally.variable,
            **seeds,
            **found,
            **{f"metrics/{k}": v for k, v in metrics.items()},
        }
        self.loose = LooseVariables(loose, statistics, recipe.replicas, warn)
        self._guarded = GuardedStep(
            self._train_step, self._calls, self._state.variables, recipe.scope, recipe.replicas,
            recipe.global_step, self._tally, ends_with_update=recipe.ends_with_update,
        )  # fmt: skip
        self._accumulation = None
        if recipe.accumulation_steps > 1:
            self._accumulation = Accumulation(self._guarded, recipe.accumulation_steps, len(self._reported))
        self._train_loop: TrainLoop | None = None
        self._eval_loop: EvalLoop | None = None

    def _discover(
        self, step: Callable[[Any], Any], dry_step: Callable[[Any], Any], phase: str
    ) -> tuple[Callable[[Any], Any], set[int]]:
        """Returns the step, with a forward pass for any metric that it leaves out, and the metrics it reports."""
        recipe = self._recipe
        updated = self._dry_run(dry_step, phase)
        left_out = [metric for metric in recipe.comparing_metrics() if id(metric) not in updated]
        if not left_out:
            return step, updated
        self._dry_run(recipe.score_metrics, "metrics")  # It may make a copy of each for every output.
        left_out = [metric for metric in recipe.comparing_metrics() if id(metric) not in updated]

        def with_metrics(batch: Any) -> Any:
            recipe.score_metrics(batch, left_out)
            return step(batch)

        return with_metrics, updated | set(map(id, left_out))

    def _dry_run(self, step: Callable[[Any], Any], phase: str) -> set[int]:
        recipe = self._recipe
        feed = recipe.eval_feed if phase == "eval" else recipe.train_feed or recipe.eval_feed
        assert feed is not None

        def on_replica(batch: Any, share: Any) -> None:
            calls: list[Call] = []
            returned = recipe.scope.run(step, batch, share, lambda call, *_: calls.append(call))
            if phase == "train":
                self._calls, self._reported = calls, list(reported_scalars(returned))

        with recipe.metrics.noting_updates() as updated, recipe.driver.dry_run():
            effects = (discovery.executed if recipe.run_eagerly else discovery.traced)(on_replica, feed)
        self.random_ops |= effects.random_ops
        if phase != "eval":
            self._written += effects.written
        return updated

    def _check_what_was_found(self) -> None:
        recipe = self._recipe
        if not recipe.overrides_step:
            self._calls = [Call(*next(iter(recipe.adapters.items())), recipe.trainable_variables())]
        if unused := [name for name in recipe.adapters if all(call.name != name for call in self._calls)]:
            raise ValueError(
                f"`train_step` never calls `self.apply_gradients` for the optimizer {unused[0] or ''!s}".rstrip()
                + ". An update made with the optimizer's own `apply_gradients` cannot be guarded."
            )
        for name, metric in recipe.metrics.named.items():
            if not compares(metric) and id(metric) not in self._train_metrics | self._eval_metrics:
                raise ValueError(
                    f"The metric {name!r} takes values, and no `compute_loss` or `train_step` updates it."
                )
        self._warn_of_what_goes_unused()
        dtypes = {layer.compute_dtype for layer in layers.layers_in(tf.nest.flatten(recipe.model))}
        if "float16" in dtypes and not any(adapter.has_loss_scale for adapter in recipe.adapters.values()):
            self._warn(
                "The model computes in float16, where small gradients vanish. Use a `LossScaleOptimizer`."
            )

    def _warn_of_what_goes_unused(self) -> None:
        recipe = self._recipe
        if recipe.overrides_step:
            return
        trained = recipe.trainable_ids()
        for name, value in recipe.attributes().items():
            parts = tf.nest.flatten(value)
            held = [v for part in parts for v in getattr(part, "trainable_variables", [part])]
            if any(is_variable(v) and v.trainable and id(v) not in trained for v in held):
                self._warn(
                    f"`self.{name}` has trainable weights, but the default step trains only the model's. Move it "
                    "into the model, or set `trainable = False` on it."
                )
        for method in () if recipe.overrides_loss else ("train_step", "compute_loss"):
            owner = getattr(getattr(type(recipe.model), method, None), "__module__", "keras")
            if owner.partition(".")[0] not in ("keras", "tf_keras"):
                self._warn(
                    f"`Trainer` does not call the model's own `{method}`. Override `Trainer.{method}` instead."
                )

    def _build_optimizers(self) -> list[Any]:
        """Returns the adapters whose averages were started here."""
        recipe, shadowed = self._recipe, []
        for name, adapter in recipe.adapters.items():
            own = {id(v): v for call in self._calls if call.name == name for v in call.variables}
            adapter.build(own.values())
            if adapter.ema is not None and not adapter.ema.has_shadow_copy:
                # With `trainable_weights_only=False`, an optimizer also averages its own layers' statistics.
                found = layers.layers_in([*tf.nest.flatten(recipe.model), *recipe.attributes().values()])
                if len(recipe.adapters) > 1:
                    found = [
                        layer for layer in found if any(id(w) in own for w in layers.learned_weights(layer))
                    ]
                weights = own | {id(weight): weight for layer in found for weight in layer.weights}
                adapter.ema.shadow_copy(
                    types.SimpleNamespace(
                        trainable_weights=list(own.values()), weights=list(weights.values())
                    )
                )
                shadowed.append(adapter)
            elif adapter.ema is None and adapter.built_in_average is not None:
                shadowed.append(adapter)
        return shadowed

    def _checkpoint(self) -> tf.train.Checkpoint:
        recipe = self._recipe
        parts = {"model": recipe.model, "optimizer": recipe.optimizer, "global_step": recipe.global_step}
        held = [
            *variables_by_path(tf.train.Checkpoint(**parts)).values(),
            *recipe.metrics.variables().values(),
        ]
        known = {id(plain(variable)) for variable in held}
        attributes = {
            name: value
            for name, value in recipe.attributes().items()
            if any(
                id(plain(v)) not in known for v in variables_by_path(checkpoints.as_trackable(value)).values()
            )
        }
        if attributes:
            parts["trainer"] = checkpoints.as_trackable(attributes)
        checkpoint = tf.train.Checkpoint(**parts)
        checkpoint.save_counter  # noqa: B018  `restore(...).assert_consumed()` looks for one.
        known |= {id(plain(variable)) for variable in variables_by_path(checkpoint).values()}
        for variable in (variable for call in self._calls for variable in call.variables):
            if id(plain(variable)) not in known:
                raise ValueError(
                    f"`train_step` updates {getattr(variable, 'path', variable.name)}, which no checkpoint would "
                    "hold. Make it part of the model, or an attribute of the trainer."
                )
        return checkpoint

    def has_other_trainables(self) -> bool:
        return self._recipe.trainable_ids() != self._trainable

    def has_new_rates(self) -> bool:
        """Whether a learning rate has been replaced, by a schedule for one, since the step was traced."""
        adapters = rate_holders_in(self._recipe.optimizer)
        return any(
            adapter.rate_source is not traced for adapter, traced in zip(adapters, self._rates, strict=False)
        )

    def check_unchanged(self) -> None:
        if self.has_other_trainables():
            raise ValueError(
                "Layers were frozen or unfrozen after this trainer built its optimizer. Make a new `Trainer`, with "
                "a new optimizer and a new `model_dir`."
            )

    def restart_averages(self, *, even_the_users: bool) -> None:
        for adapter in self._recipe.adapters.values() if even_the_users else self._shadowed:
            adapter.reset_averages()

    def train_loop(self, position: Position, hooks: Hooks, watched: Sequence[tf.Variable] = ()) -> TrainLoop:
        """It is traced again only if an action with a hook in the step was added, or a schedule."""
        if self._train_loop is None or hooks != self._guarded.hooks or self.has_new_rates():
            self._guarded.hooks, recipe = hooks, self._recipe
            self._rates = [adapter.rate_source for adapter in rate_holders_in(recipe.optimizer)]
            with recipe.replicas.strategy.scope():
                self._train_loop = TrainLoop(
                    self._one_step(position), self._reset_metrics, self._train_results, self._tally,
                    recipe.global_step, recipe.stop, recipe.driver, watched,
                )  # fmt: skip
        return self._train_loop

    def _one_step(self, position: Position) -> Step:
        recipe, accumulation, guarded = self._recipe, self._accumulation, self._guarded
        feed = recipe.required_train_feed()
        if accumulation is not None:
            return accumulation.step(feed, position.iterator, recipe.driver)

        def take(batches: list[Any], rows: list[tf.Tensor], total: tf.Tensor) -> tf.Tensor:
            guarded(Shards(batches, rows, total))
            return total

        if is_compiled := recipe.jit_compile and recipe.overrides_step:
            take = tf.function(take, jit_compile=True, autograph=False)

        def use_shards(shards: Shards) -> tf.Tensor:
            # XLA compiles for the device that it is called on, and has to find the variables there.
            with tf.device(recipe.global_step.device) if is_compiled else contextlib.nullcontext():
                return take(shards.batches, shards.rows, shards.total_rows)

        use = recipe.driver.train_step(use_shards, feed, guarded)
        return lambda stop: feed.deal(position.iterator, stop, use, tf.constant(0))[1:]

    def _reset_metrics(self) -> None:
        self._metric_state.restore(self._fresh_metrics)

    def _train_results(self) -> dict[str, tf.Tensor]:
        rates = {name: adapter.learning_rate() for name, adapter in self._recipe.adapters.items()}
        named = {f"learning_rate/{name}": rate for name, rate in rates.items() if name}
        results = self._recipe.metrics.results(self._train_metrics)
        return {"learning_rate": next(iter(rates.values())), **named, **results}

    def evaluate(self, steps: int, *, interruptible: bool = False) -> Output | None:
        recipe = self._recipe
        feed = recipe.required_eval_feed(steps)
        dataset = feed.first_pass(self._warn, is_whole=steps == -1)
        with (
            recipe.replicas.strategy.scope(),
            self._eval_seeds.put_back(is_new=self._eval_loop is None) as read,
        ):
            self._eval_loop = self._eval_loop or EvalLoop(
                self._eval_step, self._reset_metrics, lambda: recipe.metrics.results(self._eval_metrics),
                feed, recipe.scope, self._eval_state, recipe.stop, recipe.driver,
            )  # fmt: skip
            read()
            return self._eval_loop(dataset, steps, interruptible=interruptible)

    def forget_traces(self) -> None:
        """For when a layer computes with other constants than it was traced with."""
        self._train_loop = self._eval_loop = None
        preprocessing.forget_traces(self._recipe)
