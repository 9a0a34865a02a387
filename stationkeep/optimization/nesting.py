"""Takes apart an optimizer that is wrapped for averaging, for loss scaling, or for both in either order."""

import dataclasses
from typing import Any

from stationkeep._compat import optimizers as compat
from stationkeep._compat.garden import inner_optimizer, is_garden_ema
from stationkeep._compat.optimizer_wrapper import OptimizerWrapper


@dataclasses.dataclass(frozen=True)
class Nesting:
    """An optimizer and its wrappers. `core` makes the updates, and a wrapper that is absent is None."""

    family: compat.Family
    core: Any
    ema: Any
    scaler: Any
    # Model Garden's `ExponentialMovingAverage`.
    garden: Any


def unwrap(optimizer: Any) -> Nesting:
    family = compat.family_of(optimizer)
    if family is None:
        raise TypeError(
            "`optimizer` must be an optimizer of Keras 3 or tf_keras, such as `keras.optimizers.Adam()`. "
            f"Received: {optimizer!r}"
        )
    emas = []
    scalers = []
    garden = None
    while (
        isinstance(optimizer, OptimizerWrapper) or compat.scales_loss(optimizer) or is_garden_ema(optimizer)
    ):
        if is_garden_ema(optimizer):
            garden = optimizer
            optimizer = inner_optimizer(optimizer)
        elif isinstance(optimizer, OptimizerWrapper):
            emas.append(optimizer)
            optimizer = optimizer.ema_base_optimizer
        else:
            scalers.append(optimizer)
            optimizer = optimizer.inner_optimizer
    if len(emas) > 1 or len(scalers) > 1:
        twice = "ExponentialMovingAverage" if len(emas) > 1 else "LossScaleOptimizer"
        raise ValueError(f"The optimizer is wrapped in `{twice}` twice. Remove one of them.")
    return Nesting(family, optimizer, next(iter(emas), None), next(iter(scalers), None), garden)
