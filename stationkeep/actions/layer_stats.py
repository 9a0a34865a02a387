"""Records how large each layer's weights, gradients and updates are."""

import collections
import math
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import layers_in, learned_weights
from stationkeep._compat.variables import plain
from stationkeep.actions.base import Action, Output
from stationkeep.actions.run import Run
from stationkeep.checkpoints.objects.graph import read, short_name
from stationkeep.distribute.replicas import when
from stationkeep.optimization.update import Update, norm_of


class LayerStats(Action):
    """Logs each layer's `weight_norm`, `gradient_norm` and `update_ratio`, as a `layer_stats` event and to TensorBoard.

    The values describe the last step before the action is called. The ratio is the norm of that step's change, over
    the norm of the weights before it. If that step was skipped, or the data ended first, only the weights are measured.

    ```python
    trainer.add_action(actions.LayerStats(), when=actions.Every(steps=500))
    ```
    """

    def build(self, run: Run) -> None:
        self._layers = _weights_by_layer(run.model)
        self._weights = [weight for weights in self._layers.values() for weight in weights]
        self._is_due = tf.Variable(False, trainable=False, name="is_due")
        self._norms = tf.Variable(
            tf.fill([len(self._weights)], math.nan), trainable=False, name="gradient_norms"
        )
        # The step that was last measured, and the weights before it.
        self._step: int | None = None
        self._before: list[tf.Tensor] = []
        self._columns: dict[str, Any] = {}

    def before_loop(self, run: Run) -> None:
        self._columns = {}
        self._disarm()

    def before_due_step(self, run: Run) -> None:
        self._step = run.step + 1
        self._before = list(map(read, self._weights))
        self._norms.assign(tf.fill([len(self._weights)], math.nan))
        self._is_due.assign(True)

    def before_update(self, update: Update) -> None:
        own = {id(plain(v)): gradient for v, gradient in zip(update.variables, update.gradients, strict=True)}

        def measure() -> None:
            # Another optimizer may have recorded its norms in the same step.
            known = tf.unstack(self._norms.read_value())
            pairs = zip(self._weights, known, strict=True)
            self._norms.assign(tf.stack([norm_of([own[id(w)]]) if id(w) in own else old for w, old in pairs]))

        when(self._is_due.read_value(), measure)

    def end(self, outcome: str) -> None:
        self._disarm()

    def _disarm(self) -> None:
        if self._step is not None:
            self._step = None
            self._before = []
            self._is_due.assign(False)

    def after_due_step(self, run: Run) -> None:
        """Measures the weights before another action, such as pruning, can change them."""
        self._columns = self._measured()

    def _measured(self) -> dict[str, Any]:
        now = list(map(read, self._weights))
        columns = {"weight_norm": _norms(now)}
        if self._step == self.run.step and not self.run.skipped_in_a_row:
            columns["gradient_norm"] = np.nan_to_num(read(self._norms).numpy().astype(float), posinf=math.inf)
            columns["change"] = _norms([new - old for new, old in zip(now, self._before, strict=True)])
            columns["before"] = _norms(self._before)
        self._disarm()
        return columns

    def __call__(self, output: Output) -> None:
        columns = self._columns or self._measured()
        self._columns = {}
        layers = {}
        start = 0
        for name, weights in self._layers.items():
            own = {key: math.hypot(*column[start : start + len(weights)]) for key, column in columns.items()}
            if "change" in own:
                change, before = own.pop("change"), own.pop("before")
                if before:
                    own["update_ratio"] = change / before
            layers[name] = own
            start += len(weights)
        self.run.log_event("layer_stats", layers=layers)


def _norms(tensors: list[tf.Tensor]) -> Any:
    return [float(np.linalg.norm(tensor.numpy().astype(float).ravel())) for tensor in tensors]


def _weights_by_layer(model: Any) -> dict[str, list[tf.Variable]]:
    """Returns the trainable weights by the name of their layer.

    A weight that no layer holds gets an entry of its own, and a repeated name gets a number.
    """
    parts = tf.nest.flatten(model)
    owners = {id(plain(weight)): layer for layer in layers_in(parts) for weight in learned_weights(layer)}
    groups: dict[int, tuple[str, dict[int, tf.Variable]]] = {}
    for weight in (weight for part in parts for weight in part.trainable_variables):
        owner = owners.get(id(plain(weight)), weight)
        _, weights = groups.setdefault(id(owner), (short_name(owner.name), {}))
        weights[id(plain(weight))] = plain(weight)
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for name, weights in groups.values():
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name} ({counts[name]})"] = list(weights.values())
    return named
