"""Every variable of a guarded run: the optimizers' own, the checkpoint, and what a step changes besides."""

import dataclasses
import types
from collections.abc import Callable

import tensorflow as tf

from stationkeep._compat import checkpoints, layers
from stationkeep._compat.variables import copies, plain
from stationkeep.checkpoints.objects.graph import variables_by_path
from stationkeep.optimization.adapters import Adapter
from stationkeep.optimization.variables import distinct
from stationkeep.step.guarded_step import Call
from stationkeep.step.setup import Setup
from stationkeep.step.step import Step
from stationkeep.step.step_state import ExtraVariables, named_by_use, seeds_in, statistics_in
from stationkeep.step.sums import LoopSums
from stationkeep.step.weight_copies import Pairs, build_and_find_copies


@dataclasses.dataclass
class Built:
    """What `build_optimizers` has made, where the user had not.

    Attributes:
        optimizers: Those that were not built before.
        averages: Those whose averages it has started.
        weight_copies: The slots that it has filled with their weights.
        idle_slots: The ids of the slots of weights that get no gradient.
    """

    optimizers: list[Adapter] = dataclasses.field(default_factory=list)
    averages: list[Adapter] = dataclasses.field(default_factory=list)
    weight_copies: Pairs = dataclasses.field(default_factory=list)
    idle_slots: set[int] = dataclasses.field(default_factory=set)


def build_optimizers(setup: Setup, step: Step, calls: list[Call]) -> Built:
    built = Built()
    for name, adapter in setup.adapters.items():
        own = {id(v): v for call in calls if call.name == name for v in call.variables}
        if not own:  # A foreign step may make all its updates by itself.
            continue
        offered = [v for call in calls if call.name == name for v in call.offered or call.variables]
        built.optimizers += [] if adapter.is_built else [adapter]
        built.weight_copies += build_and_find_copies(adapter, offered)
        if idle := {id(plain(v)) for v in offered if id(v) not in own}:
            built.idle_slots |= {id(slot) for slot, owner in adapter.slot_owners() if id(owner) in idle}
        # Model Garden forgets to start its average inside a loss scale.
        if (ema := adapter.ema or adapter.garden) is not None and not ema.has_shadow_copy:
            # With `trainable_weights_only=False`, an optimizer also averages its own layers' statistics.
            found = layers.layers_in([*tf.nest.flatten(setup.model), *step.attributes().values()])
            if len(setup.adapters) > 1:
                found = [layer for layer in found if any(id(w) in own for w in layers.learned_weights(layer))]
            weights = own | {id(weight): weight for layer in found for weight in layer.weights}
            parts = {"trainable_": list(own.values()), "": list(weights.values())}
            names = {
                f"{kind}{word}": each for kind, each in parts.items() for word in ("weights", "variables")
            }
            ema.shadow_copy(types.SimpleNamespace(**names))
            built.averages.append(adapter)
        elif adapter.ema is None and adapter.built_in_average is not None:
            built.averages.append(adapter)
    return built


def checkpoint_of(setup: Setup, step: Step, calls: list[Call]) -> tf.train.Checkpoint:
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
    for variable in (variable for call in calls for variable in call.variables):
        if id(plain(variable)) not in known:
            raise ValueError(
                f"`train_step` updates {getattr(variable, 'path', variable.name)}, which no checkpoint would "
                "hold. Make it part of the model, or an attribute of the trainer."
            )
    return checkpoint


class StepVariables:
    """Sorts the variables that a step changes without an optimizer.

    Args:
        written: What the dry runs changed.

    Attributes:
        train: What a skipped step puts back.
        eval: What an evaluation puts back.
        all: These, and those in the checkpoint.
        extra: What is saved beside the checkpoint.
    """

    def __init__(
        self,
        setup: Setup,
        step: Step,
        checkpoint: tf.train.Checkpoint,
        calls: list[Call],
        written: list[tf.Variable],
        sums: LoopSums,
        warn: Callable[[str], None],
    ) -> None:
        statistics = statistics_in(checkpoint)
        statistics = {
            path: v for path, v in statistics.items() if v is not setup.global_step and path != "save_counter"
        }
        seeds = {f"seeds/{path}": seed for path, seed in seeds_in(checkpoint).items()}
        metrics = {f"metrics/{name}": variable for name, variable in step.metric_variables().items()}
        listed = [*statistics.values(), *seeds.values(), *metrics.values()]
        of_optimizers = [variable for adapter in setup.adapters.values() for variable in adapter.variables()]
        saved = distinct([*variables_by_path(checkpoint).values(), *of_optimizers])
        # On a parameter server, a dry run sees the variable inside the one that the model holds.
        by_handle = {id(copies(v)[0].handle): v for v in (*saved, *listed)}
        written = [by_handle.get(id(copies(v)[0].handle), v) for v in distinct(written)]
        written = [variable for variable in written if variable is not setup.global_step]
        known = set(map(id, [*saved, *listed]))
        found = named_by_use(variable for variable in written if id(variable) not in known)
        self.train = distinct([*listed, *written])
        # A metric that the user keeps outside the trainer is there to be read after an evaluation.
        totals = {id(v) for v in found.values() if v.aggregation == tf.VariableAggregation.SUM}
        self.eval = [variable for variable in self.train if id(variable) not in totals]
        if step.accumulates:  # Only the statistics that an evaluation has to even out between the replicas.
            self.eval = [v for v in statistics.values() if setup.replicas.count > 1 and v.dtype.is_floating]
            self.eval = [v for v in self.eval if v.aggregation != tf.VariableAggregation.SUM]
        self.all = distinct([*saved, *self.train])
        extra = {"tally": sums.variable, **seeds, **found, **metrics, **_left_out(setup, checkpoint, calls)}
        self.extra = ExtraVariables(extra, statistics, setup.replicas, warn)


def _left_out(setup: Setup, checkpoint: tf.train.Checkpoint, calls: list[Call]) -> dict[str, tf.Variable]:
    """The weights and optimizers that a user's own checkpoint lacks."""
    held = {id(plain(item)) for item in checkpoints.reachable(checkpoint).values()}
    weights = [variable for call in calls for variable in call.variables if id(plain(variable)) not in held]
    adapters = [adapter for adapter in setup.adapters.values() if id(adapter.optimizer) not in held]
    state = [v for adapter in adapters for v in adapter.variables() if id(v) not in held]
    # These are named by their order, and a stored run may have no slots for the weights that get no gradient.
    trained = {id(plain(variable)) for call in calls for variable in call.variables}
    idle = {id(slot) for each in adapters for slot, owner in each.slot_owners() if id(owner) not in trained}
    averages = {id(average) for each in adapters for _, average in each.averaged_pairs()}
    state.sort(key=lambda variable: id(variable) in idle and id(variable) not in averages)
    return {f"left_out/{name}": v for name, v in named_by_use(distinct([*weights, *state])).items()}
