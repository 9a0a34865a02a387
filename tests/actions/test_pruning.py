"""`MagnitudePruning` in a trainer."""

import types

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions, distribute
from stationkeep._compat.variables import copies, plain
from stationkeep.checkpoints.objects.graph import read
from stationkeep.optimization import ExponentialMovingAverage
from tests import toy


def zeros(model):
    return [int(np.sum(weight == 0)) for weight in model.get_weights() if weight.ndim == 2]


def expected_zeros(sparsity):
    return [size - round(size * (1 - sparsity)) for size in (48, 24)]


def numpy_run(kernel, x, y, sparsities, steps):
    """Least squares with momentum, masks and an average. `sparsities` is by the step of each update."""
    mask, velocity, average = np.ones(kernel.shape, bool), 0, kernel
    for step in range(1, steps + 1):
        velocity = 0.9 * velocity - 0.05 * 2 * x.T @ (x @ kernel - y) / y.size
        kernel = (kernel + velocity) * mask
        average = average + 0.25 * (kernel - average)
        if step in sparsities:
            mask = (
                np.abs(kernel) >= np.sort(np.abs(kernel), None)[-round(kernel.size * (1 - sparsities[step]))]
            )
            kernel, average = kernel * mask, average * mask
    return kernel, average


STRATEGIES = {
    "one device": tf.distribute.get_strategy,
    # The default reduction's keys clash with those of any other MirroredStrategy in the process.
    "mirrored": lambda: toy.mirrored(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()),
}


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_matches_numpy(keras, strategy, is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr("stationkeep.actions.magnitude_pruning._WIDENED_UP_TO", 0)
    random = np.random.default_rng(0)
    start, x, y = (random.normal(size=shape).astype("float32") for shape in ((6, 4), (8, 6), (8, 4)))
    with STRATEGIES[strategy]().scope():
        model = keras.Sequential([keras.Input([6]), keras.layers.Dense(4, use_bias=False)])
        model.set_weights([start])
        inner = keras.optimizers.SGD(0.05, momentum=0.9)
        optimizer = ExponentialMovingAverage(inner, average_decay=0.75, dynamic_decay=False)
    trainer = sk.Trainer(
        model,
        optimizer=optimizer,
        loss=keras.losses.MeanSquaredError(),
        train_data=tf.data.Dataset.from_tensors((x, y)).repeat(),
        model_dir=tmp_path,
        actions=[actions.MagnitudePruning(0.75, begin_step=2, end_step=9, frequency=3)],
        progress=False,
    )
    sparsities = {step: 0.75 * (1 - (1 - (step - 2) / 7) ** 3) for step in (2, 5, 8, 9)}
    for steps in (7, 14):  # The second call restores the masks.
        trainer.fit(steps)
        kernel, average = numpy_run(start, x, y, sparsities, steps)
        np.testing.assert_allclose(model.get_weights()[0], kernel, rtol=1e-4)
        with optimizer.averaged_weights():
            np.testing.assert_allclose(model.get_weights()[0], average, rtol=1e-4)
    assert [event["step"] for event in toy.events(tmp_path, "train")] == [2, 5, 7, 8, 9, 14]


def test_every_checkpoint_and_export_is_sparse_even_when_an_update_falls_on_a_skipped_step(keras, tmp_path):
    decays = {"fast": 0.5, "slow": 0.99}
    trainer = toy.trainer(
        keras,
        tmp_path,
        optimizer=ExponentialMovingAverage(keras.optimizers.Adam(0.05), average_decay=decays, on_host=True),
        train_data=toy.train_data(spoil=lambda index: (index == 7) | (index == 15)),
        checkpoint_interval=3,
        max_to_keep=None,
        actions=[
            actions.MagnitudePruning(0.8, begin_step=0, end_step=16, frequency=8),
            actions.EMACheckpointing(max_to_keep=None),
            actions.ExportBest("validation_loss", "min", begin_step=16),
        ],
    )
    trainer.fit(21, eval_interval=3)
    model = toy.model(keras)
    expected = {step: expected_zeros(0 if step < 8 else 0.7 if step < 16 else 0.8) for step in range(1, 22)}
    sources = [
        (tmp_path, False),
        (tmp_path, "fast"),
        (tmp_path, "slow"),
        (tmp_path / "ema_checkpoints", False),
    ]
    for step in (6, 9, 15, 21):
        for directory, averaged in sources:
            sk.load_weights(model, directory, step, averaged)
            assert zeros(model) == expected[step]
    sk.load_weights(model, tmp_path, "best")
    assert zeros(model) == expected[21]
    assert [event["step"] for event in toy.events(tmp_path, "skip")] == [8, 16]
    for event in toy.events(tmp_path, "train") + toy.events(tmp_path, "eval"):
        assert event["metrics"]["sparsity"] == sum(expected[event["step"]]) / 72


def test_it_catches_up_when_it_is_new_to_a_run_or_changed(tmp_path):
    seen = []

    def pruning(sparsity, **arguments):
        added = actions.MagnitudePruning(sparsity, begin_step=0, end_step=5, **arguments)
        return [added, lambda output: seen.append((added.run.step, zeros(added.run.model)))]

    trainer = toy.trainer(toy.keras3, tmp_path, optimizer=toy.keras3.optimizers.Adam(0.01))
    trainer.fit(10)
    for action in pruning(0.5):
        trainer.add_action(action)
    assert (trainer.evaluate()["sparsity"], zeros(trainer.model)) == (0, [0, 0])
    # The checkpoint that this returns to is from before the pruning.
    trainer.add_action(toy.Once(11, lambda run: run.request_rollback("test")))
    trainer.fit(15)
    assert seen == [(11, [24, 12]), (11, [24, 12]), (15, [24, 12])]

    def resumed(*added, **options):
        return toy.trainer(
            toy.keras3, tmp_path, optimizer=toy.keras3.optimizers.Adam(0.01), actions=added, **options
        )

    assert resumed(pruning(0.5)[0]).evaluate()["sparsity"] == 0.5
    before = trainer.model.get_weights()[0] == 0
    trainer = resumed(*pruning(0.75, variables="hidden"), on_change="apply")
    trainer.fit(20)
    assert seen[-1] == (20, [36, 0])
    assert (trainer.model.get_weights()[0][before] == 0).all()
    assert len(toy.saved_state(tmp_path)["actions"]["MagnitudePruning"]["masks"]) == 1


@pytest.mark.parametrize(("strategy", "jit_compile"), [("one device", True), ("mirrored", False)])
def test_large_kernels_of_one_shape_keep_their_own_patterns_on_every_replica(keras, strategy, jit_compile):
    with (strategy := STRATEGIES[strategy]()).scope():
        first, *large = [keras.layers.Dense(364, dtype="mixed_bfloat16") for _ in range(3)]
        model = keras.Sequential(
            [keras.Input([toy.FEATURES]), first, *large, keras.layers.Dense(toy.CLASSES)]
        )
    names = [layer.name for layer in large]
    pruning = actions.MagnitudePruning(pattern="2:4", begin_step=0, end_step=0, variables=names)
    starts = [layer.get_weights()[0] for layer in large]
    toy.trainer(
        keras, model=model, strategy=strategy, jit_compile=jit_compile, eval_data=None, actions=[pruning]
    ).fit(3)
    for layer, start in zip(large, starts, strict=True):
        ranks = (-np.abs(start)).reshape(-1, 4, 364).argsort(1, kind="stable").argsort(1)
        kept = ranks.reshape(start.shape) < 2
        for kernel in copies(plain(layer.kernel)):
            np.testing.assert_array_equal(kernel.numpy() != 0, kept)
            assert np.mean(kernel.numpy()[kept] != start[kept]) > 0.9


def test_masks_are_split_like_their_weights_on_a_mesh(keras):
    start = np.random.default_rng(0).uniform(1, 2, (6, 4)).astype("float32")
    strategy = distribute.SPMDStrategy({"batch": 2, "model": 2}, {"kernel": [None, "model"]})
    action = actions.MagnitudePruning(0.75, begin_step=0, end_step=0)
    with strategy.scope():
        model = keras.Sequential([keras.Input([6]), keras.layers.Dense(4, use_bias=False)])
        model.set_weights([start])
        optimizer = ExponentialMovingAverage(keras.optimizers.SGD())
        optimizer.shadow_copy(model)
        run = types.SimpleNamespace(
            model=model, optimizer=optimizer, step=0, last_step=None, is_training=True
        )
        action.build(run)
    action.begin(run)
    kept = start >= np.sort(start, None)[-6]
    (mask,) = action.state["masks"].values()
    assert mask.layout.sharding_specs == ["unsharded", "model"]
    np.testing.assert_array_equal(read(mask), kept)
    with optimizer.averaged_weights():
        np.testing.assert_array_equal(model.get_weights()[0], start * kept)
    model.set_weights([start + 1])
    with strategy.scope():
        tf.function(lambda: action.after_update(tf.constant(1)))()
    np.testing.assert_array_equal(model.get_weights()[0], (start + 1) * kept)
