"""Every variable of a guarded run, as one part of its state."""

from collections.abc import Callable

import tensorflow as tf

from stationkeep._compat import checkpoints, preprocessing
from stationkeep._compat.variables import copies, plain
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.objects.graph import variables_by_path
from stationkeep.checkpoints.objects.layer_constants import LayerConstants
from stationkeep.checkpoints.optimizer_state import OptimizerState
from stationkeep.checkpoints.registry import PutBack, Saveable
from stationkeep.optimization.variables import Undo, distinct
from stationkeep.step.calls import Call
from stationkeep.step.discovery import Step, TracedStep
from stationkeep.step.forward_passes import note_forward_passes
from stationkeep.step.guard import scalar_names
from stationkeep.step.optimizers import BuiltOptimizers
from stationkeep.step.snapshots import Snapshots
from stationkeep.step.step_state import ExtraVariables, named_by_use, seeds_in, statistics_in
from stationkeep.step.sums import LoopSums
from stationkeep.step.untouched.shortcuts import Untouched


class RunVariables(Saveable):
    """Builds the optimizers, and sorts out what a step changes. Construct it in the strategy's scope.

    Args:
        checkpoint: The user's own. Whatever it lacks is saved beside it.

    Attributes:
        statistics: The variables in the checkpoint that no optimizer is meant to change, such as BatchNorm's.
        found: The variables that the step changes, and that belong to no model, optimizer or known metric.
        of_step: Everything that a step changes without an optimizer: those two kinds, seeds and metrics.
        undo_step: Puts back what a skipped step has changed.
        all: Every variable that a snapshot covers.
    """

    def __init__(
        self, traced: TracedStep, warn: Callable[[str], None], checkpoint: tf.train.Checkpoint | None = None
    ) -> None:
        setup, step, calls = traced.setup, traced.step, traced.calls
        self.traced = traced
        self._trainable = setup.trainable_ids()
        self.optimizers = BuiltOptimizers(
            setup, calls, [*tf.nest.flatten(setup.model), *step.attributes().values()]
        )
        note_forward_passes(traced)
        self.checkpoint = checkpoint or _checkpoint_of(traced)
        self.constants = TracedConstants(self.checkpoint, step)
        self.sums = LoopSums(scalar_names(calls, traced.dry_runs.reported))

        statistics = {
            path: variable
            for path, variable in statistics_in(self.checkpoint).items()
            if variable is not setup.global_step and path != "save_counter"
        }
        seeds = {f"seeds/{path}": seed for path, seed in seeds_in(self.checkpoint).items()}
        metrics = {f"metrics/{name}": variable for name, variable in step.metric_variables().items()}
        listed = [*statistics.values(), *seeds.values(), *metrics.values()]
        of_optimizers = [variable for adapter in setup.adapters.values() for variable in adapter.variables()]
        saved = distinct([*variables_by_path(self.checkpoint).values(), *of_optimizers])
        written = _written(traced, [*saved, *listed])
        known = set(map(id, [*saved, *listed]))
        found = named_by_use(variable for variable in written if id(variable) not in known)
        self.statistics, self.found = list(statistics.values()), list(found.values())
        self.of_step = distinct([*listed, *written])

        extra = {
            "tally": self.sums.variable,
            **seeds,
            **found,
            **metrics,
            **_left_out(traced, self.checkpoint),
        }
        self._extra = ExtraVariables(extra, statistics, setup.replicas, warn)
        self.undo_step = undo_of(self.of_step, calls)
        self.untouched = Untouched(setup, calls, traced.dry_runs.function, self.of_step)
        # A table's own variables come last, since assigning its weight or its average changes them.
        self.all = distinct(
            [*saved, *self.of_step, setup.global_step, self.sums.variable, *self.untouched.variables]
        )
        self.snapshots = Snapshots(self.all)

    def save_to(self, extras: Extras) -> None:
        self._extra.save_to(extras)

    def restore_from(self, extras: Extras) -> None:
        self._extra.restore_from(extras)

    def snapshot(self) -> PutBack:
        return self.snapshots.take()

    def optimizer_state(self, *, adapts: bool) -> OptimizerState:
        built = self.optimizers
        return OptimizerState(
            self.traced.setup.adapters, self.checkpoint, built.weight_copies, built.idle_slots, adapts=adapts
        )

    def require_same_trainable(self) -> None:
        """Raises if other weights are trainable than those that the optimizers were built for."""
        if self.traced.setup.trainable_ids() != self._trainable:
            raise ValueError(
                "Layers were frozen or unfrozen after this trainer built its optimizer. Make a new one, with "
                "a new optimizer and a new `model_dir`."
            )


class TracedConstants:
    """Watches the layers' vocabularies and adapted statistics, which a trace holds as constants.

    Attributes:
        version: Goes up when `look` finds a change. A trace of an earlier version is out of date.
    """

    def __init__(self, checkpoint: tf.train.Checkpoint, step: Step) -> None:
        self._constants = LayerConstants(list(checkpoints.reachable(checkpoint).values()))
        self._step = step
        self.version = 0

    def look(self) -> None:
        if self._constants.have_changed():
            self.version += 1
            preprocessing.forget_traces(self._step)


def _checkpoint_of(traced: TracedStep) -> tf.train.Checkpoint:
    """Returns a checkpoint of the model, the optimizers, the step, and the step's attributes that hold more."""
    setup, step = traced.setup, traced.step

    def ids_in(root: object) -> set[int]:
        return set(map(id, distinct(variables_by_path(root).values())))

    parts = {"model": setup.model, "optimizer": setup.optimizer, "global_step": setup.global_step}
    known = ids_in(tf.train.Checkpoint(**parts)) | set(map(id, step.metric_variables().values()))
    attributes = step.attributes().items()
    if own := {name: value for name, value in attributes if ids_in(checkpoints.as_trackable(value)) - known}:
        parts["trainer"] = checkpoints.as_trackable(own)
    checkpoint = tf.train.Checkpoint(**parts)
    checkpoint.save_counter  # noqa: B018  `restore(...).assert_consumed()` looks for one.
    known |= ids_in(checkpoint)
    for variable in (variable for call in traced.calls for variable in call.variables):
        if id(plain(variable)) not in known:
            raise ValueError(
                f"`train_step` updates {getattr(variable, 'path', variable.name)}, which no checkpoint would "
                "hold. Make it part of the model, or an attribute of the trainer, or give it to `loop.track`."
            )
    return checkpoint


def _written(traced: TracedStep, known: list[tf.Variable]) -> list[tf.Variable]:
    """Returns the variables that the dry runs have changed, but for the global step."""
    # On a parameter server, a dry run sees the variable inside the one that the model holds.
    by_handle = {id(copies(variable)[0].handle): variable for variable in known}
    written = [by_handle.get(id(copies(v)[0].handle), v) for v in distinct(traced.dry_runs.written)]
    return [variable for variable in written if variable is not traced.setup.global_step]


def undo_of(state: list[tf.Variable], calls: list[Call]) -> Undo:
    """Returns what puts back a skipped step, whose forward pass changes `state`."""
    # Each update is applied at once, so that the next one sees it. So all but the last may have to be undone.
    return Undo([*state, *(variable for call in calls[:-1] for variable in _changed_by(call))])


def _changed_by(call: Call) -> list[tf.Variable]:
    """Returns the weights and slots that an update changes. The averages move only once the step is sound."""
    weights = [plain(variable) for variable in call.variables]
    averages = {id(average) for weight in weights for average in call.adapter.averages.of(weight)}
    return weights + [variable for variable in call.adapter.variables() if id(variable) not in averages]


def _left_out(traced: TracedStep, checkpoint: tf.train.Checkpoint) -> dict[str, tf.Variable]:
    """Returns the weights and the optimizers' variables that a user's own checkpoint lacks."""
    setup, calls = traced.setup, traced.calls
    held = {id(plain(item)) for item in checkpoints.reachable(checkpoint).values()}
    weights = [variable for call in calls for variable in call.variables if id(plain(variable)) not in held]
    adapters = [adapter for adapter in setup.adapters.values() if id(adapter.optimizer) not in held]
    state = [v for adapter in adapters for v in adapter.variables() if id(v) not in held]
    # These are named by their order, and a stored run may have no slots for the weights that get no gradient.
    trained = {id(plain(variable)) for call in calls for variable in call.variables}
    idle = {id(slot) for each in adapters for slot, owner in each.slot_owners() if id(owner) not in trained}
    averages = {id(average) for each in adapters for _, average in each.averages.pairs()}
    state.sort(key=lambda variable: id(variable) in idle and id(variable) not in averages)
    return {f"left_out/{name}": v for name, v in named_by_use(distinct([*weights, *state])).items()}
