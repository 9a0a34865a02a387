"""Finds the Python numbers that a loop carries from step to step, such as the best score so far."""

import dis
import numbers
import re
import types
from typing import Any

import tensorflow as tf

from stationkeep.trainers.custom_loop.functions.scope import public_variables


class CarriedNumbers:
    """Watches a frame's variables, and those of its `self`, that hold a number or None as its loop begins."""

    def __init__(self, frame: types.FrameType) -> None:
        self._frame: types.FrameType | None = frame
        overwritten = _written_before_read(frame)
        self._first = {
            name: value
            for name, value in _variables_of(frame).items()
            if (value is None or _is_number(value)) and name.rpartition(".")[2] not in overwritten
        }

    def newly_changed(self) -> list[str]:
        """Names those that hold another number by now, each once."""
        now = _variables_of(self._frame) if self._frame and self._first else {}
        changed = [name for name, first in self._first.items() if _is_another_number(now.get(name), first)]
        for name in changed:
            del self._first[name]
        return changed

    def close(self) -> None:
        self._frame = None


def _variables_of(frame: types.FrameType) -> dict[str, Any]:
    found = public_variables(frame)
    return found | {f"self.{name}": each for name, each in getattr(found.get("self"), "__dict__", {}).items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _is_another_number(now: Any, first: Any) -> bool:
    # A tensor counts, as after `best = loss`. After None, it is more likely the last step's loss.
    if isinstance(now, tf.Tensor):
        return first is not None
    return _is_number(now) and now is not first and bool(now != first)


def _written_before_read(frame: types.FrameType) -> set[str]:
    """Returns the names that the frame's further code sets afresh. An earlier loop may have left values in them."""
    code = [each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti]
    first_use: dict[str, str] = {}
    for index, instruction in enumerate(code):
        names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        uses = re.findall("(LOAD|STORE)_(?:NAME|FAST|GLOBAL|DEREF|ATTR)", instruction.opname)
        is_increment = any(map(_is_in_place, code[max(0, index - 2) : index]))
        for use, name in zip(uses, names, strict=False):
            first_use[name] = "LOAD" if is_increment and use == "STORE" else first_use.get(name, use)
    return {name for name, use in first_use.items() if use == "STORE"}


def _is_in_place(instruction: dis.Instruction) -> bool:
    """Returns whether an instruction is that of `+=` or the like. Python 3.10 has one for each operator."""
    is_general = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    return is_general or instruction.opname.startswith("INPLACE_")
