"""A condition that holds when a metric beats its record, and the file that keeps the record."""

import json
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stationkeep import _checks
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE


class NewBestMetric:
    """A condition that is true when an output's metric is strictly the best so far. A NaN is never best.

    Args:
        metric: A key of the output, or a function from the output to a number.
        higher_is_better: False for a loss or an error rate.
        filename: A JSON file that carries the record across restarts. Without one, a restart forgets it.
        write_metric: False reads the file but never writes it, as all workers but one should.

    ```pycon
    >>> improved = NewBestMetric("accuracy")
    >>> [improved({"accuracy": value}) for value in (0.7, 0.6, 0.8)]
    [True, False, True]
    ```
    """

    def __init__(
        self,
        metric: str | Callable[[dict[str, Any]], Any],
        higher_is_better: bool = True,
        filename: paths.PathLike | None = None,
        write_metric: bool = True,
    ) -> None:
        self.metric = metric
        self.higher_is_better = _checks.one_of("higher_is_better", higher_is_better, (True, False))
        # Finite, so that the file is standard JSON.
        worst = -sys.float_info.max if higher_is_better else sys.float_info.max
        self._record = JSONPersistedValue(worst, filename, write_metric)
        found = self._record.read()
        if type(found) not in (int, float) or math.isnan(found):
            raise ValueError(
                f"{filename} must hold one number, the best value so far. Correct it, or delete it to "
                f"forget the record. Found: {found!r}"
            )

    @property
    def best_value(self) -> float:
        """Returns the best value so far, or the worst finite float if there is none yet."""
        return self._record.read()

    def metric_value(self, output: dict[str, Any]) -> float:
        """Returns the metric of `output`, as a float."""
        if callable(self.metric):
            value = self.metric(output)
        elif self.metric in output:
            value = output[self.metric]
        else:
            raise KeyError(f"The output has no metric {self.metric!r}. It has: {list(output)}")
        try:
            return float(np.asarray(value).item())
        except (TypeError, ValueError):
            raise TypeError(f"The metric {self.metric!r} must be one number. Received: {value!r}") from None

    def test(self, output: dict[str, Any]) -> bool:
        """Returns whether `output` beats the record, without changing the record.

        With `test` as the condition and `commit` as the last action, an export that fails sets no record.
        """
        sign = 1 if self.higher_is_better else -1
        return sign * self.metric_value(output) > sign * self.best_value

    def commit(self, output: dict[str, Any]) -> bool:
        """Records the metric of `output` if it beats the record, and returns whether it did."""
        is_best = self.test(output)
        if is_best:
            self._record.write(self.metric_value(output))
        return is_best

    def __call__(self, output: dict[str, Any]) -> bool:
        return self.commit(output)


class JSONPersistedValue:
    """A value that outlives the process, in a JSON file that people may edit between runs.

    Args:
        initial_value: The value to start from if the file is absent, blank or `null`.
        filename: The file, which is read once, here. None keeps the value in memory alone.
        write_value: False never writes the file.

    ```pycon
    >>> JSONPersistedValue(0, "count.json").write(3)
    >>> JSONPersistedValue(0, "count.json").read()
    3
    ```
    """

    def __init__(self, initial_value: Any, filename: paths.PathLike | None, write_value: bool = True) -> None:
        path = None if filename is None else paths.normalize(filename)
        self._target = path if write_value else None
        self._value = _load(path) if path and DEFAULT_STORAGE.exists(path) else None
        if self._value is None:
            self.write(initial_value)

    def read(self) -> Any:
        """Returns the value."""
        return self._value

    def write(self, value: Any) -> None:
        """Replaces the value. If the write fails, the old value stays, in memory and in the file."""
        if self._target is not None:
            content = json.dumps(value, default=self._to_json).encode()
            DEFAULT_STORAGE.make_directory(os.path.dirname(self._target))
            DEFAULT_STORAGE.write(self._target, content)
        self._value = value

    def _to_json(self, value: Any) -> Any:
        if hasattr(value, "__array__"):
            return np.asarray(value).tolist()
        raise TypeError(f"{self._target} can hold only JSON values, arrays and tensors. Received: {value!r}")


def _load(path: str) -> Any:
    content = DEFAULT_STORAGE.read(path)
    try:
        text = content.decode(json.detect_encoding(content))
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not valid JSON ({error}). Correct it, or delete it to reset it."
        ) from None
