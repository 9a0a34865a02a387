"""The settings of a model, an optimizer, a loss or an action, without what differs between two equal runs."""

import collections
import contextlib
import functools
import hashlib
import inspect
import json
import numbers
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import keras_of, layers_in
from stationkeep._compat.variables import is_variable
from stationkeep.checkpoints.settings import Settings
from stationkeep.engine.setup import Setup
from stationkeep.engine.step import Step
from stationkeep.optimization.adapters import Adapter

# Names, bookkeeping, what a restore overwrites anyway, paths, and what must not reach a log.
_IGNORED = re.compile(
    r"name|module|registered_name|build_config|shared_object_id|is_legacy_optimizer|layers|.*initializer"
    r"|vocabulary|idf_weights|mean|variance|bin_boundaries|(.*_)?(dir|directory|path|file|filename|filepath)"
    r"|(.*_)?(key|token|secret|password|credentials)"
)
# An argument of these types is mostly there to be filled as the run goes on.
_COLLECTORS = (list, dict, set)
_LONGEST_LIST, _MOST_VALUES, _DEEPEST = 16, 256, 8


def described(name: str, value: Any, depth: int = 0) -> Settings:
    """A setting for `value` itself, and one under it for each of its own. No object of a user's can fail a run."""
    try:
        return _described(name, value, depth)
    except Exception:
        return {name: type(value).__name__}


def _described(name: str, value: Any, depth: int) -> Settings:
    if isinstance(value, Mapping) and "class_name" in value and "config" in value:
        label, fields = str(value["class_name"]), value["config"]
        if label == "function":
            return {name: str(fields)}
    elif isinstance(value, Mapping) and len(value) <= _MOST_VALUES:
        label, fields = None, value
    elif isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST and not all(map(_is_plain, value)):
        label, fields = None, dict(enumerate(value))
    elif (text := _as_text(value)) is not None:
        return {name: text} if text else {}
    else:
        label, fields = type(value).__name__, _fields_of(value)
    found = {name: label} if label else {}
    for key, item in fields.items() if isinstance(fields, Mapping) and depth < _DEEPEST else ():
        if not _IGNORED.fullmatch(str(key)):
            found |= described(f"{name}/{key}", item, depth + 1)
    return found


def _is_plain(value: Any) -> bool:
    return value is None or (isinstance(value, str | numbers.Number | np.bool_) and bool(_as_text(value)))


def _as_text(value: Any) -> str | None:
    """Empty for what is no setting, and None for an object that has settings of its own."""
    if isinstance(value, os.PathLike) or is_variable(value):
        return ""
    if isinstance(value, str):
        return "" if re.match(r"[/~]|\.\.?/|\w+://|[A-Z]:\\", value) else json.dumps(value)
    if isinstance(value, bool | np.bool_) or value is None:
        return str(value)
    if isinstance(value, numbers.Real):  # A variable has rounded it to float32, in some versions.
        return str(int(value)) if isinstance(value, numbers.Integral) else f"{float(value):.6g}"
    if isinstance(value, tf.TensorShape | tf.DType):
        return str(value)
    if isinstance(value, list | tuple | np.ndarray | tf.Tensor):
        items = np.ravel(value) if isinstance(value, np.ndarray | tf.Tensor) else value
        text = f"[{', '.join(_as_text(item) or type(item).__name__ for item in items[:_MOST_VALUES])}]"
        return text if len(items) <= _LONGEST_LIST else f"{len(items)} values #{_digest(text)}"
    function = getattr(value, "python_function", getattr(value, "__func__", value))
    return _function(inspect.unwrap(function)) if inspect.isfunction(function) else None


def _function(function: Any) -> str:
    """Its name; and for a user's own, a digest of its code, which neither a comment nor a move changes."""

    def parts(code: Any) -> Iterable[Any]:
        yield code.co_code, code.co_names
        for constant in code.co_consts:
            if inspect.iscode(constant):
                yield from parts(constant)
            elif not isinstance(constant, str | frozenset):  # Docstrings, and what has no fixed order.
                yield constant

    if function.__module__.partition(".")[0] in ("keras", "tf_keras", "tensorflow", "stationkeep"):
        return function.__name__
    return f"{function.__name__} #{_digest(repr(list(parts(function.__code__))))}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _fields_of(value: Any) -> Any:
    """Its `get_config`, or else those of its constructor's arguments that it keeps under their own names."""
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    if keras_of(value, "Lambda"):  # Its config holds the path of its file.
        return {"function": getattr(value, "function", None) or value._function, "arguments": value.arguments}
    with (
        contextlib.suppress(Exception),
        warnings.catch_warnings(),
    ):  # Many a user's class has none that works.
        warnings.simplefilter("ignore")
        return value.get_config()
    with contextlib.suppress(TypeError, ValueError):
        own = {
            name: vars(value)[name]
            for name in inspect.signature(type(value)).parameters
            if name in vars(value)
        }
        return {
            name: item
            for name, item in own.items()
            if not (keras_of(item, "Layer") or type(item) in _COLLECTORS)
        }
    return {}


def of_model(model: Any) -> Settings:
    """A layer goes by its class and its number among those of that class, since generated names shift."""
    found: Settings = {}
    counts = collections.Counter[str]()
    for layer in layers_in(tf.nest.flatten(model)):
        counts[kind := type(layer).__name__] += 1
        name = f"model/{kind} {counts[kind]}"
        is_graph = keras_of(layer, "Functional") or keras_of(layer, "Sequential")
        found |= {name: kind} if is_graph else described(name, layer)
        found[f"{name}/trainable"] = str(layer.trainable)
    return found


def of_optimizer(name: str, adapter: Adapter) -> Settings:
    """Without a constant learning rate, which training may have moved from the code's."""
    found: Settings = {}
    for suffix, value in adapter.layers().items():
        fields = _fields_of(value)
        own = {key: item for key, item in fields.items() if "optimizer" not in key and key != "learning_rate"}
        found |= described(f"{name}{suffix}", {"class_name": type(value).__name__, "config": own})
    for label, part in rate_names(name, adapter).items():
        if part.learning_rate_variable is None:
            found |= described(label, part.rate_source)
            found[label] = f"the schedule {found[label]}"
    return found


def rate_names(name: str, adapter: Adapter) -> dict[str, Adapter]:
    parts = adapter.parts()
    return {f"{name}{f'/{index}' * (len(parts) > 1)}/learning_rate": part for index, part in enumerate(parts)}


def of_run(setup: Setup, step: Step) -> Settings:
    found = of_model(setup.model)
    for name, adapter in setup.adapters.items():
        found |= of_optimizer(f"optimizer {name}".strip(), adapter)
    own = {**step.settings(), "batch": setup.train_feed and setup.train_feed.batch_shapes()}
    for name, value in (own | {"accumulation_steps": setup.accumulation_steps}).items():
        found |= described(name, value)
    return found


def of_rates(setup: Setup, setting_of: Callable[[tf.Variable], Any]) -> Settings:
    """The learning rates that are variables, which a checkpoint may have overridden."""
    found: Settings = {}
    for name, adapter in setup.adapters.items():
        for label, part in rate_names(f"optimizer {name}".strip(), adapter).items():
            if (variable := part.learning_rate_variable) is not None:
                found |= described(label, setting_of(variable))
    return found
