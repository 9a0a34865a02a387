"""Holds signals back until the run has saved, and then passes them on."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from stationkeep.storage import deadline

_DEFAULT = (signal.SIGTERM, signal.SIGINT)
# By default these do not end a process.
_HARMLESS = ("SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH", "SIGTSTP", "SIGTTIN", "SIGTTOU")
# These cannot be caught, or come again as soon as their handler returns.
_UNFIT = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
_END_OF_WATCH = b"\0"
# The handlers that were replaced by each run that holds the signals now, the outermost run first.
_EARLIER_HANDLERS: list[dict[signal.Signals, Any]] = []


def checked_signals(signals: Iterable[int] | None) -> tuple[signal.Signals, ...]:
    try:
        chosen = tuple(dict.fromkeys(map(signal.Signals, _DEFAULT if signals is None else signals)))
    except (TypeError, ValueError):
        raise ValueError(
            f"`signals` must be a list such as `[signal.SIGUSR1, signal.SIGTERM]`. Received: {signals!r}"
        ) from None
    if unfit := [number.name for number in chosen if number.name in _UNFIT]:
        raise ValueError(f"No program can save on {unfit[0]}. Leave it out of `signals`.")
    return chosen


def _pauses(number: signal.Signals) -> bool:
    """Returns whether a signal is a notice, such as Slurm's SIGUSR1, that is not meant to end the process."""
    return number not in _DEFAULT and number.name not in _HARMLESS


class Signals:
    """Collects what ends a call early from outside its loop: the signals in `chosen`, and requests to pause."""

    def __init__(self, chosen: tuple[signal.Signals, ...] = _DEFAULT) -> None:
        self._chosen = chosen
        # Its keys are the signals. The handler and the watching thread both add to it, which a dict makes safe.
        self._received: dict[signal.Signals, None] = {}
        self.pause_reason: str | None = None

    @property
    def received(self) -> list[signal.Signals]:
        return list(self._received)

    @property
    def are_pending(self) -> bool:
        return bool(self.received or self.pause_reason is not None)

    @property
    def preempt(self) -> bool:
        return not all(map(_pauses, self.received))

    @contextlib.contextmanager
    def held(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Holds the signals back during the block, and calls `interrupt` from another thread when one comes.

        Only the main thread can hold signals back.
        """
        self._received = {}
        self.pause_reason = None
        if threading.current_thread() is not threading.main_thread() or not self._chosen:
            yield
            return
        try:
            with _watching(self._chosen, lambda number: self._note(number, interrupt)), self._handlers():
                yield
        except Exception as error:
            # The signal is about to end the process, and with it the error, such as that of the last save.
            if any(not _pauses(number) for number in self.received):
                print(f"stationkeep: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
            raise
        finally:
            deadline.clear()
            for number in self.received:
                if not _pauses(number) or callable(signal.getsignal(number)):
                    # The default handlers end the process without Python's own clean-up.
                    sys.stdout.flush()
                    signal.raise_signal(number)

    @contextlib.contextmanager
    def _handlers(self) -> Iterator[None]:
        _release_in_children()
        earlier = {number: signal.signal(number, lambda n, _: self._note(n)) for number in self._chosen}
        _EARLIER_HANDLERS.append(earlier)
        try:
            yield
        finally:
            _EARLIER_HANDLERS.pop()
            _put_back(earlier)

    def _note(self, number: int, then: Callable[[], None] = lambda: None) -> None:
        own = signal.Signals(number)
        self._received[own] = None
        deadline.start()
        if _pauses(own):
            self.pause_reason = self.pause_reason or f"received {own.name}"
        then()


def _put_back(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


@functools.cache
def _release_in_children() -> None:
    """Makes forked children put the earlier signal handlers back.

    Otherwise a child, such as a worker of an action's `Pool`, would survive SIGTERM and report it as the run's.
    """

    def release() -> None:
        if _EARLIER_HANDLERS:
            signal.set_wakeup_fd(-1)
            _put_back(_EARLIER_HANDLERS[0])

    def block() -> None:
        # The parent may signal a child before the child has got as far as `release`.
        masks.append(
            signal.pthread_sigmask(signal.SIG_BLOCK, [n for each in _EARLIER_HANDLERS for n in each])
        )

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop())

    masks: list[Any] = []
    if os.name == "posix":
        os.register_at_fork(after_in_child=release)
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


@contextlib.contextmanager
def _watching(chosen: tuple[int, ...], on_signal: Callable[[int], None]) -> Iterator[None]:
    """Calls `on_signal` from a thread that reads the wake-up socket, and exits at a second SIGINT.

    A Python handler would have to wait until a compiled loop returns.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)

    def watch() -> None:
        interrupts = 0
        while (byte := reader.recv(1)) != _END_OF_WATCH:
            if byte[0] == signal.SIGINT and signal.SIGINT in chosen:
                interrupts += 1
            if interrupts > 1:
                os._exit(128 + signal.SIGINT)
            if byte[0] in chosen:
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
