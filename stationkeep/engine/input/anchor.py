"""An iterator's saved state. A position is an anchor and the number of batches that were drawn since."""

import dataclasses
import functools
import time
from collections.abc import Callable

import tensorflow as tf

# A state that takes less than this to read is read at every save.
_COSTLY_SECONDS = 0.1
# A costlier one serves for this many times as long, so it holds training up for 2% of the time at most.
_LIFETIME = 50
# What TensorFlow takes to read an element of a shuffle buffer the size of a small image.
SECONDS_PER_ELEMENT = 15e-6


@dataclasses.dataclass
class Anchor:
    """Encoding takes longer than reading, and need not hold training up.

    Attributes:
        passes: The states of the shuffles' pass counters.
        encode: Gives the state as a string, in any thread. None if the iterator cannot be saved.
        taken_at: On the monotonic clock. Drawing the later batches again takes no longer than its age.
    """

    drawn: int
    passes: list[tf.Tensor]
    encode: Callable[[], tf.Tensor] | None
    taken_at: float = dataclasses.field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.encode = self.encode and _once(self.encode)

    def is_worth_keeping(self, seconds_for_another: float) -> bool:
        is_young = time.monotonic() - self.taken_at < _LIFETIME * seconds_for_another
        return seconds_for_another >= _COSTLY_SECONDS and is_young


def _once(call: Callable[[], tf.Tensor]) -> Callable[[], tf.Tensor]:
    """It lets go of `call`, which holds the state a second time."""
    pending = [call]
    return functools.cache(lambda: pending.pop()())
