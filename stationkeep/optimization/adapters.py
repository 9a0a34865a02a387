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
from stationkeep.optimization.nesting import unwrap
from stationkeep.optimization.variables import distinct, scope_of

# tf_keras's optimizers do not keep the variables that they were built for.
_BUILT_FOR: weakref.WeakKeyDictionary[Any, list[tf.Variable]] = weakref.WeakKeyDictionary()
_BUILT_IN = "_stationkeep_average"


def is_optimizer(value: Any) -> bool:
    return compat.family_of(value) is not None


def adapt(optimizer: Any) -> "Adapter":
    """An adapter holds no state and creates none, so any number of them may share an optimizer."""
    return Adapter(optimizer)


def adapters_in(optimizers: Any) -> list["Adapter"]:
    """One for each optimizer in a run's `optimizer`, which may be a dict or None."""
    return [adapt(each) for each in tf.nest.flatten(optimizers) if is_optimizer(each)]


def rate_holders_in(optimizers: Any) -> list["Adapter"]:
    """One for each optimizer that has a learning rate of its own."""
    return [part for adapter in adapters_in(optimizers) for part in adapter.parts()]


def emas_in(optimizers: Any) -> list[Any]:
    """Whatever keeps averages and can show them."""
    found = (
        adapter.ema or adapter.garden_average or adapter.built_in_average
        for adapter in adapters_in(optimizers)
    )
    return [ema for ema in found if ema is not None]


@contextlib.contextmanager
def showing(emas: Iterable[Any], name: str | None = None) -> Iterator[None]:
    """`averaged_weights` for several optimizers at once."""
    with contextlib.ExitStack() as stack:
        for ema in emas:
            stack.enter_context(ema.averaged_weights(name))
        yield


class Adapter:
    """An optimizer's step in separate parts: loss scaling, the update, and averaging.

    Attributes:
        optimizer: As given.
        keras: The `keras` or `tf_keras` module.
        ema: The `ExponentialMovingAverage` at any depth, or None.
        garden: Model Garden's class of that name, or None.
        has_own_apply: Whether a subclass may treat a replica's gradients before they are summed.
        expects_scaled_gradients: Whether this family's users leave the unscaling to `apply_gradients`.
    """

    def __init__(self, optimizer: Any) -> None:
        nesting = unwrap(optimizer)
        self._family, self._core, self._scaler = nesting.family, nesting.core, nesting.scaler
        self.optimizer, self.ema, self.keras = optimizer, nesting.ema, nesting.family.keras
        self.garden = nesting.garden
        module = type(nesting.core).apply_gradients.__module__
        self.has_own_apply = nesting.family is not compat.KERAS3 and not module.startswith("tf_keras.")
        self.expects_scaled_gradients = nesting.family is compat.KERAS3
        self.restores_by_position = nesting.family is not compat.LEGACY
        self.class_name = compat.class_name(nesting.core)

    def parts(self) -> list["Adapter"]:
        """Those inside a `MultiOptimizer`, or else this one."""
        return [self if part is self._core else Adapter(part) for part in compat.parts_of(self._core)]

    def built_in_pairs(self, candidates: Iterable[Any] = ()) -> list[tuple[tf.Variable, tf.Variable]]:
        """The averages of `use_ema=True`, each with its weight. `candidates` is as for `slot_owners`."""
        averages = {id(plain(each)) for part in self.parts() for each in compat.built_in_averages(part._core)}
        slots = (pair for part in self.parts() for pair in part.slot_owners(candidates)) if averages else ()
        return [(slot, owner) for slot, owner in slots if id(slot) in averages]

    @property
    def built_in_average(self) -> BuiltInAverage | None:
        """It is kept on the optimizer, since it knows which weights the model holds."""
        if _BUILT_IN not in vars(self._core) and (pairs := self.built_in_pairs()):
            vars(self._core)[_BUILT_IN] = BuiltInAverage(pairs)
        return vars(self._core).get(_BUILT_IN)

    @property
    def garden_average(self) -> BuiltInAverage | None:
        if self.garden is None or not (pairs := averages_and_weights(self.garden)):
            return None
        if _BUILT_IN not in vars(self.garden):
            vars(self.garden)[_BUILT_IN] = BuiltInAverage(pairs)
        return vars(self.garden)[_BUILT_IN]

    @property
    def is_built(self) -> bool:
        return self._family.is_built(self._core)

    @property
    def iterations(self) -> tf.Variable:
        """A legacy optimizer creates it on first use, so call `build` first."""
        return self._family.iterations(self._core)

    def build(self, model_variables: Iterable[Any]) -> None:
        """Creates all state but the averages, for the model's own variable objects. A repeat is harmless."""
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
            for layer in (self._core, self._scaler):
                if layer is not None:
                    self._family.build(layer, variables)
        _BUILT_FOR[self._core] = distinct([*_BUILT_FOR.get(self._core, ()), *variables])

    def variables(self) -> list[tf.Variable]:
        """All of its state: counters, hyperparameters, slots, the loss scale and the averages."""
        state = self._family.state(self._core)
        if self._scaler is not None and self._family is compat.KERAS3:
            state += self._scaler.variables
        if dynamic := self._dynamic_scale:
            state += [dynamic.scale, dynamic.good_steps]
        state += [average for averages in self._averages for average in averages.values]
        state += self.garden_average.averages.variables if self.garden_average else []
        return distinct(filter(is_variable, state))

    def slot_owners(self, candidates: Iterable[Any] = ()) -> list[tuple[tf.Variable, tf.Variable]]:
        """Pairs of a plain slot and its plain model variable: a kind of slot at a time, averages first.

        Args:
            candidates: Where else to look for the owners, if a tf_keras optimizer was not built by `build`.
        """
        known = distinct([*_BUILT_FOR.get(self._core, ()), *candidates])
        pairs = [(average, weight) for weight, average in self.averaged_pairs()]
        pairs += [(slot, owner) for slot, owner, _ in self._family.slots(self._core, known)]
        return [(plain(slot), plain(owner)) for slot, owner in pairs]

    def layers(self) -> dict[str, Any]:
        """The optimizer and its wrappers, by the suffix of their settings' names."""
        found = {"": self._core, "/average": self.ema or self.garden, "/loss_scale": self._scaler}
        return {suffix: layer for suffix, layer in found.items() if layer is not None}

    def other_hyperparameters(self) -> dict[str, tf.Variable]:
        """Returns by name those that are variables, but for the learning rate."""
        return {
            name: v for name, v in self._family.hyperparameters(self._core).items() if name != "learning_rate"
        }

    def roles(self) -> list[tuple[str, tf.Variable | None, tf.Variable]]:
        """Each of its variables, with what it is for and the weight that it belongs to. Only averages say "average"."""
        found: list[tuple[str, Any, Any]] = []
        for name, each in zip(self.ema.average_names if self._averages else (), self._averages, strict=True):
            found += [(f"average {name}", *pair) for pair in each.pairs]
        found += [
            ("average", weight, own)
            for own, weight in (averages_and_weights(self.garden) if self.garden else ())
        ]
        if dynamic := self._dynamic_scale:
            found += [("loss scale", None, dynamic.scale), ("good steps", None, dynamic.good_steps)]
        for index, part in enumerate(self.parts()):
            core, family, prefix = part._core, self._family, f"{part.class_name} {index}"
            slots = family.slots(core, _BUILT_FOR.get(self._core, ()))
            found += [(f"{prefix} {kind}", owner, slot) for slot, owner, kind in slots]
            scalars = {**vars(core), **family.hyperparameters(core)}.items()
            found += [(f"{prefix} {name}", None, value) for name, value in scalars if is_variable(value)]
        if self.parts()[0] is not self:
            found.append(("iterations", None, self.iterations))
        return [(role, plain(owner), plain(variable)) for role, owner, variable in found]

    def apply(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> None:
        """Clips, decays, updates and constrains, in replica context. It neither reduces nor averages.

        Args:
            grads_and_vars: Gradients, summed over the replicas and unscaled, with the model's own variable
                objects: a Keras 3 variable keeps its constraint to itself.
        """
        self._family.apply_summed(self._core, list(grads_and_vars))

    def apply_as_called(self, grads_and_vars: list[tuple[Any, Any]], *, is_summed: bool) -> None:
        """As `apply`, from one replica's own gradients."""
        self._family.apply_as_called(self._core, grads_and_vars, is_summed=is_summed)

    @property
    def _averages(self) -> list[Averages]:
        return [] if self.ema is None else averages_in(self.ema)

    def update_averages(self, instead: Blends | None = None) -> None:
        """Blends in the weights, in cross-replica context. Call it once after each `apply`."""
        if self.ema is not None:
            update_averages(self.ema, instead)
        if self.garden is not None:
            self.garden.update_average(tf.distribute.get_strategy())

    def reset_averages(self) -> None:
        """Sets the averages to the weights."""
        for averages in self._averages:
            averages.reset()
        if self.built_in_average is not None and not self.iterations.numpy():
            self.built_in_average.reset()

    def averaged_pairs(self) -> list[tuple[tf.Variable, tf.Variable]]:
        """Each weight with each average that the `ExponentialMovingAverage` keeps of it."""
        return [pair for averages in self._averages for pair in averages.pairs]

    def averages_of(self, variable: Any) -> list[tf.Variable]:
        kept: list[Any] = [*self._averages, *filter(None, [self.garden_average])]
        return [average for averages in kept if (average := averages.of(variable)) is not None]

    def learning_rate(self) -> tf.Tensor:
        """The rate of the next update, in float32. Of a `MultiOptimizer`'s, the first."""
        return tf.cast(tf.convert_to_tensor(self._family.rate(self.parts()[0]._core)), tf.float32)

    @property
    def rate_source(self) -> Any:
        """The learning rate as it is held: a variable, a schedule or a callable."""
        return self._family.rate_source(self._core)

    @property
    def learning_rate_variable(self) -> tf.Variable | None:
        """None with a schedule or a callable."""
        source = self.rate_source
        return plain(source) if is_variable(source) else None

    def scale_schedule(self, factor: tf.Variable) -> None:
        """Multiplies a schedule or callable by `factor`, not by an earlier one, in steps traced from now."""
        if self.learning_rate_variable is not None:
            raise ValueError("The learning rate is not a schedule. Assign to `learning_rate_variable`.")
        self._family.scale_rate(self._core, factor)

    @property
    def _dynamic_scale(self) -> compat.DynamicScale | None:
        return None if self._scaler is None else compat.dynamic_scale(self._scaler)

    @property
    def _loss_scale(self) -> Any:
        if self._scaler is None:
            return getattr(self._core, "loss_scale_factor", None)  # Keras 3's fixed scale.
        dynamic = self._dynamic_scale
        return dynamic.scale if dynamic else self._scaler.initial_scale

    @property
    def has_loss_scale(self) -> bool:
        return self._loss_scale is not None

    @property
    def dynamic_scale(self) -> tf.Variable | None:
        return dynamic.scale if (dynamic := self._dynamic_scale) else None

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return loss * tf.cast(self._loss_scale, loss.dtype) if self.has_loss_scale else loss

    def unscale_gradients(self, grads: Iterable[Any]) -> list[Any]:
        """Gradients may be dense, `tf.IndexedSlices` or None."""
        if not self.has_loss_scale:
            return list(grads)
        inverse = 1 / tf.cast(self._loss_scale, tf.float32)

        def unscale(grad: Any) -> Any:
            if isinstance(grad, tf.IndexedSlices):
                return tf.IndexedSlices(unscale(grad.values), grad.indices, grad.dense_shape)
            return None if grad is None else grad * tf.cast(inverse, grad.dtype)

        return [unscale(grad) for grad in grads]

    def update_loss_scale(self, finite: Any, may_be_overflow: Any = True) -> None:
        """Halves the scale after an overflow, and doubles it after many good steps. For cross-replica context.

        Args:
            may_be_overflow: False if a step that is not finite has another cause. It then leaves no trace.
        """
        if not (dynamic := self._dynamic_scale):
            return
        scale, good_steps = dynamic.scale.read_value(), dynamic.good_steps.read_value() + 1
        due = good_steps >= dynamic.growth_steps
        grown = tf.where(due & tf.math.is_finite(scale * 2), scale * 2, scale)
        lowered = tf.where(may_be_overflow, tf.maximum(scale / 2, dynamic.minimum), scale)
        dynamic.scale.assign(tf.where(finite, grown, lowered))
        zero = tf.zeros_like(good_steps)
        after_a_skip = tf.where(may_be_overflow, zero, good_steps - 1)
        dynamic.good_steps.assign(tf.where(finite, tf.where(due, zero, good_steps), after_a_skip))
