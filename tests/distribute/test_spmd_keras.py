"""Keras on a mesh, against the same training on one device."""

import contextlib

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from stationkeep import distribute

dtensor = tf.experimental.dtensor
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(11, 4, 4, 1)).astype("float32")
TOKENS = RANDOM.integers(6, size=(11, 2)).astype("int32")
LABELS = RANDOM.normal(size=(11, 2)).astype("float32")


def assert_all_close(actual, expected, tolerance=1e-5):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance)


def seeded(keras, seed):
    return {"kernel_initializer": keras.initializers.GlorotUniform(seed)}


@pytest.fixture
def generator():
    tf_keras.backend.experimental.enable_tf_random_generator()
    yield
    tf_keras.backend.experimental.disable_tf_random_generator()
    tf_keras.mixed_precision.set_global_policy("float32")


def convolutional(dropout):
    layers = tf_keras.layers
    return tf_keras.Sequential(
        [
            layers.Conv2D(2, 3, activation="relu", input_shape=(4, 4, 1), **seeded(tf_keras, 1)),
            layers.Flatten(),
            layers.Dropout(dropout, seed=3),
            layers.Dense(2, **seeded(tf_keras, 2)),
        ]
    )


@pytest.mark.parametrize(
    ("mode", "optimizer", "policy", "rows"),
    [
        ("eager", "adam", "float32", 8),
        ("eager", "object", "mixed_float16", 8),
        ("graph", "object", "float32", 11),  # The mesh does not divide the last batch, of 3.
        ("graph", "adam", "mixed_float16", 8),
        ("jit", "adam", "float32", 8),
        ("jit", "object", "mixed_float16", 8),
    ],
)
def test_fit_evaluate_and_predict_match_one_device(generator, mode, optimizer, policy, rows):
    tf_keras.mixed_precision.set_global_policy(policy)
    x, y = IMAGES[:rows], LABELS[:rows]

    def train(scope, **options):
        with scope:
            # The dropout runs, but is too rare to drop anything: its masks depend on the mesh.
            model = convolutional(dropout=1e-9)
            model.compile(tf_keras.optimizers.Adam() if optimizer == "object" else "adam", "mse", **options)
        history = model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0).history
        loss = model.evaluate(x, y, batch_size=8, verbose=0)
        return [model.predict(x, batch_size=8, verbose=0), history["loss"], loss, *model.get_weights()]

    strategy = distribute.SPMDStrategy({"batch": 4})
    actual = train(strategy.scope(), run_eagerly=mode == "eager", jit_compile=mode == "jit")
    assert actual[0].dtype == ("float32" if policy == "float32" else "float16")
    expected = train(contextlib.nullcontext(), run_eagerly=True)
    assert_all_close(actual[:3], expected[:3], 1e-5 if policy == "float32" else 5e-3)
    assert_all_close(actual[3:], expected[3:], 1e-5 if policy == "float32" else 2e-4)


def test_a_custom_loop_matches_one_device_and_moves_by_checkpoint(keras, tmp_path):
    def build(strategy):
        with strategy.scope():
            model = keras.Sequential(
                [
                    keras.Input([2], dtype="int32"),
                    keras.layers.Embedding(6, 4, keras.initializers.RandomNormal(0, 1, seed=1)),
                    keras.layers.Flatten(),
                    keras.layers.Dense(4, use_bias=False, name="hidden", **seeded(keras, 2)),
                    keras.layers.BatchNormalization(),
                    keras.layers.Dense(2, name="head", **seeded(keras, 3)),
                ]
            )
            optimizer = keras.optimizers.Adam(0.01)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
            gradients = tape.gradient(loss, model.trainable_variables)
            if not isinstance(strategy, distribute.SPMDStrategy):
                # A mesh makes them dense. Keras 3's sparse Adam treats a repeated token differently.
                gradients = map(tf.convert_to_tensor, gradients)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
            return loss

        run = tf.function(lambda batch: strategy.run(step, batch))
        data = tf.data.Dataset.from_tensor_slices((TOKENS, LABELS)).batch(4, drop_remainder=True)
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        return checkpoint, lambda: [run(b).numpy() for b in strategy.experimental_distribute_dataset(data)]

    layouts = {"hidden/kernel": [None, "model"], "kernel|embeddings": ["model", None]}
    split, split_epoch = build(distribute.SPMDStrategy({"batch": 2, "model": 2}, layouts))
    plain, plain_epoch = build(tf.distribute.get_strategy())
    assert_all_close(split_epoch(), plain_epoch())
    assert_all_close(split.model.get_weights(), plain.model.get_weights())
    assert_all_close(split.model(TOKENS), plain.model(TOKENS))

    for shape, block in [((8, 4), (8, 2)), ((4, 2), (2, 2)), ((6, 4), (3, 4))]:
        held = [v for v in [*split.model.weights, *split.optimizer.variables] if v.shape == shape]
        held = [v.value if isinstance(v, keras3.Variable) else v for v in held]
        assert [dtensor.unpack(v.read_value())[0].shape for v in held] == [block] * 3

    # Each side in turn runs ahead and hands over. The next losses agree only if the slots came too.
    for ahead, ahead_epoch, behind, behind_epoch in [
        (split, split_epoch, plain, plain_epoch),
        (plain, plain_epoch, split, split_epoch),
    ]:
        ahead_epoch()
        behind.read(ahead.write(str(tmp_path / "ckpt"))).assert_consumed()
        assert_all_close(behind_epoch(), ahead_epoch())


def test_a_model_built_by_its_first_step_is_split_and_drops_other_units_on_each_device(keras, generator):
    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden = keras.layers.Dense(64, kernel_initializer="ones", name="hidden")
            self.dropout = keras.layers.Dropout(0.5, seed=1)

        def call(self, x, training=False):
            return self.dropout(self.hidden(x), training=training)

    strategy = distribute.SPMDStrategy({"batch": 2, "model": 2}, {"hidden/kernel": [None, "model"]})
    with strategy.scope():
        model = Lazy()
    run = tf.function(lambda x: strategy.run(model, (x,), {"training": True}))
    rows = np.concatenate([run(strategy._put_batch(tf.ones([2, 1]))) for _ in range(2)])
    assert set(rows.ravel()) == {0, 2}
    assert len(np.unique(rows.reshape(8, 32), axis=0)) == 8
    kernel = model.hidden.kernel
    assert dtensor.unpack((kernel.value if keras is keras3 else kernel).read_value())[0].shape == (1, 32)


def test_keras_3_fits_as_on_one_device():
    def train(scope):
        with scope:
            model = keras3.Sequential([keras3.Input([2]), keras3.layers.Dense(2, **seeded(keras3, 1))])
            model.compile("sgd", "mse")
        history = model.fit(TOKENS, LABELS, batch_size=8, epochs=2, shuffle=False, verbose=0).history
        return [history["loss"], model.predict(TOKENS, batch_size=11, verbose=0)]

    strategy = distribute.SPMDStrategy({"batch": 2, "model": 2}, {"kernel": ["model", None]})
    assert_all_close(train(strategy.scope()), train(contextlib.nullcontext()))


def test_a_split_model_prints_its_summary_and_exports_for_one_device(tmp_path):
    with distribute.SPMDStrategy({"model": 2}, {"kernel": [None, "model"]}).scope():
        model = tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=[2])])
    model.summary(print_fn=(lines := []).append)
    assert any(line.startswith("Total params: 6") for line in lines)
    tf.saved_model.save(model, str(tmp_path))
    assert_all_close(tf.saved_model.load(str(tmp_path))(LABELS), LABELS @ model.get_weights()[0])
