"""Clips gradients by how unusual their norm is."""

import tensorflow as tf

from stationkeep import _checks
from stationkeep.actions.counting_rule import CountingRule, Statistics, assign_where, deviation
from stationkeep.optimization.update import Update


class ZClip(CountingRule):
    """Clips gradients adaptively (arXiv 2504.02507). Each train output gains `clipped_updates`.

    A gradient norm that is z > `threshold` standard deviations above its moving mean is scaled down to
    mean + threshold^2 std / z. The mean and the variance then learn from the clipped norm.

    ```python
    actions.ZClip(threshold=2.5)
    ```

    Args:
        threshold: How many standard deviations above the mean a norm may be before it is clipped.
        decay: The decay rate of the moving mean and variance.
        warmup_steps: The first updates are not clipped. Their plain mean and variance start the moving ones.
    """

    _output_name = "clipped_updates"

    def __init__(self, *, threshold: float = 2.5, decay: float = 0.97, warmup_steps: int = 25) -> None:
        self.threshold = _checks.number("threshold", threshold, 0, ends="()")
        self.decay = _checks.number("decay", decay, 0, 1, "()")
        self.warmup_steps = _checks.integer("warmup_steps", warmup_steps, minimum=2)

    def _shapes(self) -> dict[str, list[int]]:
        return {"mean": [], "variance": [], "known": []}

    def _judge(self, update: Update, statistics: Statistics) -> tf.Tensor:
        mean, variance, known = (statistics[name].read_value() for name in ("mean", "variance", "known"))
        norm = tf.cast(update.gradient_norm, tf.float64)
        std = deviation(mean, variance)
        is_warm = known >= self.warmup_steps
        z = (norm - mean) / std
        clips = ~update.skipped & is_warm & (z > self.threshold)
        clipped = tf.where(clips, mean + self.threshold**2 * std / z, norm)
        update.scale_gradients(tf.where(clips, clipped / norm, tf.ones_like(norm)))

        rate = tf.where(is_warm, tf.constant(1 - self.decay, tf.float64), 1 / (known + 1))
        new_mean = mean + rate * (clipped - mean)
        # During the warm-up, this is Welford's update.
        square = (clipped - new_mean) * (clipped - tf.where(is_warm, new_mean, mean))
        # Zero norms are left out, since a stretch of them would teach the rule to clip everything to zero.
        assign_where(
            ~update.skipped & tf.math.is_finite(clipped) & (clipped > 0),
            statistics,
            mean=new_mean,
            variance=variance + rate * (square - variance),
            known=known + 1,
        )
        return clips
