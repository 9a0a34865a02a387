"""Bad steps and divergences, and what the loop's own Python sees of them. The fault table has the rest."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import loops, toy
from tests.trainers.custom_loop.scripts import Plain, Protected, classifier, dataset, gan, train, weights


@pytest.mark.parametrize("compile", [tf.function, lambda step: step], ids=["tf.function", "eager"])
def test_a_nan_step_is_undone_with_the_metric_that_it_has_updated_and_is_diagnosed(keras, compile, tmp_path):
    def run(make):
        model, optimizer, mean = toy.model(keras), keras.optimizers.Adam(0.01), keras.metrics.Mean()
        descend, data = loops.train_step_of(model, optimizer, lambda step: step), dataset(bad=[3])

        @compile
        def step(x, y):
            mean.update_state(loss := descend(x, y))
            return loss

        with make(model, optimizer, model_dir=tmp_path) as loop:
            step = loop.guard(step)
            for _ in loop.epochs(2):
                for x, y in loop.batches(data):
                    if (is_bad := np.isnan(x).any(1)).any():
                        bad.append((loop.step + 1, np.flatnonzero(is_bad).tolist()))
                    if make is Protected or not is_bad.any():
                        step(x, y)
        return weights(model), float(mean.result())

    bad = []
    ours = run(Protected)
    found = [(event["step"], event["rows"], event["cause"]) for event in toy.events(tmp_path, "diagnosis")]
    assert found == [(*each, "input") for each in bad] and len(bad) == 2
    np.testing.assert_equal(ours, run(Plain))


def test_a_function_without_an_update_is_undone_by_its_loss(keras):
    """The gradients are accumulated over two batches, in variables that only the trace shows."""

    def run(make):
        model, optimizer = toy.model(keras, stateful=False), keras.optimizers.Adam(0.01)
        totals = [tf.Variable(tf.zeros(weight.shape)) for weight in model.trainable_weights]

        @tf.function
        def add(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(loops.cross_entropy(y, model(x))) + 0 * tf.reduce_sum(x)
            for total, gradient in zip(totals, tape.gradient(loss, model.trainable_weights), strict=True):
                total.assign_add(gradient)
            return loss

        @tf.function
        def apply():
            optimizer.apply_gradients(zip(map(tf.identity, totals), model.trainable_weights, strict=True))
            for total in totals:
                total.assign(0 * total)

        with make(model, optimizer) as loop:
            add, apply = loop.guard(add), loop.guard(apply)
            for x, y in loop.steps(8, toy.train_data(lambda index: index == 4)):
                if make is Protected or loop.step != 5:
                    add(x, y)
                if loop.step % 2 == 0:
                    apply()
        return weights(model)

    np.testing.assert_equal(run(Protected), run(Plain))


@pytest.mark.parametrize("goes_back", [0, 8], ids=["within the epoch", "to an earlier epoch"])
def test_what_the_loop_sees_of_a_rollback(keras, goes_back, tmp_path):
    def run(*actions):
        data, state, seen = dataset(), {"steps": 0, "epochs": []}, []
        with classifier(keras, actions=actions) as loop:
            loop.track(state=state)
            for epoch in loop.epochs(3):
                loop.optimizer.learning_rate.assign(loop.optimizer.learning_rate * 0.5)
                for x, y in loop.batches(data):
                    loop.train_step(x, y)
                    state["steps"] += 1
                    seen.append((epoch, loop.step))
                state["epochs"].append(epoch)
                loop.report(epoch=epoch)
        return seen, (
            state,
            weights(loop.model),
            [row.get("validation_epoch") for row in loop.result.history],
        )

    unbroken, ending = run(toy.Once(15, lambda run: None))
    seen, ours = run(toy.Once(15, lambda run: run.request_rollback("asked for", min_steps_back=goes_back)))
    assert seen == unbroken[:15] + unbroken[6 if goes_back else 12 :]
    np.testing.assert_equal(ours, ending)


def test_a_loop_that_breaks_out_after_a_rollback_is_not_finished(keras, tmp_path):
    back = toy.Once(9, lambda run: run.request_rollback("asked for", min_steps_back=9))
    data = dataset()
    with (
        pytest.warns(UserWarning, match="not finished"),
        classifier(keras, model_dir=tmp_path, actions=[back]) as loop,
    ):
        for epoch in loop.epochs(3):
            for x, y in loop.batches(data):
                loop.train_step(x, y)
            if epoch == 1:
                break
    assert (loop.result.outcome, loop.result.step) == ("paused", 0)
    np.testing.assert_equal(weights(train(keras, model_dir=tmp_path).model), weights(train(keras).model))


@pytest.mark.filterwarnings("ignore:.*the loop changes each batch")
@pytest.mark.parametrize("prepares", [False, True], ids=["the batch is passed on", "the loop changes it"])
def test_a_finite_divergence_is_rolled_back_by_default(keras, prepares, tmp_path):
    x = np.random.default_rng(0).normal(size=(240, 6)).astype("float32")
    y = x[:, :1] * 2
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    model, optimizer = keras.Sequential([keras.Input((6,)), dense]), keras.optimizers.SGD(0.01)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights, strict=True))
        return loss

    def corrupt(index, batch):
        return batch[0], batch[1] * tf.where(index == 310, 1e6, 1.0)

    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(8).repeat().enumerate().map(corrupt)
    with Protected(model, optimizer, model_dir=tmp_path, checkpoint_interval=50) as loop:
        step = loop.guard(step)
        for inputs, targets in loop.steps(500, data):
            step(inputs + 0 if prepares else inputs, targets)
    assert (
        loop.result.outcome == "completed" and max(row["training_loss"] for row in loop.result.history) < 10
    )
    np.testing.assert_allclose(dense.kernel.numpy()[:, 0], [2, 0, 0, 0, 0, 0], atol=0.01)
    if not prepares:
        [found] = toy.events(tmp_path, "diagnosis")
        assert (found["step"], found["cause"], toy.events(tmp_path, "left_out")[0]["batches"]) == (
            311,
            "spike",
            1,
        )


def test_a_gan_goes_back_to_its_start_and_skips_the_critics_bad_step(keras, tmp_path):
    poison = toy.Once(4, lambda run: run.model[1].trainable_weights[-1].assign([np.nan]))
    spoiled = lambda: toy.train_data(lambda index: index == 5)  # noqa: E731
    ours = gan(keras, model_dir=tmp_path, actions=[poison], data=spoiled(), checkpoint_interval=4)
    assert [event["to_step"] for event in toy.events(tmp_path, "rollback")] == [0]
    skip = toy.events(tmp_path, "diagnosis")[-1]
    assert (skip["step"], skip["cause"], skip["where"]) == (6, "input", "critic_step/0")
    np.testing.assert_equal(weights(*ours.models), weights(*gan(keras, data=spoiled()).models))


def test_an_input_that_fails_is_saved_at_its_last_step(keras, tmp_path):
    def batches():
        yield from list(dataset().as_numpy_iterator())[:3]
        raise OSError("unreadable")

    with pytest.raises(OSError, match="unreadable"), classifier(keras, model_dir=tmp_path) as loop:
        for x, y in loop.batches(batches()):
            loop.train_step(x, y)
    assert sk.load_weights(toy.model(keras), tmp_path) == 3


def test_a_float16_overflow_lowers_the_loss_scale_as_without_the_guard(keras):
    def run(make):
        initial = keras.initializers.GlorotUniform(1)
        model = keras.Sequential(
            [keras.Input((6,)), keras.layers.Dense(3, dtype="mixed_float16", kernel_initializer=initial)]
        )
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=2.0**19)
        is_keras3 = hasattr(optimizer, "scale_loss")

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(loops.cross_entropy(y, tf.cast(model(x), tf.float32)))
                scaled = optimizer.scale_loss(loss) if is_keras3 else optimizer.get_scaled_loss(loss)
            gradients = tape.gradient(scaled, model.weights)
            gradients = gradients if is_keras3 else optimizer.get_unscaled_gradients(gradients)
            optimizer.apply_gradients(zip(gradients, model.weights, strict=True))
            return loss

        with make(model, optimizer) as loop:
            step = loop.guard(step)
            for x, y in loop.steps(30, toy.train_data()):
                step(x, y)
        return loop, weights(model)

    loop, ours = run(Protected)
    assert 0 < loop.result.history[0]["skipped_steps"] < 8
    np.testing.assert_equal(ours, run(Plain)[1])
