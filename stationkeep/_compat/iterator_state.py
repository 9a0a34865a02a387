"""Edits the saved position of an iterator, which TensorFlow's public API treats as opaque.

A position is a list of variants, each of which holds one compressed list of tensors.
"""

import re
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from google.protobuf.internal.decoder import _DecodeVarint
from tensorflow.core.framework.dataset_pb2 import CompressedElement
from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto


def with_moved_paths(position: tf.Tensor, moves: dict[str, str]) -> tf.Tensor:
    """Returns the position with its file names changed: `moves` maps each old prefix to a new one.

    A position names the files that are open or waiting in a buffer.
    """
    targets = {
        old.encode(errors="surrogateescape"): new.encode(errors="surrogateescape")
        for old, new in moves.items()
    }
    pattern = re.compile(b"|".join(b"^" + re.escape(old) for old in sorted(targets, key=len, reverse=True)))
    moved = np.frompyfunc(lambda text: pattern.sub(lambda found: targets[found[0]], text), 1, 1)

    def edit(_: bytes, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return [
            tf.constant(moved(np.array(t.numpy(), object)), tf.string) if t.dtype == tf.string else t
            for t in tensors
        ]

    return _edited(position, tf.string, edit)


def with_number(position: tf.Tensor, key: bytes, number: int) -> tf.Tensor:
    """Returns the position with `number` in place of each integer whose name ends in `key`."""

    def edit(names: bytes, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        named = zip(names.split(b"@@")[1:], tensors, strict=True)
        return [tf.constant(number, tf.int64) if name.endswith(key) else tensor for name, tensor in named]

    return _edited(position, tf.int64, edit)


def _edited(
    position: tf.Tensor, dtype: tf.DType, edit: Callable[[bytes, list[tf.Tensor]], list[tf.Tensor]]
) -> tf.Tensor:
    """Returns the position after `edit` has replaced the tensors of each stage that has a tensor of `dtype`."""
    state = TensorProto.FromString(position.numpy())
    parts = list(_variants(state))
    for part in parts:
        [packed] = part.tensors
        components = CompressedElement.FromString(packed.variant_val[0].metadata).component_metadata
        dtypes = [each.dtype for each in components]
        if dtype in dtypes:
            tensors = tf.raw_ops.UncompressElement(
                compressed=tf.io.parse_tensor(packed.SerializeToString(), tf.variant),
                output_types=dtypes,
                output_shapes=[None] * len(dtypes),
            )
            compressed = tf.raw_ops.CompressElement(components=edit(part.metadata, tensors))
            packed.ParseFromString(tf.io.serialize_tensor(compressed).numpy())
    edited = TensorProto(dtype=state.dtype, tensor_shape=state.tensor_shape, variant_val=parts)
    return tf.constant(edited.SerializeToString())


def _variants(state: TensorProto) -> Iterator[VariantTensorDataProto]:
    """Yields the variants of a serialized tensor, whose content is all their lengths and then all their bytes."""
    content = state.tensor_content
    start = 0
    lengths = []
    for _ in range(state.tensor_shape.dim[0].size):
        length, start = _DecodeVarint(content, start)
        lengths.append(length)
    for length in lengths:
        yield VariantTensorDataProto.FromString(content[start : start + length])
        start += length
