"""Gives one interface to the three families of optimizers: Keras 3's, tf_keras's and tf_keras's legacy ones.

Their public API does not say which variable a slot belongs to, scale a schedule that is in use, or, in Keras
3, apply gradients that are summed over the replicas already.
"""

import dataclasses
import functools
import importlib
import re
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import tensorflow as tf

from stationkeep._compat.in_place import quicker_methods, quicker_variables
from stationkeep._compat.layers import keras_of
from stationkeep._compat.variables import is_variable, plain

GradsAndVars = Sequence[tuple[Any, Any]]
# These name two lists of an optimizer, as attributes and in a checkpoint. Only Keras 3 has the second.
BUILT_IN_AVERAGES = "_model_variables_moving_average"
BUILT_FOR = "_trainable_variables"
# Names the methods that are replaced on an optimizer while a foreign step runs.
DIVERTED = "_stationkeep_diverted"
_BASE_CLASS = re.compile(r"(TF|_?Base)?Optimizer(V2)?")


def _altered_view(optimizer: Any, **attributes: Any) -> Any:
    """Returns a shallow copy of an optimizer that shares its state and has these attributes replaced.

    Patching the optimizer itself would race between the replicas' threads.
    """
    view = object.__new__(type(optimizer))
    diverted = vars(optimizer).get(DIVERTED, ())
    shared = {name: value for name, value in vars(optimizer).items() if name not in diverted}
    vars(view).update(shared, **attributes)
    return view


class Family:
    """Holds the code that differs between the families. Methods take an unwrapped optimizer unless they say so."""

    package: str

    @property
    def keras(self) -> ModuleType:
        return importlib.import_module(self.package)

    @property
    def base(self) -> type:
        return self.keras.optimizers.Optimizer

    def build(self, optimizer: Any, variables: list[Any]) -> None:
        """Creates the optimizer's state for `variables`. The optimizer may be a loss-scaling wrapper."""
        raise NotImplementedError

    def apply_summed(self, optimizer: Any, grads_and_vars: GradsAndVars) -> None:
        raise NotImplementedError

    def apply_as_called(self, optimizer: Any, grads_and_vars: GradsAndVars, *, is_summed: bool) -> None:
        """Applies gradients through a tf_keras optimizer, which sums them over the replicas unless `is_summed`."""
        options = {"experimental_aggregate_gradients": False} if is_summed else {}
        _altered_view(optimizer).apply_gradients(grads_and_vars, **options)

    def is_built(self, optimizer: Any) -> bool:
        return bool(getattr(optimizer, "_built", False) or getattr(optimizer, "built", False))

    def iterations(self, optimizer: Any) -> tf.Variable:
        return optimizer.iterations

    def state(self, optimizer: Any) -> list[Any]:
        """Returns a list that has all the optimizer's variables, along with other values and repeats."""
        return [*optimizer.variables, *vars(optimizer).values()]

    def hyperparameters(self, optimizer: Any) -> dict[str, Any]:
        """Returns the hyperparameters that are variables, keyed by name."""
        return {}

    def slots(self, optimizer: Any, variables: Iterable[Any]) -> list[tuple[Any, Any, str]]:
        """Returns each slot with the variable that it belongs to and the name of its kind.

        tf_keras keeps only keys to those variables, so they must be among `variables`.
        """
        raise NotImplementedError

    def rate_source(self, optimizer: Any) -> Any:
        """Returns the learning rate as the optimizer holds it: a variable, a schedule or a callable."""
        return optimizer._learning_rate

    def rate(self, optimizer: Any) -> Any:
        raise NotImplementedError

    def scale_rate(self, optimizer: Any, factor: tf.Variable) -> None:
        """Multiplies a scheduled learning rate by `factor`.

        It overrides a method on the instance, where neither checkpoints nor `get_config` look.
        """
        raise NotImplementedError


class _Legacy(Family):
    package = "tf_keras"

    @property
    def base(self) -> type:
        return self.keras.optimizers.legacy.Optimizer

    def build(self, optimizer: Any, variables: list[Any]) -> None:
        optimizer._create_all_weights(variables)

    def is_built(self, optimizer: Any) -> bool:
        return bool(optimizer._hypers_created)

    def apply_summed(self, optimizer: Any, grads_and_vars: GradsAndVars) -> None:
        # Not `experimental_aggregate_gradients=False`: parameter servers refuse it, and it turns off the
        # clipping of Model Garden's AdamWeightDecay.
        _altered_view(optimizer, gradient_aggregator=list).apply_gradients(grads_and_vars)

    def state(self, optimizer: Any) -> list[Any]:
        return [*optimizer.variables(), *optimizer._hyper.values()]

    def hyperparameters(self, optimizer: Any) -> dict[str, Any]:
        optimizer._create_hypers()
        return {name: value for name, value in optimizer._hyper.items() if is_variable(value)}

    def slots(self, optimizer: Any, variables: Iterable[Any]) -> list[tuple[Any, Any, str]]:
        owners = {variable._unique_id: variable for variable in variables}
        return [
            (slots[name], owners[key], name)
            for name in sorted(optimizer.get_slot_names())
            for key, slots in optimizer._slots.items()
            if key in owners and name in slots
        ]

    def rate_source(self, optimizer: Any) -> Any:
        optimizer._create_hypers()
        return optimizer._hyper["learning_rate"]

    def rate(self, optimizer: Any) -> Any:
        return optimizer._decayed_lr(tf.float32)

    def scale_rate(self, optimizer: Any, factor: tf.Variable) -> None:
        schedule_class = self.keras.optimizers.schedules.LearningRateSchedule

        def get_hyper(name: str, dtype: tf.DType | None = None) -> Any:
            value = type(optimizer)._get_hyper(optimizer, name, dtype)
            if name != "learning_rate":
                return value
            if not isinstance(value, schedule_class):
                return _times(value, factor)
            members = {"__call__": lambda _, step: _times(value(step), factor)}
            return type("ScaledSchedule", (schedule_class,), members)()

        vars(optimizer)["_get_hyper"] = get_hyper


class _TfKeras(Family):
    package = "tf_keras"
    _FACTOR = "_stationkeep_rate_factor"

    def build(self, optimizer: Any, variables: list[Any]) -> None:
        if not getattr(optimizer, "_built", False):
            optimizer.build(variables)

    def apply_summed(self, optimizer: Any, grads_and_vars: GradsAndVars) -> None:
        with quicker_variables([*optimizer.variables, *(variable for _, variable in grads_and_vars)]):
            optimizer.apply_gradients(grads_and_vars, skip_gradients_aggregation=True)

    def slots(self, optimizer: Any, variables: Iterable[Any]) -> list[tuple[Any, Any, str]]:
        owners = {variable._unique_id: variable for variable in variables}
        keys = getattr(optimizer, "_index_dict", ())
        return _positional_slots(optimizer, [owners.get(key) for key in keys])

    def rate(self, optimizer: Any) -> Any:
        source = optimizer._learning_rate  # With a schedule, `learning_rate` is that of the last step.
        if is_variable(source):
            return source
        factor = vars(optimizer).get(self._FACTOR)
        return _times(source(optimizer.iterations), factor()) if factor else source(optimizer.iterations)

    def scale_rate(self, optimizer: Any, factor: tf.Variable) -> None:
        def compute() -> None:
            optimizer._current_learning_rate.assign(self.rate(optimizer))

        vars(optimizer).update({self._FACTOR: lambda: factor, "_compute_current_learning_rate": compute})


class _Keras3(Family):
    package = "keras"

    def build(self, optimizer: Any, variables: list[Any]) -> None:
        if not optimizer.built:
            with self.keras.name_scope(optimizer.name):
                optimizer.build(variables)

    def apply_summed(self, optimizer: Any, grads_and_vars: GradsAndVars) -> None:
        if keras_of(optimizer, "MultiOptimizer"):
            groups = optimizer._var_to_optimizer_idx
            for index, part in enumerate(optimizer.optimizers):
                own = [pair for pair in grads_and_vars if groups[optimizer._var_key(pair[1])] == index]
                if own:
                    self.apply_summed(part, own)
            optimizer._iterations.assign_add(1)
            return
        quicker = quicker_methods(optimizer, self.base, [variable for _, variable in grads_and_vars])
        view = _altered_view(optimizer, _all_reduce_sum_gradients=list, loss_scale_factor=None, **quicker)
        view.apply_gradients(grads_and_vars)

    def iterations(self, optimizer: Any) -> tf.Variable:
        return plain(optimizer._iterations)  # `iterations` is a tensor when gradients are accumulated.

    def slots(self, optimizer: Any, variables: Iterable[Any]) -> list[tuple[Any, Any, str]]:
        return _positional_slots(optimizer, built_variables(optimizer))

    def rate(self, optimizer: Any) -> Any:
        return plain(optimizer.learning_rate)

    def scale_rate(self, optimizer: Any, factor: tf.Variable) -> None:
        unscaled = functools.partial(type(optimizer)._get_current_learning_rate, optimizer)
        vars(optimizer)["_get_current_learning_rate"] = lambda: _times(unscaled(), factor)


LEGACY, TF_KERAS, KERAS3 = _Legacy(), _TfKeras(), _Keras3()


def family_of(value: Any) -> Family | None:
    """Returns the family of an optimizer, wrapped or not, and None for any other value."""
    if keras_of(value, "OptimizerV2"):
        return LEGACY
    if keras_of(value, "_BaseOptimizer"):
        return TF_KERAS
    return KERAS3 if keras_of(value, "BaseOptimizer") else None


def decay_exclusions(optimizer: Any) -> str:
    """Describes in words what `exclude_from_weight_decay` was given, which `get_config` leaves out."""
    held = vars(optimizer)
    pattern = held.get("_exclude_from_weight_decay_pattern")
    names = pattern.pattern.split("|") if pattern else held.get("_exclude_from_weight_decay_names") or ()
    return f"{len(held.get('_exclude_from_weight_decay') or ())} variables and the names {sorted(names)}"


def parts_of(optimizer: Any) -> list[Any]:
    """Returns the optimizers among which a `MultiOptimizer` has divided its variables, or else `[optimizer]`."""
    if not keras_of(optimizer, "MultiOptimizer"):
        return [optimizer]
    return [part for part in optimizer.optimizers if part.built or not optimizer.built]


def class_name(optimizer: Any) -> str:
    """Returns the name of the Keras optimizer that this one is or derives from, or else its own class's name."""
    for cls in type(optimizer).__mro__:
        if _BASE_CLASS.fullmatch(cls.__name__):
            break
        if cls.__module__.partition(".")[0] in ("keras", "tf_keras"):
            return cls.__name__
    return type(optimizer).__name__


def built_in_averages(optimizer: Any) -> list[Any]:
    """Returns the moving averages that an optimizer keeps with `use_ema=True`."""
    return [each for each in vars(optimizer).get(BUILT_IN_AVERAGES, ()) if each is not None]


def takes_gradient_as_value(variable: Any) -> bool:
    """Returns whether a variable is overwritten with its gradient, as the scales of a float8 layer are."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def built_variables(optimizer: Any) -> list[Any]:
    """Returns the variables that a Keras 3 optimizer was built for."""
    return list(optimizer._trainable_variables)


def _times(rate: Any, factor: tf.Variable) -> tf.Tensor:
    rate = tf.convert_to_tensor(rate)
    return rate * tf.cast(factor, rate.dtype)


def _positional_slots(optimizer: Any, owners: list[Any]) -> list[tuple[Any, Any, str]]:
    """Returns the slots of a non-legacy optimizer, which keeps each kind in a list ordered like `owners`."""
    return [
        (slot, owner, name)
        for name, slots in sorted(vars(optimizer).items())
        if isinstance(slots, list) and len(slots) == len(owners)
        if name not in ("_variables", "_trainable_variables")
        for slot, owner in zip(slots, owners, strict=True)
        if is_variable(slot) and owner is not None
    ]


def scales_loss(optimizer: Any) -> bool:
    """Returns whether `compile` would take the optimizer for a loss-scaling wrapper."""
    return bool(keras_of(optimizer, "BaseLossScaleOptimizer") or keras_of(optimizer, "LossScaleOptimizer"))


@dataclasses.dataclass(frozen=True)
class DynamicScale:
    """Holds the state of a dynamic loss scale."""

    scale: tf.Variable
    good_steps: tf.Variable
    growth_steps: int
    minimum: float


def dynamic_scale(wrapper: Any) -> DynamicScale | None:
    """Returns the state of a loss-scaling wrapper, or None if its scale is fixed or it is not built yet."""
    if family_of(wrapper) is KERAS3:
        if not wrapper.built:
            return None
        # Keras 3 sets no minimum, and a scale that reaches zero stays there.
        scale, good_steps = plain(wrapper.dynamic_scale), plain(wrapper.step_counter)
        return DynamicScale(scale, good_steps, wrapper.dynamic_growth_steps, minimum=2.0**-24)
    if not wrapper.dynamic:
        return None
    scale = wrapper._loss_scale.current_loss_scale
    return DynamicScale(scale, wrapper.dynamic_counter, wrapper.dynamic_growth_steps, minimum=1.0)
