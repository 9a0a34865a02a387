"""A trainer's metrics: which output each one scores, who updates it, and its results."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import keras_of, mask_of, noting_calls
from stationkeep._compat.tracing import with_autograph
from stationkeep._compat.variables import plain
from stationkeep.trainers.trainer.scoring import outputs
from stationkeep.trainers.trainer.scoring.label_shapes import LabelShapes

_RESERVED = ("training_loss", "validation_loss", "learning_rate", "skipped_steps")


class Metrics:
    """A trainer's metric objects. Training and evaluation share them, so an evaluation restores their state."""

    def __init__(self, metrics: Any, model: Any, keras: Any) -> None:
        self._model = model
        self._labels = LabelShapes()
        # The keys are the metrics' names in the trainer's output.
        self.named: dict[str, Any] = {}
        self._by_output: dict[str, list[Any]] | None = None
        self._for_all: list[Any] = []
        self._updated: set[int] = set()
        if isinstance(metrics, Mapping):
            self._by_output = {output: _listed(group, keras) for output, group in metrics.items()}
            for output, group in self._by_output.items():
                self._add(group, f"{output}_")
        else:
            self._for_all = _listed(metrics, keras)
            self._add(self._for_all, "")

    def _add(self, metrics: list[Any], prefix: str) -> None:
        for metric in metrics:
            name = prefix + metric.name
            if name in self.named or name in _RESERVED:
                raise ValueError(
                    f"The output would have two entries called {name!r}. Give the metric another name."
                )
            self.named[name] = metric

    def comparing(self) -> list[Any]:
        return list(filter(compares, self.named.values()))

    def variables(self) -> dict[str, tf.Variable]:
        return {
            f"{name}/{index}": plain(variable)
            for name, metric in self.named.items()
            for index, variable in enumerate(metric.variables)
        }

    def update(self, y: Any, prediction: Any, weight: Any, only: list[Any] | None = None) -> None:
        """Updates the metrics that compare labels with predictions."""
        if (
            self._by_output is None
            and any(map(compares, self._for_all))
            and not outputs.is_single(prediction)
        ):
            self._copy_for_each_output(y, prediction)
        wanted: Any = self._by_output
        if wanted is None:
            wanted = {outputs.names_of(self._model, prediction)[0]: self._for_all}
        wanted = {output: group for output, group in wanted.items() if any(map(compares, group))}
        lined_up = outputs.lined_up(self._model, wanted, "metrics", y, prediction, weight)
        for group, labels, predicted, weights in lined_up.values():
            for metric in filter(compares, group):
                if only is None or any(metric is other for other in only):
                    self._update(metric, labels, predicted, weights)

    def _update(self, metric: Any, y: Any, prediction: Any, weight: Any) -> None:
        y = self._labels.fitted(metric, metric.update_state, y, prediction)
        # Keras 3's metrics look for the mask themselves. In tf_keras, `fit` puts it into the weights.
        if keras_of(metric, "Metric") == "tf_keras" and (mask := mask_of(prediction)) is not None:
            weight = tf.cast(mask, tf.float32) if weight is None else outputs.product(mask, weight)
        with_autograph(metric.update_state)(y, prediction, sample_weight=weight)
        self._updated.add(id(metric))

    def _copy_for_each_output(self, y: Any, prediction: Any) -> None:
        labelled = outputs.by_name("labels", y, outputs.names_of(self._model, prediction))
        originals = list(filter(compares, self._for_all))
        self.named = {name: metric for name, metric in self.named.items() if not compares(metric)}
        with tf.init_scope():
            self._by_output = {
                output: [type(metric).from_config(metric.get_config()) for metric in originals]
                for output in labelled
            }
        for output, group in self._by_output.items():
            self._add(group, f"{output}_")

    @contextlib.contextmanager
    def noting_updates(self) -> Iterator[set[int]]:
        """Yields the ids of the metrics that get updated, by `update` or by a user's own step."""
        updated: set[int] = set()
        self._updated = updated
        with contextlib.ExitStack() as stack:
            for metric in self.named.values():
                note_update = functools.partial(updated.add, id(metric))
                stack.enter_context(noting_calls(metric, "update_state", note_update))
            yield updated

    def results(self, reported: set[int]) -> dict[str, tf.Tensor]:
        results: dict[str, Any] = {}
        for name, metric in self.named.items():
            if id(metric) in reported:
                result = metric.result()
                results |= dict(result) if isinstance(result, Mapping) else {name: result}
        return {name: tf.convert_to_tensor(result) for name, result in results.items()}


def compares(metric: Any) -> bool:
    """Returns whether `metric` takes labels and predictions.

    A metric such as `Mean` does not: it takes values that only a user's own step can supply.
    """
    parameters = list(inspect.signature(type(metric).update_state).parameters)
    return len(parameters) > 2 and parameters[2] != "sample_weight"


def _listed(metrics: Any, keras: Any) -> list[Any]:
    if metrics is None:
        return []
    if not isinstance(metrics, list | tuple):
        metrics = [metrics]
    listed = []
    for metric in metrics:
        if isinstance(metric, type) or not callable(metric):
            raise TypeError(
                "`metrics` must hold Keras metric objects, such as "
                f'`keras.metrics.SparseCategoricalAccuracy("accuracy")`, or functions. Received: {metric!r}'
            )
        if not keras_of(metric, "Metric"):
            metric = keras.metrics.MeanMetricWrapper(metric, name=getattr(metric, "__name__", "metric"))
        listed.append(metric)
    return listed
