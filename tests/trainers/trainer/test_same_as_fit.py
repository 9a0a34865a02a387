"""`Trainer` and `sk.fit` against `model.fit`, on seeded random choices. The docs list where they differ on purpose."""

import os
import random

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions
from tests import toy
from tests.trainers.keras_fit import scripts

ROWS, STEPS, LENGTH = 32, 4, 5
CHOICES = {
    "model": ["dense", "normalized", "sequence", "masked sequence", "masked steps"],
    "loss": ["name", "object", "function", "subclass"],
    "weights": [False, True],
    "labels": ["flat", "column", "integer"],
    "policy": ["float32", "float32", "mixed_bfloat16", "mixed_float16"],
    "optimizer": ["SGD", "Adam", "clipped AdamW", "RMSprop", "averaging Adam"],
}


def draw(count):
    """Every value of every choice comes up equally often, in random company."""
    generator = random.Random(0)
    columns = [generator.sample((values * count)[:count], count) for values in CHOICES.values()]
    return [dict(zip(CHOICES, row, strict=True)) for row in zip(*columns, strict=True)]


def network(keras, kind, policy):
    layers, seeded = keras.layers, keras.initializers.GlorotUniform
    if kind in ("dense", "normalized"):
        middle = [layers.BatchNormalization(dtype=policy)] if kind == "normalized" else []
        options = {"kernel_initializer": seeded(1), "kernel_regularizer": "l2", "use_bias": not middle}
        body = [keras.Input((LENGTH,)), layers.Dense(4, dtype=policy, **options), *middle]
    else:
        embedding = layers.Embedding(9, 4, seeded(1), mask_zero=kind != "sequence", dtype=policy)
        pooling = [] if kind == "masked steps" else [layers.GlobalAveragePooling1D()]
        body = [keras.Input((LENGTH,), dtype="int32"), embedding, *pooling]
    return keras.Sequential([*body, layers.Dense(1, "sigmoid", kernel_initializer=seeded(2))])


def dataset(choice):
    generator = np.random.default_rng(0)
    x = generator.integers(1, 9, (ROWS, LENGTH)) * (np.arange(LENGTH) < generator.integers(1, 6, (ROWS, 1)))
    y = (x if choice["model"] == "masked steps" else x[:, 0]) % 2
    weights = [generator.uniform(0.5, 2, y.shape).astype("float32")] if choice["weights"] else []
    if choice["labels"] == "column" or y.ndim == 2:  # `fit` refuses a masked sequence's labels without it.
        y = y[..., None]
    y = y if choice["labels"] == "integer" else y.astype("float32")
    x = (x / 4).astype("float32") if choice["model"] in ("dense", "normalized") else x.astype("int32")
    return tf.data.Dataset.from_tensor_slices((x, y, *weights)).batch(ROWS // STEPS)


def squared(y, prediction):
    return tf.reduce_mean(tf.square(tf.cast(y, prediction.dtype) - prediction), axis=-1)


def loss_of(keras, choice):
    class Squared(keras.losses.Loss):
        def call(self, y, prediction):
            # `fit` leaves it to a subclass to line its labels up, except for a vector in tf_keras.
            is_lined_up = keras is tf_keras and y.shape.rank == 1
            return squared(y if is_lined_up else tf.reshape(y, tf.shape(prediction)), prediction)

    forms = {
        "name": "mse",
        "object": keras.losses.BinaryCrossentropy(),
        "function": squared,
        "subclass": Squared(),
    }
    return forms[choice["loss"]]


def optimizer_of(keras, choice):
    name, options = {
        "SGD": ("SGD", {"momentum": 0.9}),
        "clipped AdamW": ("AdamW", {"global_clipnorm": 0.1, "weight_decay": 0.1}),
        "averaging Adam": ("Adam", {"use_ema": True, "ema_momentum": 0.5}),
    }.get(choice["optimizer"], (choice["optimizer"], {}))
    optimizer = getattr(keras.optimizers, name)(0.05, **options)
    if choice["policy"] == "mixed_float16":
        return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=256.0)
    return optimizer


def assert_same_as_fit(keras, make_model, make_optimizer, loss, data, directory, tolerance=1e-5):
    theirs, ours = make_model(), make_model()
    metrics = lambda: [keras.metrics.BinaryAccuracy("accuracy"), keras.metrics.MeanAbsoluteError("mae")]  # noqa: E731
    theirs.compile(make_optimizer(), loss, weighted_metrics=metrics(), jit_compile=False)
    if (
        keras is keras3
    ):  # Its sparse update squares a repeated row's parts one by one. `Trainer` sums them first.
        apply = theirs.optimizer.apply
        theirs.optimizer.apply = lambda grads, variables: apply(
            list(map(tf.convert_to_tensor, grads)), variables
        )
    theirs.fit(data, shuffle=False, verbose=0)
    expected = theirs.evaluate(data, verbose=0, return_dict=True)
    trainer = sk.Trainer(
        ours, optimizer=make_optimizer(), loss=loss, metrics=metrics(), train_data=data, eval_data=data,
        model_dir=directory, progress=False,
    )  # fmt: skip
    found = trainer.fit(STEPS).metrics
    optimizer = getattr(trainer.optimizer, "inner_optimizer", trainer.optimizer)
    sk.load_weights(ours, directory, averaged=optimizer.use_ema)
    for own, other in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(own, other, atol=tolerance, rtol=tolerance)
    assert not np.allclose(ours.get_weights()[-1], make_model().get_weights()[-1])
    found["loss"] = found.pop("validation_loss")
    assert found == pytest.approx(expected, abs=tolerance, rel=tolerance)


def assert_fit_is_the_same(keras, make_model, make_optimizer, loss, data):
    def compiled():
        metrics = [keras.metrics.BinaryAccuracy("accuracy"), keras.metrics.MeanAbsoluteError("mae")]
        (model := make_model()).compile(make_optimizer(), loss, weighted_metrics=metrics, jit_compile=False)
        return model

    # TensorFlow's graph optimizer may rearrange a sum in one graph and not in the other, which moves a last bit.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        scripts.assert_as_model_fit(compiled, lambda: {"x": data, "validation_data": data, "epochs": 2})
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


each_choice = pytest.mark.parametrize(
    "choice", draw(int(os.environ.get("CASES", 15))), ids=lambda choice: "-".join(map(str, choice.values()))
)


@each_choice
def test_fit_agrees_bit_for_bit(keras, choice):
    assert_fit_is_the_same(
        keras,
        lambda: network(keras, choice["model"], choice["policy"]),
        lambda: optimizer_of(keras, choice),
        loss_of(keras, choice),
        dataset(choice),
    )


@each_choice
def test_weights_and_evaluation_agree(keras, choice, tmp_path):
    assert_same_as_fit(
        keras,
        lambda: network(keras, choice["model"], choice["policy"]),
        lambda: optimizer_of(keras, choice),
        loss_of(keras, choice),
        dataset(choice),
        tmp_path,
        tolerance=1e-5 if choice["policy"] == "float32" else 2e-3,
    )


PLAIN = {"model": "dense", "labels": "flat", "weights": False}


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_function_gets_its_labels_in_the_shape_that_it_needs(run_eagerly):
    class Gap(tf_keras.metrics.Mean):
        def update_state(self, y, prediction, sample_weight=None):
            super().update_state(tf.abs(y - prediction))

    model, data = network(tf_keras, "sequence", "float32"), dataset(PLAIN | {"model": "sequence"})
    x, y = (np.concatenate(part) for part in zip(*data, strict=True))
    gaps = y - model(x).numpy()[:, 0]
    for loss in (lambda y, p: tf.reduce_mean((y - p) ** 2), lambda y, p: tf.reduce_mean((y - p[:, 0]) ** 2)):
        scores = sk.Trainer(
            model,
            optimizer=tf_keras.optimizers.SGD(),
            loss=loss,
            metrics=[Gap("gap")],
            eval_data=data,
            run_eagerly=run_eagerly,
        ).evaluate()
        assert scores == pytest.approx({"validation_loss": np.mean(gaps**2), "gap": np.mean(abs(gaps))}, 1e-5)


def test_float8_layers_under_a_loss_scale(tmp_path):
    def model():
        built = network(keras3, "dense", "float32")
        built.quantize("float8")
        return built

    def optimizer():
        return keras3.optimizers.LossScaleOptimizer(keras3.optimizers.SGD(0.1), initial_scale=64.0)

    assert_same_as_fit(keras3, model, optimizer, "mse", dataset(PLAIN), tmp_path)
    assert_fit_is_the_same(keras3, model, optimizer, "mse", dataset(PLAIN))


def two_optimizers():
    kernels, rest = keras3.optimizers.Adam(0.05), keras3.optimizers.SGD(0.2, momentum=0.5)
    return keras3.optimizers.MultiOptimizer(keras3.optimizers.OptimizerMap(rest, {".*kernel": kernels}))


def test_an_optimizer_that_holds_several(tmp_path):
    case = keras3, lambda: network(keras3, "dense", "float32"), two_optimizers, "mse", dataset(PLAIN)
    assert_same_as_fit(*case, tmp_path)
    assert_fit_is_the_same(*case)


@pytest.mark.parametrize("strategy", [None, ["/cpu:0", "/cpu:1"]])
def test_each_of_them_is_resumed_and_slowed_by_a_rollback(tmp_path, strategy):
    strategy = toy.mirrored(strategy) if strategy else tf.distribute.get_strategy()
    for directory, steps in (("unbroken", 20), ("broken", 10), ("broken", 20)):
        added = [actions.Recovery(learning_rate_factor=0.5), toy.Once(5, toy.poison)]
        with strategy.scope():
            optimizer = two_optimizers()
        toy.trainer(keras3, tmp_path / directory, optimizer=optimizer, actions=added, strategy=strategy).fit(
            steps
        )
    toy.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")
    assert [part.learning_rate.numpy() for part in optimizer.optimizers] == pytest.approx([0.025, 0.1])
    assert [part.iterations.numpy() for part in optimizer.optimizers] == [20, 20]


def test_the_optimizers_own_average_is_scored_exported_and_pruned(keras, tmp_path):
    added = [
        actions.MagnitudePruning(0.5, begin_step=0, end_step=5),
        actions.EvaluateAverages(),
        actions.ExportBest("validation_loss", "min"),
        actions.EMACheckpointing(),
    ]
    trainer = toy.trainer(keras, tmp_path, optimizer=keras.optimizers.Adam(0.05, use_ema=True), actions=added)
    scores = trainer.fit(20).metrics
    assert scores["validation_loss"] == scores["validation_loss/average"] != scores["validation_loss/live"]
    live = trainer.model.get_weights()
    trainer.optimizer.finalize_variable_values(trainer.model.trainable_variables)  # As `model.fit` ends.
    averages = trainer.model.get_weights()
    np.testing.assert_array_equal(averages[0] == 0, live[0] == 0)
    assert np.mean(live[0] == 0) == 0.5 and not np.array_equal(averages[0], live[0])
    for expected, source, options in [
        (live, tmp_path, {}),
        (averages, tmp_path, {"averaged": True}),
        (averages, tmp_path, {"which": "best"}),
        (averages, tmp_path / "ema_checkpoints", {}),
    ]:
        sk.load_weights(fresh := toy.model(keras, seed=4), source, **options)
        np.testing.assert_equal(fresh.get_weights(), expected)
