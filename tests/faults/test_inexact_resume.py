"""Where a resume cannot be exact, the run warns once, with the cause and the cure, and trains on."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from stationkeep import actions
from tests import toy

KERAS3 = toy.KERAS["keras3"]


def warned(call, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def quick(model_dir, keras=KERAS3, rate=0.1, **arguments):
    arguments = {"optimizer": keras.optimizers.SGD(rate), "eval_data": None, "metrics": (), **arguments}
    return toy.trainer(keras, model_dir, stateful=False, **arguments)


def unseeded():
    """No copy of its `scan` can be put over a seeded shuffle."""
    tf.random.set_seed(None)
    return (
        tf.data.Dataset.from_tensor_slices(toy.arrays())
        .shuffle(9)
        .repeat()
        .scan(0, lambda *both: both)
        .batch(8)
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (
            lambda: toy.train_data().map(lambda x, y: (x + tf.random.normal([]), y), 2),
            "RandomStandardNormal. Use `tf.random.stateless_normal`",
        ),
        (unseeded, "unseeded shuffle. Pass `seed=`"),
    ],
)
def test_input_that_cannot_repeat(data, cause, tmp_path):
    for steps in (10, 30):
        trainer = quick(tmp_path, train_data=data(), actions=[actions.Recovery(), toy.Once(25, toy.poison)])
        [message] = warned(trainer.fit, steps)
        assert cause in message
        assert int(trainer.optimizer.iterations.numpy()) == steps


def test_tf_keras_dropout_without_its_generator(tmp_path):
    tf_keras.backend.experimental.disable_tf_random_generator()
    model = tf_keras.Sequential([tf_keras.layers.Dropout(0.1), tf_keras.layers.Dense(3)])
    [message] = warned(quick(tmp_path, tf_keras, model=model).fit, 20)
    assert "enable_tf_random_generator()" in message


def test_an_exact_run_has_nothing_to_warn_of(keras, tmp_path):
    for steps in (10, 20):
        assert warned(toy.trainer(keras, tmp_path).fit, steps) == []


@pytest.mark.parametrize("keep_data", [False, True])
def test_a_pipeline_that_is_optimized_differently_keeps_the_position(keep_data, tmp_path):
    def data(is_tuned):
        options = tf.data.Options()
        options.autotune.enabled = (
            is_tuned  # It makes the map a parallel one, which cannot take the other's buffers.
        )
        return toy.train_data(lambda i: i < 0).with_options(options)

    for name, steps, is_tuned in (("unbroken", 15, False), ("broken", 10, False), ("broken", 15, True)):
        assert warned(quick(tmp_path / name, train_data=data(is_tuned), keep_data=keep_data).fit, steps) == []
    toy.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")


def test_without_a_position_the_data_starts_again(tmp_path):
    for steps in (10, 20):
        assert warned((resumed := quick(tmp_path, save_data_position=False)).fit, steps) == []
    (twice := quick(None, train_data=toy.train_data().take(10).concatenate(toy.train_data()))).fit(20)
    np.testing.assert_equal(resumed.model.get_weights(), twice.model.get_weights())


def test_a_resume_does_not_map_the_batches_before_it(tmp_path):
    def failing_before(first):
        def read(index, batch):
            return tf.gather([batch[0]], tf.cast(index < first, tf.int32)), batch[1]

        return toy.train_data().enumerate().map(read)

    quick(tmp_path, train_data=failing_before(0)).fit(10)
    # One batch is drawn to carry out the skip.
    assert quick(tmp_path, train_data=failing_before(9), on_change="apply").fit(20).step == 20
    with pytest.raises(tf.errors.InvalidArgumentError):
        next(iter(failing_before(9)))


def test_a_learning_rate_changed_in_code_is_named_with_its_cure(keras, tmp_path):
    class SetRate(actions.Action):
        def __call__(self, output):
            pass

        def begin(self, run):
            run.optimizer.learning_rate = 0.02

    halve = toy.Once(5, lambda run: setattr(run.optimizer, "learning_rate", 0.05))
    quick(tmp_path, keras, actions=[halve]).fit(10)
    assert warned(quick(tmp_path, keras).fit, 10) == []
    changed = quick(tmp_path, keras, rate=0.02, on_change="warn")
    [message] = warned(changed.fit, 15)
    assert "0.05, overrides the 0.02" in message and "run.optimizer.learning_rate = 0.02" in message
    changed.add_action(SetRate())
    assert [row["learning_rate"] for row in changed.fit(20).history[-2:]] == pytest.approx([0.05, 0.02])
    assert warned(quick(tmp_path, keras, rate=0.02).fit, 20) == []
