"""What the built-in rules on updates share: statistics for each optimizer, and a count in the output."""

from collections.abc import Mapping

import tensorflow as tf

from stationkeep.actions.base import Action, Output
from stationkeep.actions.run import Run
from stationkeep.optimization.update import Update

Statistics = dict[str, tf.Variable]


class CountingRule(Action):
    """Statistics are float64, in which the square of any float32 fits."""

    changes_training = True
    # The entry of the output that tells how often the rule has acted since its last call.
    _output_name: str

    def _shapes(self) -> dict[str, list[int]]:
        """Of one optimizer's statistics, which start at zero."""
        raise NotImplementedError

    def _judge(self, update: Update, statistics: Statistics) -> tf.Tensor:
        """Learns from the update and acts on it. Returns whether it did act."""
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
    """At least a thousandth of the mean, so that after equal values a rounding error is no outlier."""
    return tf.maximum(tf.sqrt(variance), 1e-3 * tf.abs(mean))


def assign_where(condition: tf.Tensor, statistics: Statistics, **values: tf.Tensor) -> None:
    for name, value in values.items():
        statistics[name].assign(tf.where(condition, value, statistics[name].read_value()))
