"""`Trainer` against NumPy and against loops written by hand."""

import numpy as np
import pandas
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from tests import toy


def linear_model(keras):
    return keras.Sequential([keras.Input((toy.FEATURES,)), keras.layers.Dense(1, kernel_initializer="ones")])


def regression(rows=20):
    x, _ = toy.arrays(rows)
    return x, x[:, :1] * 2 + 1


@pytest.mark.parametrize("family", ["legacy", "tf_keras", "keras3"])
def test_weights_averages_and_means_match_numpy(family, tmp_path):
    keras = toy.KERAS.get(family, tf_keras)
    sgd = keras.optimizers.legacy.SGD if family == "legacy" else keras.optimizers.SGD
    x, y = regression()
    model, outputs = linear_model(keras), []
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)  # The third batch has 4 rows.
    trainer = sk.Trainer(
        model,
        optimizer=sk.optimization.ExponentialMovingAverage(sgd(0.1), average_decay=0.5, dynamic_decay=False),
        loss=lambda y, prediction: tf.square(y - prediction),
        metrics=[keras.metrics.MeanAbsoluteError("mae")],
        train_data=data.repeat(),
        eval_data=data,
        model_dir=tmp_path,
        actions=[outputs.append],
        steps_per_loop=3,
        progress=False,
    )
    result = trainer.fit(6)

    inputs = np.c_[x, np.ones(20)].astype(float)
    weights = average = np.r_[np.ones(6), 0][:, None]
    errors = []
    for rows in [slice(0, 8), slice(8, 16), slice(16, 20)] * 2:
        errors.append(inputs[rows] @ weights - y[rows])
        weights = weights - 0.1 * 2 * inputs[rows].T @ errors[-1] / len(errors[-1])
        average = (average + weights) / 2
    last_loop, scored = np.concatenate(errors[3:]), inputs @ average - y
    np.testing.assert_allclose(np.vstack(model.get_weights()), weights, atol=1e-5)
    expected = {"training_loss": np.mean(last_loop**2), "mae": np.mean(abs(last_loop)), "learning_rate": 0.1}
    assert outputs[1] == pytest.approx({**expected, "skipped_steps": 0}, rel=1e-5)
    assert {type(value) for value in outputs[1].values()} == {float, int}
    expected = {"validation_loss": np.mean(scored**2), "mae": np.mean(abs(scored))}
    assert (result.outcome, result.step, result.metrics) == (
        "completed",
        6,
        pytest.approx(expected, rel=1e-5),
    )
    assert trainer.evaluate() == result.metrics
    assert pandas.DataFrame(result.history)["step"].tolist() == [3, 6]

    for averaged, wanted in [(False, weights), (True, average)]:
        assert sk.load_weights(fresh := linear_model(keras), tmp_path, averaged=averaged) == 6
        np.testing.assert_allclose(np.vstack(fresh.get_weights()), wanted, atol=1e-5)
    step, fresh = tf.Variable(0, dtype=tf.int64), linear_model(keras)
    plain = tf.train.Checkpoint(model=fresh, global_step=step)
    plain.restore(tf.train.latest_checkpoint(str(tmp_path))).expect_partial()
    assert int(step) == 6
    np.testing.assert_array_equal(np.vstack(fresh.get_weights()), np.vstack(model.get_weights()))


def towers(keras):
    """Not built yet, with dict inputs, two outputs, an embedding, a frozen layer and layers in a list."""

    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            constant = keras.initializers.Constant
            self.table = keras.layers.Embedding(3, 6, embeddings_initializer=constant(0.1))
            self.frozen = keras.layers.Dense(4, kernel_initializer=constant(0.2), trainable=False)
            self.heads = [
                keras.layers.Dense(units, kernel_initializer=constant(0.3), kernel_regularizer="l2")
                for units in (3, 1)
            ]

        def call(self, inputs):
            hidden = self.frozen(inputs["x"] + self.table(inputs["id"]))
            return {"kind": self.heads[0](hidden), "size": self.heads[1](hidden)}

    return Towers()


def test_a_subclassed_model_with_everything_matches_a_loop_by_hand(keras, tmp_path):
    x, y = toy.arrays(24)
    weight = np.linspace(0, 2, 24, dtype="float32")
    data = tf.data.Dataset.from_tensor_slices(
        ({"x": x, "id": y}, {"kind": y, "size": x[:, :1]}, weight)
    ).batch(8)
    losses = {"kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "size": "mse"}
    model = towers(keras)
    result = sk.Trainer(
        model,
        optimizer=keras.optimizers.SGD(0.1),
        loss=losses,
        metrics={"size": keras.metrics.MeanAbsoluteError("mae")},
        train_data=data,
        eval_data=data,
        model_dir=tmp_path,
        progress=False,
    ).fit(3)

    by_hand = towers(keras)
    for inputs, labels, weights in data:
        with tf.GradientTape() as tape:
            out = by_hand(inputs)
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels["kind"], out["kind"])
            each += tf.square(labels["size"] - out["size"])[:, 0]
            loss = tf.reduce_mean(each * weights) + tf.add_n(by_hand.losses)
        variables = by_hand.trainable_variables
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))
    (loaded := towers(keras))(inputs)
    sk.load_weights(loaded, tmp_path)
    for ours, saved, theirs in zip(
        model.get_weights(), loaded.get_weights(), by_hand.get_weights(), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
        np.testing.assert_array_equal(ours, saved)
    errors = abs(by_hand({"x": tf.constant(x), "id": tf.constant(y)})["size"] - x[:, :1])[:, 0]
    assert result.metrics["size_mae"] == pytest.approx(np.average(errors, weights=weight), rel=1e-5)


def test_a_functional_model_gets_a_loss_and_a_metric_for_each_output(keras):
    inputs = keras.Input((toy.FEATURES,))
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in ("low", "high")])
    x, y = regression()
    data = tf.data.Dataset.from_tensor_slices((x, (y, -y))).batch(8)
    trainer = sk.Trainer(
        model,
        optimizer=keras.optimizers.SGD(),
        loss=keras.losses.MeanSquaredError(),
        metrics=[keras.metrics.MeanAbsoluteError("mae")],
        eval_data=data,
    )
    low, high = (np.asarray(out) for out in model(x))
    assert trainer.evaluate() == pytest.approx(
        {
            "validation_loss": np.mean((low - y) ** 2) + np.mean((high + y) ** 2),
            "low_mae": np.mean(abs(low - y)),
            "high_mae": np.mean(abs(high + y)),
        },
        rel=1e-5,
    )


@pytest.mark.parametrize("mode", ["run_eagerly", "jit_compile"])
def test_eager_and_xla_runs_match_the_graph(keras, mode):
    def train(**arguments):
        data = toy.train_data(lambda i: i == 0)
        trainer = toy.trainer(
            keras, stateful=mode == "run_eagerly", train_data=data, eval_data=None, **arguments
        )
        assert trainer.fit(4).history[0]["skipped_steps"] == 1
        return trainer.model.get_weights()

    for ours, reference in zip(train(**{mode: True}), train(), strict=True):
        np.testing.assert_allclose(ours, reference, atol=1e-5)


def test_training_data_that_runs_out_is_saved_and_reported_with_the_true_step(keras, tmp_path):
    trainer = toy.trainer(keras, tmp_path, train_data=toy.train_data().take(7))
    for _ in range(2):
        result = trainer.fit(100)
        assert (result.outcome, result.step, "accuracy" in result.metrics) == ("data_exhausted", 7, True)
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("ckpt-7")
    assert [event["step"] for event in toy.events(tmp_path, "eval")] == [7]


def test_nothing_is_traced_again_after_the_first_loop(keras, tmp_path):
    traces = []

    class Counting(sk.Trainer):
        def compute_loss(self, batch, training):
            traces.append(training)
            return super().compute_loss(batch, training)

    trainer = toy.trainer(keras, tmp_path, cls=Counting, actions=[sk.actions.Recovery()])
    trainer.fit(5)
    first = len(traces)
    trainer.add_action(toy.Once(13, toy.poison))
    trainer.add_action(lambda output: None, when=sk.actions.Every(steps=7))
    trainer.fit(33, eval_interval=4, eval_steps=2)
    trainer.evaluate()
    assert len(toy.events(tmp_path, "rollback")) == 1
    assert len(traces) == first
