"""Tells a `break` from an error. A generator is freed in the same way by both."""

import dis
import inspect
import types

# The instructions with which a `break`, a `return` or the end of a `zip` drops a loop's iterator. None of them raises.
_ON_PURPOSE = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR", "RETURN_VALUE", "RETURN_CONST")


def is_leaving_on_purpose() -> bool:
    """Call it from a method that a generator calls as it is freed. It looks at the frame that has dropped that."""
    frame: types.FrameType | None = inspect.stack(0)[2].frame
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR and not _is_at_a_break(frame):
        frame = frame.f_back
    return frame is not None and _is_at_a_break(frame)


def _is_at_a_break(frame: types.FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in _ON_PURPOSE
