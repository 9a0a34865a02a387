"""Reads Model Garden's `ExponentialMovingAverage`, whose inner optimizer and lists of weights are private."""

from typing import Any

from stationkeep._compat.variables import plain


def is_garden_ema(optimizer: Any) -> bool:
    """Returns whether an optimizer is Model Garden's `ExponentialMovingAverage`.

    The class is recognized by name, because Model Garden may be absent and takes many seconds to import.
    """
    return any(
        cls.__name__ == "ExponentialMovingAverage" and cls.__module__.startswith("official.")
        for cls in type(optimizer).__mro__
    )


def inner_optimizer(ema: Any) -> Any:
    return ema._optimizer


def averages_and_weights(ema: Any) -> list[tuple[Any, Any]]:
    """Returns each average paired with its weight. The list is empty until `shadow_copy` has been called."""
    return list(zip(ema._average_weights or (), map(plain, ema._model_weights or ()), strict=True))
