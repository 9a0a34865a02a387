"""A run's actions: their names, their order and their hooks."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from stationkeep import _checks
from stationkeep.actions.base import Action, Output
from stationkeep.actions.run import Run
from stationkeep.actions.saved_states import ActionStates
from stationkeep.actions.triggers import Cadence, When

PHASES = ("train", "eval")
ActionFn = Callable[[Output], Any]


@dataclasses.dataclass
class Registration:
    action: ActionFn
    phases: tuple[str, ...]
    cadence: Cadence
    guard: bool
    name: str
    is_named: bool
    when: When


def overrides(action: Action, hook: str) -> bool:
    return getattr(getattr(action, hook), "__func__", None) is not getattr(Action, hook)


def _within(action: ActionFn, name: str) -> Iterator[tuple[str, Action]]:
    """Yields the `Action`s in a callable, itself first, each with the name that its state is saved under."""
    if isinstance(action, Action):
        yield name, action
    for index, nested in enumerate(getattr(action, "nested_actions", ())):
        yield from _within(nested, f"{name}/{index}")


class Registry:
    """The actions of a run.

    Args:
        keeps_unclaimed: Checkpoints pass on the state of actions that the run does not have now.

    Attributes:
        stateful: The `Action`s, nested ones included, by the name that their state is saved under.
        states: Saves and restores that state.
        lacks_evaluation: Says why the run never evaluates, if it does not. An eval action is then refused.
    """

    def __init__(self, *, keeps_unclaimed: bool = False) -> None:
        self.registrations: list[Registration] = []
        self.lacks_evaluation: str | None = None
        self.states = ActionStates(keeps_unclaimed=keeps_unclaimed)
        # The actions between their `begin` and their `end`; None outside a run.
        self._open: list[Action] | None = None
        self._groups: dict[tuple[str, bool], list[Registration]] = {}
        self._with_hook: dict[str, list[Action]] = {}
        self.stateful: dict[str, Action] = {}

    def add(self, action: ActionFn, *, on: Any = None, when: When = None, name: str | None = None) -> None:
        added = self.registration(action, on=on, when=when, name=name)
        self.refuse_if_never_called(added)
        self.replace([*self.registrations, added])

    def refuse_if_never_called(self, added: Registration) -> None:
        """Raises if this run would never call the action."""
        if self.lacks_evaluation and added.phases == ("eval",):
            raise ValueError(
                f"The action `{added.name}` runs after evaluations, but {self.lacks_evaluation}."
            )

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
                number += 1
                name = f"{registration.name}_{number}"
            taken.add(name)
            for path, action in _within(registration.action, name):
                named.setdefault(id(action), (path, action))
        self.stateful = dict(named.values())
        self.states.use(self.stateful)
        self._with_hook = {}

    def group(self, phase: str, *, guards: bool) -> list[Registration]:
        return self._groups.get((phase, guards), [])

    def with_hook(self, hook: str) -> list[Action]:
        if hook not in self._with_hook:
            self._with_hook[hook] = [action for action in self.stateful.values() if overrides(action, hook)]
        return self._with_hook[hook]

    def hooks(self, name: str) -> list[Callable[..., Any]]:
        return [getattr(action, name) for action in self.with_hook(name)]

    def hooks_due_at(self, name: str, step: int) -> list[Callable[..., Any]]:
        """Returns that hook of each action which may be called at that step."""
        due = (r for r in self.registrations if r.cadence.may_be_due(step)) if self.with_hook(name) else ()
        return [getattr(a, name) for r in due for _, a in _within(r.action, "") if overrides(a, name)]

    def next_due(self, step: int) -> int | None:
        steps = (r.cadence.next_step(step) for r in self.registrations if "train" in r.phases)
        return min((due for due in steps if due is not None), default=None)

    def build(self, run: Run) -> None:
        """Builds the actions that are new, with any state that waits under their names. In a run, they begin."""
        self.states.build(run)
        if self._open is not None:
            self._begin(run)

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


def _own_trigger(action: Action) -> When:
    """Returns an action's `when`. Python binds a lambda in a class's body, which would give it the action too."""
    function = getattr(action.when, "__func__", None)
    return function if function and function.__code__.co_argcount == 1 else action.when


def _ending(action: Action, outcome: Callable[[], str]) -> Callable[..., None]:
    return lambda error_type, *_: action.end(outcome() if error_type is None else "failed")
