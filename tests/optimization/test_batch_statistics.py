"""The BatchNorm statistics of an average, against those of the batches themselves."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep.optimization import (
    DecayProfile,
    ExponentialMovingAverage,
    PowerDecay,
    recalibrated_batch_norm,
)
from tests import toy
from tests.optimization.families import KERAS3, assert_close, assert_same, each_family, push, values

# The statistics drift, and are far from those that a layer starts with.
BATCHES = np.random.default_rng(0).normal(size=(24, 16, 3)) * np.linspace(2, 4, 24)[:, None, None] + 5
BATCHES = BATCHES.astype("float32")


def normalizing(keras, *, calls=1):
    """Returns a model whose BatchNorm sees the inputs themselves, and that layer."""
    norm, x = keras.layers.BatchNormalization(), keras.Input([3])
    outputs = [norm(x) for _ in range(calls)]
    return keras.Model(
        x, keras.layers.Dense(1)(keras.layers.Add()(outputs) if calls > 1 else outputs[0])
    ), norm


def uniform(optimizer, **options):
    return ExponentialMovingAverage(optimizer, average_decay=DecayProfile.uniform(), **options)


def statistics_of(batches):
    return [batches.mean(1).mean(0), batches.std(1).mean(0) ** 2]


def shown(ema, norm):
    with ema.averaged_weights():
        return values([norm.moving_mean, norm.moving_variance])


def train(model, ema, batches):
    for batch in batches:
        model(batch, training=True)
        push(ema, model.trainable_weights)


@each_family
def test_they_are_those_of_the_batches_and_the_live_ones_are_untouched(family):
    (model, norm), (twin, plain) = normalizing(family.keras), normalizing(family.keras)
    ema = uniform(family.optimizers.SGD(0.01))
    ema.shadow_copy(model)
    train(model, ema, BATCHES)
    train(twin, family.optimizers.SGD(0.01), BATCHES)
    assert_close(shown(ema, norm), statistics_of(BATCHES), 1e-3)
    ema.swap_weights()
    assert_close(values(norm.weights[2:]), statistics_of(BATCHES), 1e-3)
    ema.swap_weights()
    assert_same(values(norm.weights), values(plain.weights))


@pytest.mark.parametrize("way", ["shared", "accumulated", "by the optimizer", "every third", "replicas"])
def test_a_run_counts_the_forward_passes(keras, way):
    if way == "by the optimizer" and keras is not KERAS3.keras:
        pytest.skip("Only Keras 3's optimizers accumulate.")
    with (toy.mirrored(["CPU:0", "CPU:1"]) if way == "replicas" else tf.distribute.get_strategy()).scope():
        model, norm = normalizing(keras, calls=3 if way == "shared" else 1)
        inner = keras.optimizers.SGD(
            0.01, **({"gradient_accumulation_steps": 3} if "optimizer" in way else {})
        )
        ema = uniform(inner, update_every=3 if way == "every third" else 1)
    data = toy.untuned(tf.data.Dataset.from_tensor_slices((BATCHES, BATCHES[..., :1])))
    accumulation = 3 if way == "accumulated" else 1
    given = {"loss": keras.losses.MeanSquaredError(), "accumulation_steps": accumulation, "progress": False}
    sk.Trainer(model, optimizer=ema, train_data=data, **given).fit(len(BATCHES) // accumulation)
    (mean, variance), expected = shown(ema, norm), statistics_of(BATCHES)
    # As a checkpoint has them: Keras 3's from the first replica, and tf_keras's from all.
    if way == "replicas":
        shards = BATCHES.reshape([24, 2, 8, 3])[:, : 1 if keras is KERAS3.keras else 2]
        expected = [shards.mean((0, 1, 2)), np.sqrt(shards.var(2).mean(1)).mean(0) ** 2]
    np.testing.assert_allclose(mean, expected[0], rtol=0.01)
    np.testing.assert_allclose(variance, expected[1], rtol=0.05)


def test_on_a_mesh_they_are_those_of_one_device(keras):
    def trained(strategy):
        with strategy.scope():
            norms = [keras.layers.BatchNormalization() for _ in range(2)]
            wide = keras.layers.Dense(8, kernel_initializer=keras.initializers.GlorotUniform(1), name="wide")
            model = keras.Sequential([keras.Input([3]), norms[0], wide, norms[1]])
            ema = uniform(keras.optimizers.SGD(0.01))
        data = toy.untuned(tf.data.Dataset.from_tensor_slices((BATCHES, np.tile(BATCHES[..., :1], 8))))
        sk.Trainer(model, optimizer=ema, loss="mse", train_data=data, progress=False).fit(len(BATCHES))
        return [value for norm in norms for value in shown(ema, norm)]

    mesh = sk.distribute.SPMDStrategy({"batch": 2, "model": 2}, {"wide/kernel": [None, "model"]})
    assert_close(trained(mesh), trained(tf.distribute.get_strategy()), 1e-3)


def test_passes_that_nobody_has_counted_show_in_a_falling_variance():
    model, norm = normalizing(KERAS3.keras, calls=4)
    ema, batches = uniform(KERAS3.optimizers.SGD(0.01)), BATCHES / 30
    ema.shadow_copy(model)
    train(model, ema, batches)
    assert_close(shown(ema, norm), statistics_of(batches), 1e-4)


def test_a_short_average_does_not_get_one_batchs_statistics():
    model, norm = normalizing(KERAS3.keras)
    ema = ExponentialMovingAverage(KERAS3.optimizers.SGD(0.01), start_step=1000)
    ema.shadow_copy(model)
    train(model, ema, [*[BATCHES[0]] * 12, BATCHES[0] + 10])
    assert_close(shown(ema, norm)[:1], [BATCHES[0].mean(0) + 1], 1e-3)


@each_family
def test_a_checkpoint_resumes_them_exactly_and_one_without_them_starts_from_the_models(family, tmp_path):
    def build(*, has_statistics=True):
        model, norm = normalizing(family.keras)
        ema = uniform(family.optimizers.SGD(0.01))
        if has_statistics:
            ema.shadow_copy(model)
        return model, norm, ema, tf.train.Checkpoint(model=model, optimizer=ema)

    model, norm, ema, checkpoint = build()
    twin, other, restored, reader = build()
    train(model, ema, BATCHES[:5])
    reader.read(checkpoint.write(str(tmp_path / "new"))).expect_partial()
    for each in ((model, ema), (twin, restored)):
        train(*each, BATCHES[5:9])
    assert_same(shown(restored, other), shown(ema, norm))

    model, norm, ema, checkpoint = build(has_statistics=False)
    train(model, ema, BATCHES[:5])
    path = checkpoint.write(str(tmp_path / "old"))
    for steps in (0, 1):
        twin, other, restored, reader = build()
        reader.read(path).expect_partial()
        train(twin, restored, BATCHES[:steps])
        assert_close(shown(restored, other), values(other.weights[2:]), 1e-6)


def test_a_keras_file_keeps_them(keras, tmp_path):
    model, norm = normalizing(keras)
    model.compile(ema := uniform(keras.optimizers.SGD(0.01)), "mse")
    ema.shadow_copy(model)
    train(model, ema, BATCHES[:5])
    model.save(str(tmp_path / "m.keras"))
    twin = keras.models.load_model(str(tmp_path / "m.keras"))
    twin.optimizer.shadow_copy(twin)
    assert_same(shown(twin.optimizer, twin.layers[1]), shown(ema, norm))


def test_each_average_scores_within_a_point_of_recalibration(tmp_path):
    """On scikit-learn's digits, where the moving statistics of so short a run cost tens of points."""
    keras, digits = KERAS3.keras, pytest.importorskip("sklearn.datasets").load_digits()
    x, y = (digits.images[..., None] / 16).astype("float32"), digits.target
    layers, seeded = keras.layers, keras.initializers.GlorotUniform
    blocks = [
        layer
        for seed in (1, 2)
        for layer in (
            layers.Conv2D(8, 3, kernel_initializer=seeded(seed)),
            layers.BatchNormalization(),
            layers.ReLU(),
        )
    ]
    model = keras.Sequential(
        [keras.Input([8, 8, 1]), *blocks, layers.Flatten(), layers.Dense(10, None, True, seeded(3))]
    )
    ema = ExponentialMovingAverage(
        keras.optimizers.Adam(0.003),
        average_decay={"ema": 0.99, "swa": DecayProfile.uniform(), "power": PowerDecay(0.08)},
    )
    rows = toy.untuned(tf.data.Dataset.from_tensor_slices((x, y)))
    added = [sk.actions.EvaluateAverages(), sk.actions.PostHocSnapshots(10)]
    given = {"train_data": rows.shuffle(2000, seed=0).repeat().batch(64), "eval_data": rows.batch(2000)}
    logged = (
        toy.trainer(
            keras, tmp_path, model=model, optimizer=ema, actions=added, checkpoint_interval=None, **given
        )
        .fit(150)
        .metrics
    )

    def accuracy():
        return np.mean(np.argmax(model(x), 1) == y)

    def recalibrated():
        with recalibrated_batch_norm(model, (x, y), batch_size=600):
            return accuracy()

    for name in ("ema", "swa"):
        with ema.averaged_weights(name):
            assert logged[f"accuracy/{name}"] == pytest.approx(recalibrated(), abs=0.01)
    assert logged["accuracy/live"] < recalibrated() - 0.05
    with ema.averaged_weights("power"):
        online = values(blocks[-2].weights[2:])
    sk.load_posthoc_average(model, tmp_path, 0.08)
    assert accuracy() == pytest.approx(recalibrated(), abs=0.01)
    assert_close(values(blocks[-2].weights[2:]), online, 5e-3)
