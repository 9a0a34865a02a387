"""How long a process that has received a signal still waits for a bucket that does not answer.

A signal concerns the whole process, and so does this.
"""

import math
import time

# Kubernetes and Compute Engine kill a process 30 seconds after their notice.
SECONDS = 20.0
_ends_at = math.inf


def start() -> None:
    global _ends_at
    _ends_at = min(_ends_at, time.monotonic() + SECONDS)


def clear() -> None:
    global _ends_at
    _ends_at = math.inf


def has_passed() -> bool:
    return time.monotonic() >= _ends_at
