"""How a step's `apply_gradients` calls reach the guard."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from stationkeep._compat.optimizers import takes_gradient_as_value
from stationkeep.optimization.adapters import Adapter
from stationkeep.optimization.averages import Blends
from stationkeep.optimization.update import Gradient


@dataclasses.dataclass
class Call:
    """One `apply_gradients` call of a step.

    Attributes:
        name: The optimizer's name, which is empty if the run has only one.
        variables: Those that have a gradient.
        offered: All that the call was given, with or without a gradient. Keras builds the optimizer for these.
        has_loss: It is False if the loss is a stand-in, since the step has not shown the real one.
        apply_own: Makes the update from one replica's gradients, where that differs from one with their sum.
        is_summed: Each replica's gradients are the sum already.
        is_loss_narrow: The loss was scaled in 16 bits, so that the loss itself may overflow.
        ends_step: Nothing in the step follows this call.
        moves_averages: The rest of the step expects the call itself to have updated the weight averages.
    """

    name: str
    adapter: Adapter
    variables: list[Any]
    offered: list[Any] = dataclasses.field(default_factory=list)
    has_loss: bool = True
    apply_own: Callable[[list[Any]], None] | None = None
    is_summed: bool = False
    is_loss_narrow: bool = False
    ends_step: bool = False
    moves_averages: bool = False


@dataclasses.dataclass(frozen=True)
class Shortcuts:
    """Cheaper ways to update what a step leaves mostly untouched.

    Attributes:
        blends: By the id of an average, a function that takes the place of its update.
        around_update: By the id of a weight, a function from its gradient to a context for its update.
    """

    blends: Blends = dataclasses.field(default_factory=dict)
    around_update: Mapping[int, Callable[[Gradient], contextlib.AbstractContextManager[None]]] = (
        dataclasses.field(default_factory=dict)
    )


Receiver = Callable[[Call, list[Gradient], tf.Tensor], None]


class ReplicaScope:
    """Tells the step that is being traced where to send its gradients.

    Attributes:
        share: The replica's fraction of the rows, or None if it is the only replica.
        dense_gradients: Whether sparse gradients are made dense.
    """

    share: tf.Tensor | None = None
    _receive: Receiver | None = None
    _graph: tf.Graph | None = None

    def __init__(self, *, dense_gradients: bool) -> None:
        self.dense_gradients = dense_gradients

    @contextlib.contextmanager
    def entered(self, share: Any, receive: Receiver | None = None) -> Iterator[None]:
        """Sends the calls that are submitted inside to `receive`."""
        outer = self.share, self._receive, self._graph
        self.share, self._receive, self._graph = share, receive, tf.compat.v1.get_default_graph()
        try:
            yield
        finally:
            self.share, self._receive, self._graph = outer

    def can_submit(self) -> bool:
        return self._receive is not None and tf.compat.v1.get_default_graph() is self._graph

    def submit(
        self, adapters: dict[str, Adapter], optimizer: Any, pairs: Iterable[Any], loss: Any, **details: Any
    ) -> None:
        """Hands over the gradients and variables of one call. `details` are further fields of the `Call`."""
        if self._receive is None:
            raise RuntimeError(
                "`apply_gradients` can only be called from `train_step`, while the trainer runs it."
            )
        if not self.can_submit():
            raise RuntimeError(
                "`apply_gradients` was called inside a `tf.function`, or a condition or loop on a tensor. Call it "
                "from `train_step` itself, the same number of times at every step, so that the step can be undone."
            )
        name = next((key for key, adapter in adapters.items() if adapter.optimizer is optimizer), None)
        if name is None:
            raise ValueError(
                "`apply_gradients` was given an optimizer that is not the trainer's, so its state would not be "
                f"saved. Pass them all, as in `optimizer={{'generator': ..., 'critic': ...}}`. Received: {optimizer!r}"
            )
        pairs = list(pairs)
        offered = [variable for _, variable in pairs]
        gradients = [gradient for gradient, _ in pairs if gradient is not None]
        variables = [variable for gradient, variable in pairs if gradient is not None]
        if not gradients:
            raise ValueError(
                "No variable has a gradient: the model is frozen, or the loss does not depend on it."
            )
        if self.dense_gradients:
            gradients = list(map(tf.convert_to_tensor, gradients))
        if adapters[name].expects_scaled_gradients:
            unscaled = adapters[name].loss_scale.unscale_gradients(gradients)
            rows = zip(variables, gradients, unscaled, strict=True)
            gradients = [given if takes_gradient_as_value(v) else own for v, given, own in rows]
        call = Call(name, adapters[name], variables, offered, **details)
        self._receive(call, gradients, tf.reduce_mean(tf.cast(loss, tf.float32)))


class PerThreadScope(ReplicaScope, threading.local):
    """A scope for replicas that each have a thread, and so a share, of their own."""


def reported_scalars(returned: Any) -> dict[str, tf.Tensor]:
    """Returns the scalars that a step adds to the output, from what it has returned."""
    items = returned.items() if isinstance(returned, Mapping) else ()
    return {str(name): tf.reduce_mean(tf.cast(value, tf.float32)) for name, value in items}
