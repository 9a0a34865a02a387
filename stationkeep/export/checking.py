"""Compares the outputs of an export that has been loaded again with those of the model."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep.export.samples import Samples
from stationkeep.export.written import Written, cause_of
from stationkeep.optimization.channels.comparison import are_close, arrays_in, tolerance_for


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How the outputs differ. `ExportReport` describes the fields."""

    difference: float
    agreement: float | None
    notes: list[str]


def compare(model: Any, written: Written, samples: Samples, *, is_quantized: bool) -> Comparison:
    """Runs both on the samples. It raises if they differ, or for a quantized export if they differ in kind."""
    expected = [arrays_in(model(batch, training=False)) for batch in samples.batches]
    try:
        found = [arrays_in(written.run(batch)) for batch in samples.batches]
    except (RuntimeError, TypeError, ValueError, tf.errors.OpError) as error:
        raise _mismatch(f"it does not run. {cause_of(error)}") from error
    if len(found[0]) != len(expected[0]):
        raise _mismatch(f"it has {len(found[0])} outputs, and the model has {len(expected[0])}.")
    tolerance = tolerance_for(model)
    differences, notes = [0.0], []
    for index in range(len(expected[0])):
        pairs = [(own[index], other[index]) for own, other in zip(expected, found, strict=True)]
        is_close = all(are_close(*pair, tolerance) for pair in pairs)
        if not is_close and _is_random(model, samples, index, tolerance):
            notes.append(f"Output {index} is random at inference, so it was not compared.")
            continue
        for own, other in pairs:
            if own.shape != other.shape:
                raise _mismatch(
                    f"its output {index} has the shape {other.shape}, and the model's {own.shape}."
                )
        difference = max(_largest_difference(*pair) for pair in pairs)
        if not (is_close or (is_quantized and np.isfinite(difference))):
            raise _mismatch(
                f"its output {index} differs by up to {difference:.3g}. Check that each layer of your own returns "
                "all of its arguments from `get_config`, and keeps its state in variables."
            )
        differences.append(difference)
    return Comparison(max(differences), _agreement(expected, found), notes)


def _mismatch(fault: str) -> ValueError:
    return ValueError(f"The export does not compute what the model does, so nothing was written: {fault}")


def _is_random(model: Any, samples: Samples, index: int, tolerance: float) -> bool:
    first, second = (arrays_in(model(samples.batches[0], training=False))[index] for _ in range(2))
    return not are_close(first, second, tolerance)


def _largest_difference(own: np.ndarray, other: np.ndarray) -> float:
    """Returns infinity where only one is finite, and for strings that differ."""
    if own.dtype.kind in "OSU":
        return 0.0 if np.array_equal(own.astype(bytes), other.astype(bytes)) else np.inf
    own, other = own.astype(np.complex128), other.astype(np.complex128)
    differs = (own != other) & ~(np.isnan(own) & np.isnan(other))
    return float(
        np.nan_to_num(np.abs(own[differs] - other[differs]), nan=np.inf, posinf=np.inf).max(initial=0)
    )


def _agreement(expected: list[list[np.ndarray]], found: list[list[np.ndarray]]) -> float | None:
    """Returns the share of rows with the same largest entry, if the only output is a vector of floats for each."""
    own = expected[0][0]
    if len(expected[0]) > 1 or own.ndim != 2 or own.shape[1] < 2 or own.dtype.kind != "f":
        return None
    same = [one[0].argmax(1) == other[0].argmax(1) for one, other in zip(expected, found, strict=True)]
    return float(np.concatenate(same).mean())
