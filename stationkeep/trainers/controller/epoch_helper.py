"""Tracks epochs for a runner whose loops count only steps."""

import tensorflow as tf

from stationkeep import _checks


class EpochHelper:
    """Tells a runner's loop hooks when an epoch of `epoch_steps` steps begins and ends.

    Call `epoch_begin` before each inner loop and `epoch_end` after it; each is true once per epoch.

    ```pycon
    >>> step = tf.Variable(0)
    >>> epochs = EpochHelper(10, step)
    >>> epochs.epoch_begin(), epochs.epoch_end()
    (True, False)
    >>> _ = step.assign(10)
    >>> epochs.epoch_end(), epochs.epoch_begin(), epochs.current_epoch
    (True, True, 1)
    ```
    """

    def __init__(self, epoch_steps: int, global_step: tf.Variable) -> None:
        self._length = _checks.integer("epoch_steps", epoch_steps, minimum=1)
        self._global_step = global_step
        self._began_at: int | None = None
        self._is_open = False

    def epoch_begin(self) -> bool:
        """Opens the epoch that the global step is in, unless one is open. Returns whether it did."""
        opens = not self._is_open
        if opens:
            self._began_at = self._step()
            self._is_open = True
        return opens

    def epoch_end(self) -> bool:
        """Closes the open epoch if the global step has left it behind. Returns whether it did."""
        if self.current_epoch is None or not self._is_open:
            raise ValueError("No epoch is open: call `epoch_begin` before `epoch_end`.")
        self._is_open = self._step() < (self.current_epoch + 1) * self._length
        return not self._is_open

    @property
    def current_epoch(self) -> int | None:
        """Returns the number of the epoch opened last, counted from 0, or None before the first epoch."""
        return None if self._began_at is None else self._began_at // self._length

    @property
    def batch_index(self) -> int:
        """Returns the number of steps taken since the last epoch was opened."""
        if self._began_at is None:
            raise ValueError("No epoch has begun: call `epoch_begin` before reading `batch_index`.")
        return self._step() - self._began_at

    def _step(self) -> int:
        return int(self._global_step.numpy())
