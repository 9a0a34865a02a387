"""Reads and sets the global seed generators of Keras 3 and TensorFlow. Their public getters would create them."""

import tensorflow as tf
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.random.seed_generator import global_seed_generator
from tensorflow.python.ops import stateful_random_ops


def read_global_seeds() -> dict[str, list[int]]:
    found = {
        "keras": get_global_attribute("global_seed_generator"),
        "tf": stateful_random_ops.global_generator,
    }
    return {name: each.state.numpy().tolist() for name, each in found.items() if each is not None}


def write_global_seeds(states: dict[str, list[int]]) -> None:
    for name, state in states.items():
        variable = (global_seed_generator() if name == "keras" else tf.random.get_global_generator()).state
        variable.assign(tf.constant(state, variable.dtype))
