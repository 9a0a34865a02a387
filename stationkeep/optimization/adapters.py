"""One interface over tf_keras's legacy and new optimizers and Keras 3's, bare or wrapped."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import optimizers as compat
from stationkeep._compat.garden import averages_and_weights
from stationkeep._compat.variables import is_variable, plain
from stationkeep.optimization.averages import Averages, Blends
from stationkeep.optimization.built_in_average import BuiltInAverage
from stationkeep.optimization.ema import averages_in, update_averages
from stationkeep.optimization.learning_rate import LearningRate
from stationkeep.optimization.loss_scale import LossScale
from stationkeep.optimization.nesting import unwrap
from stationkeep.optimization.variables import distinct, scope_of

# tf_keras's optimizers do not keep the variables that they were built for.
_BUILT_FOR: weakref.WeakKeyDictionary[Any, list[tf.Variable]] = weakref.WeakKeyDictionary()
_BUILT_IN = "_stationkeep_average"


def is_optimizer(value: Any) -> bool:
    return compat.family_of(value) is not None


def adapt(optimizer: Any) -> "Adapter":
    """Returns an `Adapter` for `optimizer`. Adapters hold no state, so several may share one optimizer."""
    return Adapter(optimizer)


def adapters_in(optimizers: Any) -> list["Adapter"]:
    """Returns an adapter for each optimizer in `optimizers`, which may be one optimizer, a dict or None."""
    return [adapt(each) for each in tf.nest.flatten(optimizers) if is_optimizer(each)]


def rate_holders_in(optimizers: Any) -> list["Adapter"]:
    """Returns an adapter for each optimizer with its own learning rate, also inside a `MultiOptimizer`."""
    return [part for adapter in adapters_in(optimizers) for part in adapter.parts()]


def emas_in(optimizers: Any) -> list[Any]:
    """Returns the object that keeps each optimizer's weight averages. Each has an `averaged_weights` context."""
    found = (
        adapter.ema or adapter.averages.of_garden or adapter.averages.built_in
        for adapter in adapters_in(optimizers)
    )
    return [ema for ema in found if ema is not None]


@contextlib.contextmanager
def showing(emas: Iterable[Any], name: str | None = None) -> Iterator[None]:
    """Enters the `averaged_weights(name)` context of all the `emas` at once."""
    with contextlib.ExitStack() as stack:
        for ema in emas:
            stack.enter_context(ema.averaged_weights(name))
        yield


class Adapter:
    """An optimizer's step in separate parts: loss scaling, the update, and averaging.

    Attributes:
        optimizer: The optimizer as it was passed in, with its wrappers.
        core: The optimizer inside the wrappers.
        keras: The `keras` or `tf_keras` module.
        ema: The `ExponentialMovingAverage` at any depth, or None.
        garden: Model Garden's `ExponentialMovingAverage` at any depth, or None.
        has_own_apply: Whether a subclass overrides `apply_gradients`, and so may change a replica's gradients
            before they are summed.
        expects_scaled_gradients: Whether this family's users leave the unscaling to `apply_gradients`.
    """

    def __init__(self, optimizer: Any) -> None:
        nesting = unwrap(optimizer)
        self._family = nesting.family
        self.core = nesting.core
        self._scaler = nesting.scaler
        self.optimizer = optimizer
        self.ema = nesting.ema
        self.keras = nesting.family.keras
        self.garden = nesting.garden
        module = type(nesting.core).apply_gradients.__module__
        self.has_own_apply = nesting.family is not compat.KERAS3 and not module.startswith("tf_keras.")
        self.expects_scaled_gradients = nesting.family is compat.KERAS3
        self.restores_by_position = nesting.family is not compat.LEGACY
        self.class_name = compat.class_name(nesting.core)
        self.loss_scale = LossScale(nesting)
        self.learning_rate = LearningRate(nesting)

    @property
    def averages(self) -> "WeightAverages":
        return WeightAverages(self)

    def parts(self) -> list["Adapter"]:
        """Returns an adapter for each optimizer inside a `MultiOptimizer`, or else a list of this adapter."""
        return [self if part is self.core else Adapter(part) for part in compat.parts_of(self.core)]

    @property
    def is_built(self) -> bool:
        return self._family.is_built(self.core)

    @property
    def iterations(self) -> tf.Variable:
        """The step counter. A legacy optimizer creates it on first use, so call `build` first."""
        return self._family.iterations(self.core)

    def build(self, model_variables: Iterable[Any]) -> None:
        """Creates all state but the averages, for the model's own variable objects. It is safe to call again."""
        variables = list({id(variable): variable for variable in model_variables}.values())
        if not variables:
            raise ValueError("The optimizer has no variables to train: the model is frozen, or not built.")
        with scope_of(plain(variables[0])):
            strategy = tf.distribute.get_strategy()
            if not strategy.extended.variable_created_in_scope(self.iterations):
                raise ValueError(
                    "The model and the optimizer were created under different strategies. Create both "
                    f"inside one `strategy.scope()`. The model's is {type(strategy).__name__}."
                )
            for layer in (self.core, self._scaler):
                if layer is not None:
                    self._family.build(layer, variables)
        _BUILT_FOR[self.core] = distinct([*_BUILT_FOR.get(self.core, ()), *variables])

    def variables(self) -> list[tf.Variable]:
        """Returns all the optimizer's variables: counters, hyperparameters, slots, loss scale and averages."""
        state = self._family.state(self.core)
        if self._scaler is not None and self._family is compat.KERAS3:
            state += self._scaler.variables
        if dynamic := self.loss_scale.dynamic:
            state += [dynamic.scale, dynamic.good_steps]
        state += [average for averages in self.averages.ours for average in averages.values]
        if self.averages.of_garden:
            state += self.averages.of_garden.averages.variables
        state += self.averages.statistics_slots()
        return distinct(filter(is_variable, state))

    def slot_owners(self, candidates: Iterable[Any] = ()) -> list[tuple[tf.Variable, tf.Variable]]:
        """Returns (slot, model variable) pairs of plain variables, grouped by kind of slot, averages first.

        Args:
            candidates: Where else to look for the owners, if a tf_keras optimizer was not built by `build`.
        """
        known = distinct([*_BUILT_FOR.get(self.core, ()), *candidates])
        pairs = [(average, weight) for weight, average in self.averages.pairs()]
        pairs += [(slot, owner) for slot, owner, _ in self._family.slots(self.core, known)]
        return [(plain(slot), plain(owner)) for slot, owner in pairs]

    def layers(self) -> dict[str, Any]:
        """Returns the optimizer and its wrappers, keyed by the suffix that their settings' names get."""
        found = {"": self.core, "/average": self.ema or self.garden, "/loss_scale": self._scaler}
        return {suffix: layer for suffix, layer in found.items() if layer is not None}

    def other_hyperparameters(self) -> dict[str, tf.Variable]:
        """Returns the hyperparameters that are variables, by name, except for the learning rate."""
        hyperparameters = self._family.hyperparameters(self.core)
        return {name: variable for name, variable in hyperparameters.items() if name != "learning_rate"}

    def roles(self) -> list[tuple[str, tf.Variable | None, tf.Variable]]:
        """Returns (role, weight, variable) for each of the optimizer's variables.

        The role says what the variable is for, and starts with "average" only for averages. The weight is the
        model variable that it belongs to, or None.
        """
        found: list[tuple[str, Any, Any]] = []
        if self.averages.ours:
            for name, averages in zip(self.ema.average_names, self.averages.ours, strict=True):
                found += [
                    (f"average {name}", *pair) for pair in [*averages.pairs, *averages.statistics.pairs]
                ]
                found += [(f"average {name} previous", *pair) for pair in averages.statistics.previous]
        if self.garden:
            found += [("average", weight, average) for average, weight in averages_and_weights(self.garden)]
        if dynamic := self.loss_scale.dynamic:
            found += [("loss scale", None, dynamic.scale), ("good steps", None, dynamic.good_steps)]
        for index, part in enumerate(self.parts()):
            prefix = f"{part.class_name} {index}"
            slots = self._family.slots(part.core, _BUILT_FOR.get(self.core, ()))
            found += [(f"{prefix} {kind}", owner, slot) for slot, owner, kind in slots]
            scalars = {**vars(part.core), **self._family.hyperparameters(part.core)}.items()
            found += [(f"{prefix} {name}", None, value) for name, value in scalars if is_variable(value)]
        if self.parts()[0] is not self:
            found.append(("iterations", None, self.iterations))
        return [(role, plain(owner), plain(variable)) for role, owner, variable in found]

    def apply(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> None:
        """Applies gradients in replica context, with clipping, weight decay and constraints.

        It does not sum the gradients over the replicas, and does not update the averages.

        Args:
            grads_and_vars: Gradients, summed over the replicas and unscaled, with the model's own variable
                objects, since a Keras 3 constraint is not on the underlying `tf.Variable`.
        """
        self._family.apply_summed(self.core, list(grads_and_vars))

    def apply_as_called(self, grads_and_vars: list[tuple[Any, Any]], *, is_summed: bool) -> None:
        """Applies one replica's gradients, which the optimizer sums over the replicas unless `is_summed`."""
        self._family.apply_as_called(self.core, grads_and_vars, is_summed=is_summed)


class WeightAverages:
    """The weight averages that an optimizer keeps: our wrapper's, Model Garden's, or those of `use_ema=True`."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def built_in_pairs(self, candidates: Iterable[Any] = ()) -> list[tuple[tf.Variable, tf.Variable]]:
        """Returns the (average, weight) pairs of `use_ema=True`. See `Adapter.slot_owners` for `candidates`."""
        averages = {
            id(plain(each)) for part in self._adapter.parts() for each in compat.built_in_averages(part.core)
        }
        if not averages:
            return []
        slots = (pair for part in self._adapter.parts() for pair in part.slot_owners(candidates))
        return [(slot, owner) for slot, owner in slots if id(slot) in averages]

    @property
    def built_in(self) -> BuiltInAverage | None:
        """The averages of `use_ema=True`, or None.

        The object is cached on the optimizer, because it tracks which weights the model currently holds.
        """
        if _BUILT_IN not in vars(self._adapter.core) and (pairs := self.built_in_pairs()):
            vars(self._adapter.core)[_BUILT_IN] = BuiltInAverage(pairs)
        return vars(self._adapter.core).get(_BUILT_IN)

    @property
    def of_garden(self) -> BuiltInAverage | None:
        if self._adapter.garden is None:
            return None
        pairs = averages_and_weights(self._adapter.garden)
        if not pairs:
            return None
        if _BUILT_IN not in vars(self._adapter.garden):
            vars(self._adapter.garden)[_BUILT_IN] = BuiltInAverage(pairs)
        return vars(self._adapter.garden)[_BUILT_IN]

    @property
    def ours(self) -> list[Averages]:
        """The averages of our `ExponentialMovingAverage`."""
        return [] if self._adapter.ema is None else averages_in(self._adapter.ema)

    def update(self, instead: Blends | None = None) -> None:
        """Blends the weights into the averages. Call it once after each `apply`, in cross-replica context."""
        if self._adapter.ema is not None:
            update_averages(self._adapter.ema, instead)
        if self._adapter.garden is not None:
            self._adapter.garden.update_average(tf.distribute.get_strategy())

    def reset(self) -> None:
        """Sets the averages to the weights."""
        for averages in self.ours:
            averages.reset()
        if self.built_in is not None and not self._adapter.iterations.numpy():
            self.built_in.reset()

    def pairs(self) -> list[tuple[tf.Variable, tf.Variable]]:
        """Returns a (weight, average) pair for each average that the `ExponentialMovingAverage` keeps."""
        return [pair for averages in self.ours for pair in averages.pairs]

    def statistics_slots(self) -> list[tf.Variable]:
        """Returns the variables that our wrapper keeps for BatchNorm's statistics. A checkpoint may lack them."""
        return [slot for averages in self.ours for slot in averages.statistics.slots]

    def of(self, variable: Any) -> list[tf.Variable]:
        """Returns the averages of one weight that our wrapper or Model Garden's keeps."""
        sources: list[Any] = list(self.ours)
        if of_garden := self.of_garden:
            sources.append(of_garden)
        found = [averages.of(variable) for averages in sources]
        return [average for average in found if average is not None]
