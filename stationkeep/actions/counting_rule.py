"""The base class of the actions that skip or clip updates by running statistics."""

from collections.abc import Mapping

import tensorflow as tf

from stationkeep.actions.base import Action, Output
from stationkeep.actions.run import Run
from stationkeep.optimization.update import Update

Statistics = dict[str, tf.Variable]


class CountingRule(Action):
    """An action that keeps statistics for each optimizer, and counts in the output the updates that it acts on.

    The statistics are float64, in which the square of any float32 fits.
    """

    changes_training = True
    # The entry of the output that tells how often the rule has acted since its last call.
    _output_name: str

    def _shapes(self) -> dict[str, list[int]]:
        """Returns the name and shape of each statistic that is kept per optimizer. All of them start at zero."""
        raise NotImplementedError

    def _judge(self, update: Update, statistics: Statistics) -> tf.Tensor:
        """Updates the statistics, skips or changes the update if needed, and returns whether it did so."""
        raise NotImplementedError

    def build(self, run: Run) -> None:
        names = run.optimizer if isinstance(run.optimizer, Mapping) else [""]
        shapes = {"count": [], **self._shapes()}
        self._statistics = {name: {key: zeros(key, shape) for key, shape in shapes.items()} for name in names}
        self.state["optimizers"] = dict(self._statistics)

    def before_update(self, update: Update) -> None:
        statistics = self._statistics[update.name]
        statistics["count"].assign_add(tf.cast(self._judge(update, statistics), tf.float64))

    def __call__(self, output: Output) -> None:
        counts = {name: int(each["count"].numpy()) for name, each in self._statistics.items()}
        output[self._output_name] = sum(counts.values())
        for name, count in counts.items():
            if name:
                output[f"{self._output_name}/{name}"] = count
            if count:
                self._statistics[name]["count"].assign(0.0)


def zeros(name: str, shape: list[int]) -> tf.Variable:
    return tf.Variable(tf.zeros(shape, tf.float64), trainable=False, name=name)


def deviation(mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    """Returns the standard deviation, but at least a thousandth of the mean.

    Without that floor, a rounding error after a series of equal values would count as an outlier.
    """
    return tf.maximum(tf.sqrt(variance), 1e-3 * tf.abs(mean))


def assign_where(condition: tf.Tensor, statistics: Statistics, **values: tf.Tensor) -> None:
    for name, value in values.items():
        statistics[name].assign(tf.where(condition, value, statistics[name].read_value()))
