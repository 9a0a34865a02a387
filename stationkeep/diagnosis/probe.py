"""Watches one eager run of a step, layer by layer, forward and backward."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import watching
from stationkeep._compat.layers import keras_of, learned_weights
from stationkeep._compat.patches import on_this_thread, wrapped_for_all
from stationkeep._compat.variables import plain
from stationkeep.checkpoints.objects.graph import short_name
from stationkeep.diagnosis.batch import non_finite_rows, values_in
from stationkeep.optimization.update import Gradient, all_finite, norm_of
from stationkeep.step.calls import Call

_CAUSES = ("activation", "loss", "gradient")
# A row is to blame for what spreads to all rows if it is this many times larger than a typical one.
_OUTLIER = 1e3


@dataclasses.dataclass
class Finding:
    cause: str
    where: str | None
    rows: list[int]
    is_nan: bool
    # A sort key: among the findings of several replicas, the lowest happened first.
    order: list[int]


@dataclasses.dataclass
class _LayerCall:
    layer: Any
    parent: "_LayerCall | None"
    inputs: list[Any]
    returned: Any = None
    has_children: bool = False

    @property
    def outputs(self) -> list[Any]:
        return _floats(self.returned)

    def is_inside(self, other: "_LayerCall") -> bool:
        return self.parent is not None and (self.parent is other or self.parent.is_inside(other))


class _Replica(threading.local):
    def __init__(self) -> None:
        self.open: _LayerCall | None = None
        # The layer calls since the last update, in the order in which they ended.
        self.calls: list[_LayerCall] = []
        self.sums: list[tf.Tensor] = []
        self.gradients: dict[int, Any] = {}


def name_of(variable: Any) -> str:
    return short_name(getattr(variable, "path", variable.name))


class Probe:
    """Takes the place of the guard in a step, and records what the step computes without updating any weights.

    Attributes:
        positions: The positions of the rows that each replica is about to get, by replica id.
        findings: The first non-finite activation, loss or gradient on each replica.
        losses: Each row's share of the loss, by its position.
        loss: This worker's share of the loss.
        norms: The norm of each variable's gradient, added up over the replicas.
    """

    def __init__(self) -> None:
        self.positions: dict[int, np.ndarray] = {}
        self.findings: list[Finding] = []
        self.losses: dict[int, float] = {}
        self.norms: dict[str, float] = {}
        self.loss = 0.0
        self._replica = _Replica()

    @contextlib.contextmanager
    def attached(self, layers: list[Any]) -> Iterator[None]:
        # The input pipeline's threads may call layers meanwhile, and those calls are not part of the step.
        with (
            watching.layer_calls_wrapped(layers, on_this_thread(self._call)),
            wrapped_for_all(tf.GradientTape, "gradient", on_this_thread(self._gradient)),
            watching.noting_sums(lambda tensor: self._replica.sums.append(tensor)),
        ):
            yield

    def _call(self, original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or keras_of(layer, "Metric"):
            return original(layer, *args, **kwargs)
        # Otherwise a layer would be blamed for the gradient that another, with the same input, sends back.
        args = tf.nest.map_structure(lambda x: watching.own_copy(x) if _floats(x) else x, args)
        replica = self._replica
        replica.open = call = _LayerCall(layer, replica.open, _floats([args, kwargs]))
        try:
            call.returned = original(layer, *args, **kwargs)
        finally:
            replica.open = call.parent
        if call.parent:
            call.parent.has_children = True
        replica.calls.append(call)
        return call.returned

    def _gradient(
        self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not tf.executing_eagerly():
            return original(tape, target, sources, *args, **kwargs)
        replica = self._replica
        inner = [
            *(x for call in replica.calls for x in (*call.inputs, *call.outputs)),
            *_floats(replica.sums),
        ]
        asked, found = original(tape, target, [sources, inner], *args, **kwargs)
        replica.gradients |= {id(x): g for x, g in zip(inner, found, strict=True) if g is not None}
        return asked

    def receive(self, share: float, call: Call, gradients: list[Gradient], loss: tf.Tensor) -> None:
        """Records one replica's loss and gradients, in place of the optimizer's update."""
        replica = self._replica
        positions = self.positions.get(_replica_id())
        if positions is None or len(positions):  # A replica with no rows works on a placeholder batch.
            self._judge(share, call, gradients, float(loss), np.arange(0) if positions is None else positions)
        replica.calls, replica.sums, replica.gradients = [], [], {}

    def _judge(
        self, share: float, call: Call, gradients: list[Gradient], loss: float, positions: np.ndarray
    ) -> None:
        norms = {
            id(plain(v)): float(norm_of([g], tf.float64))
            for v, g in zip(call.variables, gradients, strict=True)
        }
        for variable in call.variables:
            name = name_of(variable)
            self.norms[name] = self.norms.get(name, 0.0) + share * norms[id(plain(variable))]
        self.loss += share * loss
        losses = self._row_losses(len(positions))
        for position, own in zip(positions.tolist(), losses.tolist(), strict=True):
            self.losses[position] = self.losses.get(position, 0.0) + own
        if np.isfinite(loss) and all_finite(gradients):
            return
        found = self._forward(positions)
        if found is None and not np.isfinite(loss):
            output = self._output_at_fault()
            rows = positions[~np.isfinite(losses)].tolist()
            found = Finding("loss", output, rows, bool(np.isnan(loss)), [0])
        if found is None:
            # The sum of finite gradients can overflow, too.
            worst = max(
                reversed(call.variables), key=lambda v: np.nan_to_num(norms[id(plain(v))], nan=np.inf)
            )
            found = self._backward(positions, norms) or Finding("gradient", name_of(worst), [], False, [0])
        found.order.insert(0, _CAUSES.index(found.cause))
        self.findings.append(found)

    def _row_losses(self, rows: int) -> np.ndarray:
        """Returns each row's share of the loss, from the tensors that were summed to a scalar on the way to it."""
        total = np.zeros(rows)
        for tensor in _floats(self._replica.sums):
            weight = self._replica.gradients.get(id(tensor))
            if rows and weight is not None and tensor.shape.rank and tensor.shape[0] % rows == 0:
                with np.errstate(all="ignore"):
                    terms = np.asarray(tf.cast(tensor, tf.float64)) * np.asarray(tf.cast(weight, tf.float64))
                    total += terms.reshape(rows, -1).sum(1)
        return total

    def _forward(self, positions: np.ndarray) -> Finding | None:
        calls = self._replica.calls
        for index, call in enumerate(calls):
            if _bad(call.inputs) or not (bad := _bad(call.outputs)):
                continue
            # An attention mask is minus infinity on purpose, and a later layer makes that finite again.
            is_mask = all((values_in(x) < np.inf).all() for x in bad)
            later = (c for c in calls[index + 1 :] if call.is_inside(c) or _bad(c.inputs))
            if not (is_mask and any(not _bad(c.outputs) for c in later)):
                return _finding("activation", call, bad, positions, index)
        return None

    def _gradients_of(self, tensors: list[Any]) -> list[Any]:
        found = (self._replica.gradients.get(id(tensor)) for tensor in tensors)
        return [tf.convert_to_tensor(gradient) for gradient in found if gradient is not None]

    def _backward(self, positions: np.ndarray, norms: dict[int, float]) -> Finding | None:
        for index, call in enumerate(c for c in reversed(self._replica.calls) if not c.has_children):
            if bad := _bad(self._gradients_of(call.outputs)):  # The gradient went bad between two layers.
                outer = call.parent
                is_outers = outer and outer.parent and not _bad(self._gradients_of(outer.outputs))
                return _finding("gradient", outer if outer and is_outers else call, bad, positions, index)
            weights = learned_weights(call.layer) if keras_of(call.layer, "Layer") else ()
            bad = _bad(self._gradients_of(call.inputs))
            if bad or not np.isfinite([norms.get(id(plain(weight)), 0) for weight in weights]).all():
                return _finding("gradient", call, bad, positions, index)
        return None

    def _output_at_fault(self) -> str | None:
        calls = self._replica.calls
        for call in (call for call in calls if call.parent is None):
            named = (
                call.returned.items()
                if isinstance(call.returned, Mapping)
                else ((None, x) for x in call.outputs)
            )
            for name, output in named:
                if _bad(self._gradients_of([output])):
                    return name or next(c.layer.name for c in calls if any(x is output for x in c.outputs))
        return None


def _replica_id() -> int:
    return int(tf.distribute.get_replica_context().replica_id_in_sync_group)


def _floats(value: Any) -> list[tf.Tensor]:
    return [x for x in tf.nest.flatten(value) if isinstance(x, tf.Tensor) and x.dtype.is_floating]


def _bad(tensors: list[Any]) -> list[Any]:
    return [tensor for tensor in tensors if not np.isfinite(values_in(tensor)).all()]


def _finding(cause: str, call: _LayerCall, bad: list[Any], positions: np.ndarray, index: int) -> Finding:
    flags = np.zeros(len(positions), bool)
    for own in map(non_finite_rows, bad):
        flags |= own if len(own) == len(flags) else False
    if len(flags) > 1 and (flags.all() or not flags.any()):
        flags = _outliers(call.inputs, len(flags))
    is_nan = any(np.isnan(values_in(tensor)).any() for tensor in bad)
    return Finding(cause, call.layer.name, positions[flags].tolist(), bool(is_nan), [index])


def _outliers(inputs: list[tf.Tensor], rows: int) -> np.ndarray:
    """Returns whether each row of the inputs is far larger than a typical row.

    This finds the row to blame when a layer such as batch normalization spreads its fault over all rows.
    """
    flags = np.zeros(rows, bool)
    for tensor in inputs:
        if tensor.shape.rank and tensor.shape[0] == rows and tensor.shape.num_elements():
            sizes = np.abs(values_in(tensor)).reshape(rows, -1).max(1).astype(float)
            flags |= sizes > _OUTLIER * max(np.quantile(sizes, 0.5, method="lower"), 1.0)
    return flags
