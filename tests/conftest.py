import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras as keras3
import pytest
import tensorflow as tf
import tf_keras

# Four real CPU devices for the strategies. This must precede TensorFlow's first operation.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)

# Tracing makes millions of objects, and collecting after every few hundred slows it by a fifth.
gc.freeze()
gc.set_threshold(100_000, 20, 20)


@pytest.fixture(params=[tf_keras, keras3], ids=["tf_keras", "keras3"])
def keras(request):
    """Each Keras version in turn."""
    return request.param
