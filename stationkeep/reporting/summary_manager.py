"""Writes a loop's output for TensorBoard."""

import abc
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from stationkeep.reporting.summaries import file_writer
from stationkeep.storage import paths


class SummaryManagerInterface(abc.ABC):
    """The interface of a `Controller`'s `summary_manager`. Implement it to send output elsewhere."""

    @abc.abstractmethod
    def summary_writer(self, relative_path: str = "") -> Any:
        """Returns the `tf.summary.SummaryWriter` for a subdirectory."""

    @abc.abstractmethod
    def write_summaries(self, summary_dict: Mapping[str, Any]) -> None:
        """Records one loop's output."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Writes the summaries that are still buffered."""


class SummaryManager(SummaryManagerInterface):
    """Writes each value of an output as a summary. A nested dict goes to a subdirectory named by its key.

    Args:
        summary_dir: Where the event files go; it is made at the first write. None turns writing off.
        summary_fn: Called as `summary_fn(name, value, step=step)`, as `tf.summary.scalar` is.
        global_step: The variable that holds the step. By default, `tf.summary`'s own default step.

    ```pycon
    >>> manager = SummaryManager("logs", tf.summary.scalar, tf.Variable(0, dtype=tf.int64))
    >>> manager.write_summaries({"loss": 0.5, "held_out": {"loss": 0.7}})  # logs/ and logs/held_out/
    ```
    """

    def __init__(
        self,
        summary_dir: paths.PathLike | None,
        summary_fn: Callable[..., Any],
        global_step: tf.Variable | None = None,
    ) -> None:
        self._summary_dir = None if summary_dir is None else paths.normalize(summary_dir)
        self._summary_fn = summary_fn
        self._global_step = tf.summary.experimental.get_step() if global_step is None else global_step
        self._writers: dict[str, tf.summary.SummaryWriter] = {}

    def summary_writer(self, relative_path: str = "") -> tf.summary.SummaryWriter:
        """Returns the cached writer of a subdirectory, or a writer that discards everything if writing is off."""
        if self._summary_dir is None:
            return tf.summary.create_noop_writer()
        # A key such as "/test" names a subdirectory too, not the root of the disk.
        subdirectory = os.fspath(relative_path).strip("/")
        if subdirectory not in self._writers:
            directory = os.path.join(self._summary_dir, subdirectory)
            self._writers[subdirectory] = file_writer(directory)
        return self._writers[subdirectory]

    def write_summaries(self, summary_dict: Mapping[str, Any]) -> None:
        if self._summary_dir is None:
            return
        for subdirectory, name, value in _leaves(summary_dict):
            with self.summary_writer(subdirectory).as_default():
                self._summary_fn(name, value, step=self._global_step)

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()


def _leaves(tree: Mapping[str, Any], *parents: str) -> Iterator[tuple[str, str, Any]]:
    """Yields the path, name and value of every entry that is not itself a dict."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, *parents, str(name))
        else:
            yield "/".join(parents), name, value
