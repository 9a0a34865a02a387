"""Lets a restore work on a model's layers without reaching its optimizer, and without leaving anything queued.

A restore follows an object's private lists of children, and queues there whatever has no object yet.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf


@contextlib.contextmanager
def attributes_kept(layer: Any, is_hidden: Callable[[Any], bool]) -> Iterator[None]:
    """Puts all of a layer's attributes back after the block. Inside it, those that `is_hidden` picks are None."""
    layer._maybe_initialize_trackable()
    own, before = vars(layer), dict(vars(layer))
    children = [child for child in layer._unconditional_checkpoint_dependencies if not is_hidden(child.ref)]
    own.update({name: None for name, value in before.items() if is_hidden(value) and "self_" not in name})
    own["_self_unconditional_checkpoint_dependencies"] = children
    own["_self_unconditional_dependency_names"] = {child.name: child.ref for child in children}
    try:
        yield
    finally:
        own.clear()
        own.update(before)


@contextlib.contextmanager
def nothing_left_queued(objects: Iterable[Any]) -> Iterator[None]:
    """Drops the values that a restore inside the block leaves waiting for children that are yet to be made."""
    queues = [item._deferred_dependencies for item in objects if _is_initialized(item)]
    before = [{name: list(waiting) for name, waiting in queue.items()} for queue in queues]
    try:
        yield
    finally:
        for queue, content in zip(queues, before, strict=True):
            queue.clear()
            queue.update(content)


def _is_initialized(item: Any) -> bool:
    return isinstance(item, tf.__internal__.tracking.Trackable) and hasattr(item, "_deferred_dependencies")
