"""Collects the signals that come to the supervisor."""

import signal

from stationkeep.cli.supervisor.keeper import STOP_SIGNALS

# With these a scheduler gives notice of a job's time limit, and expects it to come back.
_NOTICES = (signal.SIGUSR1, signal.SIGUSR2)


class Stops:
    """Installs its handlers for the rest of the process.

    Attributes:
        number: The signal that has asked to stop. A cancellation outranks a notice, whichever came first.
        is_new: Such a signal has come, and has not been passed on yet.
        suspends: Ctrl-Z has been pressed.
    """

    def __init__(self) -> None:
        self.number: signal.Signals | None = None
        self.is_new = self.suspends = False
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in STOP_SIGNALS:
            if not (number == signal.SIGHUP and is_under_nohup):
                signal.signal(number, self._note)
        signal.signal(signal.SIGTSTP, self._note)

    @property
    def is_notice(self) -> bool:
        return self.number in _NOTICES

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGTSTP:
            self.suspends = True
        elif self.number is None or number not in _NOTICES:
            self.number, self.is_new = signal.Signals(number), True

    def suspend(self) -> None:
        """Does what Ctrl-Z does by default, and returns when the process is continued."""
        self.suspends = False
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._note)
