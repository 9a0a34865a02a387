"""Idioms of hand-written loops that keep state in unusual places, or leave their loop in unusual ways."""

import contextlib
import re
import signal
import types
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import loops, toy
from tests.trainers.custom_loop.scripts import (
    PauseWithin,
    Plain,
    Protected,
    classifier,
    dataset,
    train,
    weights,
)

X, Y = toy.arrays(40)
SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def in_order():
    return toy.untuned(tf.data.Dataset.from_tensor_slices((X, Y))).batch(8)


def three_epochs(loop, step, data, at_the_top=lambda epoch: None, prepare=lambda x: x):
    step = loop.guard(step)
    for epoch in loop.epochs(3):
        at_the_top(epoch)
        for x, y in loop.batches(data() if callable(data) else data):
            step(prepare(x), y)


@script
def a_noise_layer_and_seeds_in_the_loop(loop, model, descend):
    noise, seed = keras.layers.GaussianNoise(1.0, seed=3), keras.random.SeedGenerator(3)
    loop.track(noise=noise, seed=seed)
    more = lambda: keras.random.normal([6], seed=seed) + keras.random.normal([6])  # noqa: E731
    three_epochs(loop, tf.function(descend), in_order(), prepare=lambda x: noise(x, training=True) + more())


@script
def a_generator_that_draws_from_a_tracked_one(loop, model, descend):
    loop.track(random=(random := np.random.default_rng(0)))

    def batches():
        for rows in random.permutation(40).reshape(5, 8):
            yield X[rows] + np.float32(random.normal()), Y[rows]

    three_epochs(loop, tf.function(descend), batches)


@script
def an_order_from_a_tensorflow_generator(loop, model, descend):
    loop.track(random=(random := tf.random.Generator.from_seed(1)))
    order = lambda: tf.argsort(random.uniform([40])).numpy().reshape(5, 8)  # noqa: E731
    three_epochs(loop, tf.function(descend), lambda: [(X[rows], Y[rows]) for rows in order()])


@script
def an_untracked_variable_that_the_loop_assigns(loop, model, descend):
    weight = tf.Variable(0.0)
    step = tf.function(lambda x, y: descend(x * weight, y))
    three_epochs(loop, step, in_order(), lambda epoch: weight.assign_add(0.5))


@script
def an_eager_step_with_a_layer_that_is_frozen_later(loop, model, descend):
    def freeze(epoch):
        if epoch == 1:
            model.layers[0].trainable = False

    three_epochs(loop, descend, in_order(), freeze)


@script
def a_trainer_class(loop, model, descend):
    class Trainer:
        beta = 1.0

        @tf.function
        def step(self, x, y):
            return descend(x * self.beta, y)

        def eager_step(self, x, y):
            return descend(x / (1 + self.epoch), y)

    trainer = Trainer()
    first = loop.guard(trainer.step)
    step = loop.guard(trainer.eager_step)
    for trainer.epoch in loop.epochs(3):
        trainer.beta = 0.5
        for x, y in loop.batches(in_order()):
            first(x, y), step(x, y)


@script
def an_eager_step_that_fails_on_zeros(loop, model, descend):
    step = lambda x, y: descend(tf.debugging.check_numerics(x / tf.math.reduce_std(x), "flat"), y)  # noqa: E731
    three_epochs(loop, step, dataset(40))


@script
def the_weights_as_an_argument(loop, model, descend):
    step = loop.guard(tf.function(lambda x, y, weights: descend(x + 0 * weights[0][0, 0], y)))
    for _ in loop.epochs(3):
        for x, y in loop.batches(in_order()):
            step(x, y, model.trainable_variables)


@contextlib.contextmanager
def sums_as_written():
    """TensorFlow's graph optimizer may rearrange a sum in only one of two graphs, which moves a last bit."""
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"arithmetic_optimization": True})


@pytest.mark.filterwarnings("error::UserWarning:stationkeep|tests")
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_resume_ends_as_the_plain_loop_does(name, tmp_path):
    def run(make, *actions, model_dir=tmp_path):
        keras.utils.set_random_seed(0)
        keras.backend.clear_session(free_memory=False)
        model, optimizer = toy.model(keras), keras.optimizers.SGD(0.1)
        with make(model, optimizer, model_dir=model_dir, actions=actions) as loop:
            SCRIPTS[name](loop, model, loops.train_step_of(model, optimizer, lambda step: step))
        return weights(model)

    run(Protected, PauseWithin(12))
    assert toy.events(tmp_path, "end")[-1]["step"] == 12
    np.testing.assert_equal(run(Protected), run(Protected, model_dir=None))
    with sums_as_written():
        np.testing.assert_equal(run(Protected, model_dir=None), run(Plain))


def test_a_nested_dataset_goes_on_shuffling_when_the_run_is_extended(tmp_path):
    def run(directory, epochs):
        rows = toy.untuned(tf.data.Dataset.from_tensor_slices((X, Y))).shuffle(40, seed=1)
        config = types.SimpleNamespace(data={"train": rows})
        del rows
        with classifier(keras, model_dir=directory) as loop:
            for _ in loop.epochs(epochs):
                for x, y in loop.batches(config.data["train"].batch(8)):
                    loop.train_step(x, y)
        return weights(loop.model)

    run(tmp_path, 2)
    np.testing.assert_equal(run(tmp_path, 3), run(None, 3))


def test_what_a_resume_cannot_repeat_is_warned_of(tmp_path):
    order, data = np.arange(40), in_order().repeat()
    with pytest.warns(UserWarning) as caught, classifier(keras, model_dir=tmp_path) as loop:
        with pytest.raises(TypeError, match="holds an iterator"):
            loop.track(more=iter(data))
        for _ in loop.epochs(1):
            np.random.default_rng(0).shuffle(order)
            loop.train_step(*next(batches := loop.batches(data)))
            batches.close()
    said = " ".join(str(each.message) for each in caught)
    assert "changes the array `order` in place" in said and "never ends" in said


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_number_that_the_loop_carries_is_warned_of_once(is_kept, tmp_path):
    self = types.SimpleNamespace(waited=0, patience=2)
    best, seen, tracked, worst = float("inf"), 0, {"count": 0}, None
    epoch = score = -1  # As an earlier cell has left them.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with classifier(keras, model_dir=tmp_path if is_kept else None) as loop:
            loop.track(tracked=tracked)
            for epoch in loop.epochs(4):
                for x, y in loop.batches(in_order()):
                    loss = loop.train_step(x, y)
                    seen += len(x)
                    tracked["count"] += 1
                score = float(loss)
                worst = worst or score
                if score < best and epoch < 1:
                    best, self.waited = loss, 0
                else:
                    self.waited += 1
    named = [name for each in caught for name in re.findall("The loop changes `(.*?)`", str(each.message))]
    assert sorted(named) == (["best", "seen", "self.waited", "worst"] if is_kept else [])
    assert all(each.filename == __file__ for each in caught if each.category is UserWarning)


def test_a_cell_that_has_failed_before_the_first_checkpoint_starts_again(tmp_path):
    model, optimizer, data = toy.model(keras), keras.optimizers.Adam(0.01), dataset()
    step = loops.train_step_of(model, optimizer)
    for has_a_typo in (True, False):
        with contextlib.suppress(NameError), Protected(model, optimizer, model_dir=tmp_path) as loop:
            step = loop.guard(step)
            for _ in loop.epochs(3):
                for x, y in loop.batches(data):
                    step(x, y)
                if has_a_typo:
                    raise NameError("valdiate")
    np.testing.assert_equal(weights(model), weights(train(keras, Plain).model))


@pytest.mark.parametrize("caught", ["an error", "a pause"])
def test_what_is_caught_around_the_loops_does_not_finish_the_run(caught, tmp_path):
    data, actions = dataset(), [PauseWithin(8)] if caught == "a pause" else []
    with classifier(keras, model_dir=tmp_path, actions=actions) as loop, contextlib.suppress(BaseException):
        for _ in loop.epochs(3):
            for x, y in loop.batches(data):
                loop.train_step(x, y)
                assert loop.step < 9
    assert loop.result.outcome == "paused"
    np.testing.assert_equal(
        weights(train(keras, model_dir=tmp_path).model), weights(train(keras, Plain).model)
    )


@pytest.mark.parametrize("form", ["epochs", "steps"])
def test_a_break_saves_at_once_and_gives_the_signals_back(form, tmp_path):
    data, handler = dataset(), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyError), classifier(keras, model_dir=tmp_path) as loop:
        if form == "epochs":
            for _ in loop.epochs(3):
                for x, y in loop.batches(data):
                    loop.train_step(x, y)
                break
        else:
            for x, y in loop.steps(9, data.repeat()):
                loop.train_step(x, y)
                if loop.step == 6:
                    break
        assert signal.getsignal(signal.SIGINT) is handler
        trained = loop.model.get_weights()
        loop.model.set_weights([0 * each for each in trained])
        raise KeyError("after the loop")
    assert sk.load_weights(model := toy.model(keras), tmp_path) == 6 and loop.result.outcome == "stopped"
    np.testing.assert_equal(model.get_weights()[:4], trained[:4])


def test_accumulated_gradients_that_are_not_finite_cost_one_update():
    model, optimizer = toy.model(keras, stateful=False), keras.optimizers.SGD(0.1)
    totals = [tf.Variable(tf.zeros(weight.shape)) for weight in model.trainable_weights]

    @tf.function
    def add(x, y, factor):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loops.cross_entropy(y, model(x)))
        for total, gradient in zip(totals[:-1], tape.gradient(loss, model.trainable_weights), strict=False):
            total.assign_add(gradient * factor)
        return loss

    @tf.function
    def apply():
        optimizer.apply_gradients(zip(map(tf.identity, totals), model.trainable_weights, strict=True))
        for total in totals:
            total.assign(tf.zeros_like(total))

    with Protected(model, optimizer) as loop:
        add, apply = loop.guard(add), loop.guard(apply)
        for x, y in loop.steps(10, toy.train_data()):
            add(x, y, tf.constant(np.inf if loop.step == 4 else 1.0))
            if loop.step % 2 == 0:
                apply()
    assert int(optimizer.iterations.numpy()) == 4 and all(np.isfinite(each).all() for each in weights(model))
