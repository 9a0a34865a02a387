"""A `tf.data` iterator's own state, with the rows in its buffers. It spares a replay, and is saved only on request."""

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
    """The state after `elements` of a pass.

    Attributes:
        encode: Gives it as a string, in any thread. That takes longer than reading it, and need not hold training up.
        counts: The passes of each random stage. The state lacks that of a shuffle which is between two.
        paths: The files that it may name.
    """

    elements: int
    encode: Callable[[], tf.Tensor]
    counts: list[int]
    paths: list[str]

    @classmethod
    def read(
        cls, iterator: tf.data.Iterator, probes: list[tf.data.Iterator], elements: int, paths: list[str]
    ) -> "Buffers | None":
        """Returns None if TensorFlow cannot save the state, as that of a generator."""
        counts = [stages.passes_seen_by(probe) for probe in probes]
        before = None
        while before != counts:  # Prefetching may begin a pass in between.
            try:
                pending = [compat.read_state(iterator)]
            except (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError):
                return None
            before, counts = counts, [stages.passes_seen_by(probe) for probe in probes]
        # Once the state is encoded, its first copy is let go.
        return cls(elements, functools.cache(lambda: tf.io.serialize_tensor(pending.pop())), counts, paths)

    def save_to(self, extras: Extras, prefix: str) -> None:
        extras.unencoded[f"{prefix}/{ROWS}"] = self.encode
        about = {"elements": self.elements, "counts": self.counts, "paths": self.paths}
        extras.positions[f"{prefix}/pipeline"] = tf.constant(json.dumps(about))

    @classmethod
    def saved_in(
        cls, extras: Extras, prefix: str, elements_at: Callable[[int], int], behind: int
    ) -> "Buffers | None":
        """`elements_at` gives the elements up to so many batches before the checkpoint, which `behind` may count."""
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
        """Returns False if the pipeline does not take it, which leaves the iterator at an end."""
        state, moves = self.encode(), outline.moves(self.paths, outline.paths_read(source.pipeline))
        try:
            compat.load_position(iterator, with_moved_paths(state, moves) if moves else state)
        except tf.errors.OpError:
            return False
        for stage, count, probe in zip(source.random_stages(), self.counts, probes, strict=False):
            if stages.reshuffles(stage):
                stages.set_passes(stage, count, probe)
        return True
