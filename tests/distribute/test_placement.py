from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from stationkeep import distribute

GRID = [["/cpu:0", "/cpu:1"], ["/cpu:2", "/cpu:3"]]
X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


@pytest.fixture
def strategy():
    return distribute.LogicalDeviceStrategy(GRID)


def cpus(strategy, value):
    parts = strategy.experimental_local_results(value)
    return [
        int((part.device if isinstance(part, tf.Variable) else part.backing_device)[-1]) for part in parts
    ]


def test_variables_go_to_the_chosen_column(strategy):
    with strategy.scope():
        first = tf.Variable(0.0)
        with distribute.logical_device(1):
            second = tf.Variable(0.0)
            with strategy.extended.experimental_logical_device(0):
                innermost = tf.Variable(0.0)
        with strategy.extended.colocate_vars_with(second):
            slot = tf.Variable(0.0)
    assert [cpus(strategy, v) for v in (first, second, innermost, slot)] == [[0, 2], [1, 3], [0, 2], [1, 3]]


@pytest.mark.parametrize("mode", ["eager", "function around", "function inside"])
def test_operations_go_to_the_replicas_own_device(strategy, mode):
    traced = []

    def step():
        results = []
        for place in (
            distribute.logical_device(1),
            tf.distribute.get_replica_context().experimental_logical_device(0),
            strategy.extended.experimental_logical_device(1),
        ):
            with place:
                results.append(tf.random.normal([2]))
        traced.append([int(result.device[-1]) for result in results])
        return results

    def run():
        return strategy.run(tf.function(step) if mode == "function inside" else step)

    results = tf.function(run)() if mode == "function around" else run()
    assert traced == [[1, 0, 1], [3, 2, 3]]
    assert [cpus(strategy, result) for result in results] == [[1, 3], [0, 2], [1, 3]]


@pytest.mark.filterwarnings("ignore:logical_device")
def test_a_partitioned_model_trains_saves_and_restores_as_on_one_device(keras, strategy, tmp_path):
    def build(strategy):
        with strategy.scope():
            layers = []
            for index in range(2):
                with distribute.logical_device(index):
                    layers.append(keras.layers.Dense(3, "tanh", True, keras.initializers.HeNormal(index + 1)))
                    layers[-1].build((None, 3))
            optimizer = keras.optimizers.Adam(0.01)
            variables = [v for layer in layers for v in layer.trainable_variables]
            optimizer.build(variables)

        def step(x):
            with tf.GradientTape() as tape:
                for index, layer in enumerate(layers):
                    with distribute.logical_device(index):
                        x = layer(x)
                loss = tf.reduce_sum(x**2) / len(X)
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

        run = tf.function(lambda batch: strategy.run(step, (batch,)))
        batch = strategy.experimental_distribute_values_from_function(
            lambda c: tf.constant(np.split(X, c.num_replicas_in_sync)[c.replica_id_in_sync_group])
        )

        def train():
            for _ in range(3):
                run(batch)
            return np.concatenate([v.numpy().ravel() for v in variables])

        return tf.train.Checkpoint(first=layers[0], second=layers[1], optimizer=optimizer), train

    placed, train_placed = build(strategy)
    plain, train_plain = build(tf.distribute.get_strategy())
    np.testing.assert_allclose(train_placed(), train_plain(), atol=1e-6)
    saved = placed.write(str(tmp_path / "ckpt"))
    train_placed()
    placed.read(saved).assert_consumed()
    np.testing.assert_allclose(train_placed(), train_plain(), atol=1e-6)
    plain.read(saved).assert_consumed()

    held = [placed.first.kernel, placed.second.kernel, placed.optimizer.variables[-1]]
    held = [v if isinstance(v, tf.Variable) else v.value for v in held]
    assert [cpus(strategy, v) for v in held] == [[0, 2], [1, 3], [1, 3]]


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (["/cpu:0", "/cpu:1"], "equally long rows"),
        ([["/cpu:0", "/cpu:1"], ["/cpu:2"]], "equally long rows"),
        ([[]], "at least one device"),
        ([["/cpu:0", "/cpu:9"]], "names '/cpu:9', but the devices are"),
        ([["/cpu:0"], ["CPU:0"]], "twice"),
    ],
)
def test_bad_grids(devices, message):
    with pytest.raises(ValueError, match=message):
        distribute.LogicalDeviceStrategy(devices)


def test_an_absent_logical_device(strategy):
    with (
        strategy.scope(),
        pytest.raises(ValueError, match="no logical device 2"),
        distribute.logical_device(2),
    ):
        pass
    with pytest.warns(UserWarning, match="places nothing"):
        distribute.logical_device(1)


def test_outside_compilation_runs_on_the_host(strategy):
    result = strategy.run(lambda: distribute.outside_compilation(tf.add, 1.0, 2.0))
    assert cpus(strategy, result) == [0, 0]
    assert strategy.reduce("SUM", result, None) == 6


def test_a_tpu_strategy_gets_tensorflows_own_calls(monkeypatch):
    fake, outside = mock.Mock(spec=tf.distribute.TPUStrategy), mock.Mock()
    monkeypatch.setattr(tf.distribute, "get_strategy", lambda: fake)
    monkeypatch.setattr(tf.compat.v1.tpu, "outside_compilation", outside)
    assert distribute.logical_device(1) is fake.extended.experimental_logical_device.return_value
    assert distribute.outside_compilation(abs, -1) is outside.return_value
    fake.extended.experimental_logical_device.assert_called_once_with(1)
    outside.assert_called_once_with(abs, -1)
