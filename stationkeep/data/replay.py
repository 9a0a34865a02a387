"""Reads data and throws it away, on the way to a position. It shows its progress, and a signal ends it."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import host_variable
from stationkeep.optimization.variables import compiled

_as_written = tf.autograph.experimental.do_not_convert
_QUIET_SECONDS, _SECONDS_BETWEEN_LOOKS = 2.0, 0.1
_NOTICE = (
    "Reading `{name}` up to the saved position. Ctrl-C ends this, and loses nothing. For a `tf.data` stream that "
    "is too long to read again, `keep_data=True` saves its buffers with each checkpoint, rows included."
)


class Replay:
    """Skips data until a count is reached, or until a signal has set the variable `interrupted`.

    Attributes:
        display: Given the data's name, returns a context that yields a function for the share that is done.
        progress: Goes up as a replay advances. Any thread may read it.
    """

    def __init__(self, interrupted: tf.Variable) -> None:
        self._interrupted = interrupted
        self.progress = 0
        self._share = host_variable(tf.constant(0, tf.float64), "replayed")
        self.display: Callable[[str], contextlib.AbstractContextManager[Callable[[float], None]]] = _bar

    @property
    def is_interrupted(self) -> bool:
        return bool(self._interrupted.numpy())

    def _goes_on(self, done: tf.Tensor, count: Any) -> tf.Tensor:
        self._share.assign(tf.cast(done, tf.float64) / tf.cast(count, tf.float64), read_value=False)
        return (done >= count) | ~self._interrupted.read_value()

    def _watched(self, dataset: tf.data.Dataset, count: int, chunk: int) -> tf.data.Dataset:
        """Returns the dataset in chunks, with a check for a signal after each. A check per row would cost too much."""
        done = host_variable(tf.constant(0, tf.int64), "chunks")
        look = _as_written(lambda *_: self._goes_on(done.assign_add(1), max(1, count)))
        return (dataset.window(chunk) if chunk > 1 else dataset).take_while(look)

    def skip(self, dataset: tf.data.Dataset, count: int, chunk: int = 1) -> tf.data.Dataset:
        """Returns `dataset.skip(count)`, which its first draw carries out, `chunk` elements at a time."""
        chunk = _chunk_for(dataset, chunk)
        if count < chunk:
            return dataset.skip(count)
        rest = self._watched(dataset, count // chunk, chunk).skip(count // chunk)
        is_tuple = type(dataset.element_spec) is tuple  # A function gets its parts as arguments.
        joined = _as_written(lambda *parts: tf.data.Dataset.zip(parts if is_tuple else parts[0]))
        return rest.flat_map(joined).skip(count % chunk) if chunk > 1 else rest

    def count(self, dataset: tf.data.Dataset, limit: int, chunk: int = 1) -> int | None:
        """Reads the dataset to learn its length. Returns None if that is over `limit`, or a signal has come."""
        chunk = _chunk_for(dataset, chunk)

        def add(total: tf.Tensor, element: Any) -> tf.Tensor:
            return total + (tf.nest.flatten(element)[0].cardinality() if chunk > 1 else 1)

        chunks = self._watched(dataset.take(limit + 1), limit // chunk + 1, chunk)
        length = int(chunks.reduce(tf.constant(0, tf.int64), _as_written(add)))
        return None if length > limit or self.is_interrupted else length

    def dropping(self, drop_one: Callable[[], tf.Tensor], *, is_watched: bool) -> Callable[[int], int]:
        """Returns a function that calls `drop_one` up to a number of times, and returns how often there was data."""

        def may_go_on(done: tf.Tensor, has_data: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
            return has_data & (done < count) & (self._goes_on(done, count) if is_watched else True)

        def drop(done: tf.Tensor, _: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
            has_data = drop_one()
            return [done + tf.cast(has_data, tf.int64), has_data, count]

        @compiled
        def loop(count: tf.Tensor) -> tf.Tensor:
            return tf.while_loop(may_go_on, drop, [count * 0, True, count], parallel_iterations=1)[0]

        return lambda count: int(loop(tf.constant(count, tf.int64)))

    def read_python(self, batches: Iterator[Any], count: int) -> None:
        """Reads up to `count` batches of a Python iterator."""
        for done, _ in zip(range(count), batches, strict=False):
            if not self._goes_on(tf.constant(done), count):
                return

    @contextlib.contextmanager
    def shown(self, name: str) -> Iterator[None]:
        """Shows a notice and a progress bar on standard error, if the replay inside is not over soon."""
        self._share.assign(0)
        is_over = threading.Event()
        watcher = threading.Thread(target=self._show, args=(name, is_over), name="stationkeep-replay")
        watcher.start()
        try:
            yield
        finally:
            is_over.set()
            watcher.join()

    def _show(self, name: str, is_over: threading.Event) -> None:
        waited, shown, bar = 0.0, 0.0, None
        with contextlib.ExitStack() as stack:
            while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
                waited += _SECONDS_BETWEEN_LOOKS
                share = min(1.0, float(self._share.numpy()))
                self.progress += share != shown
                if waited >= _QUIET_SECONDS:
                    bar = bar or stack.enter_context(self.display(name))
                    bar(share)
                shown = share


@contextlib.contextmanager
def only_a_warning(name: str) -> Iterator[Callable[[float], None]]:
    warnings.warn(_NOTICE.format(name=name), stacklevel=1)
    yield lambda share: None


@contextlib.contextmanager
def _bar(name: str) -> Iterator[Callable[[float], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(_NOTICE.format(name=name))
    with Progress(console=console, redirect_stdout=False, redirect_stderr=False) as progress:
        task, tenths = progress.add_task("Replaying", total=1.0), {0}

        def show(share: float) -> None:
            progress.update(task, completed=share)
            if not (console.is_terminal or console.is_jupyter) and int(10 * share) not in tenths:
                tenths.add(int(10 * share))
                console.print(f"Replaying: {share:.0%}")

        yield show


def _chunk_for(dataset: tf.data.Dataset, chunk: int) -> int:
    """Returns 1 unless every part is dense, since a window keeps only dense tensors as they are."""
    return (
        chunk if all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(dataset.element_spec)) else 1
    )
