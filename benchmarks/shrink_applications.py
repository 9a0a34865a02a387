"""Prunes half of the channels of ResNet50 and MobileNetV2, shrinks them, and compares outputs, size and latency.

    python -m benchmarks.shrink_applications

The weights are random, which changes neither size nor speed.
"""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import stationkeep as sk
from benchmarks.speed.rounds import milliseconds, race, ratio, row, table, timed
from stationkeep import actions, optimization

SHAPE, ROUNDS = (8, 224, 224, 3), 12


def build_pruned(library: Any, name: str, images: tf.Tensor) -> Any:
    library.utils.set_random_seed(0)
    model = getattr(library.applications, name)(weights=None, include_top=False, input_shape=SHAPE[1:])
    random = np.random.default_rng(0)
    # Fresh biases are zero, which would hide a channel that is not silent.
    for layer in model.layers:
        for attribute, (low, high) in {"bias": (-0.2, 0.2), "beta": (-0.2, 0.2), "gamma": (0.1, 0.5)}.items():
            if (weight := getattr(layer, attribute, None)) is not None:
                weight.assign(random.uniform(low, high, weight.shape).astype("float32"))
        if hasattr(layer, "momentum"):
            layer.momentum = 0.0  # The one step below then sets the statistics.
    sk.Trainer(
        model,
        optimizer=library.optimizers.SGD(0.0),
        loss=lambda _, features: tf.reduce_mean(features, axis=(1, 2, 3)),
        train_data=tf.data.Dataset.from_tensors((images, tf.zeros(len(images)))).repeat(),
        actions=[actions.MagnitudePruning(0.5, pattern="structured", begin_step=0, end_step=0)],
        progress=False,
    ).fit(1)
    return model


def main() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    images = tf.random.stateless_normal(SHAPE, (0, 0))
    table("Model", "Keras", "Largest output", "Largest difference", "Parameters", "Original", "Latency")
    for name in ("ResNet50", "MobileNetV2"):
        for library in (keras, tf_keras):
            original = build_pruned(library, name, images)
            models = {"original": original, "shrunk": optimization.shrink(original)}
            calls = {key: functools.partial(tf.function(model), images) for key, model in models.items()}
            expected, found = (call().numpy() for call in calls.values())
            seconds = race({key: timed(call) for key, call in calls.items()}, ROUNDS)
            row(
                name,
                library.__name__,
                f"{np.abs(expected).max():.2f}",
                f"{np.abs(found - expected).max():.1e}",
                f"{models['shrunk'].count_params() / original.count_params():.3f}x",
                milliseconds(seconds, "original"),
                ratio(seconds, "shrunk", "original"),
            )


if __name__ == "__main__":
    main()
