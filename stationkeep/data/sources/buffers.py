"""Saves and loads a `tf.data` iterator's own state, including the rows in its buffers.

Loading this state avoids a replay. It is saved only on request.
"""

import dataclasses
import functools
import json
from collections.abc import Callable

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat import stages
from stationkeep._compat.iterator_state import with_moved_paths
from stationkeep.checkpoints.extras import ROWS, Extras
from stationkeep.data import outline
from stationkeep.data.sources.dataset_source import DatasetSource


@dataclasses.dataclass
class Buffers:
    """The state of an iterator after it has read `elements` elements of a pass.

    Attributes:
        encode: Returns the state as a string. Encoding is slower than reading, so it may run in another thread.
        counts: The passes that each random stage has made. The state lacks this for a shuffle between two passes.
        paths: The file paths that the state may contain.
    """

    elements: int
    encode: Callable[[], tf.Tensor]
    counts: list[int]
    paths: list[str]

    @classmethod
    def read(
        cls, iterator: tf.data.Iterator, probes: list[tf.data.Iterator], elements: int, paths: list[str]
    ) -> "Buffers | None":
        """Reads the iterator's state, or returns None if TensorFlow cannot save it, as with a generator."""
        counts = [stages.passes_seen_by(probe) for probe in probes]
        before = None
        while before != counts:  # Prefetching may begin a pass in between.
            try:
                pending = [compat.read_state(iterator)]
            except (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError):
                return None
            before, counts = counts, [stages.passes_seen_by(probe) for probe in probes]
        # `pop` frees the unencoded copy of the state once it has been encoded.
        return cls(elements, functools.cache(lambda: tf.io.serialize_tensor(pending.pop())), counts, paths)

    def save_to(self, extras: Extras, prefix: str) -> None:
        extras.unencoded[f"{prefix}/{ROWS}"] = self.encode
        about = {"elements": self.elements, "counts": self.counts, "paths": self.paths}
        extras.positions[f"{prefix}/pipeline"] = tf.constant(json.dumps(about))

    @classmethod
    def saved_in(
        cls, extras: Extras, prefix: str, elements_at: Callable[[int], int], behind: int
    ) -> "Buffers | None":
        """Returns the state that a checkpoint holds under `prefix`, or None if it holds none.

        If the checkpoint does not record the number of elements, that is `elements_at(n)`: the elements read up to
        `n` batches before the checkpoint. `n` is the saved count, or else `behind`.
        """
        if (state := extras.positions.get(f"{prefix}/{ROWS}")) is None:
            return None
        about = json.loads(extras.positions.get(f"{prefix}/pipeline", tf.constant("{}")).numpy())
        probes = sorted(
            (key for key in extras.positions if key.startswith(f"{prefix}/passes/")),
            key=lambda k: (len(k), k),
        )
        return cls(
            about.get("elements", elements_at(int(extras.positions.get(f"{prefix}/behind", behind)))),
            lambda: state,
            about.get("counts") or [stages.passes_in(extras.positions[key]) for key in probes],
            outline.paths_saved_in(about),
        )

    def load(self, iterator: tf.data.Iterator, source: DatasetSource, probes: list[tf.data.Iterator]) -> bool:
        """Loads the state into `iterator`, and returns whether it fitted. If not, the iterator is exhausted."""
        state = self.encode()
        moves = outline.moves(self.paths, outline.paths_read(source.pipeline))
        try:
            compat.load_position(iterator, with_moved_paths(state, moves) if moves else state)
        except tf.errors.OpError:
            return False
        for stage, count, probe in zip(source.random_stages(), self.counts, probes, strict=False):
            if stages.reshuffles(stage):
                stages.set_passes(stage, count, probe)
        return True
