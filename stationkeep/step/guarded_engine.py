"""The engine that runs a step in compiled loops, skips it if it is not finite, and keeps its place in the data."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import checkpoints, layers, preprocessing
from stationkeep._compat.variables import copies, read_without_copy
from stationkeep.actions.base import Output
from stationkeep.actions.incident import Incident
from stationkeep.actions.run import SKIP_LIMIT, Rollback
from stationkeep.checkpoints.extras import Saveable
from stationkeep.checkpoints.objects.layer_constants import LayerConstants
from stationkeep.checkpoints.optimizer_state import OptimizerState
from stationkeep.data.position import Kept, Position
from stationkeep.data.replay import Replay
from stationkeep.diagnosis.incidents import Incidents
from stationkeep.distribute.team import team_of
from stationkeep.optimization.adapters import emas_in, rate_holders_in, showing
from stationkeep.optimization.finishing import go_on_from_live_weights
from stationkeep.optimization.update import all_finite
from stationkeep.optimization.variables import Undo
from stationkeep.step import cautions
from stationkeep.step.accumulation import Accumulation
from stationkeep.step.discovery import DryRuns
from stationkeep.step.drivers.xla import Compiler
from stationkeep.step.guarded_step import GuardedStep, scalar_names
from stationkeep.step.hook_effects import HookEffects
from stationkeep.step.inner_loops import EvalLoop, NextStep, TrainLoop
from stationkeep.step.protocol import Engine, Hooks, TrainResult
from stationkeep.step.setup import Setup
from stationkeep.step.step import Step, TracedStep
from stationkeep.step.step_state import EvaluationSeeds
from stationkeep.step.sums import LoopSums
from stationkeep.step.untouched.shortcuts import Untouched
from stationkeep.step.variables import StepVariables, build_optimizers, checkpoint_of
from stationkeep.step.weight_copies import copy_weights


class GuardedEngine(Engine):
    """Construct it in the strategy's scope. Every variable of the run exists afterwards.

    Args:
        is_resumable: False spares the warnings of what would make a resume inexact.
        kept: What checkpoints hold of the training data.
        on_traced: Is called before any optimizer is built, and may refuse the run.
        checkpoint: The user's own. Whatever it lacks is saved beside it.
    """

    is_guarded = interrupts_evaluations = True

    def __init__(
        self,
        setup: Setup,
        step: Step,
        warn: Callable[[str], None],
        *,
        is_resumable: bool,
        kept: Kept,
        on_traced: Callable[[TracedStep], None],
        checkpoint: tf.train.Checkpoint | None = None,
    ) -> None:
        self.model, self.global_step, self.evaluates = setup.model, setup.global_step, bool(setup.eval_stream)
        self.strategy, self._setup, self._step, self._warn = setup.replicas.strategy, setup, step, warn
        self._warn_of_resume = warn if is_resumable else lambda _: None
        self._kept = kept
        self._dry_runs = dry_runs = DryRuns(setup)
        calls = step.build(dry_runs, warn)
        on_traced(TracedStep(setup, step, dry_runs, calls))
        self.optimizer = setup.optimizer
        cautions.warn_of_float16(setup, warn)
        self._trainable = setup.trainable_ids()
        self.built = build_optimizers(setup, step, calls)
        self.checkpoint = checkpoint or checkpoint_of(setup, step, calls)
        self._constants = LayerConstants(list(checkpoints.reachable(self.checkpoint).values()))
        step.reset_metrics()
        metrics = Undo(() if step.accumulates else step.metric_variables().values())
        self._reset_metrics = functools.partial(metrics.restore, metrics.read())
        sums = LoopSums(scalar_names(calls, dry_runs.reported))
        self._variables = StepVariables(setup, step, self.checkpoint, calls, dry_runs.written, sums, warn)
        self._untouched = Untouched(setup, calls, dry_runs, self._variables.train)
        self._variables.all += self._untouched.variables
        self._eval_seeds = EvaluationSeeds(self._variables.train)
        self._guarded = GuardedStep(
            step.train, calls, self._variables.train, setup.scope, setup.replicas, setup.global_step, sums,
            ends_with_update=step.ends_with_update, advances_step=step.advances_step, is_foreign=setup.is_foreign,
        )  # fmt: skip
        self._accumulation = None
        if setup.accumulation_steps > 1:
            self._accumulation = Accumulation(self._guarded, setup.accumulation_steps, len(dry_runs.reported))
        self.batches_per_step, self.adapters = setup.accumulation_steps, setup.adapters
        self._everything = Undo([*self._variables.all, sums.variable])
        self._watched: list[tf.Variable] = []
        self._effects = HookEffects(Hooks(), calls)
        self._traced_rates: list[Any] = []
        self._train_loop: TrainLoop | None = None
        self._eval_loop: EvalLoop | None = None
        # The step at which the call of the loop began that is under way.
        self._piece_began: int | None = None
        self._incidents: Incidents | None = None
        self._keeps_last_batch = False
        self._rehearsal_loop: TrainLoop | None = None
        self._pause: tuple[int, Callable[[], None]] | None = None

    def replayed(self) -> int:
        return self._setup.pulse.replayed

    def pulse(self) -> int:
        return self._setup.pulse.read()

    def sound_state(self, *, of_evaluation: bool) -> Callable[[], None] | None:
        return self._everything.snapshot() if self._setup.driver.can_snapshot else None

    def recover_from_input(self) -> TrainResult | None:
        began = self._piece_began if self._setup.pulse.has_failed_draw() else None
        if self._accumulation:
            self._accumulation.abandon_step(undoes=began is not None)
        if began is None or self._train_loop is None:
            return None
        result = self._train_loop(0, is_new=False)
        self._position.drawn += (result.step - began) * self.batches_per_step
        return result

    @functools.cached_property
    def _position(self) -> Position:
        setup, models = self._setup, tf.nest.flatten(self._setup.model)
        replay, owner = Replay(setup.interrupted, setup.pulse), models[0] if models else self.global_step
        return Position(setup.required_train_stream(), owner, replay, self._warn_of_resume, self._kept)

    def saveables(self, *, training: bool) -> dict[str, Saveable]:
        parts: dict[str, Saveable] = {"variables": self._variables.extra}
        if not training:
            return parts
        if self._setup.trainable_ids() != self._trainable:
            raise ValueError(
                "Layers were frozen or unfrozen after this trainer built its optimizer. Make a new one, with "
                "a new optimizer and a new `model_dir`."
            )
        return parts | {"input": self._position, "tables": self._untouched}

    def optimizer_state(self, *, adapts: bool) -> OptimizerState:
        built = self.built
        return OptimizerState(
            self.adapters, self.checkpoint, built.weight_copies, built.idle_slots, adapts=adapts
        )

    def check_before_save(self) -> None:
        if self._setup.trainable_ids() != self._trainable:
            self._warn(
                "An action has frozen or unfrozen layers, which has no effect on a step that is traced already."
            )

    def start_averages(self, *, even_the_users: bool) -> None:
        """Sets them, and other copies that an optimizer keeps, to the weights if no step has been taken.

        Where an earlier `fit` has ended with its averages, it goes on from the live weights.
        """
        if int(self.global_step.numpy()) == 0:
            for ema in filter(None, (adapter.ema for adapter in self._setup.adapters.values())):
                go_on_from_live_weights(ema)
            for adapter in self._setup.adapters.values() if even_the_users else self.built.averages:
                adapter.reset_averages()
            if not any(copies(adapter.iterations)[0].numpy() for adapter in self.built.optimizers):
                copy_weights(self.built.weight_copies)

    def prepare_training(self, hooks: Hooks, watched: Callable[[], list[tf.Variable]]) -> None:
        """It traces again only for another hook in the step, another schedule, or other constants in a layer."""
        cautions.warn_of_random_ops(self._setup, self._dry_runs.random_ops, self._warn_of_resume)
        self._forget_stale_traces()
        self._setup.pulse.has_failed_draw()  # An evaluation's may have failed.
        if hooks.on_incident and not self._setup.driver.can_replay:
            self._warn(
                f"No step can be diagnosed under {type(self.strategy).__name__}, which cannot run one eagerly."
            )
            hooks = dataclasses.replace(hooks, on_incident=())
        if (
            hooks.on_incident or (self._keeps_last_batch and self._setup.driver.can_replay)
        ) and not self._incidents:
            self._train_loop = None
            with self.strategy.scope():
                self._incidents = Incidents(
                    self._setup,
                    self._guarded,
                    self._variables.all,
                    self._layers(),
                    self._position.rows_in_arrays,
                )
        if self._train_loop is None or hooks != self._guarded.hooks or self._has_new_rates():
            # Under a strategy, reading a weight may take communication that only a guard should pay for.
            is_plain = self.strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy()
            self._guarded.hooks, self._watched = hooks, watched() if is_plain else []
            self._effects = HookEffects(hooks, self._guarded.calls, self._untouched.tables)
            with self.strategy.scope():
                self._untouched.choose(self._effects)
            self._prepare_loop()

    def _layers(self) -> list[Any]:
        holders = [self._setup.model, self._step.attributes(), self._step.settings()]
        return layers.layers_in([*tf.nest.flatten(holders), *checkpoints.reachable(self.checkpoint).values()])

    def training(self) -> contextlib.AbstractContextManager[Any]:
        return self._untouched.training()

    def _prepare_loop(self) -> None:
        self._trace()

    def _forget_stale_traces(self) -> None:
        if self._constants.have_changed():
            self._train_loop = self._eval_loop = None
            preprocessing.forget_traces(self._step)

    def _rate_sources(self) -> list[Any]:
        return [adapter.rate_source for adapter in rate_holders_in(self.optimizer)]

    def _has_new_rates(self) -> bool:
        return list(map(id, self._rate_sources())) != list(map(id, self._traced_rates))

    def _trace(self) -> None:
        self._train_loop, self._traced_rates, self._rehearsal_loop = None, self._rate_sources(), None
        incidents = self._incidents if self._guarded.hooks.on_incident else None
        self._guarded.note_refusal = incidents.note_refusal if incidents else None
        self._guarded.shortcuts = self._untouched.shortcuts()
        with self.strategy.scope():
            self._train_loop = TrainLoop(
                self._setup,
                self._next_step(),
                self._reset_metrics,
                self._train_results,
                self._guarded.sums,
                self._weights_are_finite,
                pauses_at_a_skip=bool(incidents),
            )

    def _next_step(self) -> NextStep:
        setup, stream = self._setup, self._setup.required_train_stream()
        iterator = stream.iterator
        noting = self._incidents.recent.noting if self._incidents else lambda use, _=0: use
        xla = self._compiler()
        if self._accumulation is not None:
            return self._accumulation.step(stream, iterator, setup.driver, noting, xla)
        take = xla.on_batch(self._guarded) if xla else self._guarded
        use = setup.driver.train_step(take, stream, self._guarded, self._step.metric_variables().values())
        return functools.partial(stream.with_next_batch, iterator, use=noting(use), otherwise=0)

    def _compiler(self) -> Compiler | None:
        if not self._setup.compiles_whole_step:
            return None
        if ops := self._effects.beyond_xla():
            self._warn(
                f"`jit_compile` cannot take in the whole step, since an action's hook or the learning rate uses "
                f"{', '.join(ops)}. Move that to an action's `__call__`."
            )
            return None
        return Compiler(self.global_step.device)

    def _weights_are_finite(self) -> tf.Tensor:
        """False if they are not checked."""
        flags = self._untouched.finite_flags()
        known = [flags[id(weight)].value() for weight in self._watched if id(weight) in flags]
        others = [read_without_copy(weight) for weight in self._watched if id(weight) not in flags]
        return tf.reduce_all([bool(self._watched), *known, *([all_finite(others)] if others else [])])

    def _train_results(self) -> dict[str, tf.Tensor]:
        rates = {name: adapter.learning_rate() for name, adapter in self._setup.adapters.items()}
        named = {f"learning_rate/{name}": rate for name, rate in rates.items() if name}
        return {"learning_rate": next(iter(rates.values())), **named, **self._step.results("train")}

    def pause_before(self, step: int, call: Callable[[], None] | None) -> None:
        self._pause = (step, call) if call else None

    def _steps_before_pause(self, step: int) -> float:
        if self._pause and self._pause[0] == step + 1:
            self._pause[1]()
            self._pause = None
        hooks = self._guarded.hooks
        # A spike that a rule skips in the first loop needs a healthy batch to be compared with.
        if hooks.on_incident and hooks.before_update and self._incidents and self._incidents.lacks_a_sample:
            return 1
        return self._pause[0] - 1 - step if self._pause and self._pause[0] > step else math.inf

    def _tell(self, incident: Incident | None) -> None:
        for hook in self._guarded.hooks.on_incident if incident else ():
            hook(incident)  # type: ignore[arg-type]

    def before_rollback(self, step: int, keeping_actions: Callable[[], Any]) -> Callable[[], None]:
        if not (self._guarded.hooks.on_incident and self._incidents):
            return lambda: None
        return functools.partial(
            self._tell, self._incidents.before_rollback(step, self._rehearsal, keeping_actions)
        )

    @contextlib.contextmanager
    def _rehearsal(self, rule: Callable[[Any], None]) -> Iterator[Callable[[int], TrainResult] | None]:
        """It has a trace of its own, so that the real loop's random ops stay where they are."""
        if team_of(self.strategy).any(not self._position.can_return):
            yield None
            return
        hooks = self._guarded.hooks
        own = dataclasses.replace(hooks, before_update=[*hooks.before_update, rule], on_incident=())
        with (
            self._position.returning(),
            layers.replaced(self._guarded, hooks=own, note_refusal=None, shortcuts=self._guarded.shortcuts),
            layers.replaced(self, _train_loop=self._rehearsal_loop, _pause=None),
        ):
            yield lambda steps: self._take_steps(int(self.global_step.numpy()), steps, is_new_loop=True)
            self._rehearsal_loop = self._train_loop

    def train(self, step: int, steps: int, *, is_new_loop: bool) -> TrainResult:
        return self._take_steps(step, steps, is_new_loop=is_new_loop)

    def _call_loop(self, step: int, steps: int, *, is_new: bool) -> TrainResult:
        is_stale = self._has_new_rates() or not self._untouched.still_hold(self._guarded.shortcuts)
        if self._train_loop is None or is_stale:
            self._trace()
        assert self._train_loop is not None
        self._piece_began = step
        try:
            with self._untouched.stepping():
                result = self._train_loop(steps, is_new=is_new)
        except BaseException:
            self._position.lose_place()
            raise
        self._piece_began = None
        return result

    def _take_steps(self, step: int, steps: int, *, is_new_loop: bool) -> TrainResult:
        position, batches, end = self._position, self._setup.accumulation_steps, step + steps
        if step == 0 and steps:  # A callback or an action may have loaded weights.
            self.start_averages(even_the_users=False)
        while True:  # In pieces, where batches are left out on the way, or an action wants a pause.
            if not position.arrive():
                return dataclasses.replace(self._call_loop(step, 0, is_new=is_new_loop), interrupted=True)
            clear = position.batches_before_gap()
            piece = end - step if clear is None else min(end - step, -(-clear // batches))
            piece = piece and int(min(piece, self._steps_before_pause(step)))
            result = self._call_loop(step, piece, is_new=is_new_loop)
            position.drawn += (result.step - step) * batches
            if self._guarded.hooks.on_incident and self._incidents and result.step > step:
                self._tell(self._incidents.after_steps(result))
            if not result.has_data and not position.drawn:
                raise self._setup.required_train_stream().empty_error()
            has_data = result.has_data or position.goes_on()
            is_stuck = result.step == step and result.has_data
            if (
                is_stuck
                or result.step >= end
                or result.interrupted
                or not has_data
                or result.skipped_in_a_row >= SKIP_LIMIT
            ):
                break
            step, is_new_loop = result.step, False
        output = result.output
        if (
            "training_loss" not in output and not self._step.accumulates
        ):  # The metrics have seen nothing either.
            output = {
                k: v for k, v in output.items() if k.startswith("learning_rate") or k == "skipped_steps"
            }
        loss = result.loss if all(call.has_loss for call in self._guarded.calls) else None
        return dataclasses.replace(result, output=output, has_data=has_data, loss=loss)

    def evaluate(self, steps: int, *, interruptible: bool) -> Output | None:
        stream = self._setup.required_eval_stream(steps)
        if not interruptible:  # A training call has looked already.
            self._forget_stale_traces()
        with stream.evaluation_pass(self._warn, is_whole=steps == -1) as iterator, self._scoring() as score:
            scored = score(iterator, steps, interruptible=interruptible)
        if not scored.batches:
            raise stream.empty_error()
        return None if scored.interrupted else scored.output

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[EvalLoop]:
        with self._eval_seeds.put_back(is_new=self._eval_loop is None) as read:
            with self.strategy.scope():
                self._eval_loop = self._eval_loop or EvalLoop(
                    self._setup, self._step, self._reset_metrics, self._variables
                )
            read()
            yield self._eval_loop

    def set_interrupted(self, value: bool) -> None:
        self._setup.interrupted.assign(value)

    def averaged_weights(self) -> contextlib.AbstractContextManager[Any]:
        return showing(emas_in(self.optimizer))

    def keep_last_batch(self) -> None:
        self._keeps_last_batch = True

    def losses_on_last_batch(
        self, weights: list[tuple[tf.Variable, tf.Tensor]]
    ) -> tuple[float, float] | None:
        return self._incidents.losses_on_last_batch(weights) if self._incidents else None

    def culprits(self, end: int, keeping_actions: Callable[[], Any]) -> list[range] | None:
        if self._incidents is None:
            return None
        ends = self._incidents.culprits(end, self._rehearsal, keeping_actions, lambda: self._position.drawn)
        return None if ends is None else [range(drawn - self.batches_per_step, drawn) for drawn in ends]

    def skip_batches(self, request: Rollback, culprits: list[range]) -> None:
        self._position.leave_out(request.skip_batches, culprits, replay=request.replay)
