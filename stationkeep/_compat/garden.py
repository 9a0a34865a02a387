"""The inside of Model Garden's `ExponentialMovingAverage`."""

from typing import Any

from stationkeep._compat.variables import plain


def is_garden_ema(optimizer: Any) -> bool:
    """Known by its name, because importing Model Garden takes many seconds and it may be absent."""
    return any(
        cls.__name__ == "ExponentialMovingAverage" and cls.__module__.startswith("official.")
        for cls in type(optimizer).__mro__
    )


def inner_optimizer(ema: Any) -> Any:
    return ema._optimizer


def averages_and_weights(ema: Any) -> list[tuple[Any, Any]]:
    """None before its `shadow_copy`."""
    return list(zip(ema._average_weights or (), map(plain, ema._model_weights or ()), strict=True))
