"""The workers of a synchronous run, and the messages that they exchange between inner loops."""

import contextlib
import functools
import json
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import tensorflow as tf

from stationkeep._compat import collectives
from stationkeep.distribute.channel import Channel
from stationkeep.distribute.replicas import Replicas

T = TypeVar("T")

# The stable class is not a base of the experimental one, whose `isinstance` accepts both.
_MULTI_WORKER = tf.distribute.experimental.MultiWorkerMirroredStrategy
_CUT_OFF = (tf.errors.AbortedError, tf.errors.DeadlineExceededError, tf.errors.UnavailableError)
# An abort's message travels in a gRPC header, which has room for about 8 kB.
_LONGEST_REASON = 2000


class WorkerFailed(RuntimeError):
    """Another worker has raised an error, or can no longer be reached."""


class Team:
    """The workers of a run. Every worker must make the same calls, in the same order.

    This base class is the team of a single process.
    """

    size = 1
    index = 0

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def share(self, value: T) -> list[T]:
        """Exchanges a JSON value, and returns every worker's value, the chief's first.

        Raises `WorkerFailed` if another worker has called `fail`.
        """
        return [value]

    def share_tensors(self, tensors: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Returns the union of every worker's `tensors` on the chief, and a worker's own elsewhere."""
        return tensors

    def fail(self, error: BaseException) -> None:
        """Makes the other workers raise at their next call, where they would otherwise wait for this worker."""

    def from_chief(self, value: T) -> T:
        return self.share(value)[0]

    def any(self, value: Any) -> bool:
        return any(self.share(bool(value)))

    def union(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(name for own in self.share(names) for name in own))

    def meet(self) -> None:
        """Waits for all workers. Call it before collective operations, which cannot report a worker's failure."""
        self.share(None)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Runs a block that either every worker completes, or every worker leaves with an error."""
        self.meet()
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise
        self.meet()


class _Workers(Team):
    """A team of several processes.

    A failed worker sends its error in place of its next `share`, so that all workers make the same exchanges.
    """

    # Seconds that a failed worker waits for the others, before it assumes that they are stuck in a collective.
    patience = 30.0

    def __init__(self, index: int, size: int, host: str) -> None:
        self.index = index
        self.size = size
        self._channel = Channel(index, size, host)
        # This worker's exception for a failure that all workers have been told of since the last `share`.
        self._known: BaseException | None = None

    def share(self, value: T) -> list[T]:
        self._known = None
        replies = self._exchange({"value": value})
        if failures := [reply["failure"] for reply in replies if "failure" in reply]:
            self._known = WorkerFailed("\n".join(failures))
            raise self._known
        return [reply["value"] for reply in replies]

    def share_tensors(self, tensors: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        own = {} if self.is_chief else {k: tf.io.serialize_tensor(v).numpy() for k, v in tensors.items()}
        contents = self.share([(key, tensors[key].dtype.name, len(data)) for key, data in own.items()])
        with _reporting_lost_contact():
            for data in own.values():
                self._channel.send_to_chief(data)
            received = {}
            if self.is_chief:
                for sender, listed in enumerate(contents):
                    for key, dtype, length in listed:
                        data = self._channel.receive(sender, length)
                        received[key] = tf.io.parse_tensor(data, tf.as_dtype(dtype))
        return received | tensors

    def fail(self, error: BaseException) -> None:
        if _follows_from(error, self._known):
            return
        self._known = error
        reason = f"Worker {self.index} failed with {type(error).__name__}: {error}"
        abort = functools.partial(collectives.abort_everywhere, _abridged(reason))
        timer = threading.Timer(self.patience, abort)
        timer.start()
        try:
            self._exchange({"failure": reason})
        except WorkerFailed:
            abort()
            if isinstance(error, _CUT_OFF):
                raise  # The error of an aborted step does not name the cause, and `WorkerFailed` does.
        finally:
            timer.cancel()

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        with _reporting_lost_contact():
            return [json.loads(reply) for reply in self._channel.all_gather(json.dumps(message).encode())]


def _follows_from(error: BaseException | None, earlier: BaseException | None) -> bool:
    return error is not None and (error is earlier or _follows_from(error.__context__, earlier))


@contextlib.contextmanager
def _reporting_lost_contact() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise WorkerFailed(
            f"The workers have lost contact. Restart all of them, and the run resumes. Cause: {error.message}"
        ) from error


def _abridged(reason: str) -> str:
    """Cuts the middle out of a long message, since TensorFlow's errors give their cause after a traceback."""
    text = reason.encode("ascii", "backslashreplace").decode()
    half = _LONGEST_REASON // 2
    return text if len(text) <= _LONGEST_REASON else f"{text[:half]} ... {text[-half:]}"


_workers = functools.cache(_Workers)


def team_of(strategy: tf.distribute.Strategy) -> Team:
    """Returns the team of workers of `strategy`. All trainers in a process share one multi-worker team."""
    if not isinstance(strategy, _MULTI_WORKER):
        return Team()
    replicas = Replicas(strategy)
    if replicas.workers == 1:
        return Team()
    device = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    host = device.replace(device_type="CPU", device_index=0).to_string()
    return _workers(replicas.input_context().input_pipeline_id, replicas.workers, host)
