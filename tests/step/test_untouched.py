"""Large tables and frozen weights: the step leaves out what is untouched, and nothing else can tell."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions
from stationkeep.optimization import ExponentialMovingAverage, PowerDecay
from tests import runners, toy
from tests.accelerators import steps

ROWS, WIDTH, KERAS3 = 2**15, 4, toy.KERAS["keras3"]
OPTIMIZERS = {
    "legacy Adagrad": (tf_keras, lambda: tf_keras.optimizers.legacy.Adagrad(0.5)),
    "Adagrad": (tf_keras, lambda: tf_keras.optimizers.Adagrad(0.5)),
    "Keras 3 SGD": (KERAS3, lambda: KERAS3.optimizers.SGD(2.0)),
    "legacy Adam": (tf_keras, lambda: tf_keras.optimizers.legacy.Adam(0.1)),
    "weight decay": (tf_keras, lambda: tf_keras.optimizers.Adagrad(0.5, weight_decay=0.1)),
}


def lookups(keras, seed=0):
    layers, initial = keras.layers, keras.initializers.RandomUniform
    table = layers.Embedding(ROWS, WIDTH, embeddings_initializer=initial(-1, 1, seed=seed + 1), name="table")
    head = layers.Dense(toy.CLASSES, kernel_initializer=initial(-1, 1, seed=seed + 2), name="head")
    return keras.Sequential([keras.Input((3,), dtype="int32"), table, layers.Flatten(), head])


def ids():
    """A row repeats within a batch, rests for some steps, and comes again."""
    random = np.random.default_rng(0)
    rows = random.integers(200, size=(800, 3), dtype="int32") * 150
    return toy.untuned(tf.data.Dataset.from_tensor_slices((rows, rows[:, 0] % 7 % 3))).batch(8).repeat()


def trainer(directory=None, name="legacy Adagrad", seed=0, average=None, **arguments):
    keras, make = OPTIMIZERS[name]
    made = {
        "model": lookups(keras, seed),
        "optimizer": ExponentialMovingAverage(make(), **average or {"average_decay": 0.9}),
        "train_data": ids(),
        "eval_data": ids().take(2),
    }
    return toy.trainer(keras, directory, **made | arguments)


def table_of(model):
    return model.get_layer("table").embeddings


def averaged(run, index=0, name=None):
    with run.optimizer.averaged_weights(name):
        return run.model.get_weights()[index]


def is_written_whole(loop, shape=(ROWS, WIDTH)):
    return shape in steps.written_in(steps.operations(loop.graph))


class InNumPy(sk.Action):
    """Blends one weight in after each step, and then lets `edit(run)` change the model."""

    def __init__(self, decay, index=0, edit=lambda run: None):
        self._decay, self._index, self._edit = decay, index, edit

    def begin(self, run):
        self.average = run.model.get_weights()[self._index].astype("float64")

    def __call__(self, output):
        rate = 1 - self._decay(self.run.step)
        self.average += rate * (self.run.model.get_weights()[self._index] - self.average)
        self._edit(self.run)


def dynamic(step):
    return min(0.9, (1 + step) / (10 + step))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_average_is_the_dense_one_and_only_rows_are_written_where_the_optimizer_allows(name):
    (stepwise := trainer(name=name, steps_per_loop=1, actions=[expected := InNumPy(dynamic)])).fit(40)
    with steps.noting_loops() as loops:
        (run := trainer(name=name, steps_per_loop=20)).fit(40)
    assert is_written_whole(loops[0]) == (name in ("legacy Adam", "weight decay"))
    assert np.abs(expected.average - run.model.get_weights()[0]).max() > 0.01
    np.testing.assert_allclose(averaged(run), expected.average, atol=2e-6)
    np.testing.assert_array_equal(averaged(run), averaged(stepwise))


def test_several_averages_with_a_late_start_and_a_stride(monkeypatch):
    average = {"average_decay": {"a": 0.8, "b": PowerDecay(0.1)}, "start_step": 7, "update_every": 3}
    (by_rows := trainer(average=average)).fit(40)
    monkeypatch.setattr("stationkeep.step.untouched.tables._FEWEST_ROWS", 10**9)
    (dense := trainer(average=average)).fit(40)
    for name in "ab":
        np.testing.assert_allclose(averaged(by_rows, name=name), averaged(dense, name=name), atol=2e-6)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eagerly", "in a function"])
def test_a_change_of_the_table_between_loops_counts_from_then_on(wrap):
    (stepwise := trainer(steps_per_loop=1)).add_action(
        expected := InNumPy(
            dynamic, edit=lambda run: run.step % 10 or (t := table_of(run.model)).assign(t * 0.5)
        )
    )
    stepwise.fit(25)
    table = table_of((run := trainer(steps_per_loop=10, checkpoint_interval=100)).model)
    halve = wrap(lambda: table.assign(table * 0.5))
    if wrap is tf.function:
        halve.get_concrete_function()
    run.add_action(lambda output: run.global_step.numpy() % 10 or halve())
    run.fit(25)
    np.testing.assert_allclose(averaged(run), expected.average, atol=2e-6)


def test_an_action_reads_the_average_up_to_date():
    run = trainer(checkpoint_interval=100)
    run.optimizer.shadow_copy(run.model)
    (stepwise := trainer()).fit(15)
    seen, slot = [], run.optimizer.get_slot(table_of(run.model), "average")
    read = tf.function(lambda: slot + 0)
    run.add_action(toy.Once(5, lambda _: seen.append(read())))
    run.add_action(toy.Once(10, lambda _: seen.append(tf.reduce_sum(slot, []))))
    run.add_action(toy.Once(15, lambda _: seen.append(read())))
    run.fit(20)
    np.testing.assert_array_equal(seen[2], averaged(stepwise))
    assert not np.array_equal(seen[0], seen[1]) and not np.array_equal(seen[1], seen[2])
    assert type(slot) is type(table_of(run.model)) is type(tf.Variable(0))


def test_a_pruned_table_keeps_its_zeros_in_the_average():
    pruning = actions.MagnitudePruning(0.5, begin_step=5, end_step=5, variables="embeddings")
    (run := trainer(actions=[pruning])).fit(15)
    np.testing.assert_array_equal(averaged(run) == 0, run.model.get_weights()[0] == 0)


def through_trainer(directory, seed, added, evaluates):
    trainer(directory, seed=seed, actions=added).fit(40, eval_interval=10 if evaluates else None)


def through_fit(directory, seed, added, evaluates):
    (model := lookups(KERAS3, seed)).compile(
        ExponentialMovingAverage(KERAS3.optimizers.SGD(2.0)), steps.loss(KERAS3)
    )
    sk.fit(
        model, ids(), epochs=4, steps_per_epoch=10, validation_data=ids().take(2) if evaluates else None,
        model_dir=directory, actions=added, default_actions=False, verbose=0,
    )  # fmt: skip


def through_runner(directory, seed, added, evaluates):
    optimizer = ExponentialMovingAverage(tf_keras.optimizers.legacy.Adagrad(0.5))
    runner = runners.Classifier(tf_keras, lookups(tf_keras, seed), optimizer, ids())
    runner.eval_dataset = ids().take(2)
    controller = runners.controller(runner, directory, actions=added)
    controller.train_and_evaluate(40, eval_interval=10) if evaluates else controller.train(40)


@pytest.mark.parametrize("way", [through_trainer, through_fit, through_runner])
def test_evaluations_an_error_a_resume_and_a_rollback_change_no_bit(way, tmp_path):
    def fail(run):
        table_of(run.model).assign(table_of(run.model) + 1)
        raise KeyError("a fault")

    with steps.noting_loops() as loops:
        way(tmp_path / "unbroken", 0, [], False)
    assert not is_written_whole(loops[0])
    with pytest.raises(KeyError):
        way(tmp_path / "broken", 0, [toy.Once(20, fail)], True)
    way(tmp_path / "broken", 5, [actions.Recovery(), actions.Diagnose(), toy.Once(30, toy.poison)], True)
    assert len(toy.events(tmp_path / "broken", "rollback")) == 1
    states = [
        {
            k: v
            for k, v in toy.saved_state(tmp_path / name).items()
            if k.startswith(("model", "optimizer", "tables"))
        }
        for name in ("unbroken", "broken")
    ]
    assert any(key.startswith("tables") for key in states[0])
    np.testing.assert_equal(*states)


def test_a_checkpoint_holds_the_ordinary_average_and_needs_nothing_beside_it(tmp_path, monkeypatch):
    (run := trainer(tmp_path / "rows")).fit(20)
    [key] = (k for k in toy.saved_state(tmp_path / "rows") if "embeddings" in k and "/average/" in k)
    (halfway := trainer()).fit(10)
    np.testing.assert_array_equal(toy.saved_state(tmp_path / "rows", 10)[key], averaged(halfway))
    with monkeypatch.context() as patch:
        patch.setattr("stationkeep.step.untouched.tables._FEWEST_ROWS", 10**9)
        trainer(tmp_path / "dense").fit(10)
    (resumed := trainer(tmp_path / "dense", seed=3)).fit(20)
    np.testing.assert_allclose(averaged(resumed), averaged(run), atol=2e-6)


def test_a_row_that_an_update_breaks_is_found_at_the_next_boundary():
    class Overflow(sk.Action):
        def __call__(self, output):
            found.append(self.run.non_finite())

        def before_update(self, update):
            rows = update.gradients[0]
            huge = tf.where(self.run.optimizer.iterations == 4, 3e38, 0.0) * tf.one_hot(0, WIDTH)
            update.gradients[0] = tf.IndexedSlices(rows.values + huge, rows.indices, rows.dense_shape)

    found = []
    with pytest.raises(RuntimeError, match="not finite"):
        trainer(name="Keras 3 SGD", actions=[Overflow()]).fit(5)
    assert "embeddings" in found[0][0]


def frozen(keras, directory=None, **arguments):
    (model := toy.model(keras)).layers[0].trainable = False
    optimizer = ExponentialMovingAverage(keras.optimizers.Adam(0.01), False, 0.9)
    return toy.trainer(keras, directory, model=model, optimizer=optimizer, **arguments)


def address_of(variable):
    return np.asarray(tf.convert_to_tensor(variable)).ctypes.data


def test_a_frozen_weights_average_takes_no_time_and_no_memory(keras, tmp_path):
    frozen(keras, tmp_path).fit(10)
    with steps.noting_loops() as loops:
        (run := frozen(keras, tmp_path)).fit(20, eval_interval=5)
    [loop], kernel = loops, run.model.layers[0].kernel
    assert not is_written_whole(loop, (toy.FEATURES, 8)) and is_written_whole(loop, (8, toy.CLASSES))
    assert address_of(run.optimizer.get_slot(kernel, "average")) == address_of(kernel)


def test_a_frozen_weight_that_is_changed_is_averaged_again(keras):
    def edit(run):
        if run.step == 5:
            run.model.layers[0].kernel.assign(run.model.layers[0].kernel + 1)

    (run := frozen(keras, steps_per_loop=1, actions=[expected := InNumPy(dynamic, edit=edit)])).fit(12)
    np.testing.assert_allclose(averaged(run), expected.average, atol=1e-6)
