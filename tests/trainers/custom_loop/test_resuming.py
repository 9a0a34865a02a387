"""A loop that is stopped anywhere, and run again from other weights, ends as the unbroken one does."""

import base64
import os
import random
import signal

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import loops, toy
from tests.trainers.custom_loop.scripts import (
    PauseWithin,
    Protected,
    classifier,
    dataset,
    gan,
    train,
    weights,
)


def generated(rows=40):
    x, y = toy.arrays(rows)
    for index in np.random.permutation(rows).reshape(-1, toy.BATCH):
        yield x[index] + np.float32(np.random.normal()), y[index]


def endless():
    while True:
        yield from generated()


def sequence(keras):
    class Shuffled(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.order = np.arange(40)

        def __len__(self):
            return 5

        def __getitem__(self, index):
            return tuple(each[self.order[8 * index : 8 * index + 8]] for each in toy.arrays(40))

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    return Shuffled()


def rows():
    return toy.untuned(tf.data.Dataset.from_tensor_slices(toy.arrays(40)))


# What the script makes before its loop, and what it hands to `batches` in an epoch. Each epoch has five steps.
DATA = {
    "a dataset": (lambda keras: dataset(40), lambda data, epoch: data),
    "of unknown length": (lambda keras: dataset(40).filter(lambda x, y: True), lambda data, epoch: data),
    "unseeded": (lambda keras: rows().shuffle(40).batch(8), lambda data, epoch: data),
    "batched in each epoch": (lambda keras: rows().shuffle(40, seed=1), lambda data, epoch: data.batch(8)),
    "shuffled in each epoch": (
        lambda keras: rows(),
        lambda data, epoch: data.shuffle(40, seed=epoch).batch(8),
    ),
    "two in turn": (lambda keras: [dataset(40), dataset(40, seed=2)], lambda data, epoch: data[epoch % 2]),
    "a function": (lambda keras: lambda context: dataset(40), lambda data, epoch: data),
    "a new generator": (lambda keras: None, lambda data, epoch: generated()),
    "a list": (lambda keras: list(dataset(40).as_numpy_iterator()), lambda data, epoch: data),
    "a Sequence": (sequence, lambda data, epoch: data),
}


@pytest.mark.parametrize("kind", DATA)
def test_every_kind_of_data_in_the_middle_at_the_end_of_a_pass_and_after_the_last_epoch(kind, tmp_path):
    keras = toy.KERAS["keras3" if len(kind) % 2 else "tf_keras"]

    def run(directory, epochs, seed, *actions):
        np.random.seed(0)
        data, seen = DATA[kind][0](keras), []
        with classifier(
            keras, model_dir=directory, seed=seed, actions=actions, compile=lambda step: step
        ) as loop:
            for epoch in loop.epochs(epochs):
                for x, y in loop.batches(DATA[kind][1](data, epoch)):
                    loss = loop.train_step(x, y)
                    seen.append((epoch, float(loss)))
                loop.report(loss=loss)  # No resumed epoch is without a step.
        return seen

    first = run(tmp_path / "a", 3, 0, PauseWithin(7))
    sk.fork(tmp_path / "a", tmp_path / "unbroken")
    pieces = [
        run(tmp_path / "a", 3, 1, PauseWithin(10)),
        run(tmp_path / "a", 3, 2),
        run(tmp_path / "a", 4, 3),
    ]
    assert [len(each) for each in (first, *pieces)] == [7, 3, 5, 5]
    rest = run(tmp_path / "unbroken", 4, 4)
    assert [step for piece in pieces for step in piece] == rest
    if kind != "unseeded":  # Each new run has an order of its own.
        assert run(tmp_path / "b", 4, 0) == first + rest


def test_one_generator_for_all_epochs(keras, tmp_path):
    def run(directory, *actions):
        np.random.seed(0)
        data = endless()
        with classifier(keras, model_dir=directory, actions=actions) as loop:
            for _ in loop.epochs(3):
                for x, y in loop.batches(data):
                    loop.train_step(x, y)
                    if loop.step % 4 == 0:
                        break
        return weights(loop.model)

    run(tmp_path / "a", PauseWithin(7))
    np.testing.assert_equal(run(tmp_path / "a"), run(tmp_path / "b"))


@pytest.mark.parametrize("compile", [tf.function, lambda step: step], ids=["tf.function", "eager"])
def test_what_the_loop_does_in_python_is_restored(keras, compile, tmp_path):
    def run(directory, seed, *actions):
        np.random.seed(seed), random.seed(seed), tf.random.set_seed(0)
        model, optimizer = toy.model(keras, seed=seed), keras.optimizers.Adam(0.01)
        mean, weight, descend = (
            keras.metrics.Mean(),
            tf.Variable(0.0),
            loops.train_step_of(model, optimizer, lambda f: f),
        )
        state = {"best": np.inf, "means": [], "counts": np.zeros(3), "order": np.arange(40)}
        x, y = toy.arrays(40)
        noise, calls = np.random.default_rng(seed), []

        @compile
        def step(x, y):
            calls.append(1)
            mean.update_state(descend(x * weight, y))

        with Protected(model, optimizer, model_dir=directory, actions=actions) as loop:
            step = loop.guard(step)
            loop.track(state=state, weight=weight, noise=noise)
            for _ in loop.epochs(3):
                mean.reset_state()
                weight.assign_add(0.5)
                optimizer.learning_rate.assign(optimizer.learning_rate * 0.9)
                np.random.shuffle(state["order"])
                for index in loop.batches(list(state["order"].reshape(5, 8).copy())):
                    jitter = noise.normal() + random.random() + np.random.normal() + tf.random.normal([])
                    step(x[index] + jitter, y[index])
                    state["counts"] += np.bincount(y[index], minlength=3)
                state["means"].append(float(mean.result()))
                state["best"] = min(state["means"])
        assert compile is tf.function or len(calls) in (15, 7, 8)
        return weights(model), state

    run(tmp_path / "a", 0, PauseWithin(7))
    unbroken = run(tmp_path / "b", 0)
    np.testing.assert_equal(run(tmp_path / "a", 5), unbroken)
    assert len(unbroken[1]["means"]) == 3


def test_an_eager_step_that_reads_the_epoch(keras, tmp_path):
    def run(directory, *actions):
        model, optimizer, data = toy.model(keras), keras.optimizers.SGD(0.1), dataset()
        descend, scale = loops.train_step_of(model, optimizer, lambda step: step), 0.0

        def step(x, y):
            return descend(x * scale / (1 + epoch), y)

        with Protected(model, optimizer, model_dir=directory, actions=actions) as loop:
            step = loop.guard(step)
            for epoch in loop.epochs(3):
                scale = 2.0 - epoch / 2
                for x, y in loop.batches(data):
                    step(x, y)
        return weights(model)

    run(tmp_path / "a", PauseWithin(8))
    np.testing.assert_equal(run(tmp_path / "a"), run(tmp_path / "b"))


@pytest.mark.parametrize("warm_up", [0, 3])
def test_a_gan_whose_second_function_comes_at_once_or_later(keras, warm_up, tmp_path):
    for step in (2, 5):
        ended = gan(keras, warm_up=warm_up, model_dir=tmp_path, actions=[PauseWithin(step)]).result
        assert (ended.outcome, ended.step) == ("paused", step)
    resumed = gan(keras, warm_up=warm_up, seed=9, model_dir=tmp_path)
    np.testing.assert_equal(weights(*resumed.models), weights(*gan(keras, warm_up=warm_up).models))
    with pytest.raises(ValueError, match="another experiment"):
        gan(keras, warm_up=warm_up, weight=0.5, model_dir=tmp_path)


def test_a_finished_run_trains_nothing_and_has_its_weights(keras, tmp_path, capsys):
    first, second = train(keras, model_dir=tmp_path), train(keras, model_dir=tmp_path, seed=4)
    np.testing.assert_equal(weights(second.model), weights(first.model))
    assert second.seen == [] and second.result == first.result
    assert "has completed already, after epoch 3. " in capsys.readouterr().out


def test_ctrl_c_in_validation_ends_the_epoch_and_leaves_the_block(keras, tmp_path):
    data, reached = dataset(), []
    with pytest.raises(KeyboardInterrupt), classifier(keras, model_dir=tmp_path) as loop:
        for epoch in loop.epochs(3):
            for x, y in loop.batches(data):
                loop.train_step(x, y)
            os.kill(os.getpid(), signal.SIGINT)
            loop.report(val_loss=epoch)
        reached.append("the end")
    assert (loop.result.outcome, loop.result.step, loop.result.metrics) == ("preempted", 6, {"val_loss": 0})
    assert not reached and train(keras, model_dir=tmp_path, seed=2).seen == train(keras).seen[6:]


def test_steps_end_with_the_data_and_a_last_report_is_kept(keras, tmp_path):
    for _ in range(2):
        with (
            pytest.warns(UserWarning, match="ran out at step 6"),
            classifier(keras, model_dir=tmp_path) as loop,
        ):
            for x, y in loop.steps(10, dataset()):
                loop.train_step(x, y)
            trained = weights(loop.model)
            loop.model.set_weights([0 * each for each in loop.model.get_weights()])
            loop.report(score=1)
        assert (loop.result.outcome, loop.result.step, loop.result.metrics) == (
            "data_exhausted",
            6,
            {"score": 1},
        )
        sk.load_weights(model := toy.model(keras), tmp_path)
        np.testing.assert_equal(weights(model)[:4], trained[:4])
    assert len(toy.events(tmp_path, "eval")) == 1


def test_the_directory_holds_no_row(keras, tmp_path):
    secret = "a sentence that nobody else may read"
    model, optimizer = toy.model(keras), keras.optimizers.SGD()
    descend = loops.train_step_of(model, optimizer, lambda step: step)
    batches = [(secret, *batch) for batch in dataset().as_numpy_iterator()]
    with Protected(model, optimizer, model_dir=tmp_path, checkpoint_interval=2) as loop:
        step = loop.guard(lambda text, x, y: descend(x, y))
        for batch in loop.batches(batches):
            step(*batch)
    content = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (
        loop.result.step == 6 and secret.encode() not in content and batches[0][1][0].tobytes() not in content
    )
    stored = b"".join(base64.b64decode(form.record["arguments"]) for form in loop._run.step.forms)
    assert secret.encode() not in stored
