"""Tells transient storage failures, which are worth another try, from permanent ones."""

import errno
import os
import sys

from stationkeep.storage import deadline

_TRANSIENT_ERRNOS = {
    getattr(errno, name)
    for name in (
        *("EAGAIN", "EBUSY", "EIO", "EPIPE", "EREMOTEIO", "ESTALE", "ETIMEDOUT"),
        *("ECONNABORTED", "ECONNREFUSED", "ECONNRESET", "ENOTCONN"),
        *("EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETRESET", "ENETUNREACH"),
    )
    if hasattr(errno, name)
}
_NO_SPACE = {getattr(errno, name) for name in ("ENOSPC", "EDQUOT") if hasattr(errno, name)}


class Unreachable(OSError):
    """The storage failed at every try. That says nothing about the files in it."""


class NoLinks(OSError):
    """The file system has no hard links."""


class MissingExtra(OSError):
    """The library that reaches this storage is not installed."""


def unreachable(path: str, within: str, cause: BaseException) -> Unreachable:
    return Unreachable(f"The storage at {path} could not be reached {within} ({cause_of(cause)})")


def past_deadline(path: str) -> Unreachable:
    return Unreachable(
        f"The storage at {path} could not be reached within {deadline.SECONDS:g} s of the signal"
    )


def is_retried_out(error: BaseException) -> bool:
    """Returns whether TensorFlow has spent retries of its own on the error, as it does at `gs://`."""
    return "retry attempts failed" in getattr(error, "message", "")


def is_transient(error: BaseException) -> bool:
    """Returns whether another try may succeed after `error`, which may be Python's or TensorFlow's."""
    if isinstance(error, OSError):
        return error.errno in _TRANSIENT_ERRNOS or isinstance(error, ConnectionError | TimeoutError)
    tf = sys.modules.get("tensorflow")
    if tf is None or not isinstance(error, tf.errors.OpError):
        return False
    codes = tf.errors
    # Object stores report any failure as INTERNAL, and so does TensorFlow for a damaged index.
    if error.error_code == codes.INTERNAL:
        return "corrupt" not in error.message
    return error.error_code in (codes.ABORTED, codes.DEADLINE_EXCEEDED, codes.UNAVAILABLE, codes.UNKNOWN)


def is_disk_full(error: BaseException) -> bool:
    """Returns whether a write has failed for lack of space or quota. It takes Python's errors and TensorFlow's."""
    if isinstance(error, OSError) and error.errno in _NO_SPACE:
        return True
    return any(os.strerror(number) in str(error) for number in _NO_SPACE)


def cause_of(error: BaseException) -> str:
    """Returns the error's first line, without the names of TensorFlow's function and op."""
    text = str(getattr(error, "message", error)).rpartition("}} ")[2]
    return text.partition("\n")[0].partition(" [Op:")[0]
