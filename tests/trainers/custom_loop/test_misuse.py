"""Each way of losing the protection is an error that shows the right form."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import loops, toy
from tests.trainers.custom_loop.scripts import Protected, dataset

MISUSES = {}


def misuse(text):
    def note(function):
        MISUSES[function.__name__] = function, text
        return function

    return note


@misuse("applied outside a guarded step")
def unguarded(loop, step, data, **_):
    for x, y in loop.batches(data):
        step(x, y)


@misuse("applied outside a guarded step")
def traced_earlier(loop, step, data, **_):
    for x, y in loop.batches(data):
        step(x, y)


@misuse("applied outside a guarded step")
def traced_earlier_beside_a_guarded_one(loop, step, data, **_):
    guarded = loop.guard(step)
    for x, y in loop.batches(data):
        guarded(x, y), step(x, y)


@misuse("outside `loop.batches`")
def own_iteration(loop, step, data, **_):
    step = loop.guard(step)
    for _ in loop.epochs(1):
        for x, y in data:
            step(x, y)


@misuse("cannot be nested")
def nested(loop, step, data, **_):
    for _ in loop.epochs(1):
        for _ in loop.batches(data):
            loop.batches(data)


@misuse("once in each epoch of `loop.epochs`")
def own_epochs(loop, step, data, **_):
    step = loop.guard(step)
    for _ in range(2):
        for x, y in loop.batches(data):
            step(x, y)


@misuse("runs one loop")
def two_loops(loop, step, data, **_):
    loop.epochs(1), loop.steps(1, data)


@misuse("called no guarded function")
def no_step(loop, step, data, **_):
    list(loop.batches(data))


@misuse("before the loop begins")
def tracked_late(loop, step, data, **_):
    for _ in loop.epochs(1):
        loop.track(state={})


@misuse("Keep it in a dict")
def tracked_number(loop, **_):
    loop.track(best=0.0)


@misuse("Guard only the outermost function")
def guarded_inside_a_function(loop, step, data, **_):
    step = tf.function(loop.guard(step))
    for x, y in loop.batches(data):
        step(x, y)


@misuse("Guard that `tf.function` instead")
def eager_wrapper(loop, step, data, **_):
    wrapper = loop.guard(lambda x, y: step(x, y))
    for x, y in loop.batches(data):
        wrapper(x, y)


@misuse("was not given")
def another_optimizer(loop, data, keras, model, **_):
    step = loop.guard(loops.train_step_of(model, keras.optimizers.SGD()))
    for x, y in loop.batches(data):
        step(x, y)


@misuse("give it to `loop.track`")
def another_model(loop, data, keras, optimizer, **_):
    step = loop.guard(loops.train_step_of(toy.model(keras), optimizer))
    for x, y in loop.batches(data):
        step(x, y)


@misuse("Pass it the batch")
def own_iterator(loop, step, data, **_):
    step, iterator = loop.guard(tf.function(lambda each, step=step: step(*next(each)))), iter(data)
    for _ in loop.steps(3, range(3)):
        step(iterator)


@misuse("from_tensor_slices")
def arrays(loop, **_):
    list(loop.batches(np.zeros((4, 2))))


@misuse("takes numbers")
def report_of_text(loop, **_):
    for _ in loop.epochs(1):
        loop.report(note="fine")


@pytest.mark.parametrize("name", MISUSES)
def test_a_misuse_is_an_error(keras, name, tmp_path):
    model, optimizer, data = toy.model(keras), keras.optimizers.SGD(), dataset(16)
    step, (function, text) = loops.train_step_of(model, optimizer), MISUSES[name]
    if name.startswith("traced_earlier"):
        step(*next(iter(data)))
    with pytest.raises((RuntimeError, TypeError, ValueError), match=text):  # noqa: SIM117
        with Protected(model, optimizer, model_dir=tmp_path) as loop:
            function(loop=loop, step=step, data=data, keras=keras, model=model, optimizer=optimizer)
    assert "apply_gradients" not in vars(optimizer)


def test_outside_the_block(keras):
    model, optimizer, data = toy.model(keras), keras.optimizers.SGD(), dataset(16)
    loop = sk.CustomLoop(model, optimizer, verbose=0)
    step = loop.guard(loops.train_step_of(model, optimizer))
    with pytest.raises(RuntimeError, match="has to be used in a `with` block"):
        loop.epochs(1)
    with loop:
        for x, y in loop.batches(data):
            step(x, y)
    with pytest.raises(RuntimeError, match="outside its `with` block"):
        step(x, y)
    with sk.CustomLoop(model, optimizer, verbose=0) as again:  # As when a notebook's cell is run again.
        step = again.guard(step)
        for x, y in again.batches(data):
            step(x, y)
    assert int(optimizer.iterations.numpy()) == 4


def test_a_dataset_inside_other_python_is_warned_of(keras, tmp_path):
    model, optimizer, data = toy.model(keras), keras.optimizers.SGD(), dataset(16)
    with (
        pytest.warns(UserWarning, match="around a dataset"),
        Protected(model, optimizer, model_dir=tmp_path) as loop,
    ):
        step = loop.guard(loops.train_step_of(model, optimizer))
        for _, (x, y) in loop.batches(enumerate(data)):
            step(x, y)
