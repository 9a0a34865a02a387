"""A run's actions: their names, their order, their hooks and their saved state."""

import base64
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep.actions import state
from stationkeep.actions.base import Action, Output
from stationkeep.actions.run import Run
from stationkeep.actions.triggers import Cadence, When
from stationkeep.checkpoints.extras import Extras

_FIRST_STATE = "_state_before_any_run"
PHASES = ("train", "eval")
ActionFn = Callable[[Output], Any]
_Saved = tuple[Any, state.Tensors]


@dataclasses.dataclass
class Registration:
    action: ActionFn
    phases: tuple[str, ...]
    cadence: Cadence
    guard: bool
    name: str
    is_named: bool
    when: When

    def refuse_if_eval_only(self, lack: str) -> None:
        """For a run with no evaluations, in which such an action would never be called."""
        if self.phases == ("eval",):
            raise ValueError(f"The action `{self.name}` runs after evaluations, but {lack}.")


def overrides(action: Action, hook: str) -> bool:
    return getattr(getattr(action, hook), "__func__", None) is not getattr(Action, hook)


def _within(action: ActionFn, name: str) -> Iterator[tuple[str, Action]]:
    """The `Action`s in a callable, itself first, each with the name that its state is saved under."""
    if isinstance(action, Action):
        yield name, action
    for index, nested in enumerate(getattr(action, "nested_actions", ())):
        yield from _within(nested, f"{name}/{index}")


class Registry:
    def __init__(self, *, keeps_unclaimed: bool = False) -> None:
        self.registrations: list[Registration] = []
        # Each built action's first state. It holds on to the action, so that no other gets its id.
        self._built: dict[int, tuple[Action, _Saved]] = {}
        # By name, the state of actions that have left, or that a checkpoint has and the run has not added yet.
        self._unclaimed: dict[str, _Saved] = {}
        # Whether checkpoints pass that state on.
        self.keeps_unclaimed = keeps_unclaimed
        # The actions between their `begin` and their `end`; None outside a run.
        self._open: list[Action] | None = None
        self._groups: dict[tuple[str, bool], list[Registration]] = {}
        self._with_hook: dict[str, list[Action]] = {}
        self.stateful: dict[str, Action] = {}

    def add(
        self, action: ActionFn, *, on: Any = None, when: When = None, name: str | None = None
    ) -> Registration:
        added = self.registration(action, on=on, when=when, name=name)
        self.replace([*self.registrations, added])
        return added

    def registration(
        self, action: ActionFn, *, on: Any = None, when: When = None, name: str | None = None
    ) -> Registration:
        if not callable(action) or isinstance(action, type):
            hint = f" Call it, as in `{action.__name__}(...)`." if isinstance(action, type) else ""
            if hasattr(action, "on_epoch_end"):
                hint = " Wrap a Keras callback in `actions.KerasCallback`."
            raise TypeError(
                f"An action must be a function of the output, or an `Action`.{hint} Received: {action!r}"
            )
        if name is not None and any(other.is_named and other.name == name for other in self.registrations):
            raise ValueError(f"Two actions have the name {name!r}. Their saved state needs distinct names.")
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"`name` must be a non-empty string. Received: {name!r}")
        inner = [nested for _, nested in _within(action, "")]
        on = (inner[0].on if inner else "train") if on is None else on
        phases = tuple(
            _checks.one_of("on", phase, PHASES) for phase in (on if isinstance(on, tuple) else [on])
        )
        if when is None and isinstance(action, Action):
            when = _own_trigger(action)
        default_name = getattr(action, "__name__", type(action).__name__)
        guard = any(nested.guard for nested in inner)
        return Registration(
            action, phases, Cadence(when), guard, name or default_name, name is not None, when
        )

    def replace(self, registrations: list[Registration]) -> None:
        self.registrations = registrations
        self._groups = {
            (phase, guard): [r for r in registrations if phase in r.phases and r.guard == guard]
            for phase in PHASES
            for guard in (True, False)
        }
        taken = {r.name for r in registrations if r.is_named}
        named: dict[int, tuple[str, Action]] = {}
        for registration in registrations:
            name, number = registration.name, 1
            while not registration.is_named and name in taken:
                name = f"{registration.name}_{(number := number + 1)}"
            taken.add(name)
            for path, action in _within(registration.action, name):
                named.setdefault(id(action), (path, action))
        for name, action in self.stateful.items():
            if id(action) in self._built and id(action) not in named:
                self._unclaimed[name] = self._encode(name, action)
        self.stateful, self._with_hook = dict(named.values()), {}

    def group(self, phase: str, *, guards: bool) -> list[Registration]:
        return self._groups.get((phase, guards), [])

    def with_hook(self, hook: str) -> list[Action]:
        if hook not in self._with_hook:
            self._with_hook[hook] = [action for action in self.stateful.values() if overrides(action, hook)]
        return self._with_hook[hook]

    def hooks(self, name: str) -> list[Callable[..., Any]]:
        return [getattr(action, name) for action in self.with_hook(name)]

    def hooks_due_at(self, name: str, step: int) -> list[Callable[..., Any]]:
        """Those of the actions that may be called at that step."""
        due = (r for r in self.registrations if r.cadence.may_be_due(step)) if self.with_hook(name) else ()
        return [getattr(a, name) for r in due for _, a in _within(r.action, "") if overrides(a, name)]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Puts every action's state back."""
        self.save_to(before := Extras())
        try:
            yield
        finally:
            self.restore_from(before)

    def next_due(self, step: int) -> int | None:
        steps = (r.cadence.next_step(step) for r in self.registrations if "train" in r.phases)
        return min((due for due in steps if due is not None), default=None)

    def build(self, run: Run) -> None:
        """Builds the actions that are new, with any state that waits under their names. In a run, they begin."""
        for name, action in self.stateful.items():
            action.run = run
            if id(action) not in self._built:
                if "state" not in vars(action):  # One in the class's body would be shared by all instances.
                    action.state = copy.deepcopy(action.state)
                self._reset_if_used(name, action)
                action.build(run)
                self._built[id(action)] = action, self._encode(name, action)
                if self.keeps_unclaimed and name in self._unclaimed:
                    self._load(action, self._unclaimed.pop(name))
        if self._open is not None:
            self._begin(run)

    def forget_builds(self) -> None:
        """Has every action built again, for another optimizer."""
        self._built.clear()

    def _begin(self, run: Run) -> None:
        assert self._open is not None
        present, begun = set(map(id, self.stateful.values())), set(map(id, self._open))
        gone = [action for action in self._open if id(action) not in present]
        new = [action for action in self.stateful.values() if id(action) not in begun]
        self._open = [action for action in self._open if id(action) in present] + new
        for action in reversed(gone):
            action.end("completed")
        for action in new:
            action.begin(run)

    def _reset_if_used(self, name: str, action: Action) -> None:
        """An action that another run has used starts this one as it started that."""
        if _FIRST_STATE not in vars(action):
            vars(action)[_FIRST_STATE] = self._encode(name, action)
            return
        saved, tensors = vars(action)[_FIRST_STATE]
        action.state = state.decode(saved, action.state, tensors)

    @contextlib.contextmanager
    def begun(self, run: Run, outcome: Callable[[], str]) -> Iterator[None]:
        """Calls each `begin`, and each `end` whatever happens, even if another `end` raises."""

        def end_all(*error: Any) -> None:
            actions, self._open = self._open or [], None
            ends = contextlib.ExitStack()
            for action in actions:
                ends.push(_ending(action, outcome))
            ends.__exit__(*error)

        with contextlib.ExitStack() as stack:
            stack.push(end_all)
            for registration in self.registrations:
                registration.cadence.start()
            self._open = []
            self._begin(run)
            yield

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
        states = dict(self._unclaimed) if self.keeps_unclaimed else {}
        states |= {name: self._encode(name, action) for name, action in self.stateful.items()}
        extras.values["actions"] = {name: saved for name, (saved, _) in states.items()}
        for _, tensors in states.values():
            extras.tensors.update(tensors)

    def restore_from(self, extras: Extras) -> None:
        self._unclaimed = {
            name: (saved, {key: t for key, t in extras.tensors.items() if key.startswith(f"{name}.state")})
            for name, saved in extras.values.get("actions", {}).items()
        }
        for name, action in self.stateful.items():
            self._load(action, *filter(None, [self._unclaimed.pop(name, None)]))

    def carried(self) -> dict[str, Any]:
        """The state that a rollback leaves alone, as JSON."""
        encoded = {name: self._encode(name, a) for name, a in self.stateful.items() if not a.rewinds}
        return {
            name: {"state": saved, "tensors": {key: _to_text(value) for key, value in tensors.items()}}
            for name, (saved, tensors) in encoded.items()
        }

    def set_carried(self, carried: dict[str, Any]) -> None:
        for name, kept in carried.items():
            saved = kept["state"], {key: _from_text(*text) for key, text in kept["tensors"].items()}
            if name in self.stateful:
                self._load(self.stateful[name], saved)
            else:
                self._unclaimed[name] = saved


def _own_trigger(action: Action) -> When:
    """Python binds `when = lambda output: ...` in a class's body, which would give it the action too."""
    function = getattr(action.when, "__func__", None)
    return function if function and function.__code__.co_argcount == 1 else action.when


def _ending(action: Action, outcome: Callable[[], str]) -> Callable[..., None]:
    return lambda error_type, *_: action.end(outcome() if error_type is None else "failed")


def _to_text(tensor: tf.Tensor) -> list[str]:
    return [tensor.dtype.name, base64.b64encode(tf.io.serialize_tensor(tensor).numpy()).decode()]


def _from_text(dtype: str, text: str) -> tf.Tensor:
    return tf.io.parse_tensor(base64.b64decode(text), tf.as_dtype(dtype))
