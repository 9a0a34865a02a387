"""Describes Python values: settings, functions with what they read, and the objects that hold either."""

import copy
import enum
import functools
import gc
import inspect
import json
import numbers
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import keras_of
from stationkeep._compat.variables import is_variable
from stationkeep.checkpoints.description import CONSTANTS_IN, Setting, Settings, renamed
from stationkeep.optimization.adapters import is_optimizer
from stationkeep.session.experiment.digests import arrays, files, noise
from stationkeep.session.experiment.digests.code import (
    UNKNOWN,
    Call,
    Chain,
    Code,
    digest,
    entry_points,
    is_users,
    library_of,
    looks_like_a_path,
    read_code,
    unwrapped,
)
from stationkeep.session.experiment.digests.fields import fields_of
from stationkeep.storage.errors import Unreachable

_LONGEST_LIST, _LONGEST_TEXT, _MOST_MEMBERS, _MOST_SETTINGS, _DEEPEST = 16, 80, 256, 2000, 12
_SHUFFLES = re.compile(r"shuffle|permutation|sample|choice")
# The original values of the settings that a run has changed, by the id of the live object that holds them.
_BEFORE_ANY_RUN: dict[int, dict[str, Settings]] = {}


def number_text(value: Any) -> str:
    """Returns the shortest text that gives the number back, in float32 if that type holds the number exactly."""
    if isinstance(value, numbers.Integral):
        return str(int(value))
    with np.errstate(over="ignore"):
        is_single = float(np.float32(value)) == float(value)
    return repr(float(str(np.float32(value))) if is_single else float(value))


class Values:
    """Describes one object as settings. Values that a run changes count as they were before any run.

    Args:
        in_data: Whether the object makes batches. If so, the files that it names count, and its strings are not shown.
        has_run: Whether the object's methods have already run, so that what they assign is not a setting.
        of_dataset: Describes a `tf.data.Dataset` that the object holds.
    """

    def __init__(
        self,
        name: str,
        root: Any,
        *,
        in_data: bool = False,
        has_run: bool = False,
        of_dataset: Callable[[str, Any], Settings] = lambda *_: {},
    ) -> None:
        self._name, self._root, self._in_data, self._has_run = name, root, in_data, has_run
        self._of_dataset = of_dataset
        self._state = _BEFORE_ANY_RUN.get(id(root), {})
        self._seen: dict[Any, Any] = {}
        self._codes: list[Code] = []
        # By its id, the name of each object whose methods have been described.
        self._names: dict[int, str] = {}
        # By name: a function that reads a value again, a copy of that value, and its settings.
        self._watched: dict[str, tuple[Callable[[], Any], Any, Settings]] = {}
        self._overwritten: set[str] = set()
        self._count = 0
        # The layers and models that the object refers to, which are described elsewhere.
        self.layers: list[Any] = []
        # A generator has no attributes to watch: all of it is state once it has started.
        is_used_up = (
            isinstance(root, Iterator) and not keras_of(root, "Sequence") and not hasattr(root, "__len__")
        )
        self.settings = self._watching(name, lambda: root, 0) if is_used_up else self._of(name, root, 0)
        self._drop_what_is_overwritten()
        self.settings |= self._of_aligned_arrays()
        if is_used_up:
            self._remember(name, self.settings)

    def note_state(self) -> None:
        """Records which values a run has changed, with their original settings. Call it after the run."""
        for name, (read, before, settings) in self._watched.items():
            if not _is_unchanged(read(), before):
                self._remember(name, settings)

    def _remember(self, name: str, settings: Settings) -> None:
        if id(self._root) not in _BEFORE_ANY_RUN:
            try:
                weakref.finalize(self._root, _BEFORE_ANY_RUN.pop, id(self._root))
            except TypeError:  # Without a weak reference, the id could pass to another object unnoticed.
                return
        known = _BEFORE_ANY_RUN.setdefault(id(self._root), {})
        known.setdefault(name.removeprefix(self._name), renamed(settings, self._name, ""))

    def _watching(self, name: str, read: Callable[[], Any], depth: int) -> Settings:
        if (first := self._state.get(name.removeprefix(self._name))) is not None:
            return renamed(first, "", self._name)
        found: Settings = {}
        value = read()
        self._watched[name] = read, _shallow_copy(value), found
        found |= self._of(name, value, depth)
        return dict(found)

    def _of(self, name: str, value: Any, depth: int) -> Settings:
        self._count += 1
        if depth > _DEEPEST or self._count > _MOST_SETTINGS:
            return {}
        try:
            return self._by_kind(name, value, depth + 1)
        except Unreachable:
            raise
        except Exception:  # A user's object that cannot be inspected must not fail the run.
            return {}

    def _by_kind(self, name: str, value: Any, depth: int) -> Settings:
        if value is UNKNOWN or is_variable(value) or inspect.ismodule(value):
            return {}
        if _is_plain(value) or isinstance(value, os.PathLike):
            return self._of_plain(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
        if isinstance(value, tf.data.Dataset):
            return self._of_dataset(name, value)
        if hasattr(type(value), "iloc"):  # A pandas `DataFrame` or `Series`.
            columns = value.items() if value.ndim == 2 else [(None, value)]
            return self._of_columns({_joined(name, key): np.asarray(column) for key, column in columns})
        if isinstance(value, np.ndarray) and not value.ndim:
            return self._of(name, value[()], depth)
        if arrays.is_array(value) or tf.is_tensor(value):
            return self._of_array(name, value)
        if isinstance(value, Mapping):
            return self._of_mapping(name, value, depth)
        if isinstance(value, list | tuple | set | frozenset | range):
            return self._of_list(name, value, depth)
        if inspect.isclass(value):
            return {name: Setting(value.__name__)}
        if isinstance(value, functools.partial):
            parts = {"function": value.func, "arguments": dict(enumerate(value.args)), **value.keywords}
            return self._of_members(name, parts, depth)
        if inspect.isgenerator(value):
            return self._of_calls(name, {name: Call.of_generator(value)}, depth)
        if inspect.isroutine(function := unwrapped(value)):
            return self._of_function(name, function, depth)
        # Built-in iterators, such as `zip`, `iter` or `cycle`, show their input only to the garbage collector.
        if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
            held = [each for each in gc.get_referents(value) if not inspect.isclass(each)]
            return self._of_members(name, dict(enumerate(held[:1])), depth)
        return self._of_object(name, value, depth)

    def _of_plain(self, name: str, value: Any) -> Settings:
        if isinstance(value, str) and self._in_data:
            found = files.of_path(name, value, reads_urls=False)
            if found is None and not noise.is_noise(name, value):
                return {name: Setting("a string", (digest(value),))}
            return found or {}
        is_path = isinstance(value, str) and looks_like_a_path(value)
        return {} if is_path or noise.is_noise(name, value) else {name: Setting(_text(value))}

    def _of_array(self, name: str, value: Any) -> Settings:
        if not arrays.is_array(value):
            return {}
        if not len(value.shape) or (not self._in_data and np.size(value) <= _LONGEST_LIST):
            return self._of(name, np.asarray(value).tolist(), _DEEPEST)
        return self._of_columns({name: value})

    def _of_columns(self, columns: dict[str, Any]) -> Settings:
        reads_files = False if self._in_data else None
        return arrays.of_columns(columns, any_order=self._in_data, reads_files=reads_files)

    def _of_mapping(self, name: str, value: Mapping[Any, Any], depth: int) -> Settings:
        if "class_name" in value and "config" in value:  # Something that Keras has serialized.
            if value["class_name"] == "function":
                return {name: Setting(str(value["config"]))}
            members = value["config"] if isinstance(value["config"], Mapping) else {}
            return {name: Setting(str(value["class_name"])), **self._of_members(name, members, depth)}
        are_names = all(isinstance(key, str) and not looks_like_a_path(key) for key in value)
        is_table = all(map(_is_plain, value.values())) and not are_names
        if not is_table and len(value) <= _MOST_MEMBERS:
            return self._of_members(name, value, depth)
        items = sorted(value.items(), key=lambda item: str(item[0]))
        if not self._in_data and len(items) <= _LONGEST_LIST:
            listed = ", ".join(f"{_text(key)}: {_text(item)}" for key, item in items)
            return {name: Setting("{" + listed + "}")}
        return self._of_list(name, items, depth)

    def _of_list(self, name: str, value: Any, depth: int) -> Settings:
        if isinstance(value, range):
            return {name: Setting(repr(value))}
        if hasattr(value, "_asdict"):
            return self._of_members(name, value._asdict(), depth)
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        are_plain = all(_is_plain(item) or isinstance(item, os.PathLike) for item in items)
        if not items or (are_plain and len(items) <= _LONGEST_LIST and not self._in_data):
            has_path = any(
                isinstance(i, os.PathLike) or (type(i) is str and looks_like_a_path(i)) for i in items
            )
            return {} if has_path else {name: Setting(f"[{', '.join(map(_text, items))}]")}
        if all(type(item) is dict and item.keys() == items[0].keys() for item in items) and self._in_data:
            return self._of_columns({f"{name}/{k}": _column([item[k] for item in items]) for k in items[0]})
        is_records = all(isinstance(item, list | tuple) and len(item) == len(items[0]) for item in items)
        if is_records and len(items[0]) <= _LONGEST_LIST and (self._in_data or len(items) > _LONGEST_LIST):
            columns = enumerate(zip(*items, strict=True))
            return self._of_columns({f"{name}/{index}": _column(column) for index, column in columns})
        are_batches = isinstance(items, list) and all(map(arrays.is_array, items))
        if are_plain or are_batches or len(items) > _MOST_MEMBERS:
            return self._of_columns({name: _column(items)})
        return self._of_members(name, dict(enumerate(items)), depth)

    def _of_members(self, name: str, members: Mapping[Any, Any], depth: int) -> Settings:
        found: Settings = {}
        for key, item in members.items():
            if not noise.is_ignored_name(key, in_data=self._in_data):
                found |= self._of(f"{name}/{key}", item, depth)
        return found

    def _of_function(self, name: str, value: Any, depth: int) -> Settings:
        owner, function = None, value
        if inspect.ismethod(value):
            owner, function = value.__self__, unwrapped(value.__func__)
        if is_users(function):
            return self._of_calls(name, {name: Call.of(function, owner)}, depth)
        if library_of(getattr(getattr(function, "__code__", None), "co_filename", "")) == "stationkeep":
            return {}
        return {name: Setting(function.__name__), **self._of(f"{name}/self", owner or UNKNOWN, depth)}

    def _of_object(self, name: str, value: Any, depth: int) -> Settings:
        is_layer = keras_of(value, "Layer")
        is_described_elsewhere = is_layer or is_optimizer(value)
        if is_layer:
            self.layers.append(value)
        if id(value) in self._seen or (is_described_elsewhere and value is not self._root):
            return {}
        self._seen[id(value)] = value
        calls: dict[str, Call] = {}
        for method, function in entry_points(value):
            if is_users(function):
                label = f"{name}/{method}"
                if label in calls:  # A subclass has overridden this method.
                    label = f"{label} {len(calls)}"
                calls[label] = Call.of(function, value)
        found = {name: Setting(type(value).__name__), **self._of_calls(name, calls, depth)}
        for key, read in fields_of(value, has_own_code=bool(calls), in_data=self._in_data).items():
            if not (f"{name}/{key}" in found or noise.is_ignored_name(key, in_data=self._in_data)):
                found |= self._watching(f"{name}/{key}", read, depth)
        return found

    def _of_calls(self, name: str, calls: dict[str, Call], depth: int) -> Settings:
        """Describes the code of some functions and the values they read. Attributes are named after their object."""
        found: Settings = {}
        self._codes += [read_code(call.code) for call in calls.values()]
        for label, call in calls.items():
            key = (call.code, *map(id, call.local_values.values()))
            if key in self._seen:
                continue
            self._seen[key] = call
            found |= self._of_code(label, call)
            owner_name = self._names.setdefault(id(call.local_values.get(str(call.self_name))), name)
            assigned = (chain for chain in read_code(call.code).overwrites if chain[0] == call.self_name)
            self._overwritten |= {f"{owner_name}/{'.'.join(chain[1:])}" for chain in assigned if chain[0]}
            for path, is_attribute, read in self._reads_of(call):
                own = f"{owner_name if is_attribute else name}/{path}"
                if own not in self._watched:
                    found |= self._watching(own, read, depth)
        return found

    def _drop_what_is_overwritten(self) -> None:
        """Removes the settings of attributes that a method assigns without reading them first.

        Their initial values are state too: a constructor often calls such a method, for example `on_epoch_end` to
        draw the first sample.
        """
        for name in self._overwritten & self._watched.keys():
            for own in self._watched.pop(name)[2]:
                self.settings.pop(own, None)

    def _of_aligned_arrays(self) -> Settings:
        """Describes arrays of equal length together, so that their rows must stay paired, unless the code shuffles."""
        steps = {step for code in self._codes for chain in code.reads for step in chain}
        if not self._in_data or any(_SHUFFLES.search(step) for step in steps if step):
            return {}
        groups: dict[int, dict[str, Any]] = {}
        for name, (read, _, settings) in self._watched.items():
            if name in settings and isinstance(array := read(), np.ndarray) and array.ndim:
                is_index = (
                    array.ndim == 1 and array.dtype.kind in "iu" and len(np.unique(array)) == len(array)
                )
                group = groups.setdefault(len(array), {})
                if not is_index:
                    group[name] = array
        aligned = (self._of_columns(group) for group in groups.values() if len(group) > 1)
        found = {name: setting for settings in aligned for name, setting in settings.items()}
        for name, setting in found.items():
            self._watched[name][2][name] = setting
        return found

    def _of_code(self, name: str, call: Call) -> Settings:
        code, function = read_code(call.code), f"`{call.code.co_name}`"
        if library_of(call.code.co_filename):
            return {}
        found = {name: Setting(f"the code of {function}", (digest(code.steps),), depends_on=("python",))}
        if code.numbers:
            listed = "; ".join(map(number_text, code.numbers))
            found[f"{name}/{CONSTANTS_IN}{function}"] = Setting(listed, within=name, depends_on=("python",))
        if self._in_data:
            for index, path in enumerate(filter(looks_like_a_path, code.strings), 1):
                found |= files.of_path(f"{name}/path {index}", path, reads_urls=False) or {}
        return found

    def _reads_of(self, call: Call) -> Iterator[tuple[str, bool, Callable[[], Any]]]:
        """Yields the path of each setting that `call` reads, whether the path starts at `self`, and a getter."""
        for whole in read_code(call.code).reads:
            chain, _ = call.resolve(whole)
            is_attribute = chain[0] == call.self_name
            steps = chain[1:] if is_attribute else chain
            # The initial value of an assigned attribute is a setting. That of an assigned global may be long gone.
            has_first_value = is_attribute and whole == chain and not self._has_run
            is_state = not has_first_value and any(code.changes(whole) for code in self._codes)
            is_ignored = any(noise.is_ignored_name(step, in_data=self._in_data) for step in steps)
            if chain[0] and steps and not (is_state or is_ignored):
                yield ".".join(steps), is_attribute, functools.partial(_value_at, call, whole)


def _value_at(call: Call, chain: Chain) -> Any:
    return call.resolve(chain)[1]


def _is_plain(value: Any) -> bool:
    kinds = (str, bytes, numbers.Number, np.bool_, enum.Enum, tf.TensorShape, tf.DType, np.dtype)
    return value is None or isinstance(value, kinds)


def _text(value: Any) -> str:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return number_text(value)
    text = json.dumps(value) if isinstance(value, str) else str(value)
    return text if len(text) <= _LONGEST_TEXT else f"{len(text)} characters #{digest(text)[:8]}"


def _column(items: Any) -> np.ndarray:
    if all(isinstance(item, numbers.Real) for item in items):
        return np.asarray(items)
    return np.fromiter(items, object, len(items))


def _joined(name: str, key: Any) -> str:
    return name if key is None else f"{name}/{key}"


def _shallow_copy(value: Any) -> Any:
    return copy.copy(value) if type(value) in (list, dict, set) or _is_small_array(value) else value


def _is_small_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.nbytes <= 1 << 16


def _is_unchanged(value: Any, before: Any) -> bool:
    if value is before or type(value) is not type(before):
        return value is before
    if _is_small_array(value):
        return value.shape == before.shape and value.tobytes() == before.tobytes()
    if type(value) is dict:
        return _is_unchanged([*value, *value.values()], [*before, *before.values()])
    if type(value) is list:
        return list(map(id, value)) == list(map(id, before))
    return (_is_plain(value) or type(value) is set or inspect.ismethod(value)) and bool(value == before)
