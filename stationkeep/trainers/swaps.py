"""Supports an evaluator that swaps the averages in and out of the model by itself."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from stationkeep._compat.layers import replaced
from stationkeep.optimization.adapters import Adapter, adapters_in
from stationkeep.optimization.ema import shown_average
from stationkeep.optimization.ema_config import LIVE, UNNAMED
from stationkeep.optimization.variables import Undo


@contextlib.contextmanager
def following_swaps(optimizers: Any) -> Iterator[list[str]]:
    """Wraps an evaluation, and yields a list that collects the names of the averages that it swaps in.

    After an error it restores the live weights. If the caller has already chosen the weights, a swap does nothing.
    """
    names: list[str] = []
    with contextlib.ExitStack() as stack:
        for adapter in adapters_in(optimizers):
            if adapter.ema is not None and adapter.ema.has_shadow_copy:
                stack.enter_context(_following_ours(adapter.ema, names))
            elif adapter.averages.of_garden is not None:
                stack.enter_context(_following_model_gardens(adapter, names))
        yield names


@contextlib.contextmanager
def _following_ours(ema: Any, names: list[str]) -> Iterator[None]:
    if shown_average(ema):
        muted = {"swap_weights": _nothing} if ema._showing else {}
        with replaced(ema, **muted):
            yield
        return

    def noting(method: Any, name: str | None = None) -> Any:
        if name != LIVE:
            names.append(name or ema.average_names[0])
        return method(name)

    methods = {
        name: functools.partial(noting, getattr(ema, name)) for name in ("swap_weights", "averaged_weights")
    }
    try:
        with replaced(ema, **methods):
            yield
    except BaseException:
        if ema._swapped:
            ema.swap_weights()
        raise


@contextlib.contextmanager
def _following_model_gardens(adapter: Adapter, names: list[str]) -> Iterator[None]:
    """Notes the swaps of Model Garden's optimizer, and restores a copy of the weights after an error.

    Its swap adds and subtracts, so swapping again would not give back the same bits.
    """
    average = adapter.averages.of_garden
    original_swap = adapter.garden.swap_weights
    before: list[Any] = []
    assert average is not None
    undo: Undo = average.both

    def swap() -> None:
        names.append(UNNAMED)
        if not before:
            before.extend(undo.read())
        original_swap()

    try:
        with replaced(adapter.garden, swap_weights=_nothing if shown_average(average) else swap):
            yield
    except BaseException:
        if before:
            undo.restore(before)
        raise


def _nothing(*args: Any) -> None:
    return None
