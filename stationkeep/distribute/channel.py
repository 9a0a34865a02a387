"""Sends bytes between workers, over collectives whose keys never clash with those of a training step."""

import itertools

import numpy as np
import tensorflow as tf

# TensorFlow counts its own group keys up from 1, and by 1,000 for each further strategy.
_EVERYONE = 0x534B0000
_WORD = np.dtype("<i8")
# Most messages fit in this many bytes, and so take one round.
_SHORT = 256


class Channel:
    """A connection between the workers of a cluster.

    No call has a time limit. A call waits for a slow worker, and TensorFlow ends it if a worker has died.
    """

    def __init__(self, index: int, size: int, host: str) -> None:
        self._index = index
        self._size = size
        self._host = host
        self._transfers = [itertools.count(1) for _ in range(size)]

    def all_gather(self, message: bytes) -> list[bytes]:
        """Sends `message` to all workers, and returns every worker's message in the order of their indices."""
        lengths, messages = self._round(message, _SHORT)
        if max(lengths) > _SHORT:
            _, messages = self._round(message, 1 << max(lengths).bit_length())
        return messages

    def _round(self, message: bytes, width: int) -> tuple[list[int], list[bytes]]:
        row = np.concatenate([[self._index, len(message)], _words(message[:width], width)])
        with tf.device(self._host):
            # TensorFlow remembers each instance key for ever, with its shape, so there is one for each width.
            rows = tf.raw_ops.CollectiveGatherV2(
                input=row[None],
                group_size=self._size,
                group_key=_EVERYONE,
                instance_key=width.bit_length(),
                ordering_token=[],
            ).numpy()
        rows = rows[np.argsort(rows[:, 0])]
        return rows[:, 1].tolist(), [row[2:].tobytes()[: row[1]] for row in rows]

    def send_to_chief(self, message: bytes) -> None:
        with tf.device(self._host):
            tf.raw_ops.CollectiveBcastSendV2(input=_words(message, len(message)), **self._pair(self._index))

    def receive(self, sender: int, length: int) -> bytes:
        with tf.device(self._host):
            shape = [_word_count(length)]
            words = tf.raw_ops.CollectiveBcastRecvV2(shape=shape, T=tf.int64, **self._pair(sender))
        return words.numpy().view(np.uint8)[:length].tobytes()

    def _pair(self, worker: int) -> dict[str, int]:
        """Returns the keys for a transfer between `worker` and the chief, which reaches no other worker."""
        return {
            "group_size": 2,
            "group_key": _EVERYONE + worker,
            "instance_key": (1 << 30) + next(self._transfers[worker]) * self._size + worker,
        }


def _word_count(length: int) -> int:
    return -(-length // _WORD.itemsize)


def _words(message: bytes, length: int) -> np.ndarray:
    """Pads `message` and returns it as int64 words, since collectives carry neither strings nor single bytes."""
    return np.frombuffer(message.ljust(_word_count(length) * _WORD.itemsize, b"\0"), _WORD)
