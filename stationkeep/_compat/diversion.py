"""Intercepts the optimizer calls in a training step that the user wrote."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import optimizers as compat
from stationkeep._compat.layers import replaced
from stationkeep._compat.patches import on_this_thread, wrapped_for_all
from stationkeep._compat.variables import plain

# A receiver is given an optimizer, its gradients with their variables, the loss if that was seen, and whether
# the gradients are summed over the replicas already. It returns whether it has handled the call.
Receiver = Callable[[Any, list[tuple[Any, Any]], Any, bool], bool]
_as_written = tf.autograph.experimental.do_not_convert


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_receiving = False
        # Maps each variable's id to the loss that was last differentiated for it, and to that loss's graph.
        self.losses: dict[int, Any] = {}


@contextlib.contextmanager
def checking_updates(optimizer: Any, check: Callable[[], None]) -> Iterator[None]:
    """Calls `check`, which may raise, before each update that the optimizer is asked for in the block."""

    def checked(own: Any, *args: Any, **kwargs: Any) -> Any:
        check()
        return own(*args, **kwargs)

    names = (
        ("apply_gradients", "apply") if compat.family_of(optimizer) is compat.KERAS3 else ("apply_gradients",)
    )
    bound = {name: _as_written(functools.partial(checked, getattr(optimizer, name))) for name in names}
    with replaced(optimizer, **bound, **{compat.DIVERTED: names}):
        yield


class Diversion:
    """Offers each call of these optimizers' `apply_gradients` or `apply` to `receive` first.

    Such a call does not carry the loss, so the loss is noted when a tape is asked for the gradients.
    """

    def __init__(self, optimizers: Iterable[Any], receive: Receiver) -> None:
        self._optimizers = list(optimizers)
        self._receive = receive
        self._thread = _Thread()
        self._patches = contextlib.ExitStack()
        self._replicas = 0  # How many are inside `active`.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Diverts the calls during one replica's step.

        The replicas' threads take turns, so the first to enter installs the patches and the last to leave
        removes them.
        """
        if not self._replicas:
            noting = on_this_thread(self._noting_loss)
            self._patches.enter_context(wrapped_for_all(tf.GradientTape, "gradient", noting))
            for optimizer in self._optimizers:
                self._patches.enter_context(replaced(optimizer, **self._methods_for(optimizer)))
        self._replicas += 1
        try:
            yield
        finally:
            self._replicas -= 1
            self._thread.losses.clear()
            if not self._replicas:
                self._patches.close()

    def _noting_loss(
        self, gradient: Any, tape: tf.GradientTape, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        noted = target, tf.compat.v1.get_default_graph()
        self._thread.losses |= {id(plain(source)): noted for source in tf.nest.flatten(sources)}
        return gradient(tape, target, sources, *args, **kwargs)

    def _methods_for(self, optimizer: Any) -> dict[str, Any]:
        def apply_gradients(own: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            pairs = list(grads_and_vars)
            aggregates = kwargs.get("experimental_aggregate_gradients", True)
            is_summed = kwargs.get("skip_gradients_aggregation") or not aggregates
            return self._offer(optimizer, pairs, bool(is_summed), lambda: own(pairs, *args, **kwargs))

        def apply(own: Any, grads: Any, trainable_variables: Any = None) -> Any:
            variables = trainable_variables
            if variables is None:
                variables = compat.built_variables(optimizer)
            pairs = list(zip(grads, variables, strict=True))
            return self._offer(optimizer, pairs, False, lambda: own(grads, trainable_variables))

        bound = {
            "apply_gradients": _as_written(functools.partial(apply_gradients, optimizer.apply_gradients))
        }
        if compat.family_of(optimizer) is compat.KERAS3:
            bound["apply"] = _as_written(functools.partial(apply, optimizer.apply))
        return {**bound, compat.DIVERTED: tuple(bound)}

    def _offer(self, optimizer: Any, pairs: list[Any], is_summed: bool, original: Callable[[], Any]) -> Any:
        thread = self._thread
        if thread.is_receiving:
            return original()
        seen = (thread.losses.get(id(plain(variable)), (None, None)) for _, variable in pairs)
        loss = next((target for target, graph in seen if graph is tf.compat.v1.get_default_graph()), None)
        thread.is_receiving = True
        try:
            return None if self._receive(optimizer, pairs, loss, is_summed) else original()
        finally:
            thread.is_receiving = False
