"""Each kind of layer and connection: pruned with `pattern="structured"`, shrunk, and compared with the original."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

from tests import toy
from tests.optimization.pruned_models import prune, randomised, shrunk, widths

pytestmark = pytest.mark.filterwarnings("error:.*(not understood|had to stay|not compared):UserWarning")
CASES = {}


def case(shape=(6, 6, 3), **expected):
    """Registers a function from an input to the tensor that a head reads, with the widths after pruning half."""
    return lambda build: CASES.setdefault(build.__name__, (build, shape, expected))


def conv(layers, name, filters=8, size=3, **arguments):
    return layers.Conv2D(filters, size, **{"padding": "same", "name": name, **arguments})


def chain(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


@case(a=4, b=3)
def plain_stack(L, ops, x):
    x = chain(x, conv(L, "a"), L.BatchNormalization(), L.ReLU(), L.MaxPooling2D(), L.SpatialDropout2D(0.5))
    return chain(x, L.Flatten(), L.Dense(6, "tanh", name="b"), L.Dropout(0.5), L.GaussianNoise(1.0))


@case(a=4, b=4, c=4)
def silence_that_is_not_zero(L, ops, x):
    x = chain(
        x, conv(L, "a", activation="sigmoid"), L.ZeroPadding2D(), conv(L, "b"), L.Activation("softplus")
    )
    return chain(x, L.AveragePooling2D(3, 1, "same"), conv(L, "c"), L.BatchNormalization(scale=False))


@case(a=4, b=2, c=4, d=4)
def residual(L, ops, x):
    x = conv(L, "a")(x)
    x = L.Add()([x, chain(x, conv(L, "b", 4), conv(L, "c"), L.BatchNormalization())])
    return L.Maximum()([x, conv(L, "d")(x)])


@case(a=3, b=4)
def a_sum_with_the_input(L, ops, x):
    return conv(L, "b")(L.Add()([x, conv(L, "a", 3)(x)]))


@case(a=4, b=2, c=4, d=2, e=4)
def squeeze_and_excite(L, ops, x):
    x = conv(L, "a")(x)
    gate = chain(x, L.GlobalAveragePooling2D(), L.Reshape((1, 1, 8)), conv(L, "b", 4, 1, activation="tanh"))
    x = L.Multiply()([x, conv(L, "c", 8, 1, activation="sigmoid")(gate)])
    gate = chain(x, L.GlobalMaxPooling2D(), L.Dense(4, name="d"), L.Dense(8, "sigmoid", name="e"))
    return L.Multiply()([x, gate])


@case(a=4, b=1)
def one_channel_that_is_broadcast(L, ops, x):
    x = conv(L, "a")(x)
    gate = conv(L, "b", 1, activation="sigmoid")(x)
    return L.Add()([L.Multiply()([x, gate]), gate])


@case(a=2, b=3, c=5)
def concatenation(L, ops, x):
    both = L.Concatenate()([conv(L, "a", 4)(x), conv(L, "b", 6)(x)])
    return L.BatchNormalization()(L.Concatenate()([both, x, L.Add()([both, conv(L, "c", 10)(x)])]))


@case(a=4, b=4)
def concatenation_along_rows(L, ops, x):
    return L.Concatenate(axis=1)([conv(L, "a")(x), conv(L, "b", activation="sigmoid")(x)])


@case(a=4, b=3, c=2)
def depthwise_separable_and_transposed(L, ops, x):
    x = chain(x, conv(L, "a"), L.DepthwiseConv2D(2, depth_multiplier=2), L.BatchNormalization(), L.PReLU())
    x = L.SeparableConv2D(6, 2, depth_multiplier=2, activation="sigmoid", name="b")(x)
    return chain(x, L.Conv2DTranspose(4, 3, 2, name="c"), L.PReLU(shared_axes=[1, 2]), L.Cropping2D(1))


@case(a=4, b=6, c=12)
def grouped(L, ops, x):
    x = conv(L, "a", activation="sigmoid")(x)
    return chain(x, conv(L, "b", 12, groups=2), conv(L, "c", 24, groups=12), L.UpSampling2D())


@case((6, 3), a=4, b=3, c=2)
def sequences(L, ops, x):
    x = chain(x, L.Conv1D(8, 2, padding="causal", name="a"), L.LeakyReLU(), L.Dense(6, L.ELU(), name="b"))
    return chain(x, L.Conv1DTranspose(4, 2, name="c"), L.Permute((2, 1)), L.Reshape((-1,)))


@case((4, 4, 4, 2), a=2)
def volumes(L, ops, x):
    return chain(x, L.Conv3D(4, 2, name="a"), L.ELU(), L.Reshape((9, 3, 4)), L.Rescaling(2.0, 1.0))


@case((None, None, 3), a=4)
def any_size(L, ops, x):
    return chain(x, conv(L, "a"), L.GlobalAveragePooling2D(keepdims=True))


@case(a=4, b=4, c=2)
def ops_on_tensors(L, ops, x):
    y = conv(L, "a")(x)
    y = y * (ops["relu"](y + 3.0) / 6.0) - conv(L, "b")(y)
    return ops["mean"](ops["concat"]([y, conv(L, "c", 4)(x)], axis=-1), axis=[1, 2])


@case(a=4, b=4, c=4, d=2)
def shared_layers(L, ops, x):
    shared, norm, relu = conv(L, "c"), L.BatchNormalization(), L.ReLU()
    parts = [relu(norm(shared(conv(L, name, activation="sigmoid")(x)))) for name in "ab"]
    return L.Concatenate()([*parts, relu(conv(L, "d", 4)(x))])


@case(a=3, b=4)
def a_shared_layer_that_also_reads_the_input(L, ops, x):
    shared = conv(L, "b")
    return L.Concatenate()([shared(x), shared(conv(L, "a", 3)(x))])


def ops_of(keras):
    if keras is toy.keras3:
        return {"relu": keras.ops.relu, "mean": keras.ops.mean, "concat": keras.ops.concatenate}
    return {"relu": tf.nn.relu, "mean": tf.reduce_mean, "concat": tf.concat}


def with_head(keras, inputs, x):
    return randomised(keras.Model(inputs, keras.layers.Dense(5, name="z")(keras.layers.Flatten()(x))))


@pytest.mark.parametrize("name", CASES)
def test_half_of_the_channels_go(keras, name):
    build, shape, expected = CASES[name]
    inputs = keras.Input(shape)
    model = with_head(keras, inputs, build(keras.layers, ops_of(keras), inputs))
    assert prune(model) == 0.5
    assert widths(shrunk(model)) == {**expected, "z": 5}


def cpu_convolves_channels_first(keras):
    try:
        keras.layers.Conv2D(1, 1, data_format="channels_first")(tf.ones([1, 2, 3, 3]))
    except tf.errors.UnimplementedError:
        return False
    return True


def test_channels_first(keras):
    """Compared under XLA: without oneDNN, a CPU has no other convolution for this layout."""
    if not cpu_convolves_channels_first(keras):
        warnings.filterwarnings("ignore", "The model refused a random input")
    L, inputs, first = keras.layers, keras.Input((3, 6, 6)), {"data_format": "channels_first"}
    x = chain(inputs, conv(L, "a", **first), L.BatchNormalization(axis=1), L.ZeroPadding2D(**first))
    gate = chain(x, L.GlobalAveragePooling2D(**first), L.Dense(8, "sigmoid", name="b"), L.Reshape((8, 1, 1)))
    x = L.Add()([L.Multiply()([x, gate]), conv(L, "c", **first)(x)])
    x = L.Concatenate(axis=1)([x, conv(L, "d", 4, **first)(x)])
    model = with_head(keras, inputs, L.Concatenate()([L.Flatten()(x), L.Flatten(**first)(x)]))
    assert prune(model) == 0.5
    assert widths(shrunk(model, jit_compile=True)) == {"a": 4, "b": 4, "c": 4, "d": 2, "z": 5}


def random_model(keras, random):
    L, inputs = keras.layers, keras.Input((4, 4, 4))
    tensors = [L.Conv2D(4, 1)(inputs)]

    def like(x):
        same = [other for other in tensors if other.shape[-1] == x.shape[-1] and other is not x]
        return same[random.integers(len(same))] if same else L.Conv2D(x.shape[-1], 1)(x)

    steps = [
        lambda x: L.Conv2D(4, int(random.choice([1, 3])), padding="same", use_bias=random.random() < 0.5)(x),
        lambda x: L.Dense(6, str(random.choice(["relu", "sigmoid"])))(x),
        lambda x: L.Conv2D(4, 3)(L.ZeroPadding2D()(x)),
        lambda x: L.DepthwiseConv2D(3, padding="same")(x),
        lambda x: L.SeparableConv2D(4, 3, padding="same")(x),
        lambda x: L.Conv2DTranspose(4, 2, padding="same")(x),
        lambda x: L.BatchNormalization(scale=random.random() < 0.5)(x),
        lambda x: L.Activation("softplus")(x),
        lambda x: L.Add()([x, like(x)]),
        lambda x: L.Multiply()([x, L.Activation("tanh")(like(x))]),
        lambda x: L.Concatenate()([x, tensors[random.integers(len(tensors))]]),
    ]
    for _ in range(8):
        tensors.append(steps[random.integers(len(steps))](tensors[-1]))
    return with_head(keras, inputs, tensors[-1])


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_with_zeros_anywhere(keras, seed):
    random = np.random.default_rng(seed)
    model = random_model(keras, random)
    weights = model.get_weights()
    for weight in weights:
        if weight.ndim > 1 or (weight < 0).any():  # Not a variance.
            np.moveaxis(weight, -1 if weight.ndim == 1 else random.choice([-1, -1, -2]), 0)[1:3] = 0
    model.set_weights(weights)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*had to stay")
        shrunk(model)
    prune(randomised(model))
    assert shrunk(model).count_params() < 0.7 * model.count_params()
