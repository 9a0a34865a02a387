"""Holds SIGTERM and SIGINT back until the run has saved, and then passes them on."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_HELD = (signal.SIGTERM, signal.SIGINT)
_END_OF_WATCH = b"\0"
# Of each run that holds the signals now, the outermost first.
_EARLIER_HANDLERS: list[dict[signal.Signals, Any]] = []


class Signals:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None

    @contextlib.contextmanager
    def held(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Calls `interrupt` from another thread when a signal comes. Only the main thread can hold them."""
        self.received = None
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        try:
            with _watching(lambda number: self._note(number, interrupt)), self._handlers():
                yield
        finally:
            if self.received:
                # The default handlers end the process without Python's own clean-up.
                sys.stdout.flush()
                signal.raise_signal(self.received)

    @contextlib.contextmanager
    def _handlers(self) -> Iterator[None]:
        _release_in_children()
        earlier = {number: signal.signal(number, lambda n, _: self._note(n)) for number in _HELD}
        _EARLIER_HANDLERS.append(earlier)
        try:
            yield
        finally:
            _EARLIER_HANDLERS.pop()
            _put_back(earlier)

    def _note(self, number: int, then: Callable[[], None] = lambda: None) -> None:
        self.received = self.received or signal.Signals(number)
        then()


def _put_back(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


@functools.cache
def _release_in_children() -> None:
    """A forked child, such as one of an action's `Pool`, would survive SIGTERM and report it as the run's."""

    def release() -> None:
        if _EARLIER_HANDLERS:
            signal.set_wakeup_fd(-1)
            _put_back(_EARLIER_HANDLERS[0])

    def block() -> None:
        # The parent may signal a child before the child has got as far as `release`.
        masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, _HELD))

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop())

    masks: list[Any] = []
    if os.name == "posix":
        os.register_at_fork(after_in_child=release)
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


@contextlib.contextmanager
def _watching(on_signal: Callable[[int], None]) -> Iterator[None]:
    """A Python handler has to wait until a compiled loop returns. A thread on the wake-up socket does not."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)

    def watch() -> None:
        interrupts = 0
        while (byte := reader.recv(1)) != _END_OF_WATCH:
            interrupts += byte[0] == signal.SIGINT
            if interrupts > 1:
                os._exit(128 + signal.SIGINT)
            if byte[0] in _HELD:
                on_signal(byte[0])
            elif earlier >= 0:  # An event loop is waiting for its own signals.
                with contextlib.suppress(OSError):
                    os.write(earlier, byte)

    watcher = threading.Thread(target=watch, name="stationkeep-signals", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        writer.send(_END_OF_WATCH)
        watcher.join()
        reader.close()
        writer.close()
