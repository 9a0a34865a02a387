"""`pattern="structured"`: which channels it picks, and its runs, from training to `shrink`."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from tests import toy
from tests.optimization.pruned_models import prune, randomised, shrunk, widths


def residual(keras):
    L, inputs = keras.layers, keras.Input((toy.FEATURES,))

    def dense(units, name, **arguments):
        return L.Dense(
            units, kernel_initializer=keras.initializers.GlorotUniform(ord(name)), name=name, **arguments
        )

    x = dense(8, "a")(inputs)
    y = L.BatchNormalization(name="norm")(dense(8, "c")(dense(12, "b", activation="sigmoid")(x)))
    return keras.Model(inputs, dense(toy.CLASSES, "z")(L.ReLU(name="sum")(L.Add()([x, y]))))


def kernels(model):
    return {name: model.get_layer(name).get_weights()[0] for name in "abcz"}


def pruning():
    return actions.MagnitudePruning(0.5, pattern="structured", begin_step=2, end_step=14, frequency=4)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_group_is_ranked_as_one_and_silenced_whole(keras, is_global):
    before = kernels(model := randomised(residual(keras)))
    summed, hidden = (
        np.mean(each**2, axis=0) for each in (np.vstack([before["a"], before["c"]]), before["b"])
    )
    keeps_sum, keeps_hidden = (
        each > np.median(np.append(summed, hidden) if is_global else each) for each in (summed, hidden)
    )
    assert prune(model, global_threshold=is_global) == 0.5
    expected = {
        "a": before["a"] * keeps_sum,
        "b": before["b"] * keeps_hidden,
        "c": before["c"] * keeps_sum * keeps_hidden[:, None],  # A sigmoid makes 0.5 of a silent channel.
        "z": before["z"],
    }
    np.testing.assert_equal(kernels(model), expected)
    features = keras.Model(model.input, model.get_layer("sum").input)
    for training in (False, True):
        np.testing.assert_array_equal(np.any(features(toy.arrays()[0], training=training), axis=0), keeps_sum)


def test_a_group_is_pruned_only_if_all_of_its_kernels_are_chosen(keras):
    model = randomised(residual(keras))
    with pytest.raises(ValueError, match="no channel to prune.*joined to those of .*c/kernel"):
        prune(model, variables="a")
    with pytest.raises(ValueError, match="no channel to prune. Those that are the model's inputs or outputs"):
        prune(model, variables="z")
    model.get_layer("a").trainable = False
    with pytest.warns(UserWarning, match="joined to those of .*a/kernel, which are frozen"):
        assert prune(model) == 0.5
    assert widths(shrunk(model)) == {"a": 8, "b": 6, "c": 8, "z": 3}


def test_frozen_batch_norm_is_silenced_too_and_every_group_keeps_a_channel(keras):
    model = randomised(residual(keras))
    model.get_layer("norm").trainable = False
    assert prune(model, 0.99) == 18 / 20
    assert np.count_nonzero(model.get_layer("norm").beta) == 1
    assert widths(sk.optimization.shrink(model)) == {"a": 1, "b": 1, "c": 1, "z": 3}


def test_models_that_share_a_layer_agree_on_its_channels(keras):
    first = randomised(residual(keras))
    second = keras.Model(first.input, first.get_layer("b").output)
    assert prune({"first": first, "second": second}) == 0.5
    assert widths(shrunk(first)) == {"a": 4, "b": 12, "c": 4, "z": 3}


def test_a_run_is_exact_across_a_crash_and_a_rollback_and_its_exports_shrink(keras, tmp_path):
    def trainer(name, *added):
        best = actions.ExportBest("accuracy", "max", begin_step=14)
        return toy.trainer(
            keras,
            tmp_path / name,
            model=residual(keras),
            checkpoint_interval=4,
            actions=[pruning(), best, *added],
        )

    assert trainer("straight").fit(20, eval_interval=10).metrics["sparsity"] == 0.5
    with pytest.raises(toy.Crash):
        trainer("rough", toy.Once(10, toy.crash)).fit(20, eval_interval=10)
    rough = trainer("rough", toy.Once(14, lambda run: run.request_rollback("test", min_steps_back=5)))
    rough.fit(20, eval_interval=10)
    assert len(toy.events(tmp_path / "rough", "rollback")) == 1
    toy.assert_same_state(tmp_path / "straight", tmp_path / "rough")
    assert trainer("rough").evaluate()["sparsity"] == 0.5
    for source in ({}, {"averaged": True}, {"which": "best"}):
        sk.load_weights(model := residual(keras), tmp_path / "rough", **source)
        assert widths(shrunk(model)) == {"a": 4, "b": 6, "c": 4, "z": 3}


@pytest.mark.parametrize("way", ["mirrored", "mesh", "xla", "fit"])
def test_other_ways_to_train(keras, way):
    strategy = tf.distribute.get_strategy()
    if way == "mirrored":
        strategy = toy.mirrored(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
    elif way == "mesh":
        strategy = sk.distribute.SPMDStrategy({"batch": 2, "model": 2}, {"b/kernel": [None, "model"]})
    with strategy.scope():
        model = residual(keras)
    if way == "fit":
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        sk.fit(model, *toy.arrays(), batch_size=6, actions=[pruning()], verbose=0)
    else:
        arguments = {"strategy": strategy, "jit_compile": way == "xla", "eval_data": None}
        toy.trainer(keras, model=model, actions=[pruning()], **arguments).fit(16)
    (plain := residual(keras)).set_weights(model.get_weights())
    small, x = sk.optimization.shrink(model), toy.arrays()[0]
    assert widths(small) == {"a": 4, "b": 6, "c": 4, "z": 3}
    np.testing.assert_allclose(small(x), plain(x), atol=1e-5)
