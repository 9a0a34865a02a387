"""Finds the variables of a model that are to be pruned."""

import dataclasses
import fnmatch
import inspect
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import layers_in, learned_weights
from stationkeep._compat.variables import plain
from stationkeep.checkpoints.objects.graph import variables_by_path

Choice = str | Sequence[str] | Callable[[str, Any], Any] | None
_NAMES_SHOWN = 20


@dataclasses.dataclass(frozen=True, eq=False)
class Prunable:
    # The variable's attribute path, which is the same in every process. Automatic names are not.
    path: str
    # The name that Keras gives it, such as "hidden/kernel", or its path if nobody named it.
    name: str
    # The model's own object, which may wrap a plain variable.
    variable: Any
    is_trainable: bool
    # The names of the layers that contain the variable.
    layer_names: Sequence[str]
    channel_axes: tuple[int, ...]

    @property
    def is_kernel(self) -> bool:
        return len(self.variable.shape) > 1 and any(
            text.endswith("kernel") for text in (self.name, self.path)
        )

    def answers_to(self, name: str) -> bool:
        if pathlib.PurePosixPath(self.name).match(name):
            return True
        return self.is_kernel and any(fnmatch.fnmatchcase(layer, name) for layer in self.layer_names)


def checked(choice: Any) -> Choice:
    if choice is None or (callable(choice) and _takes_two(choice)):
        return choice
    names = list(choice) if isinstance(choice, list | tuple | set | frozenset) else [choice]
    if not names or not all(isinstance(name, str) and name.strip("./") for name in names):
        raise TypeError(
            "`variables` must be the name of a layer or a variable, a list of names, or a function of "
            f"`(name, variable)`. Received: {choice!r}"
        )
    return names


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("name", "variable")
    except TypeError:
        return False
    return not hasattr(function, "trainable_variables")  # A layer is callable too.


def chosen(model: Any, choice: Choice) -> list[Prunable]:
    """Returns the variables that a `checked` choice picks, in the model's order. Raises ValueError for none."""
    known = weights_of(model)
    trainable = [item for item in known if item.is_trainable]
    if choice is None:
        return _some(
            [item for item in trainable if item.is_kernel], "The model has no trainable kernel", known
        )
    if callable(choice):
        picked = [item for item in trainable if choice(item.name, item.variable)]
        return _some(picked, "The function given as `variables` accepts no variable", known)
    named: set[Prunable] = set()
    for name in choice:
        found = [item for item in known if item.answers_to(name)]
        # A frozen layer is pruned only if the name can mean nothing else.
        found = [item for item in found if item.is_trainable] or found
        named.update(_some(found, f"No variable, and no layer with a kernel, is named {name!r}", known))
    return [item for item in known if item in named]


def _some(found: list[Prunable], problem: str, known: list[Prunable]) -> list[Prunable]:
    if found:
        return found
    if not known:
        raise ValueError("There is nothing to prune: the model has no weights. Build it first.")
    names = [item.name + ("" if item.is_trainable else " (frozen)") for item in known]
    more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    raise ValueError(f"{problem}. `variables` can choose from: {', '.join(names[:_NAMES_SHOWN])}{more}.")


def weights_of(model: Any) -> list[Prunable]:
    """Returns every floating-point variable that is meant for an optimizer, frozen or not."""
    parts = tf.nest.flatten(model)
    trainable = {id(plain(variable)) for part in parts for variable in part.trainable_variables}
    owners: dict[int, Any] = {}
    layer_names: dict[int, list[str]] = {}
    for layer in layers_in(parts):
        owners |= {id(plain(weight)): layer for weight in learned_weights(layer)}
        for weight in layer.weights:
            layer_names.setdefault(id(plain(weight)), []).append(layer.name)
    found: dict[int, Prunable] = {}
    for path, variable in variables_by_path(tf.train.Checkpoint(model=model)).items():
        weight = plain(variable)
        key = id(weight)
        if (key in trainable or key in owners) and weight.dtype.is_floating and weight.shape.num_elements():
            name = getattr(variable, "path", variable.name).partition(":")[0]
            path = path.removeprefix("model/")
            if re.search(r"(^|/)[Vv]ariable(_\d+)?$", name):
                name = path
            axes = _channel_axes(owners.get(key), name)
            item = Prunable(path, name, variable, key in trainable, layer_names.get(key, ()), axes)
            found.setdefault(key, item)
    return list(found.values())


def _channel_axes(layer: Any, name: str) -> tuple[int, ...]:
    """Returns the axes of a kernel that index its output channels."""
    classes = [cls.__name__ for cls in type(layer).__mro__]
    if name.endswith("depthwise_kernel") or any(cls.startswith("DepthwiseConv") for cls in classes):
        return (-2, -1)
    return (-2,) if any(fnmatch.fnmatchcase(cls, "Conv?DTranspose") for cls in classes) else (-1,)
