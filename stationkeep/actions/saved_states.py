"""The `state` of a run's actions, as one part of the run's state."""

import base64
import copy
from typing import Any

import tensorflow as tf

from stationkeep.actions import state
from stationkeep.actions.base import Action
from stationkeep.actions.run import Run
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.registry import Saveable

_FIRST_STATE = "_state_before_any_run"
_Saved = tuple[Any, state.Tensors]


class ActionStates(Saveable):
    """Builds actions, and saves and restores their state by name.

    Args:
        keeps_unclaimed: Checkpoints pass on the state of actions that the run does not have now.
    """

    def __init__(self, *, keeps_unclaimed: bool) -> None:
        self.by_name: dict[str, Action] = {}
        self._keeps_unclaimed = keeps_unclaimed
        # Each built action's first state. It holds on to the action, so that no other gets its id.
        self._built: dict[int, tuple[Action, _Saved]] = {}
        # By name, the state of actions that have left, or that a checkpoint has and the run has not added yet.
        self._unclaimed: dict[str, _Saved] = {}

    def use(self, by_name: dict[str, Action]) -> None:
        """Replaces the actions. The state of those that leave waits for them under their names."""
        staying = set(map(id, by_name.values()))
        for name, action in self.by_name.items():
            if id(action) in self._built and id(action) not in staying:
                self._unclaimed[name] = self._encode(name, action)
        self.by_name = by_name

    def build(self, run: Run) -> None:
        """Builds the actions that are new, with any state that waits under their names."""
        for name, action in self.by_name.items():
            action.run = run
            if id(action) not in self._built:
                if "state" not in vars(action):  # One in the class's body would be shared by all instances.
                    action.state = copy.deepcopy(action.state)
                self._reset_if_used(name, action)
                action.build(run)
                self._built[id(action)] = action, self._encode(name, action)
                if self._keeps_unclaimed and name in self._unclaimed:
                    self._load(action, self._unclaimed.pop(name))

    def forget_builds(self) -> None:
        """Has every action built again, for another optimizer."""
        self._built.clear()

    def _reset_if_used(self, name: str, action: Action) -> None:
        """Gives an action that another run has used the state that it started that run with."""
        if _FIRST_STATE not in vars(action):
            vars(action)[_FIRST_STATE] = self._encode(name, action)
            return
        saved, tensors = vars(action)[_FIRST_STATE]
        action.state = state.decode(saved, action.state, tensors)

    @staticmethod
    def _encode(name: str, action: Action) -> _Saved:
        if not isinstance(action.state, dict):
            raise TypeError(f"The `state` of {name} must be a dict. Received: {action.state!r}")
        tensors: state.Tensors = {}
        return state.encode(action.state, f"{name}.state", tensors), tensors

    def _load(self, action: Action, *layers: _Saved) -> None:
        """Sets the state to its first, then from each layer, so that a key which a later one lacks keeps a value."""
        loaded: dict[str, Any] = {}
        for saved, tensors in (self._built[id(action)][1], *layers):
            loaded |= state.decode(saved, {**loaded, **action.state}, tensors)
        action.state.clear()
        action.state.update(loaded)

    def save_to(self, extras: Extras) -> None:
        states = dict(self._unclaimed) if self._keeps_unclaimed else {}
        states |= {name: self._encode(name, action) for name, action in self.by_name.items()}
        extras.values["actions"] = {name: saved for name, (saved, _) in states.items()}
        for _, tensors in states.values():
            extras.tensors.update(tensors)

    def restore_from(self, extras: Extras) -> None:
        self._unclaimed = {
            name: (saved, {key: t for key, t in extras.tensors.items() if key.startswith(f"{name}.state")})
            for name, saved in extras.values.get("actions", {}).items()
        }
        for name, action in self.by_name.items():
            self._load(action, *filter(None, [self._unclaimed.pop(name, None)]))

    def carried(self) -> dict[str, Any]:
        """Returns, as JSON, the state of the actions that a rollback leaves alone."""
        encoded = {name: self._encode(name, a) for name, a in self.by_name.items() if not a.rewinds}
        return {
            name: {"state": saved, "tensors": {key: _to_text(value) for key, value in tensors.items()}}
            for name, (saved, tensors) in encoded.items()
        }

    def set_carried(self, carried: dict[str, Any]) -> None:
        for name, kept in carried.items():
            saved = kept["state"], {key: _from_text(*text) for key, text in kept["tensors"].items()}
            if name in self.by_name:
                self._load(self.by_name[name], saved)
            else:
                self._unclaimed[name] = saved


def _to_text(tensor: tf.Tensor) -> list[str]:
    return [tensor.dtype.name, base64.b64encode(tf.io.serialize_tensor(tensor).numpy()).decode()]


def _from_text(dtype: str, text: str) -> tf.Tensor:
    return tf.io.parse_tensor(base64.b64decode(text), tf.as_dtype(dtype))
