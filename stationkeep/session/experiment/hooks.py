"""Describes the callbacks and actions that change what a run learns. Those that only watch are left out."""

import collections
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from stationkeep._compat.layers import keras_of
from stationkeep._compat.variables import is_variable
from stationkeep.checkpoints.description import Setting
from stationkeep.session.experiment.digests.code import (
    Call,
    Chain,
    digest,
    entry_points,
    is_users,
    library_of,
    read_code,
    unwrapped,
)
from stationkeep.session.experiment.part import Part

_STEERING_CALLBACKS = ("EarlyStopping", "ReduceLROnPlateau", "LearningRateScheduler", "SwapEMAWeights")
_ASSIGNMENTS = {"assign", "assign_add", "assign_sub"}
_STEERING_CALLS = _ASSIGNMENTS | {"set_value", "batch_set_value", "set_weights", "load_weights", "compile"}
_STEERING_CALLS |= {"train_on_batch", "apply_gradients", "request_stop", "skip_if", "reset_states"}
_STEERING_ATTRIBUTES = {"stop_training", "learning_rate", "lr", "trainable", "gradients"}
_KNOWN_LIBRARIES = ("keras", "tf_keras", "tensorflow", "stationkeep")
_STEERED = {"model", "optimizer", "layer"}
_MOST_FUNCTIONS = 200
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')


class Hooks:
    """Describes each callback or action once, since it may change its own attributes as it runs.

    Args:
        kind: Either "callbacks" or "actions".
        is_used: Tells whether the run computes with a variable.

    Attributes:
        are_required: Whether a run counts as another experiment if it lacks the hooks that are added from now on.
    """

    def __init__(self, kind: str, model: Any, is_used: Callable[[Any], bool]) -> None:
        self._kind, self._model, self._is_used = kind, model, is_used
        self.are_required = True
        self._known: dict[int, Any] = {}
        self._counts = collections.Counter[str]()

    def add(self, hooks: Iterable[tuple[Any, Any]]) -> Part:
        """Describes the hooks that were not added before. Each item is a hook and its trigger, which may be None."""
        part = Part()
        for hook, when in hooks:
            if id(hook) not in self._known and changes_training(hook, self._model, self._is_used):
                part |= self._of_hook(hook, when)
            self._known[id(hook)] = hook
        return part

    def _of_hook(self, hook: Any, when: Any) -> Part:
        label = getattr(hook, "__name__", type(hook).__name__)
        self._counts[label] += 1
        suffix = f"_{self._counts[label]}" if self._counts[label] > 1 else ""
        name = f"{self._kind}/{label}{suffix}"
        part = Part.of(name, _functions_of(hook) or hook) | Part.of(f"{name}/when", when)
        for key, each in part.settings.items():  # A secret may be among the strings in a list or a dict.
            if key.count("/") > 2 or each.text.startswith(("[", "{")):
                part.settings[key] = dataclasses.replace(each, text=_QUOTED.sub(_hidden, each.text))
        whole = part.settings.get(name, Setting(type(hook).__name__))
        # A guard acts only on a run that has gone wrong, and is often added for that reason.
        is_required = self.are_required and not getattr(hook, "guard", False)
        part.settings[name] = dataclasses.replace(whole, is_required=is_required)
        return part


def _hidden(string: re.Match[str]) -> str:
    return f'"#{digest(string[0])[:8]}"'


def _functions_of(hook: Any) -> dict[str, Any]:
    """Returns the functions that a `LambdaCallback` was given."""
    own = vars(hook) if keras_of(hook, "LambdaCallback") else {}
    return {name.lstrip("_"): each for name, each in own.items() if callable(each) and "on_" in name[:4]}


def changes_training(hook: Any, model: Any, is_used: Callable[[Any], bool]) -> bool:
    """Returns the hook's `changes_training` attribute, or else whether its code changes or stops the run."""
    if (stated := getattr(hook, "changes_training", None)) is not None:
        return bool(stated)
    if any(keras_of(hook, name) for name in _STEERING_CALLBACKS):
        return True
    inner = [*getattr(hook, "nested_actions", ()), *filter(None, [getattr(hook, "callback", None)])]
    if any(changes_training(each, model, is_used) for each in inner):
        return True
    return any(_steers(call, is_used) for call in _calls_in(_functions_of(hook) or hook, model))


def is_another_librarys(callback: Any) -> bool:
    """Returns whether a callback's class is a third party's, and only its code could show that it changes training."""
    if getattr(callback, "changes_training", None) or any(keras_of(callback, n) for n in _STEERING_CALLBACKS):
        return False
    file = getattr(sys.modules.get(type(callback).__module__), "__file__", None)
    return library_of(file or "") not in (None, *_KNOWN_LIBRARIES)


def _calls_in(root: Any, model: Any) -> Iterator[Call]:
    """Yields the functions that a callable can reach, except those of Keras, TensorFlow and stationkeep."""
    waiting = [root]
    seen: dict[Any, Any] = {}
    while waiting and len(seen) < _MOST_FUNCTIONS:
        item = waiting.pop()
        key = (item.__func__, id(item.__self__)) if inspect.ismethod(item) else id(item)
        if key in seen:
            continue
        seen[key] = item
        if isinstance(item, list | tuple | dict):
            waiting += filter(callable, item.values() if isinstance(item, dict) else item[:_MOST_FUNCTIONS])
        elif hasattr(type(item), "func"):  # A partial.
            waiting.append(item.func)
        for call in _own_calls(item, is_root=item is root):
            yield call
            for chain in read_code(call.code).reads:
                value = None
                if len(chain) > 2 and chain[-2] == "model" and _is_method(model, chain[-1]):
                    value = getattr(model, chain[-1], None)
                value = value or call.resolve(chain)[1]
                if callable(value) or isinstance(value, list | tuple | dict):
                    waiting.append(value)


def _is_method(model: Any, name: str) -> bool:
    return is_users(inspect.getattr_static(model, name, None))


def _own_calls(item: Any, *, is_root: bool) -> list[Call]:
    owner, function = (item.__self__, item.__func__) if inspect.ismethod(item) else (None, item)
    if is_users(function := unwrapped(function)):
        return [Call.of(function, owner)]
    if inspect.isroutine(function) or inspect.isclass(item) or keras_of(item, "Layer"):
        return []
    # Another library's callback is read too, but not the library code that it calls in turn.
    return [
        Call.of(each, item)
        for _, each in entry_points(item)
        if is_users(each) or (is_root and not _is_known(each))
    ]


def _is_known(function: Any) -> bool:
    return library_of(function.__code__.co_filename) in _KNOWN_LIBRARIES


def _steers(call: Call, is_used: Callable[[Any], bool]) -> bool:
    code = read_code(call.code)

    def is_steering_call(chain: Chain) -> bool:
        if len(chain) < 2 or chain[-1] not in _STEERING_CALLS or chain[0] == "re":
            return False
        target = call.resolve(chain[:-1])[1]
        return not (chain[-1] in _ASSIGNMENTS and is_variable(target)) or is_used(target)

    def is_steering_store(chain: Chain) -> bool:
        if len(chain) < 2 or chain[:-1] == (call.self_name,) or "history" in chain:
            return False
        owner = call.resolve(chain[:-1])[1]
        is_part_of_run = any(keras_of(owner, base) for base in ("Layer", "Sequence", "PyDataset"))
        return is_part_of_run or chain[-1] in _STEERING_ATTRIBUTES or bool(_STEERED & {*chain[:-1]})

    instance = call.local_values.get(str(call.self_name))
    is_data = any(keras_of(instance, base) for base in ("Sequence", "PyDataset"))
    changes_data = is_data and any(chain[0] == call.self_name for chain in code.stores)
    is_setter = changes_data and not call.code.co_name.startswith("__")
    return is_setter or any(map(is_steering_call, code.reads)) or any(map(is_steering_store, code.stores))
