"""Lets an optimizer wrap another, of any family, and keep slots of its own in checkpoints.

Checkpoints find children and restore slots through private methods, which a wrapper has to implement.
"""

import functools
import inspect
import types
from typing import Any

import tensorflow as tf

from stationkeep._compat import optimizers

_Trackable = tf.__internal__.tracking.Trackable
_INNER = "ema_base_optimizer"  # Model Garden's checkpoints give the inner optimizer this name.
# These call `apply_gradients`, so they must run on the wrapper.
_NOT_FORWARDED = {"minimize", "get_updates", *dir(tf.__internal__.tracking.AutoTrackable)}


class OptimizerWrapper:
    """Forwards every attribute that a subclass does not define to the inner optimizer, for reads and writes.

    The family's constructor is never called: it would give the wrapper a step counter and a learning rate of
    its own. A subclass names its slots in `_own_slot_names` and finds them in `_own_slot`.
    """

    ema_base_optimizer: Any
    _declared_class: Any

    __getattribute__ = object.__getattribute__  # The legacy base class looks for hyperparameters here.

    def _wrap(self, optimizer: Any, name: str) -> None:
        vars(self).update({_INNER: optimizer}, name=name, _exporting=False, _deferred_slots={})
        self._maybe_initialize_trackable()
        self._track_trackable(optimizer, _INNER)

    def __getattr__(self, name: str) -> Any:
        if name == _INNER or name.startswith(("_self_", "__")):
            raise AttributeError(name)
        return getattr(self.ema_base_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get(_INNER)
        is_tracking = name.startswith("_self_") or hasattr(_Trackable, name)
        if is_tracking or name in vars(self) or not hasattr(inner, name):
            object.__setattr__(self, name, value)
        else:
            setattr(inner, name, value)
        is_being_wrapped = name == "_is_wrapped_by_loss_scale_optimizer"
        if is_being_wrapped and optimizers.family_of(self) is optimizers.TF_KERAS:
            # A `LossScaleOptimizer` takes over this node and its children, but not its slots.
            # So this optimizer becomes one of the children.
            self._track_trackable(self, "ema")

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        # A SavedModel with slots loads only if they belong to a legacy optimizer.
        self._exporting = save_type == "savedmodel"
        children = _Trackable._trackable_children(self, save_type, **kwargs)
        if self._exporting and optimizers.family_of(self) is optimizers.TF_KERAS:
            # The wrapper loads as a plain optimizer, which looks for its step counter.
            return self.ema_base_optimizer._trackable_children(save_type, **kwargs) | children
        return children

    def _own_slot_names(self) -> list[str]:
        raise NotImplementedError

    def _own_slot(self, variable: Any, slot_name: str) -> tf.Variable | None:
        raise NotImplementedError

    def get_slot_names(self) -> list[str]:
        """Returns the names of the wrapper's own slots. The inner optimizer saves its slots itself."""
        return [] if self._exporting else self._own_slot_names()

    def get_slot(self, var: Any, slot_name: str) -> tf.Variable:
        """Returns a variable's slot of the given name, such as "average"."""
        if slot_name not in self._own_slot_names():
            return self.ema_base_optimizer.get_slot(var, slot_name)
        slot = self._own_slot(var, slot_name)
        if slot is None:
            raise KeyError(f"This variable has no slot {slot_name!r}: `shadow_copy` did not give it one.")
        return slot

    def _create_or_restore_slot_variable(
        self, slot_variable_position: Any, slot_name: str, variable: Any, slot_variable_shape: Any = None
    ) -> tf.Variable | None:
        slot = self._own_slot(variable, slot_name)
        if slot is None:
            self._deferred_slots[id(variable), slot_name] = variable, slot_variable_position
        return slot

    def _restore_deferred_slots(self) -> None:
        """Gives new slots the values of a restore that came before them."""
        for key, (variable, position) in list(self._deferred_slots.items()):
            slot = self._own_slot(variable, key[1])
            if slot is not None:
                position.restore(slot)
                del self._deferred_slots[key]


@functools.cache
def class_in_family(cls: Any, family: optimizers.Family, scales_loss: bool) -> type:
    """Returns a subclass of a wrapper that `compile` accepts, and to which it adds no second loss scale."""
    bases = [family.base]
    if scales_loss:
        scaler = family.keras.mixed_precision.LossScaleOptimizer
        bases = [scaler] if issubclass(scaler, family.base) else [family.base, scaler]
    members: dict[str, Any] = {
        name: _forwarded(name)
        for base in bases
        for name, member in inspect.getmembers(base)
        if inspect.isfunction(member) or isinstance(member, property)
        if not (name.startswith("__") or name in _NOT_FORWARDED or hasattr(cls, name))
    }
    members.update(__module__=cls.__module__, __doc__=cls.__doc__, _declared_class=cls)
    return types.new_class(cls.__name__, (cls, *bases), exec_body=lambda body: body.update(members))


def _forwarded(name: str) -> property:
    return property(lambda self: getattr(self.ema_base_optimizer, name))
