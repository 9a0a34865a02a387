"""The decay of a weight average as a function of the step."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep.optimization import posthoc


@dataclasses.dataclass(frozen=True)
class DecayProfile:
    """The decay of an average at the n-th update after `start_step`: the least of up to three terms.

    ```python
    optimization.DecayProfile.uniform()  # Stochastic weight averaging.
    optimization.DecayProfile.half_life(500)
    ```

    Attributes:
        limit: The constant term.
        gamma: Adds the term (1 - 1/n)^(gamma + 1), which weights update n by about n^gamma.
        dynamic: Adds the term (1 + n)/(10 + n).
    """

    limit: float = 1.0
    gamma: float | None = None
    dynamic: bool = False

    def __post_init__(self) -> None:
        # The fields end up in configs, which must be JSON.
        ends = "[)" if self.gamma is None and not self.dynamic else "[]"
        object.__setattr__(self, "limit", _checks.number("limit", self.limit, 0, 1, ends))
        object.__setattr__(self, "dynamic", bool(self.dynamic))
        if self.gamma is not None:
            object.__setattr__(self, "gamma", _checks.number("gamma", self.gamma, 0, ends="[)"))

    @staticmethod
    def uniform() -> "DecayProfile":
        """Returns a profile in which every update after `start_step` has the same weight."""
        return DecayProfile(gamma=0.0)

    @staticmethod
    def half_life(steps: float) -> "DecayProfile":
        """Returns a profile in which an update's share of the average halves every `steps` updates."""
        return DecayProfile(limit=0.5 ** (1 / _checks.number("steps", steps, 0, math.inf, "()")))


class PowerDecay(DecayProfile):
    """An average whose length grows with the run (Karras et al., arXiv 2312.02696).

    ```python
    optimization.ExponentialMovingAverage(keras.optimizers.Adam(), average_decay=optimization.PowerDecay(0.1))
    ```

    Args:
        sigma_rel: The width of the average, as a share of the run so far. At most 0.2886, which is uniform.
    """

    def __init__(self, sigma_rel: float) -> None:
        super().__init__(gamma=posthoc.gamma_of(sigma_rel))


def blend_rate(profile: DecayProfile, step: Any, start_step: int, stride: int, dtype: tf.DType) -> tf.Tensor:
    """Returns one minus the decay at update `step`, which counts from 1.

    With a `stride` above 1, the decay is the product of the decays of the last `stride` updates.
    """
    n = tf.cast(step - start_step if start_step else step, dtype)
    if stride > 1:
        n -= tf.range(stride, dtype=dtype)
    # This computes with rates and not decays, because float32 keeps few digits of 1 - 0.9999.
    rate = tf.constant(1 - profile.limit, dtype)
    if profile.dynamic:
        rate = tf.maximum(rate, 9 / (n + 10))
    if profile.gamma is not None:
        rate = tf.maximum(rate, -tf.math.expm1((profile.gamma + 1) * tf.math.log1p(-1 / tf.maximum(n, 1))))
    if start_step or stride > 1:
        rate = tf.where(n < 0, tf.ones([], dtype), rate)
    return -tf.math.expm1(tf.reduce_sum(tf.math.log1p(-rate))) if stride > 1 else rate
