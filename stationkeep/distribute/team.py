"""The workers that train in step, and how they tell each other things between inner loops."""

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
    """A single process. Every worker of a team must make the same calls, in the same order."""

    size = 1
    index = 0

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def share(self, value: T) -> list[T]:
        """Every worker's JSON value, the chief's first. Raises if another worker has called `fail`."""
        return [value]

    def share_tensors(self, tensors: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """On the chief, the union of every worker's dict."""
        return tensors

    def fail(self, error: BaseException) -> None:
        """Makes the others raise at their next call, where they would otherwise wait for this worker."""

    def from_chief(self, value: T) -> T:
        return self.share(value)[0]

    def any(self, value: Any) -> bool:
        return any(self.share(bool(value)))

    def union(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(name for own in self.share(names) for name in own))

    def meet(self) -> None:
        """Goes before collective operations, in which no worker would hear that another has failed."""
        self.share(None)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that either every worker completes, or every worker leaves with an error."""
        self.meet()
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise
        self.meet()


class _Workers(Team):
    """A failure takes the place of the failed worker's next `share`, which keeps all of them in step."""

    # How many seconds a failed worker waits to be heard. The others are then taken to be in a collective.
    patience = 30.0

    def __init__(self, index: int, size: int, host: str) -> None:
        self.index, self.size = index, size
        self._channel = Channel(index, size, host)
        # The failure that every worker has heard of since the last `share`, as this one raised it.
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
            received = {
                key: tf.io.parse_tensor(self._channel.receive(sender, length), tf.as_dtype(dtype))
                for sender, listed in enumerate(contents if self.is_chief else ())
                for key, dtype, length in listed
            }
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
                raise  # A step that was cut off has only the symptom to show.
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
    """Keeps both ends, since TensorFlow's own errors give their cause after a long traceback."""
    text, half = reason.encode("ascii", "backslashreplace").decode(), _LONGEST_REASON // 2
    return text if len(text) <= _LONGEST_REASON else f"{text[:half]} ... {text[-half:]}"


_workers = functools.cache(_Workers)


def team_of(strategy: tf.distribute.Strategy) -> Team:
    """A process has one team, whichever trainer asks."""
    if not isinstance(strategy, _MULTI_WORKER) or (replicas := Replicas(strategy)).workers == 1:
        return Team()
    device = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    host = device.replace(device_type="CPU", device_index=0).to_string()
    return _workers(replicas.input_context().input_pipeline_id, replicas.workers, host)
