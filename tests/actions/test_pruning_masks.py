"""Which weights are kept, and of which variables, against NumPy's sort. No trainer runs here."""

import types
import warnings

import numpy as np
import pytest
import tensorflow as tf

from stationkeep import actions

RANDOM = np.random.default_rng(0)


def pruned(model, sparsity=None, *, steps=(0,), **arguments):
    """Runs the action over `steps` of a run in which nothing trains, and returns the last `sparsity`."""
    action = actions.MagnitudePruning(sparsity, **{"begin_step": 0, "end_step": 0, **arguments})
    run = action.run = types.SimpleNamespace(
        model=model, optimizer={}, step=0, phase="train", is_training=True, last_step=None, warn=warnings.warn
    )
    action.build(run)
    action.begin(run)
    for run.step in steps:
        action(output := {})
    return output["sparsity"]


def module(*arrays):
    holder = tf.Module()
    holder.kernels = [tf.Variable(array, name="kernel") for array in arrays]
    return holder


def after(arrays, sparsity=None, **arguments):
    pruned(holder := module(*arrays), sparsity, **arguments)
    return [kernel.numpy() for kernel in holder.kernels]


def largest(values, count):
    kept = np.zeros(values.size, bool)
    kept[np.argsort(-np.abs(values.astype("float64")).ravel(), kind="stable")[:count]] = True
    return kept.reshape(values.shape)


@pytest.mark.parametrize("dtype", ["float16", tf.bfloat16.as_numpy_dtype, "float32", "float64"])
@pytest.mark.parametrize("sparsity", [0, 0.1, 0.5, 0.8, 0.999])
def test_each_kernel_keeps_exactly_its_largest_ties_or_not(sparsity, dtype):
    arrays = [RANDOM.normal(size=(7, 9)), RANDOM.choice([-2, -1, 1, 2], (3, 3, 2, 5)), np.ones((5, 1))]
    arrays = [array.astype(dtype) for array in arrays]
    for array, result in zip(arrays, after(arrays, sparsity), strict=True):
        count = max(1, round(array.size * (1 - sparsity)))
        np.testing.assert_array_equal(result.astype(float), array.astype(float) * largest(array, count))


@pytest.mark.parametrize(
    ("step", "due"), [(9, 10), (10, 10), (39, 10), (40, 40), (104, 100), (105, 105), (999, 105)]
)
def test_the_schedule_is_cubic_and_ends_on_target(step, due):
    holder = module(RANDOM.normal(size=(100, 100)))
    reported = pruned(holder, 0.8, steps=[step], begin_step=10, end_step=105, frequency=30)
    assert reported == np.mean(holder.kernels[0].numpy() == 0)
    assert reported == pytest.approx(0.8 - 0.8 * (1 - (due - 10) / 95) ** 3, abs=0.5e-4)


def test_a_global_threshold_ranks_all_together_and_empties_no_kernel():
    arrays = [RANDOM.normal(size=(10, 10)) * scale for scale in (1, 3)]
    kept = np.array(after(arrays, 0.7, global_threshold=True)) != 0
    np.testing.assert_array_equal(kept, largest(np.array(arrays), 60))
    counts = [
        np.count_nonzero(part) for part in after([arrays[0] * 1e-9, arrays[1]], 0.7, global_threshold=True)
    ]
    assert counts == [1, 59]


def test_channels_go_whole_by_their_norm():
    array = RANDOM.normal(size=(3, 3, 2, 10))
    norms = np.linalg.norm(array.reshape(-1, 10), axis=0)
    np.testing.assert_array_equal(after([array], 0.7, pattern="channels")[0], array * largest(norms, 3))


def test_a_global_threshold_does_not_favour_long_channels():
    arrays = [np.ones((100, 1)) * [1, 2, 3, 4], np.ones((2, 1)) * [2.5, 5, 6, 7]]
    results = after(arrays, 0.5, pattern="channels", global_threshold=True)
    assert [result[0].tolist() for result in results] == [[0, 0, 0, 4], [0, 5, 6, 7]]


@pytest.mark.parametrize(("keep", "group"), [(2, 4), (1, 4), (2, 3), (5, 6)])
def test_n_of_m_keeps_the_largest_of_each_group_and_gets_there_gradually(keep, group):
    array = RANDOM.choice([-3.0, -2, -1, 1, 2, 3], (2, 12, 5))
    expected = array.copy()
    for outer, start, column in np.ndindex(2, 12 // group, 5):
        part = expected[outer, start * group : (start + 1) * group, column]
        part *= largest(part, keep)
    schedule = {"pattern": f"{keep}:{group}", "end_step": 10, "frequency": 2}
    halfway = after([array], steps=[2, 4], **schedule)[0]
    assert np.count_nonzero(halfway) == round(120 * (1 - (1 - keep / group) * (1 - 0.6**3)))
    np.testing.assert_array_equal(after([array], steps=range(11), **schedule)[0], expected)


@pytest.mark.parametrize("is_global", [False, True])
def test_blocks_go_whole_by_their_norm(is_global):
    arrays = [RANDOM.normal(size=(3, 8, 5)), RANDOM.normal(size=(3, 8, 5)) * 1.5]
    norms = np.linalg.norm(np.reshape(arrays, (2, 3, 2, 4, 5)), axis=3)
    kept = largest(norms, 18) if is_global else np.array([largest(each, 9) for each in norms])
    results = after(arrays, 0.7, pattern="1x4", global_threshold=is_global)
    np.testing.assert_array_equal(results, arrays * kept.repeat(4, axis=2))
    with pytest.raises(ValueError, match="8 weights along axis -2, which is not a multiple of 16"):
        after(arrays, 0.7, pattern="1x16")


@pytest.mark.parametrize(
    "arguments", [{}, *({"pattern": each} for each in ("channels", "2:4", "1x4")), {"global_threshold": True}]
)
def test_what_is_pruned_stays_pruned_even_among_other_zeros(arguments):
    holder = module(np.arange(1.0, 65).reshape(8, 8))
    action = actions.MagnitudePruning(0.5, begin_step=0, end_step=4, frequency=1, **arguments)
    action.run = run = types.SimpleNamespace(model=holder, optimizer={}, phase="train")
    action.build(run)
    (mask,) = action.state["masks"].values()
    for run.step in range(1, 5):
        before = mask.numpy()
        action({})
        assert not (mask.numpy() & ~before).any()
        holder.kernels[0].assign(np.zeros((8, 8)))
    assert mask.numpy().sum() == 32


def test_pruning_hides_no_divergence():
    result = after([np.array([[np.nan, 1, 5], [2, -np.inf, 3]])], 0.5)[0]
    np.testing.assert_array_equal(result, [[np.nan, 0, 5], [0, -np.inf, 0]])


def zoo(keras):
    layers, images, tokens = keras.layers, keras.Input((6, 6, 4)), keras.Input((3,), dtype="int32")
    x = layers.Conv2D(4, 2, name="conv")(images)
    x = layers.DepthwiseConv2D(2, depth_multiplier=2, name="depthwise")(layers.BatchNormalization()(x))
    x = layers.Conv2DTranspose(4, 2, name="up")(layers.SeparableConv2D(6, 2, name="separable")(x))
    y = layers.Embedding(5, 4, name="embedding")(tokens)
    y = layers.MultiHeadAttention(2, 2, name="attention")(y, y)
    y = layers.Bidirectional(layers.GRU(4), name="recurrent")(layers.LayerNormalization()(y))
    y = layers.Dense(4, name="frozen", trainable=False)(y)
    model = keras.Model(
        [images, tokens], layers.Dense(1, name="head")(layers.Concatenate()([layers.Flatten()(x), y]))
    )
    model.set_weights([RANDOM.uniform(1, 2, weight.shape) for weight in model.weights])
    return model


def sparse_in(model):
    """How many variables of each layer have zeros."""
    counts = {layer.name: sum(not weight.all() for weight in layer.get_weights()) for layer in model.layers}
    return {name: count for name, count in counts.items() if count}


KERNELS = {"conv": 1, "depthwise": 1, "separable": 2, "up": 1, "attention": 4, "recurrent": 4, "head": 1}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (None, KERNELS),
        ("attention", {"attention": 4}),
        (["query/kernel", "conv", "conv/kernel"], {"attention": 1, "conv": 1}),
        (("embeddings", "frozen", "conv/bias"), {"embedding": 1, "frozen": 1, "conv": 1}),
        ("rec*", {"recurrent": 4}),
        (
            lambda name, variable: name.endswith("kernel") and len(variable.shape) == 2,
            {"recurrent": 4, "head": 1},
        ),
    ],
)
def test_the_choice_of_variables(keras, variables, expected):
    pruned(model := zoo(keras), 0.5, variables=variables)
    assert sparse_in(model) == expected


def test_channels_are_each_layers_outputs(keras):
    with pytest.warns(UserWarning, match="head/kernel has only one channel"):
        pruned(model := zoo(keras), 0.75, pattern="channels")
    for name, depth, channels in [("conv", 4, 4), ("depthwise", 4, 8), ("up", 6, 4)]:
        layer = model.get_layer(name)
        layer.bias.assign(np.zeros(channels))
        is_alive = np.abs(layer(tf.ones((1, 4, 4, depth)))).max(axis=(0, 1, 2)) > 0
        assert is_alive.sum() == channels // 4


def test_a_variable_that_cannot_take_the_pattern_is_named_and_stays_dense(keras):
    with pytest.warns(UserWarning, match=r"stay dense: .*up/kernel has 4 weights along axis -2.* of 8"):
        assert pruned(model := zoo(keras), pattern="2:8", variables=["up", "separable"]) == 0.75
    assert sparse_in(model) == {"separable": 2}


def test_a_choice_of_nothing_is_an_error(keras):
    model = zoo(keras)
    for arguments, message in [
        ({"variables": ["conv", "cnov"]}, "named 'cnov'.*conv/kernel"),
        ({"variables": "embedding"}, "no layer with a kernel.*embedding/embeddings"),
        ({"variables": lambda name, variable: False}, "accepts no variable"),
        ({"variables": "conv/bias", "pattern": "2:4"}, "No variable can take.*fewer than two axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            pruned(model, 0.5, **arguments)
    model.trainable = False
    with pytest.raises(ValueError, match=r"no trainable kernel.*\(frozen\)"):
        pruned(model, 0.5)
    assert not sparse_in(model)


def test_a_variable_without_a_name_goes_by_its_attribute():
    holder = tf.Module()
    holder.kernel, holder.table = tf.Variable(tf.ones((2, 2))), tf.Variable(tf.ones((2, 2)))
    pruned({"part": holder}, 0.25)
    pruned({"part": holder}, 0.75, variables="part/table")
    assert (holder.kernel.numpy().sum(), holder.table.numpy().sum()) == (3, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"sparsity": bad}, f"`sparsity` .* {bad}") for bad in (1, -0.1, 80, np.nan, None)),
        ({"begin_step": 11}, "begin_step=11, end_step=10"),
        ({"begin_step": -1}, "`begin_step` .* -1"),
        ({"frequency": 0}, "`frequency` .* 0"),
        *(({"pattern": bad}, f"`pattern` .*{bad}") for bad in ("4:2", "0:4", "4:4", "1x0", "4x4", "rows", 2)),
        ({"pattern": "1:4"}, "sparsity of 0.75.* 0.5"),
        ({"pattern": "2:4", "global_threshold": True}, "Leave out `global_threshold`"),
        ({"global_threshold": 0.3}, "`global_threshold` .* 0.3"),
        *(({"variables": bad}, "`variables` must be") for bad in ([], "", [3], lambda variable: True)),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        actions.MagnitudePruning(**{"sparsity": 0.5, "begin_step": 0, "end_step": 10, **arguments})
