"""Takes a layer's optimizer off it for a while. Checkpoints and SavedModels follow its private lists of children."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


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
