"""Runs actions only when a condition on the output holds."""

from collections.abc import Callable, Sequence
from typing import Any

OutputFn = Callable[[Any], Any]


class ConditionalAction:
    """Calls `action`, or each of a sequence of actions in turn, when `condition(output)` is true.

    The condition and the actions may be plain functions or `Action`s. In this package's loops, a wrapped
    `Action` keeps its `run`, its hooks and its saved state.

    ```pycon
    >>> report = ConditionalAction(lambda output: output["loss"] > 1, print)
    >>> report({"loss": 0.5})
    >>> report({"loss": 2.0})
    {'loss': 2.0}
    ```
    """

    def __init__(self, condition: OutputFn, action: OutputFn | Sequence[OutputFn]) -> None:
        self.condition = condition
        self.action = action
        if not callable(condition):
            raise TypeError(f"`condition` must be a function of the output. Received: {condition!r}")
        if not all(map(callable, self._actions())):
            raise TypeError(f"`action` must be a callable or a sequence of callables. Received: {action!r}")

    @property
    def nested_actions(self) -> tuple[OutputFn, ...]:
        """Returns the condition, followed by the actions."""
        return (self.condition, *self._actions())

    def __call__(self, output: dict[str, Any]) -> None:
        if self.condition(output):
            for action in self._actions():
                action(output)

    def _actions(self) -> Sequence[OutputFn]:
        return self.action if isinstance(self.action, Sequence) else [self.action]
