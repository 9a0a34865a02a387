"""What a run saves beside a checkpoint, which stays an ordinary TensorFlow one."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep.checkpoints.files import bundles, ledger
from stationkeep.checkpoints.files.directory import CheckpointDirectory

_STATE, _INPUT, BUFFERS, RESTORED = "state", "input", "buffers", "restored"
# Among the restored weights, the key of their step and their scores.
RESTORED_EVALUATION = "_evaluation"
# The end of the key of a position that holds training rows.
ROWS = "iterator"
_JSON_KEY = "json"


@dataclasses.dataclass
class Extras:
    """The state of a run that an ordinary checkpoint does not hold."""

    values: dict[str, Any] = dataclasses.field(default_factory=dict)  # JSON.
    tensors: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    # What each worker has of its own, such as its position in the data. An evaluation does not read it.
    positions: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    # Further positions, which take long to encode. The thread that writes them does that.
    unencoded: dict[str, Callable[[], tf.Tensor]] = dataclasses.field(default_factory=dict)
    # In a restore, the names of the settings that differ from the checkpoint's. They are not stored.
    changed: set[str] = dataclasses.field(default_factory=set)

    def encode_positions(self) -> None:
        self.positions |= {key: encode() for key, encode in self.unencoded.items()}
        self.unencoded = {}

    def files(self, name: str, fingerprint: str) -> dict[str, Any]:
        """Returns the tensors of each file that goes with the checkpoint of that name and fingerprint."""
        self.encode_positions()
        positions, buffers = apart_from_rows(self.positions)
        header = {"format": ledger.FORMAT, "of": fingerprint, "has_input": bool(positions)}
        text = tf.constant(json.dumps({**header, "values": self.values}))
        parts = {_STATE: {_JSON_KEY: text, **self.tensors}, _INPUT: positions, BUFFERS: buffers}
        return {f"{part}.{name}": tensors for part, tensors in parts.items() if tensors}

    @classmethod
    def read(
        cls, directory: CheckpointDirectory, entry: ledger.Entry, fingerprint: str, *, with_input: bool
    ) -> "Extras | None":
        """Reads the state beside a checkpoint. Returns None if another program wrote that, perhaps over one of ours."""
        prefix = directory.extras_prefix(entry, _STATE)
        if not entry.has_extras and not directory.storage.exists(f"{prefix}.index"):
            return None
        try:
            tensors = dict(bundles.Bundle(prefix, directory.storage).items())
            document = json.loads(tensors.pop(_JSON_KEY).numpy())
            if document["format"] > ledger.FORMAT:
                raise ledger.newer_format(directory.path, document["format"])
            if document["of"] != fingerprint:
                return None
            positions = {}
            if with_input and document["has_input"]:
                prefix = directory.extras_prefix(entry, _INPUT)
                positions = dict(bundles.Bundle(prefix, directory.storage).items())
        except bundles.Damaged as error:
            raise bundles.Damaged(f"the state saved with it, {prefix}, is damaged: {error}") from error
        prefix = directory.extras_prefix(entry, BUFFERS)
        if positions and directory.storage.exists(f"{prefix}.index"):
            with contextlib.suppress(bundles.Damaged, PermissionError):  # A replay leads to the same place.
                positions |= dict(bundles.Bundle(prefix, directory.storage).items())
        return cls(document["values"], tensors, positions)


def apart_from_rows(positions: dict[str, tf.Tensor]) -> tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]:
    """Splits positions into those that hold no training row, and those that do."""
    rows = {key: value for key, value in positions.items() if key.endswith(f"/{ROWS}")}
    return {key: value for key, value in positions.items() if key not in rows}, rows
