"""One start of the command, on every worker, from its launch until all of its processes are gone."""

import contextlib
import json
import math
import os
import signal
import socket
import tempfile
import time

from stationkeep.cli.supervisor import endings, keeper
from stationkeep.cli.supervisor.progress import Course
from stationkeep.cli.supervisor.stops import Stops
from stationkeep.cli.supervisor.worker import Worker
from stationkeep.reporting import supervisor_channel as channel
from stationkeep.reporting import wording

TICK_SECONDS = 0.1
# A longer gap between two ticks means that the job or the machine was suspended, which is no hang.
_LONGEST_TICK = 1.0
# Outside a call, a script that uses this share of a core is taken to be working.
_LEAST_CPU_SHARE = 0.001
_LOOPBACK = "127.0.0.1"


class Start:
    """Launches the command, and watches it.

    Args:
        workers: With None, there is one process, and TF_CONFIG is left as it is.

    Attributes:
        unlogged: The restarts that no run's log has yet.
    """

    def __init__(
        self, command: list[str], workers: int | None, hang_seconds: float, unlogged: list[channel.Restart]
    ) -> None:
        self._command, self._count, self._hang_seconds = command, workers, hang_seconds
        self.unlogged = unlogged
        self.course = Course()
        self._workers: list[Worker] = []
        self._failed: list[Worker] = []
        self._hang: str | None = None
        self._clock, self._kill_at = 0.0, math.inf

    def run(self, stops: Stops) -> endings.Ending:
        with (
            tempfile.TemporaryDirectory(prefix="stationkeep-run-", ignore_cleanup_errors=True) as directory,
            contextlib.ExitStack() as stack,
        ):
            channel.write_restarts(directory, self.unlogged)
            for index, environment in enumerate(_environments(self._count)):
                worker = Worker(index, self._command, environment, directory)
                self._workers.append(stack.enter_context(contextlib.closing(worker)))
            while any(worker.status is None for worker in self._workers):
                self._tick(stops)
            if not os.path.exists(os.path.join(directory, channel.RESTARTS_FILE)):
                self.unlogged = []
        if self._hang:
            return endings.Ending("hung", self._hang, keeper.shell_status(-signal.SIGKILL))
        outcomes = list(self.course.outcomes.values())
        return endings.ending_of(self._failed, outcomes, is_a_team=len(self._workers) > 1)

    def _tick(self, stops: Stops) -> None:
        began = time.monotonic()
        time.sleep(TICK_SECONDS)
        self._clock += min(time.monotonic() - began, _LONGEST_TICK)
        for worker in self._workers:
            for message in worker.poll(self._clock):
                self.course.take(message)
            worker.note_computing(self._clock, _LEAST_CPU_SHARE * self._hang_seconds)
            if endings.has_failed(worker) and worker not in self._failed:
                self._note_failure(worker, stops)
        self._pass_on(stops)
        self._look_for_a_hang()
        if self._clock >= self._kill_at:
            self._kill_at = math.inf
            for worker in self._workers:
                worker.kill()

    def _note_failure(self, worker: Worker, stops: Stops) -> None:
        # After an error or a signal to stop, the others have something to say or to save, and end by themselves.
        is_sudden = worker.is_training or (endings.died_suddenly(worker) and stops.number is None)
        if not self._failed:
            self._kill_at = self._clock + (0 if is_sudden else keeper.GRACE_SECONDS)
        self._failed.append(worker)

    def _pass_on(self, stops: Stops) -> None:
        if stops.number is not None:
            again, stops.is_new = stops.is_new, False
            for worker in self._workers:
                worker.ask_to_stop(stops.number, again=again)
        if stops.suspends:
            processes = [process for worker in self._workers for process in worker.processes()]
            keeper.send(processes, signal.SIGSTOP)
            stops.suspend()
            keeper.send(processes, signal.SIGCONT)

    def _look_for_a_hang(self) -> None:
        """Workers wait for each other, so it is a hang only when none of them progresses."""
        running = [worker for worker in self._workers if worker.status is None]
        if self._hang or self._failed or not running:
            return
        if self._clock - max(worker.active_at for worker in self._workers) >= self._hang_seconds:
            where = f" in the phase {phase!r}" if (phase := running[0].phase) else ""
            self._hang = f"nothing progressed for {wording.duration(self._hang_seconds)}{where}"
            self._kill_at = self._clock


def _environments(workers: int | None) -> list[dict[str, str]]:
    """Returns each worker's environment. Each start gets new ports, since another program may have taken the last."""
    if workers is None:
        return [dict(os.environ)]
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(workers)]
        cluster = {"worker": [f"{_LOOPBACK}:{server.getsockname()[1]}" for server in free]}
    # gRPC would send the workers' traffic to the user's proxy. It goes by the first of these that is set.
    name = "no_grpc_proxy" if "no_grpc_proxy" in os.environ else "no_proxy"
    direct = os.environ.get(name, os.environ.get(name.upper()))
    shared = {**os.environ, name: f"{direct},{_LOOPBACK}" if direct else _LOOPBACK}
    return [
        shared | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}
        for index in range(workers)
    ]
