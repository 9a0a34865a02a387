"""Skips the steps whose loss or gradient norm is far above the recent ones."""

import tensorflow as tf

from stationkeep import _checks
from stationkeep.actions.counting_rule import CountingRule, Statistics, assign_where, deviation, zeros
from stationkeep.actions.run import Run
from stationkeep.optimization.update import Update
from stationkeep.step.protocol import SKIP_LIMIT


class SkipSpikes(CountingRule):
    """Skips a step whose loss or gradient norm is over `threshold` standard deviations above the recent mean.

    A spike is clipped to that limit before it enters the statistics. So a huge spike does not hide the next, and
    the limit rises if spikes are frequent. Each train output gains `skipped_spikes`, a part of `skipped_steps`.

    ```python
    actions.SkipSpikes(threshold=6.0)
    ```

    Args:
        threshold: How many standard deviations above the mean count as a spike.
        window: How many recent updates the statistics cover. Nothing is skipped until half of them are known.
        max_in_a_row: After this many skips with no step applied, a spike counts as a lasting shift: it is applied,
            and the statistics start afresh from it. It must be under 50, where a run counts as diverged.
    """

    _output_name = "skipped_spikes"

    def __init__(self, *, threshold: float = 6.0, window: int = 128, max_in_a_row: int = 10) -> None:
        self.threshold = _checks.number("threshold", threshold, 0, ends="()")
        self.window = _checks.integer("window", window, minimum=4)
        self.max_in_a_row = _checks.integer("max_in_a_row", max_in_a_row, minimum=1)
        if self.max_in_a_row >= SKIP_LIMIT:
            raise ValueError(
                f"`max_in_a_row` must be under {SKIP_LIMIT}, at which a run counts as diverged. "
                f"Received: {max_in_a_row!r}"
            )

    def _shapes(self) -> dict[str, list[int]]:
        # Each row of `recent` is a loss and a norm, newest first. Only the first `known` rows are valid.
        return {"recent": [self.window, 2], "known": []}

    def build(self, run: Run) -> None:
        super().build(run)
        # All optimizers share this count, since they could otherwise take turns at skipping.
        self.state["in_a_row"] = self._in_a_row = zeros("in_a_row", [])

    def _judge(self, update: Update, statistics: Statistics) -> tf.Tensor:
        recent, known = statistics["recent"].read_value(), statistics["known"].read_value()
        ages = tf.constant([[age] for age in range(self.window)], tf.float64)
        shares = tf.cast(ages < known, tf.float64) / tf.maximum(known, 1)
        mean = tf.reduce_sum(shares * recent, 0)
        limit = mean + self.threshold * deviation(mean, tf.reduce_sum(shares * tf.square(recent - mean), 0))

        values = tf.cast(tf.stack([update.loss, update.gradient_norm]), tf.float64)
        is_spike = ~update.skipped & (known >= self.window // 2) & tf.reduce_any(values > limit)
        skips = is_spike & (self._in_a_row.read_value() < self.max_in_a_row)
        values = tf.where(skips, tf.minimum(values, limit), values)
        known = tf.where(is_spike & ~skips, tf.zeros_like(known), known)
        # The norm of finite gradients can overflow.
        assign_where(
            ~update.skipped & tf.reduce_all(tf.math.is_finite(values)),
            statistics,
            recent=tf.concat([values[None], recent[:-1]], 0),
            known=tf.minimum(known + 1, self.window),
        )
        self._in_a_row.assign_add(tf.cast(skips, tf.float64))
        update.skip_if(skips)
        return skips

    def after_update(self, step: tf.Tensor) -> None:
        self._in_a_row.assign(tf.zeros([], tf.float64))
