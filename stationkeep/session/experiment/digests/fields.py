"""Finds which attributes or config entries of an object are its settings."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from stationkeep._compat.layers import keras_of
from stationkeep.optimization.adapters import is_optimizer
from stationkeep.session.experiment.digests.code import UNKNOWN, entry_points, is_users, unwrapped


def fields_of(value: Any, *, has_own_code: bool, in_data: bool) -> dict[str, Callable[[], Any]]:
    """Returns a getter for each setting of an object, besides the settings that its own code reads.

    Args:
        has_own_code: Whether a run calls methods of the object that the user wrote.
        in_data: Whether the object makes batches.
    """
    if is_optimizer(value) or keras_of(value, "Functional") or keras_of(value, "Sequential"):
        return {}
    if keras_of(value, "Lambda"):  # Its config holds the path of its file.
        function = getattr(value, "function", None) or value._function
        return {"function": lambda: function, "arguments": lambda: value.arguments}
    if (config := _config_of(value)) is not None:
        return {key: functools.partial(config.get, key) for key in config}
    held = getattr(value, "__dict__", {})
    # Attributes that a library's class keeps beyond its arguments are mostly its state.
    names = [name for name in _library_arguments(type(value)) if name in held]
    is_holder = dataclasses.is_dataclass(value) or type(value).__name__.endswith("Namespace")
    is_library_data = in_data and any(not is_users(f) for _, f in entry_points(value))
    if not has_own_code and (is_holder or is_library_data or is_users(type(value).__init__)):
        names = [name for name in held if not name.startswith("_stationkeep")]
    return {name: functools.partial(held.get, name, UNKNOWN) for name in names}


def _config_of(value: Any) -> Mapping[str, Any] | None:
    with contextlib.suppress(Exception), warnings.catch_warnings():  # `get_config` often fails.
        warnings.simplefilter("ignore")
        return dict(value.get_config())
    return None


def _library_arguments(cls: Any) -> list[str]:
    """Returns the arguments of the constructors that a class inherits from libraries."""
    constructors = (unwrapped(vars(base).get("__init__")) for base in cls.__mro__)
    known = (each for each in constructors if inspect.isfunction(each) and not is_users(each))
    return [name for constructor in known for name in inspect.signature(constructor).parameters]
