"""Tells whether op determinism is on. TensorFlow has a public way to turn it on, and none to ask."""

from tensorflow.python.framework import config


def are_ops_deterministic() -> bool:
    return bool(config.is_op_determinism_enabled())
