"""A real cluster on loopback: a process for each task, which runs whatever functions a test sends it.

TensorFlow's servers listen on every interface, so where the system allows it, the tasks share a network
namespace that has only loopback. The test talks to them through pipes.
"""

import contextlib
import functools
import importlib
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection

ROOT = pathlib.Path(__file__).parents[2]
# Only a hang takes this long.
DEADLINE = int(os.environ.get("CLUSTER_DEADLINE", 240))
_HOLD_NAMESPACE = ["sh", "-c", "ip link set lo up && echo ready && exec cat"]


class TaskError(Exception):
    """What a function raised in a task."""

    def __init__(self, kind, message, details=""):
        super().__init__(f"{kind}: {message}\n{details}")
        self.kind, self.message = kind, message


class Task:
    def __init__(self, prefix, config, log_stem):
        self.stdout, self.stderr = log_stem.with_suffix(".out"), log_stem.with_suffix(".err")
        self._command = [*prefix, sys.executable, "-u", "-m", "tests.clusters.launcher"]
        self._environment = {**os.environ, "TF_CONFIG": json.dumps(config), "no_proxy": "127.0.0.1"}
        self.start()

    def start(self):
        """Also starts a task again, at its old address, after `kill`."""
        ours, theirs = socket.socketpair()
        with theirs, self.stdout.open("a") as out, self.stderr.open("a") as err:
            self.process = subprocess.Popen(
                [*self._command, str(theirs.fileno())],
                cwd=ROOT, env=self._environment, stdout=out, stderr=err, pass_fds=[theirs.fileno()],
            )  # fmt: skip
        self._connection = Connection(ours.detach())

    def send(self, function, *args, **kwargs):
        """Starts a top-level function of a module that the task can import."""
        self._connection.send((function.__module__, function.__name__, args, kwargs))

    def result(self):
        """What the function returned, or a `TaskError` if it raised or the process ended."""
        if not self._connection.poll(DEADLINE):
            self.kill()
            raise TimeoutError(f"A task hangs. Its log ends:\n{self.stderr.read_text()[-4000:]}")
        try:
            returned, error = self._connection.recv()
        except (EOFError, ConnectionResetError):
            return TaskError("exit", str(self.process.wait()), self.stderr.read_text()[-4000:])
        return TaskError(*error) if error else returned

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._connection.close()


class Cluster(contextlib.AbstractContextManager):
    """`Cluster(logs, worker=2)`, or `Cluster(logs, chief=1, worker=2, ps=1)`. `tasks` is in that order."""

    def __init__(self, log_dir, **jobs):
        with contextlib.ExitStack() as stack:
            prefix = stack.enter_context(loopback_only())
            ports = iter(_free_ports(sum(jobs.values())))
            hosts = {job: [f"127.0.0.1:{next(ports)}" for _ in range(count)] for job, count in jobs.items()}
            self.tasks = []
            for job, index in ((job, index) for job, count in jobs.items() for index in range(count)):
                config = {"cluster": hosts, "task": {"type": job, "index": index}}
                self.tasks.append(Task(prefix, config, log_dir / f"{job}-{index}"))
                stack.callback(self.tasks[-1].kill)
            self._stack = stack.pop_all()

    def __exit__(self, *_):
        self._stack.close()

    def restart(self):
        for task in self.tasks:
            task.kill()
        for task in self.tasks:
            task.start()

    def attempt(self, function, *args, **kwargs):
        """Calls the function in every task at once. Returns each one's result or `TaskError`."""
        for task in self.tasks:
            task.send(function, *args, **kwargs)
        return [task.result() for task in self.tasks]

    def run(self, function, *args, **kwargs):
        """As `attempt`, but an error in any task is raised."""
        results = self.attempt(function, *args, **kwargs)
        if errors := [result for result in results if isinstance(result, TaskError)]:
            raise AssertionError("\n".join(map(str, errors)))
        return results


@contextlib.contextmanager
def loopback_only():
    """Yields the words to put before a command so that it runs in one new namespace; none if not allowed."""
    if not _may_unshare():
        yield []
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-n", *_HOLD_NAMESPACE], **pipes) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


@functools.cache
def _may_unshare():
    probe = "command -v nsenter && unshare -n ip link set lo up"
    return subprocess.run(probe, shell=True, capture_output=True).returncode == 0


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _serve(connection):
    # A shell ignores SIGINT in its background jobs, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    while True:
        try:
            module, name, args, kwargs = connection.recv()
        except EOFError:
            return
        try:
            reply = getattr(importlib.import_module(module), name)(*args, **kwargs), None
        except (Exception, KeyboardInterrupt) as error:
            reply = None, (type(error).__name__, str(error), traceback.format_exc())
        connection.send(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
