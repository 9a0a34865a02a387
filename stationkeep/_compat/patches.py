"""Wraps a method for the length of a block.

A wrapper is put on one object where possible. A whole class is wrapped only for TensorFlow's own objects,
which the user's code creates out of our sight.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

# A wrapper is given the original method, and then that method's arguments, `self` first.
Wrapper = Callable[..., Any]
_as_written = tf.autograph.experimental.do_not_convert
_WRAPPER = "_stationkeep_wrapper"
_LOCK = threading.RLock()
# Maps a class and a member's name to the original member and the wrappers that are in force.
_IN_FORCE: dict[tuple[type, str], tuple[Any, list[Wrapper]]] = {}


@functools.cache
def _class_with_wrapper(cls: type, base: type, method: str) -> type:
    """Returns a subclass of `cls`, of the same name, in which the wrapper comes just ahead of `base`."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        original = getattr(super(ahead, type(self)), method)
        wrapper = vars(self).get(f"{_WRAPPER}{method}")
        return wrapper(original, self, *args, **kwargs) if wrapper else original(self, *args, **kwargs)

    def derived(*bases: type, **members: Any) -> Any:
        members |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        return types.new_class(cls.__name__, bases, exec_body=lambda body: body.update(members))

    ahead = derived(base, **{method: _as_written(call)})
    return ahead if base is cls else derived(cls, ahead)


@contextlib.contextmanager
def wrapped_on(item: Any, method: str, wrapper: Wrapper, base: type | None = None) -> Iterator[None]:
    """Wraps a method of one object, by giving the object a temporary subclass. This works for `__call__` too.

    `base` is the class that defines the method. Overrides run first, and reach the wrapper through `super()`.
    """
    own: Any = type(item)
    object.__setattr__(item, "__class__", _class_with_wrapper(own, base or own, method))
    vars(item)[f"{_WRAPPER}{method}"] = wrapper
    try:
        yield
    finally:
        with contextlib.suppress(KeyError):
            del vars(item)[f"{_WRAPPER}{method}"]
        object.__setattr__(item, "__class__", own)


@contextlib.contextmanager
def wrapped_for_all(cls: type, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Wraps a method or a property for every instance of a class.

    Uses may overlap and end in any order. The last one to end restores the class.
    """
    with _LOCK:
        if (cls, name) not in _IN_FORCE:
            _IN_FORCE[cls, name] = vars(cls)[name], []
            setattr(cls, name, _dispatcher(*_IN_FORCE[cls, name]))
        member, wrappers = _IN_FORCE[cls, name]
        wrappers.append(wrapper)
    try:
        yield
    finally:
        with _LOCK:
            wrappers.remove(wrapper)
            if not wrappers:
                setattr(cls, name, member)
                del _IN_FORCE[cls, name]


def _dispatcher(member: Any, wrappers: list[Wrapper]) -> Any:
    is_property = isinstance(member, property)

    def call(*args: Any, **kwargs: Any) -> Any:
        function = member.fget if is_property else member
        for wrapper in wrappers[:]:
            function = functools.partial(wrapper, function)
        return function(*args, **kwargs)

    return property(call) if is_property else _as_written(call)


def on_this_thread(wrapper: Wrapper) -> Wrapper:
    """Returns a wrapper that acts only on the calling thread and on threads that run under a strategy."""
    thread = threading.current_thread()

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        is_own = threading.current_thread() is thread or tf.distribute.has_strategy()
        return wrapper(original, *args, **kwargs) if is_own else original(*args, **kwargs)

    return call
