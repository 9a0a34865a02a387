"""No TPU is present. The strategy is TensorFlow's own, over cores that its resolver only claims to have."""

import types

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.tpu import tpu_replication
from tensorflow.python.tpu.ops import tpu_ops

from stationkeep._compat import graphs
from tests import toy
from tests.accelerators import steps

# TensorFlow's rewrite for the TPU replaces the first three, and only a TPU has kernels for the others.
REPLICATION = {
    "TPUReplicateMetadata",
    "TPUReplicatedInput",
    "TPUReplicatedOutput",
    "CrossReplicaSum",
    "AllToAll",
}
# Where a traced step stops. The second is where an earlier test has made TensorFlow use its MLIR bridge.
NO_TPU = "No OpKernel|no TPU_SYSTEM devices found"


class Claimed(tf.distribute.cluster_resolver.SimpleClusterResolver):
    def __init__(self, cores):
        super().__init__(tf.train.ClusterSpec({}))
        self._names = [f"/job:localhost/replica:0/task:0/device:TPU:{core}" for core in range(cores)]

    def get_tpu_system_metadata(self):
        devices = [types.SimpleNamespace(name=name) for name in self._names]
        return tf.tpu.experimental.TPUSystemMetadata(len(devices), 1, len(devices), None, devices)


@pytest.fixture
def tpu():
    """Its variables fall back to the CPU, where they cannot be packed."""

    def strategy(cores):
        made = tf.distribute.TPUStrategy(Claimed(cores))
        made._enable_packed_variable_in_eager_mode = False
        return made

    before = tf.config.get_soft_device_placement()
    tf.config.set_soft_device_placement(True)
    yield strategy
    tf.config.set_soft_device_placement(before)


def is_replicated(op):
    return "_tpu_replicate" in op.node_def.attr


def test_keras_gets_as_far_as_the_missing_kernels(keras, tpu):
    with tpu(2).scope():
        (model := steps.network(keras)).compile("sgd", steps.loss(keras))
        with pytest.raises(tf.errors.OpError, match=NO_TPU):
            model.fit(steps.data(), steps_per_epoch=1, verbose=0)


@pytest.mark.parametrize("way", steps.WAYS)
def test_every_way_in_gets_as_far_with_its_update_on_the_cores(keras, way, tpu, tmp_path):
    with tpu(2).scope(), steps.noting_loops() as loops:
        model = steps.network(keras, "mixed_bfloat16")
        with pytest.raises(tf.errors.OpError, match=NO_TPU):
            steps.WAYS[way](keras, model, steps.averaged(keras), steps.data(), steps.protections(), 2)
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        assert tf.summary.scalar("after_the_trace", 1.0, step=0)
    [loop] = loops
    on_host = list(steps.operations(loop.graph, enters=lambda op: not is_replicated(op)))
    on_cores = [op for op in on_host if is_replicated(op)]
    on_cores += [inner for op in on_cores for body in steps.bodies_of(op) for inner in steps.operations(body)]
    kernels = {tuple(weight.shape) for weight in model.trainable_weights if len(weight.shape) > 1}
    assert kernels <= steps.written_in(on_cores)
    assert not kernels & steps.written_in(op for op in on_host if not is_replicated(op))
    assert "CrossReplicaSum" in {op.type for op in on_cores}
    assert set(graphs.beyond_xla(op.node_def for op in on_cores)) <= REPLICATION


@pytest.fixture
def one_core_on_the_cpu(tpu, monkeypatch):
    """Fakes the TPU's own operations. For a single core they only pass values on."""
    fakes = {
        "tpu_replicate_metadata": lambda **_: tf.no_op(),
        "tpu_replicated_input": lambda inputs, **_: tf.identity(inputs[0]),
        "tpu_replicated_output": lambda value, *_, **__: [tf.identity(value)],
        "tpu_compilation_result": lambda: tf.constant(""),
        "cross_replica_sum": tf.identity,
        "all_to_all": lambda value, **_: tf.identity(value),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(tpu_ops, name, fake)
    monkeypatch.setattr(tpu_replication, "_TPU_REPLICATE_ATTR", "_on_the_cpu")
    return tpu(1)


@pytest.mark.parametrize(
    ("version", "way"), list(zip(["keras3", "tf_keras", "keras3", "tf_keras"], steps.WAYS, strict=True))
)
def test_the_step_for_a_tpu_computes_what_the_ordinary_one_does(version, way, one_core_on_the_cpu):
    keras, states = toy.KERAS[version], []
    for strategy in (tf.distribute.get_strategy(), one_core_on_the_cpu):
        with strategy.scope():
            model, optimizer = steps.network(keras, drops=False), steps.averaged(keras)
            steps.WAYS[way](keras, model, optimizer, steps.data(bad=2), steps.protections(), 4)
        assert int(optimizer.iterations.numpy()) == 3
        with optimizer.averaged_weights():
            states.append(model.get_weights())
    for ordinary, for_a_tpu in zip(*states, strict=True):
        np.testing.assert_allclose(for_a_tpu, ordinary, atol=1e-6, equal_nan=False)
