"""Turns the sums of the guarded functions into a loop's output."""

import statistics
from typing import Any

from stationkeep.step.protocol import TrainResult
from stationkeep.step.setup import Setup
from stationkeep.trainers.custom_loop.functions.function import LOSS, Form

_TOTAL = "training_loss"


def result_of(forms: list[Form], setup: Setup, step: int) -> TrainResult:
    """Returns the result of the loop so far. Its `training_loss` is the sum of each function's mean loss."""
    output: dict[str, Any] = {}
    # By function: the loss that it has returned or else differentiated, and the latter alone.
    losses: dict[Any, list[float]] = {}
    seen: dict[Any, list[float]] = {}
    skipped = in_a_row = 0
    for form in forms:
        means, own_skipped, own_in_a_row = form.sums.unpack(form.sums.variable.numpy().tolist())
        skipped, in_a_row = max(skipped, own_skipped), max(in_a_row, own_in_a_row)
        differentiated = means.pop(_TOTAL, None) if form.has_loss else None
        means = {name: value for name, value in means.items() if form.has_loss or not name.startswith(_TOTAL)}
        if (loss := means.pop(LOSS, differentiated)) is not None:
            losses.setdefault(form.function, []).append(loss)
        if differentiated is not None:
            seen.setdefault(form.function, []).append(differentiated)
        output |= means
    total = {_TOTAL: sum(map(statistics.fmean, losses.values()))} if losses else {}
    rates = {name: float(rate) for name, rate in setup.learning_rates().items()}
    return TrainResult(
        {**total, **output, **rates, "skipped_steps": skipped},
        step,
        skipped,
        in_a_row,
        loss=sum(map(statistics.fmean, seen.values())) if seen else None,
    )
