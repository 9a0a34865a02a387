"""An evaluator that swaps the averages in and out by itself."""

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
    """Frames an evaluation, and yields the names of the averages that it puts into the model.

    After an error the live weights are back. Where the caller has chosen the weights, a swap does nothing.
    """
    names: list[str] = []
    with contextlib.ExitStack() as stack:
        for adapter in adapters_in(optimizers):
            if adapter.ema is not None and adapter.ema.has_shadow_copy:
                stack.enter_context(_following_ours(adapter.ema, names))
            elif adapter.garden_average is not None:
                stack.enter_context(_following_model_gardens(adapter, names))
        yield names


@contextlib.contextmanager
def _following_ours(ema: Any, names: list[str]) -> Iterator[None]:
    if shown_average(ema):
        with replaced(ema, **({"swap_weights": _nothing} if ema._showing else {})):
            yield
        return

    def noting(method: Any, name: str | None = None) -> Any:
        names.extend([] if name == LIVE else [name or ema.average_names[0]])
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
    """Its swap adds and subtracts, so another one would not give back the same bits."""
    average, own = adapter.garden_average, adapter.garden.swap_weights
    before: list[Any] = []
    assert average is not None
    undo: Undo = average.both

    def swap() -> None:
        names.append(UNNAMED)
        before[:] = before or undo.read()
        own()

    try:
        with replaced(adapter.garden, swap_weights=_nothing if shown_average(average) else swap):
            yield
    except BaseException:
        if before:
            undo.restore(before)
        raise


def _nothing(*args: Any) -> None:
    return None
