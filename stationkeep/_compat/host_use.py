"""Notices that an eager operation or a call of a `tf.function` is about to use certain variables.

TensorFlow has no public hook for either, so this wraps `_call_flat`, through which concrete functions run.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from stationkeep._compat.patches import wrapped_for_all
from stationkeep._compat.variable_use import written_handles
from stationkeep._compat.variables import NoticedVariable

_WRITTEN: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Notice:
    """Asks for `call` to run before any use of `used` and any change of `changed`.

    An eager read counts as a change.
    """

    call: Callable[[], None]
    used: Sequence[tf.Variable]
    changed: Sequence[tf.Variable]


@contextlib.contextmanager
def noticing(notices: Sequence[Notice]) -> Iterator[None]:
    """Puts the notices in force. Their variables must be undistributed, or the copies of distributed ones."""
    on_use = {id(variable.handle): notice.call for notice in notices for variable in notice.used}
    on_change = {id(variable.handle): notice.call for notice in notices for variable in notice.changed}

    def call_flat(original: Any, function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        if tf.executing_eagerly():
            captured = set(map(id, captured_inputs))
            calls = [on_use[key] for key in captured & on_use.keys()]
            if keys := captured & on_change.keys():
                if function not in _WRITTEN:
                    _WRITTEN[function] = set(map(id, written_handles(function)))
                calls += [on_change[key] for key in keys & _WRITTEN[function]]
            for call in dict.fromkeys(calls):
                call()
        return original(function, tensor_inputs, captured_inputs)

    with contextlib.ExitStack() as stack:
        if notices:
            stack.enter_context(wrapped_for_all(ConcreteFunction, "_call_flat", call_flat))
        for notice in notices:
            for variable in (*notice.used, *notice.changed):
                stack.enter_context(NoticedVariable.made_of(variable, notice.call))
        yield
