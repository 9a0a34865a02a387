"""With no fault, a guarded loop does what the same loop does without stationkeep."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import loops, toy
from tests.trainers.custom_loop.scripts import Plain, Protected, classifier, dataset, gan, train, weights


def in_two_functions(step):
    inner = tf.function(step)
    return tf.function(lambda x, y: inner(x, y))


COMPILERS = {
    "tf.function": tf.function,
    "eager": lambda step: step,
    "xla": tf.function(jit_compile=True),
    "signature": tf.function(input_signature=[tf.TensorSpec([None, 6]), tf.TensorSpec([None], tf.int32)]),
    "update in an inner function": in_two_functions,
}


@pytest.mark.parametrize("compile", COMPILERS)
def test_the_weights_and_the_returned_losses_are_the_same(keras, compile, tmp_path):
    plain = train(keras, Plain, compile=COMPILERS[compile])
    ours = train(keras, compile=COMPILERS[compile], model_dir=tmp_path)
    tolerance = 1e-5 if compile == "xla" else 0
    np.testing.assert_allclose(ours.seen, plain.seen, rtol=tolerance)
    for own, other in zip(weights(ours.model), weights(plain.model), strict=True):
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)
    result = ours.result
    assert (result.outcome, result.step, [row["step"] for row in result.history]) == (
        "completed",
        18,
        [6, 12, 18],
    )
    assert (
        result.metrics == {"val_loss": loops.validation_loss(ours.model)} and "val_loss" in result.history[0]
    )
    assert result.history[0]["training_loss"] == pytest.approx(np.mean([loss for _, loss in plain.seen[:6]]))


def test_a_gan_with_two_functions(keras, tmp_path):
    ours = gan(keras, critic_steps=2, model_dir=tmp_path)
    np.testing.assert_equal(weights(*ours.models), weights(*gan(keras, Plain, critic_steps=2).models))
    [row] = ours.result.history
    assert row["training_loss"] == pytest.approx(row["training_loss/0"] + row["training_loss/1"])


class Linear(tf.Module):
    """It makes its variables at its first call."""

    w = None

    def __call__(self, x):
        if self.w is None:
            self.w = tf.Variable(tf.ones([x.shape[1], toy.CLASSES]) / 10)
        return x @ self.w


@pytest.mark.parametrize("compile", ["tf.function", "eager"])
def test_a_module_a_metric_a_dict_and_python_arguments(keras, compile, tmp_path):
    def run(make):
        model, optimizer, accuracy = Linear(), keras.optimizers.SGD(0.1, 0.9), keras.metrics.Mean()

        @COMPILERS[compile]
        def step(model, batch, *, smoothing):
            with tf.GradientTape() as tape:
                logits = model(batch["x"])
                loss = tf.reduce_mean(loops.cross_entropy(batch["y"], logits)) + smoothing * tf.reduce_sum(
                    model.w
                )
            optimizer.apply_gradients([(tape.gradient(loss, model.w), model.w)])
            accuracy.update_state(tf.cast(tf.argmax(logits, 1, tf.int32) == batch["y"], tf.float32))
            return {"loss": loss, "twice": 2 * loss, "logits": logits, "nothing": None}

        data, returned = dataset().map(lambda x, y: {"x": x, "y": y}), []
        with make(model, optimizer, model_dir=tmp_path) as loop:
            step = loop.guard(step)
            for epoch in loop.epochs(3):
                accuracy.reset_state()
                optimizer.learning_rate.assign(optimizer.learning_rate * 0.5)
                returned += [step(model, batch, smoothing=0.01 * epoch) for batch in loop.batches(data)]
        as_arrays = tf.nest.map_structure(lambda value: value if value is None else np.array(value), returned)
        return loop, (as_arrays, weights(model), float(accuracy.result()))

    loop, ours = run(Protected)
    np.testing.assert_equal(ours, run(Plain)[1])
    assert loop.result.history[-1]["twice"] == pytest.approx(2 * loop.result.history[-1]["training_loss"])


@pytest.mark.parametrize("compile", ["tf.function", "eager"])
def test_a_model_that_is_built_by_the_first_step_and_seeded_random_numbers(keras, compile):
    def run(make):
        keras.utils.set_random_seed(3)
        initial = functools.partial(keras.initializers.GlorotUniform, 1)
        layers = [keras.layers.Dense(4, kernel_initializer=initial()), keras.layers.BatchNormalization()]
        layers += [keras.layers.Dropout(0.5, seed=2), keras.layers.Dense(3, kernel_initializer=initial())]
        model, optimizer = keras.Sequential(layers), keras.optimizers.Adam(0.01)

        def batches():
            x, y = toy.arrays(32)
            for rows in np.random.permutation(32).reshape(4, 8):
                yield x[rows] + np.random.normal(size=6).astype("float32"), y[rows]

        with make(model, optimizer) as loop:
            step = loop.guard(loops.train_step_of(model, optimizer, COMPILERS[compile]))
            for _ in loop.epochs(2):
                for x, y in loop.batches(batches()):
                    assert type(x) is np.ndarray
                    step(x * np.float32(np.random.uniform()), y)
        return weights(model)

    np.testing.assert_equal(run(Protected), run(Plain))


def test_break_and_continue(keras, tmp_path):
    def run(make):
        data = dataset()
        with classifier(keras, make, model_dir=tmp_path) as loop:
            for epoch in loop.epochs(9):
                if epoch == 1:
                    continue
                for index, (x, y) in enumerate(loop.batches(data)):
                    if index == epoch:
                        continue
                    if index == 4:
                        break
                    loop.train_step(x, y)
                loop.report(score=epoch)
                if epoch == 3:
                    break
        return loop

    plain = run(Plain)
    for _ in range(2):  # The script has ended its run, so running it again trains no further.
        ours = run(Protected)
        np.testing.assert_equal(weights(ours.model), weights(plain.model))
        assert (ours.result.outcome, ours.result.step, ours.result.metrics) == ("stopped", 15, {"score": 3})


def test_an_error_that_the_loop_catches_and_one_that_it_does_not(keras, tmp_path):
    def run(make, last):
        data = dataset()
        with classifier(keras, make, model_dir=tmp_path) as loop:
            for epoch in loop.epochs(3):
                if epoch == last:
                    raise KeyError("mine")
                try:
                    for x, y in loop.batches(data):
                        loop.train_step(x, y)
                        assert loop.step != 3
                except AssertionError:
                    continue
        return loop

    with pytest.raises(KeyError, match="mine"):
        run(Protected, 2)
    assert toy.events(tmp_path, "save")[-1]["step"] == 9
    np.testing.assert_equal(weights(run(Protected, None).model), weights(run(Plain, None).model))


def test_a_mirrored_strategy_with_its_own_run(keras, tmp_path):
    strategy = toy.mirrored(["CPU:0", "CPU:1"])

    def run(make, epochs, **options):
        with strategy.scope():
            model, optimizer = toy.model(keras), keras.optimizers.Adam(0.01)
            step = loops.train_step_of(model, optimizer)
        data = strategy.experimental_distribute_dataset(dataset(43))
        with make(model, optimizer, **options) as loop:
            step = loop.guard(step)
            for _ in loop.epochs(epochs):
                for x, y in loop.batches(data):
                    step(x, y)
        return [weight.numpy() for weight in model.trainable_weights]

    run(Protected, 1, model_dir=tmp_path)
    np.testing.assert_equal(run(Protected, 2, model_dir=tmp_path), run(Plain, 2))


def test_a_large_table_with_its_average(keras):
    def run(make):
        table = keras.layers.Embedding(
            100_000, 3, embeddings_initializer=keras.initializers.RandomNormal(seed=1)
        )
        model = keras.Sequential([keras.Input((), dtype="int32"), table])
        optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.SGD(0.5), average_decay=0.5)
        optimizer.shadow_copy(model)
        rows = tf.data.Dataset.range(40, output_type=tf.int32).map(lambda i: (i % 13, i % 3)).batch(8)
        seen = []
        with make(model, optimizer) as loop:
            step = loop.guard(loops.train_step_of(model, optimizer))
            for _ in loop.epochs(2):
                for x, y in loop.batches(rows):
                    step(x, y)
                with optimizer.averaged_weights():
                    seen.append(model(tf.range(13)).numpy())
        return seen

    np.testing.assert_allclose(run(Protected), run(Plain), atol=1e-6)
