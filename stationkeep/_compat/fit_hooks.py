"""Takes the place of Keras's `fit` beneath a model's override of it, and beneath hooks such as MLflow's.

A hook holds on to the function that it has replaced, so no attribute of a class or a model comes between the two.
That function only wraps the real one, to filter tracebacks, and its closure is where a call can be diverted.
"""

import collections
import contextlib
import functools
import gc
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from stationkeep._compat.keras_fit import is_keras3
from stationkeep._compat.layers import replaced
from stationkeep._compat.patches import wrapped_on

Fit = Callable[..., Any]
_LOCK = threading.Lock()
# For each of Keras's own `fit` functions: what takes its place, by the id of the model.
_DIVERTED: dict[Fit, dict[int, Fit]] = collections.defaultdict(dict)


def through_fit(
    model: Any, keras: Any, arguments: dict[str, Any], before_hooks: Fit, replacement: Fit
) -> Any:
    """Calls `model.fit` with `replacement` in place of Keras's own, and returns the result.

    The model's override runs first. `before_hooks` is told the arguments that it gives to `super().fit`, and the hooks
    on Keras's class follow.
    """
    base = next(cls for cls in keras.Model.__mro__ if "fit" in vars(cls))

    def through_hooks(*args: Any, **kwargs: Any) -> Any:
        before_hooks(*args, **kwargs)
        if _is_keras_fit(base.fit, keras):
            return replacement(*args, **kwargs)
        if not args and "x" in kwargs:  # That is how scripts pass it, and where MLflow looks for an example.
            args = (kwargs.pop("x"),)
        with _Patches(model, keras, replacement):
            return base.fit(model, *args, **kwargs)

    if type(model).fit is base.fit and "fit" not in vars(model):
        return through_hooks(**arguments)
    with _Patches(model, keras, replacement, (base, through_hooks)):
        return model.fit(**arguments)


class _Patches(contextlib.ExitStack):
    """Diverts one model's calls of Keras's `fit`, and optionally of `super().fit` where that is a given class's."""

    def __init__(
        self, model: Any, keras: Any, replacement: Fit, for_super: tuple[type, Fit] | None = None
    ) -> None:
        super().__init__()
        self._model, self._keras, self._replacement, self._for_super = model, keras, replacement, for_super

    def __enter__(self) -> "_Patches":
        model, keras = self._model, self._keras
        if (own := _keras_fit(keras)) is not None:
            self.enter_context(_diverted(own, model, functools.partial(self._lifted_for, self._replacement)))
        self.enter_context(_refusing_keras_fit(model, keras))
        if self._for_super:
            base, function = self._for_super

            def in_super(_: Any, __: Any, /, *args: Any, **kwargs: Any) -> Any:
                return self._lifted_for(function, *args, **kwargs)

            self.enter_context(wrapped_on(model, "fit", in_super, base))
        return self

    def _lifted_for(self, function: Fit, /, *args: Any, **kwargs: Any) -> Any:
        self.close()  # A callback may save the model, with the name of its class.
        try:
            return function(*args, **kwargs)
        finally:  # The caller may try again.
            self.__enter__()


def _is_keras_fit(item: Any, keras: Any) -> bool:
    if type(item) is not types.FunctionType:
        return False
    is_filter = item.__globals__.get("__name__") == f"{keras.__name__}.src.utils.traceback_utils"
    return is_filter and item.__name__ == "fit"


@functools.cache
def _keras_fit(keras: Any) -> Any:
    """Returns Keras's own `fit`. If a hook has taken its place, it is among the objects that the hook refers to."""
    level = [vars(cls)["fit"] for cls in keras.Model.__mro__ if "fit" in vars(cls)]
    seen: dict[int, Any] = {}
    while level:
        for item in level:
            if _is_keras_fit(item, keras):
                return item
        seen |= {id(item): item for item in level}
        level = list({id(item): item for item in gc.get_referents(*level) if id(item) not in seen}.values())
    return None


@contextlib.contextmanager
def _diverted(keras_fit: Any, model: Any, replacement: Fit) -> Iterator[None]:
    """Leads one model's calls to `replacement`. Uses for different models may overlap."""
    cell = keras_fit.__closure__[keras_fit.__code__.co_freevars.index("fn")]
    real, replacements = keras_fit.__wrapped__, _DIVERTED[keras_fit]

    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        return replacements.get(id(self), functools.partial(real, self))(*args, **kwargs)

    with _LOCK:
        replacements[id(model)] = replacement
        cell.cell_contents = fit
    try:
        yield
    finally:
        with _LOCK:
            del replacements[id(model)]
            if not replacements:
                cell.cell_contents = real


def _refusing_keras_fit(model: Any, keras: Any) -> contextlib.AbstractContextManager[None]:
    """Stops a call that has unwrapped Keras's `fit`, and so could not be diverted, before it trains."""
    # Keras's `fit` begins by calling this method.
    name = "_assert_compile_called" if is_keras3(keras) else "_check_call_args"
    own_check = getattr(model, name)

    def check(method: str | None = None) -> None:
        if method == "fit":
            raise TypeError(
                f"`{type(model).__name__}.fit`, or a hook on it, calls the function inside Keras's `fit`, where "
                "nothing would be guarded or saved. Have it call `super().fit(...)`, or the `fit` that it has replaced."
            )
        own_check(method)

    return replaced(model, **{name: check})
