"""Holds SIGTERM and SIGINT back until the run has saved, and then passes them on."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

_HELD = (signal.SIGTERM, signal.SIGINT)
_END_OF_WATCH = b"\0"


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
        earlier = {number: signal.signal(number, lambda n, _: self._note(n)) for number in _HELD}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, then: Callable[[], None] = lambda: None) -> None:
        self.received = self.received or signal.Signals(number)
        then()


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
