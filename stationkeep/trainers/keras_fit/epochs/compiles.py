"""Supports callbacks that compile the model again. Each such compile begins a phase with its own engine."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import is_built_in, keras_of, layers_in, replaced
from stationkeep.actions.callback_memory import CallbackMemory
from stationkeep.data import randomness
from stationkeep.reporting import values
from stationkeep.reporting.events import with_floats

_HOOKS = (
    "on_train_begin",
    "on_epoch_begin",
    "on_epoch_end",
    "on_test_begin",
    "on_test_end",
    "on_train_batch_begin",
    "on_train_batch_end",
    "on_test_batch_begin",
    "on_test_batch_end",
)


class Compiles:
    """Records the hook calls that compiled the model. A resume repeats them to get the same optimizer and loss.

    Attributes:
        made: The recorded calls, as JSON.
        are_pending: Whether a hook has compiled the model since the engine was made.
    """

    def __init__(self, model: Any, callbacks: dict[str, Any], memories: dict[str, CallbackMemory]) -> None:
        self._model, self._callbacks, self._memories = model, callbacks, memories
        self._needs_scope = keras_of(model, "Layer") == "tf_keras"
        self.made: list[dict[str, Any]] = []
        self.are_pending = self._has_compiled = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        model = self._model
        own_compile, own_make = model.compile, model.make_train_function

        def compile(*args: Any, **kwargs: Any) -> Any:
            self._has_compiled = True
            return own_compile(*args, **kwargs)

        def make_train_function(force: bool = False) -> Any:
            self._has_compiled |= force
            return own_make(force=force)

        users = {
            n: c for n, c in self._callbacks.items() if not is_built_in(c) or keras_of(c, "LambdaCallback")
        }
        with contextlib.ExitStack() as stack:
            if users:
                stack.enter_context(replaced(model, compile=compile, make_train_function=make_train_function))
            for name, callback in users.items():
                own = {hook: getattr(callback, hook) for hook in _HOOKS}
                noting = {hook: functools.partial(self._call, name, hook, own[hook]) for hook in _HOOKS}
                stack.enter_context(replaced(callback, **noting))
            yield

    def _call(self, name: str, hook: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        before = dict(vars(self._callbacks[name]))
        self._has_compiled = False
        if "batch" not in hook:  # Copying a growing list at every batch would get slower and slower.
            before |= {
                key: copy.copy(each) for key, each in before.items() if type(each) in (list, dict, set)
            }
        # tf_keras calls hooks in the strategy's scope, where a new optimizer has to be made.
        strategy = self._model.distribute_strategy if self._needs_scope else tf.distribute.get_strategy()
        with contextlib.nullcontext() if strategy is tf.distribute.get_strategy() else strategy.scope():
            call(*args, **kwargs)
        if self._has_compiled:
            given = {"args": values.plain(list(args)), "kwargs": values.plain(kwargs)}
            state = self._memories[name].changed_json(before)
            self.made.append({"callback": name, "hook": hook, "state": state, **given})
            self.are_pending = True

    @contextlib.contextmanager
    def ignored(self) -> Iterator[None]:
        """Keeps a hook that is called a second time from compiling, or from changing which layers train.

        The `trainable` flags are restored only if an earlier compile has been recorded.
        """
        flags = [(layer, layer.trainable) for layer in layers_in([self._model])] if self.made else []
        keep = {
            "compile": lambda *_, **__: None,
            "make_train_function": lambda force=False: self._model.train_function,
        }
        try:
            with replaced(self._model, **keep):
                yield
        finally:
            for layer, was_trainable in flags:  # Outer layers come first, since their flag propagates inward.
                if layer.trainable != was_trainable:
                    layer.trainable = was_trainable

    def repeat(self, calls: list[dict[str, Any]]) -> None:
        """Repeats the hook calls that a checkpoint recorded, each with the callback's attributes as they were."""
        with randomness.undisturbed():
            for name in dict.fromkeys(call["callback"] for call in calls):
                if name in self._callbacks:
                    with self.ignored():
                        self._callbacks[name].on_train_begin({})
            for call in calls:
                count = len(self.made)
                if callback := self._callbacks.get(call["callback"]):
                    self._memories[call["callback"]].recall(copy.deepcopy(call["state"]))
                    getattr(callback, call["hook"])(*with_floats(call["args"]), **with_floats(call["kwargs"]))
                if len(self.made) == count:
                    raise ValueError(
                        f"In this run, `{call['callback'].partition('/')[0]}.{call['hook']}` compiled the model "
                        "again. A resume has to repeat that, and it does not when it is called with the same arguments "
                        "and attributes. Let it decide by those alone, or go on from `stationkeep.load_weights` in "
                        "another directory."
                    )
        self.made = list(calls)
