"""`shrink` on whole models: nested, shared, real, half understood, saved, and refused."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from stationkeep._compat.layers import layers_in
from stationkeep.optimization import shrink
from tests import toy
from tests.optimization.pruned_models import inputs_for, prune, randomised, shrunk, widths

pytestmark = pytest.mark.filterwarnings("error:.*(not understood|had to stay|not compared):UserWarning")


def stack(keras, *layers, shape=(5,)):
    return randomised(keras.Sequential([keras.Input(shape), *layers]))


def around(keras, *middle):
    dense = keras.layers.Dense
    return stack(keras, dense(8, name="a"), *middle, dense(6, name="b"), dense(3, name="z"))


def nested_model(keras):
    L = keras.layers
    inner = keras.Input((8,))
    body = keras.Sequential([L.Dense(6, "relu", name="c"), L.Dense(8, name="d"), L.BatchNormalization()])
    block = keras.Model(inner, [L.Add()([inner, body(inner)]), L.Dense(4, name="e")(inner)])
    inputs = {"left": keras.Input((5,), name="left"), "right": keras.Input((4,), name="right")}
    left, side = block(L.Dense(8, name="a")(inputs["left"]))
    right, _ = block(L.Dense(8, "sigmoid", name="b")(inputs["right"]))
    features = L.Dense(6, name="f")(L.Concatenate()([left, right, side]))
    return randomised(
        keras.Model(inputs, {"features": features, "class": L.Dense(3, "softmax", name="z")(features)})
    )


def test_nested_and_shared_models_with_several_inputs_and_outputs(keras):
    prune(model := nested_model(keras))
    config = model.to_json()
    assert widths(shrunk(model)) == {"a": 4, "b": 4, "c": 3, "d": 4, "e": 2, "f": 6, "z": 3}
    assert model.to_json() == config


def test_a_sequential_model_that_repeats_a_layer():
    keras = toy.tf_keras  # Keras 3 refuses one.
    prune(model := around(keras, *[keras.layers.Dense(8, "tanh", name="c")] * 2))
    assert widths(shrunk(model)) == {"a": 4, "c": 4, "b": 3, "z": 3}


def test_it_loads_without_this_package(tmp_path):
    for name, keras in toy.KERAS.items():
        inputs = keras.Input((5,))
        x = keras.layers.Dense(8)(inputs)
        x = x + keras.Sequential([keras.layers.Dense(8), keras.layers.BatchNormalization()])(x) * 2.0
        prune(model := randomised(keras.Model(inputs, keras.layers.Dense(3)(x))))
        shrunk(model).save(tmp_path / f"{name}.keras")
        np.savez(tmp_path / name, x=inputs_for(model), y=model(inputs_for(model)))
    program = """
import sys
sys.modules["stationkeep"] = None
import keras, numpy as np, tf_keras
for name, library in {"keras3": keras, "tf_keras": tf_keras}.items():
    model, data = library.models.load_model(f"{name}.keras"), np.load(f"{name}.npz")
    assert model.count_params() == 24 + 20 + 16 + 15
    np.testing.assert_allclose(model(data["x"]), data["y"], atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.fixture
def in_float64(keras):
    """Fifty random layers magnify float32's rounding until it could hide a small mistake."""
    policy = keras.mixed_precision.global_policy()
    keras.backend.set_floatx("float64")
    keras.mixed_precision.set_global_policy("float64")
    yield
    keras.backend.set_floatx("float32")
    keras.mixed_precision.set_global_policy(policy)


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet50"])
def test_keras_applications(keras, name, in_float64):
    model = randomised(
        getattr(keras.applications, name)(weights=None, include_top=False, input_shape=(32, 32, 3))
    )
    # Random statistics would let the activations grow or die out, layer by layer.
    images = tf.random.stateless_normal((8, 32, 32, 3), (0, 0), dtype=tf.float64)
    norms = [layer for layer in model.layers if hasattr(layer, "moving_mean")]
    prune(model)
    for layer in norms:
        layer.momentum = 0.0
        layer.gamma.assign(layer.gamma * 0.25)
    model(images, training=True)
    assert shrunk(model, images, tolerance=1e-10).count_params() <= 0.35 * model.count_params()


def test_the_result_trains_and_keeps_names_settings_and_frozen_layers(keras):
    def decay(weight):
        return 0.01 * tf.reduce_sum(weight**2)

    L, start = keras.layers, keras.initializers.Constant(np.arange(6.0))
    frozen = keras.Sequential([L.Dense(8, name="a"), L.BatchNormalization(name="norm")], name="base")
    model = stack(
        keras, frozen, L.Dense(6, kernel_regularizer=decay, bias_initializer=start, name="b"), L.Dense(1)
    )
    prune(model)
    frozen.trainable = False
    frozen.get_layer("a").trainable = True
    small = shrunk(model)
    flags = [
        {layer.name: layer.trainable for layer in layers_in([each]) if layer.weights}
        for each in (model, small)
    ]
    assert flags[0] == flags[1]
    assert isinstance(small, keras.Sequential) and small.get_layer("b").kernel_regularizer is decay
    small.compile("sgd", "mse")
    losses = small.fit(inputs_for(model), np.ones((3, 1)), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("mixed_bfloat16", 0.02)])
def test_other_dtypes(keras, dtype, tolerance):
    dense = [
        keras.layers.Dense(8, "sigmoid", dtype=dtype, name="a"),
        keras.layers.Dense(3, dtype=dtype, name="z"),
    ]
    model = stack(keras, *dense)
    model.set_weights([weight * 3 for weight in model.get_weights()])
    prune(model)
    small = shrunk(model, tolerance=tolerance)
    assert widths(small) == {"a": 4, "z": 3} and small.get_layer("a").dtype_policy.name == dtype


def test_a_bias_takes_over_the_constants_that_the_channels_pattern_leaves(keras):
    L = keras.layers
    layers = [L.Conv2D(8, 3, name="a"), L.BatchNormalization(), L.Activation("softplus")]
    layers += [
        L.Conv2D(6, 2, use_bias=False, name="b"),
        L.Activation("sigmoid"),
        L.Flatten(),
        L.Dense(3, name="z"),
    ]
    prune(model := stack(keras, *layers, shape=(5, 5, 2)), pattern="channels", variables=["a", "b"])
    assert widths(shrunk(model)) == {"a": 4, "b": 3, "z": 3}


@pytest.mark.parametrize("obstacle", ["same padding", "zero padding", "two calls", "forced dropout"])
def test_a_constant_that_no_bias_can_take_over_stays(keras, obstacle):
    L, inputs = keras.layers, keras.Input((5, 5, 2))
    x, last = L.Conv2D(8, 1, name="a")(inputs), L.Conv2D(3, 3, name="z")
    outputs = {
        "same padding": lambda: L.Conv2D(3, 3, padding="same", name="z")(x),
        "zero padding": lambda: last(L.ZeroPadding2D()(x)),
        "two calls": lambda: [last(x), last(L.Activation("tanh")(x))],
        "forced dropout": lambda: last(L.Dropout(0.5)(x, training=True)),
    }[obstacle]()
    prune(model := randomised(keras.Model(inputs, outputs)), pattern="channels", variables="a")
    with pytest.warns(UserWarning, match=r'had to stay \(4\).*pattern="structured"'):
        assert widths(shrink(model)) == {"a": 8, "z": 3}


def test_it_changes_no_state_even_where_inference_does(keras):
    inputs = keras.Input((5,))
    x = keras.layers.BatchNormalization()(keras.layers.Dense(8, name="a")(inputs), training=True)
    prune(model := randomised(keras.Model(inputs, keras.layers.Dense(3, name="z")(x))))
    before = model.get_weights()
    small = shrink(model)
    np.testing.assert_equal(model.get_weights(), before)
    np.testing.assert_allclose(small(inputs_for(model)), model(inputs_for(model)), atol=1e-5)
    assert widths(small) == {"a": 4, "z": 3}


def test_a_layer_with_no_channel_left_keeps_one(keras):
    model = around(keras)
    model.get_layer("a").set_weights([np.zeros((5, 8)), np.ones(8)])
    with pytest.warns(UserWarning, match="had to stay"):
        small = shrink(model)
    assert widths(small)["a"] == 1
    np.testing.assert_allclose(small(inputs_for(model)), model(inputs_for(model)), atol=1e-5)


def strangers(keras):
    L, offset = keras.layers, np.arange(8, dtype="float32")

    class Reversed(L.Dense):
        def call(self, x):
            return super().call(x[:, ::-1])

    class Block(keras.Model):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.dense = L.Dense(8)

        def call(self, x):
            return x + self.dense(x)

    return {
        "LayerNormalization": [L.LayerNormalization(name="odd")],
        "Lambda": [L.Lambda(lambda x: x + offset, name="odd")],
        "Reversed": [Reversed(8, name="odd")],
        "Block": [Block(name="odd")],
        "Softmax": [L.Softmax(name="odd")],
        "Activation": [L.Activation(lambda x: tf.cumsum(x, axis=1), name="odd")],
        "Normalization": [L.Normalization(name="odd")],
        "Reshape": [L.Reshape((2, 4), name="odd"), L.Flatten()],
    }


@pytest.mark.parametrize("kind", strangers(toy.keras3))
def test_a_layer_that_is_not_understood_keeps_its_channels_and_is_named_once(keras, kind):
    model = around(keras, *strangers(keras)[kind])
    if kind == "Normalization":
        model.get_layer("odd").adapt(np.random.default_rng(0).normal(2, 3, (20, 8)))
    message = rf"not understood, and keep their channels: odd \({kind}\)\.$"
    with pytest.warns(UserWarning, match=message):
        prune(model)
    with pytest.warns(UserWarning, match=message) as caught:
        assert widths(shrunk(model)) == {"a": 8, "b": 3, "z": 3}
    assert sum("not understood" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("divide", [lambda a, b: a / b, lambda a, b: a + 1.0 / b], ids=["tensor", "number"])
def test_a_divisor_is_never_silenced(keras, divide):
    dense, x = keras.layers.Dense, keras.Input((5,))
    quotient = divide(dense(8, name="a")(x), dense(8, name="b")(x))
    model = randomised(keras.Model(x, dense(3, name="z")(dense(6, name="c")(quotient))))
    with pytest.warns(UserWarning, match="not understood"):
        prune(model)
        assert widths(shrunk(model, tolerance=1e-4)) == {"a": 8, "b": 8, "c": 3, "z": 3}


def test_a_text_model_shrinks_after_its_recurrent_layer(keras):
    L, tokens = keras.layers, keras.Input((4,), dtype="int32")
    x = L.LSTM(6, name="memory")(L.Embedding(9, 4, mask_zero=True, name="table")(tokens))
    model = randomised(keras.Model(tokens, L.Softmax()(L.Dense(3, name="z")(L.Dense(8, name="a")(x)))))
    with pytest.warns(UserWarning, match=r"channels: table \(Embedding\), memory \(LSTM\)\.$"):
        prune(model)
        assert widths(shrunk(model, tf.constant([[1, 2, 0, 0], [8, 3, 5, 4]]))) == {"a": 4, "z": 3}


def test_a_dense_layer_across_positions_keeps_the_channels_before_it(keras):
    L = keras.layers
    layers = [L.Dense(4, name="a"), L.Permute((2, 1)), L.Dense(6, name="b"), L.Dense(3, name="z")]
    model = stack(keras, *layers, shape=(4, 4))
    with pytest.warns(UserWarning, match=r"b \(Dense\)"):
        prune(model)
        assert widths(shrunk(model)) == {"a": 4, "b": 3, "z": 3}


def test_a_kernel_that_another_layer_uses_keeps_its_shape(keras):
    class Tied(keras.layers.Layer):
        def __init__(self, encoder, **arguments):
            super().__init__(**arguments)
            self.encoder = encoder

        def call(self, x):
            return x @ tf.transpose(self.encoder.kernel)

        def get_config(self):
            return {"name": self.name, "encoder": self.encoder.get_config()}

        @classmethod
        def from_config(cls, config):
            (encoder := keras.layers.Dense.from_config(config["encoder"])).build((None, 5))
            return cls(encoder, name=config["name"])

    L, encoder = keras.layers, keras.layers.Dense(8, name="a")
    model = stack(keras, encoder, L.Dense(6, name="b"), L.Dense(8, name="c"), Tied(encoder))
    with pytest.warns(UserWarning, match="Tied"):
        prune(model)
        assert widths(shrunk(model)) == {"a": 8, "b": 3, "c": 8}


def test_a_layer_whose_config_is_incomplete_is_an_error_and_never_a_different_model(keras):
    class Forgetful(keras.layers.Layer):
        def __init__(self, factor=1.0, **arguments):
            super().__init__(**arguments)
            self.factor, self.dense = factor, keras.layers.Dense(8)

        def call(self, x):
            return self.factor * self.dense(x)

        def get_config(self):
            return {"name": self.name}

    class Demanding(Forgetful):
        def __init__(self, factor, **arguments):
            super().__init__(factor, **arguments)

    with pytest.raises(ValueError, match="would compute something else.*Forgetful"):
        shrink(around(keras, Forgetful(2.0)))
    with pytest.raises(ValueError, match="'odd' cannot be copied.*`Demanding` a `get_config`"):
        shrink(around(keras, Demanding(2.0, name="odd")))


def test_a_nested_model_that_keras_3_cannot_save_is_an_error():
    class Block(toy.keras3.Model):
        def __init__(self, units):
            super().__init__(name="odd")
            self.dense = toy.keras3.layers.Dense(units)

        def call(self, x):
            return self.dense(x)

    with pytest.raises(ValueError, match="'odd' cannot be copied.*`Block` a `get_config`"):
        shrink(around(toy.keras3, Block(8)))


def test_it_says_so_if_it_could_not_compare_the_outputs(keras):
    def checked(x):
        with tf.control_dependencies([tf.debugging.assert_negative(x)]):
            return tf.identity(x)

    model = stack(keras, keras.layers.Lambda(checked, output_shape=(5,)), keras.layers.Dense(3))
    with pytest.warns(UserWarning, match="outputs were not compared"):
        shrink(model)


def test_what_has_no_graph_is_refused(keras):
    class Own(keras.Model):
        def call(self, x):
            return 2 * x

    class Doubled(keras.Sequential):
        def call(self, x):
            return 2 * super().call(x)

    for function in (shrink, prune):
        own = Own()
        own.dense = around(keras)
        for model in (own, Doubled([keras.Input((5,)), keras.layers.Dense(3)])):
            with pytest.raises(ValueError, match=f"`{type(model).__name__}` is a subclassed"):
                function(model)
    with pytest.raises(ValueError, match="needs the input shape"):
        shrink(keras.Sequential([keras.layers.Dense(3)]))
    with pytest.raises(TypeError, match="needs a Sequential or functional Keras model.*'model.keras'"):
        shrink("model.keras")


def test_a_functional_model_with_its_own_class_or_a_late_input_shape(keras):
    class Network(keras.Model):
        def __init__(self):
            inputs = keras.Input((5,))
            super().__init__(inputs, around(keras)(inputs))

    late = keras.Sequential(around(keras).layers)
    late(tf.zeros((3, 5)))
    for model in (Network(), late):
        prune(model)
        assert widths(shrunk(model, tf.random.stateless_normal((3, 5), (0, 0)))) == {"a": 4, "b": 3, "z": 3}
