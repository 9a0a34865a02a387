"""The optimizer wrapper that keeps averages of the weights."""

import contextlib
import copy
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from stationkeep import _checks, _keras_loading
from stationkeep._compat import optimizers as compat
from stationkeep._compat.layers import keras_of, learned_weights
from stationkeep._compat.optimizer_wrapper import OptimizerWrapper, class_in_family
from stationkeep.optimization import ema_config
from stationkeep.optimization.averages import Averages, Blends, can_average
from stationkeep.optimization.batch_statistics import batch_norms_in, can_follow
from stationkeep.optimization.nesting import unwrap
from stationkeep.optimization.variables import Undo, distinct

_STATISTICS = ":statistics"


class ExponentialMovingAverage(OptimizerWrapper):
    """Wraps an optimizer, and after each of its updates does `average += (1 - decay) * (weight - average)`.

    The result is an optimizer of the same Keras, with the inner one's attributes. Each average has BatchNorm
    statistics of its own, which come from the batches of the same steps.

    ```python
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    optimizer = optimization.ExponentialMovingAverage(keras.optimizers.Adam(), average_decay=0.999)
    optimizer.shadow_copy(model)
    model.compile(optimizer, "mse")
    model.fit(tf.ones([8, 4]), tf.ones([8, 1]))
    with optimizer.averaged_weights():
        model.evaluate(tf.ones([8, 4]), tf.ones([8, 1]))
    ```

    Args:
        optimizer: An optimizer of Keras 3 or tf_keras (new or legacy), with or without loss scaling. Its
            `iterations` counts the updates.
        trainable_weights_only: If False, all other weights are averaged by the same rule, BatchNorm's moving
            statistics among them. Integers, seeds and masks are never averaged.
        average_decay: A number in [0, 1), a `DecayProfile`, or a dict of these to keep several named
            averages, of which the first is the default.
        start_step: Before this update, the averages follow the weights.
        dynamic_decay: Caps a numeric decay at (1 + n)/(10 + n), n updates after `start_step`.
        name: The optimizer's name.
        update_every: Blends in only every so many updates, with the decay of all of them.
        on_host: Keeps the averages in the host's memory.
        **kwargs: `clipnorm`, `clipvalue` and `global_clipnorm` are accepted if None.
    """

    def _new(cls: Any, optimizer: Any = None, *args: Any, **kwargs: Any) -> Any:
        nesting = unwrap(optimizer)
        if nesting.ema is not None:
            raise ValueError(
                "`optimizer` keeps averages already. For several, give one wrapper a dict as `average_decay`."
            )
        declared = vars(cls).get("_declared_class", cls)
        own = class_in_family(declared, nesting.family, nesting.scaler is not None)
        utils = nesting.family.keras.utils
        # So that this process can load a subclass, or a file with the bare name, without `custom_objects`.
        utils.get_custom_objects().setdefault(declared.__name__, declared)
        # Files then have the name that importing the package registers.
        if declared is ExponentialMovingAverage:
            utils.register_keras_serializable(_keras_loading.PACKAGE)(own)
        return object.__new__(own)

    def __init__(
        self,
        optimizer: Any,
        trainable_weights_only: bool = True,
        average_decay: ema_config.AverageDecay = 0.99,
        start_step: int = 0,
        dynamic_decay: bool = True,
        name: str = "ExponentialMovingAverage",
        *,
        update_every: int = 1,
        on_host: bool = False,
        **kwargs: Any,
    ) -> None:
        ema_config.check_keywords(kwargs)
        self._profiles = ema_config.profiles(average_decay, dynamic_decay)
        self._settings: dict[str, Any] = {
            "trainable_weights_only": bool(trainable_weights_only),
            "average_decay": ema_config.to_json(average_decay),
            "start_step": _checks.integer("start_step", start_step, minimum=0),
            "dynamic_decay": bool(dynamic_decay),
            "update_every": _checks.integer("update_every", update_every, minimum=1),
            "on_host": bool(on_host),
        }
        prefix = "average_" if isinstance(average_decay, Mapping) else ""
        self._names_by_slot = {prefix + name: name for name in self._profiles}
        self._names_by_previous_slot = {
            slot.replace("average", "previous", 1): name for slot, name in self._names_by_slot.items()
        }
        self._nesting = unwrap(optimizer)
        self._averages: dict[str, Averages] = {}
        self._undo = Undo([])
        # The names that `swap_weights` and `averaged_weights` have put into the model.
        self._swapped: str | None = None
        self._showing: str | None = None
        # One function for each open `averaged_weights` context. The first restores the live weights.
        self._show_live: list[Callable[[], None]] = []
        # Values from a Keras file, which wait here until the averages are created.
        self._loaded: dict[str, np.ndarray] = {}
        self._wrap(optimizer, name)

    if not TYPE_CHECKING:  # So that editors and `inspect.signature` show the arguments of `__init__`.
        _new.__signature__ = inspect.signature(__init__)
        __new__ = _new
        del _new

    @property
    def average_names(self) -> tuple[str, ...]:
        """The keys of `average_decay`, default first. A single average is called "average"."""
        return tuple(self._profiles)

    @property
    def has_shadow_copy(self) -> bool:
        """Whether the averages exist."""
        return bool(self._averages)

    def shadow_copy(self, model: Any) -> None:
        """Creates averages from the weights of a built model. A weight that already has an average keeps it."""
        package = keras_of(model, "Layer")
        if package not in (None, self._nesting.family.package):
            raise ValueError(
                f"The model is from {package} and the optimizer from {self._nesting.family.package}. "
                "Take both from one Keras."
            )
        weights = model.trainable_weights if self._settings["trainable_weights_only"] else model.weights
        self._start_averages(weights, [model])

    def _start_averages(self, variables: Iterable[Any], models: Iterable[Any] = ()) -> None:
        weights = [variable for variable in distinct(variables) if can_average(variable)]
        if not weights:
            raise ValueError(
                "`shadow_copy` found no weights to average. Build the model first, for example by calling "
                "it on a batch, and leave some of it trainable."
            )
        ids = {*map(id, weights)}
        norms = self._norms_for(ids, models)
        for first in averages_in(self)[:1]:
            if ids == {*map(id, first.weights)} and {*map(id, norms)} <= {*map(id, first.statistics.norms)}:
                return
        if self._showing or self._swapped:
            raise RuntimeError("`shadow_copy` needs the live weights, and the model holds averages now.")
        options = {key: self._settings[key] for key in ("start_step", "update_every", "on_host")}
        self._averages = {
            name: Averages(
                weights,
                self._profiles[name],
                name=slot,
                previous=self._averages.get(name),
                norms=norms,
                **options,
            )
            for slot, name in self._names_by_slot.items()
        }
        self._undo = Undo(averages_in(self)[0].replaced)
        with tf.init_scope():
            self._take_loaded()
            self._restore_deferred_slots()

    def _norms_for(self, averaged: set[int], models: Iterable[Any]) -> list[Any]:
        """Returns the BatchNorm layers that get statistics of their own, given the ids of the averaged weights."""
        if not self._settings["trainable_weights_only"]:
            return []
        known = averages_in(self)[0].statistics.norms if self._averages else []
        return [
            norm
            for norm in filter(can_follow, batch_norms_in([*known, *models]))
            if averaged.issuperset(map(id, distinct(learned_weights(norm))))
        ]

    def _catch_up(self) -> None:
        """Starts the averages' statistics from the model's, if a checkpoint without them has been restored."""
        statistics = [averages.statistics for averages in averages_in(self)]
        if self._showing or self._swapped or not (tf.executing_eagerly() and statistics[0].are_unseen()):
            return
        period = getattr(self._nesting.core, "gradient_accumulation_steps", None) or 1
        if (
            int(self._nesting.family.iterations(self._nesting.core).numpy())
            >= period * self._settings["update_every"]
        ):
            for each in statistics:
                each.reset()

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]], *args: Any, **kwargs: Any) -> Any:
        """Applies the gradients with the inner optimizer, then updates the averages unless the step was skipped."""
        pairs = list(grads_and_vars)
        inner = self.ema_base_optimizer
        return self._step(
            [variable for _, variable in pairs], lambda: inner.apply_gradients(pairs, *args, **kwargs)
        )

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Does the same as `apply_gradients`, but takes gradients and variables separately, as Keras 3 allows."""
        apply = self.ema_base_optimizer.apply
        core = self._nesting.core
        variables = compat.built_variables(core) if trainable_variables is None else list(trainable_variables)
        self._step(variables, lambda: apply(grads, variables or None))

    def _step(self, variables: list[Any], apply: Callable[[], Any]) -> Any:
        if not variables:
            return apply()
        if self._showing and tf.executing_eagerly():
            raise RuntimeError("An update inside `averaged_weights()` would be lost. Train outside it.")
        if not self._averages and self._settings["trainable_weights_only"]:
            self._start_averages(variables)
        self._require_averages()
        scaler = self._nesting.scaler
        family = self._nesting.family
        if scaler is not None and family is compat.KERAS3:
            family.build(scaler, variables)
        dynamic = None if scaler is None else compat.dynamic_scale(scaler)
        scale_before = dynamic.scale.read_value() if dynamic else None
        result = apply()

        def finish(strategy: tf.distribute.Strategy, scale_before: Any) -> None:
            if not dynamic:
                update_averages(self)
                return
            # tf_keras counts a skipped step too. It shows as a reset of the good steps without growth.
            grew = dynamic.scale > strategy.experimental_local_results(scale_before)[0]
            tf.cond(grew | (dynamic.good_steps > 0), lambda: update_averages(self), lambda: None)

        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            tf.distribute.get_replica_context().merge_call(finish, (scale_before,))
        else:
            finish(tf.distribute.get_strategy(), scale_before)
        return result

    @contextlib.contextmanager
    def averaged_weights(self, name: str | None = None) -> Iterator[None]:
        """Puts an average into the model inside this context, and restores the live weights on exit.

        Contexts may be nested. The averages stay as they are, and changes to the weights inside are dropped.

        Args:
            name: The average, or "live" for the live weights. By default what an outer context shows or what
                is swapped in, or else the first average.
        """
        _require_eager("averaged_weights")
        outer = self._showing
        swapped = self._swapped
        name = self._choose(name, outer or swapped, ema_config.LIVE)
        if name == outer:
            yield
            return
        with contextlib.ExitStack() as undo:
            if swapped:
                self.swap_weights()
                undo.callback(self.swap_weights, swapped)
            undo.callback(setattr, self, "_showing", outer)
            self._show_live.append(undo.enter_context(self._undo.restoring()))
            undo.callback(self._show_live.pop)
            self._showing = name
            if name == ema_config.LIVE:
                self._show_live[0]()
            else:
                self._averages[name].show()
            yield

    def swap_weights(self, name: str | None = None) -> None:
        """Exchanges the weights with an average. A second call gives back the same bits.

        Args:
            name: The average. By default the one that is swapped in, or else the first.
        """
        _require_eager("swap_weights")
        name = self._choose(name, self._swapped)
        if self._showing:
            raise RuntimeError("`swap_weights` cannot be called inside `averaged_weights()`.")
        if self._swapped not in (None, name):
            raise RuntimeError(f"Swap {self._swapped!r} back before swapping in {name!r}.")
        self._averages[name].swap()
        self._swapped = None if self._swapped else name

    def assign_average_vars(self, var_list: Iterable[Any], name: str | None = None) -> None:
        """Overwrites variables with their averages permanently. Variables without an average are unchanged."""
        name = self._choose(name, self._showing or self._swapped)
        variables = list(var_list)
        if self._swapped:
            raise RuntimeError(f"The average {self._swapped!r} is swapped in. Swap it back first.")
        if all(self._averages[name].of(variable) is None for variable in variables):
            raise ValueError("None of `var_list` has an average. Pass the variables that `shadow_copy` saw.")
        self._averages[name].assign_to(variables)

    def _require_averages(self) -> None:
        if not self._averages:
            raise ValueError("There are no averages yet. Call `shadow_copy(model)` on the optimizer first.")

    def _choose(self, name: str | None, default: str | None, *others: str) -> str:
        self._require_averages()
        self._catch_up()
        names = (*self.average_names, *others)
        if name is None:
            return default if default is not None and default in names else names[0]
        return _checks.one_of("name", name, names)

    def _own_slot_names(self) -> list[str]:
        has_statistics = self._averages and averages_in(self)[0].statistics.norms
        return [*self._names_by_slot, *(self._names_by_previous_slot if has_statistics else ())]

    def _own_slot(self, variable: Any, slot_name: str) -> tf.Variable | None:
        if averages := self._averages.get(self._names_by_previous_slot.get(slot_name, "")):
            return averages.statistics.previous_of(variable)
        averages = self._averages.get(self._names_by_slot.get(slot_name, ""))
        return averages.of(variable) if averages else None

    def get_config(self) -> dict[str, Any]:
        family = self._nesting.family
        inner = family.keras.optimizers.serialize(self.ema_base_optimizer)
        # Both versions write "keras" as the module of their optimizers.
        return {
            "name": self.name,
            "optimizer": inner,
            "keras": family.package,
            **copy.deepcopy(self._settings),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ExponentialMovingAverage":
        config = copy.deepcopy(config)
        keras = importlib.import_module(_checks.one_of("keras", config.pop("keras"), ("keras", "tf_keras")))
        inner = keras.optimizers.deserialize(config.pop("optimizer"), custom_objects=custom_objects)
        declared = vars(cls).get("_declared_class", cls)
        return declared(inner, average_decay=ema_config.from_json(config.pop("average_decay")), **config)

    def _stored(self) -> dict[str, tf.Variable]:
        return {
            f"{name}{kind}-{position}": variable
            for name, averages in self._averages.items()
            for kind, variables in (("", averages.values), (_STATISTICS, averages.statistics.slots))
            for position, variable in enumerate(variables)
        }

    def save_own_variables(self, store: Any) -> None:
        """Writes the averages to a Keras file. Keras saves the inner optimizer itself."""
        for key, value in (self._loaded or self._stored()).items():
            store[key] = np.asarray(value)

    def load_own_variables(self, store: Any) -> None:
        """Reads the averages from a Keras file, and assigns them now or as soon as they are created."""
        self._loaded = {key: np.asarray(store[key]) for key in store.keys()}  # noqa: SIM118
        if self._averages:
            self._take_loaded()

    def _take_loaded(self) -> None:
        loaded = self._loaded
        self._loaded = {}
        if not loaded:
            return
        averages = self._stored()
        # An older file has no statistics, and neither have averages that began without `shadow_copy`.
        if not all(any(_STATISTICS in key for key in each) for each in (averages, loaded)):
            averages, loaded = (
                {k: v for k, v in each.items() if _STATISTICS not in k} for each in (averages, loaded)
            )
            for each in averages_in(self):
                each.statistics.reset()
        shapes = {key: tuple(average.shape) for key, average in averages.items()}
        if shapes != {key: value.shape for key, value in loaded.items()}:
            raise ValueError(
                f"The file's {len(loaded)} averages differ in name or shape from these {len(averages)}. "
                "Give `average_decay` the same names, and `shadow_copy` the same model, as when it was saved."
            )
        for key, average in averages.items():
            average.assign(loaded[key])


def averages_in(ema: ExponentialMovingAverage) -> list[Averages]:
    return list(ema._averages.values())


def follow_batch_norms(ema: ExponentialMovingAverage, models: Iterable[Any]) -> None:
    """Gives averages that exist already their own statistics for the BatchNorm layers in `models`."""
    ema._start_averages(averages_in(ema)[0].weights, models)


def shown_average(ema: Any) -> str | None:
    """Returns the name that `averaged_weights` or `swap_weights` has put into the model, or None if neither has."""
    return ema._showing or ema._swapped


def update_averages(ema: ExponentialMovingAverage, instead: Blends | None = None) -> None:
    """Blends in the update that the inner optimizer has just made. Call it in cross-replica context."""
    ema._require_averages()
    core = ema._nesting.core
    calls = ema._nesting.family.iterations(core).read_value()

    def update(step: tf.Tensor, period: int = 1) -> None:
        for averages in averages_in(ema):
            averages.update(step, instead, period)

    # When Keras 3 accumulates gradients, its counter also counts the calls that update nothing.
    if period := getattr(core, "gradient_accumulation_steps", None):
        tf.cond(tf.equal(calls % period, 0), lambda: update(calls // period, period), lambda: None)
    else:
        update(calls)


def _require_eager(method: str) -> None:
    in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    if in_replica or not tf.executing_eagerly():
        raise RuntimeError(f"Call `{method}` outside `tf.function` and `strategy.run`.")
