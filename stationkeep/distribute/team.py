"""The workers that train in step, and how they tell each other things between inner loops."""

from typing import Any, TypeVar

import tensorflow as tf

T = TypeVar("T")


class Team:
    """A single process. Every worker of a team must make the same calls, in the same order."""

    size = 1
    index = 0

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def share(self, value: T) -> list[T]:
        """Every worker's JSON value, the chief's first. Raises if another worker has called `fail`."""
        return [value]

    def share_tensors(self, tensors: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """On the chief, the union of every worker's dict."""
        return tensors

    def fail(self, error: BaseException) -> None:
        """Makes the others raise at their next call, where they would otherwise wait for this worker."""

    def from_chief(self, value: T) -> T:
        return self.share(value)[0]

    def any(self, value: Any) -> bool:
        return any(self.share(bool(value)))


def team_of(strategy: tf.distribute.Strategy) -> Team:
    return Team()
