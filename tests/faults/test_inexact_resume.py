"""Where a resume cannot be exact, the run warns once, with the cause and the cure, and trains on."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from stationkeep import actions
from tests import toy

KERAS3 = toy.KERAS["keras3"]


def warned(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def quick(model_dir, keras=KERAS3, rate=0.1, **arguments):
    arguments = {"optimizer": keras.optimizers.SGD(rate), "eval_data": None, "metrics": (), **arguments}
    return toy.trainer(keras, model_dir, stateful=False, **arguments)


def from_generator():
    return tf.data.Dataset.from_generator(lambda: iter(toy.train_data()), output_signature=toy.train_data().element_spec)


def unseeded():
    tf.random.set_seed(None)
    return tf.data.Dataset.from_tensor_slices(toy.arrays()).shuffle(9).repeat().batch(8)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (from_generator, "a generator"),
        (lambda: toy.train_data().map(lambda x, y: (x + tf.random.normal([]), y)), "stateful random op"),
        (unseeded, "unseeded shuffle. Pass `seed=`"),
    ],
)
def test_input_that_cannot_repeat(data, cause, tmp_path):
    for steps in (10, 30):
        trainer = quick(tmp_path, train_data=data(), actions=[actions.Recovery(), toy.Once(25, toy.poison)])
        [message] = warned(lambda: trainer.fit(steps))  # noqa: B023
        assert cause in message
        assert int(trainer.optimizer.iterations.numpy()) == steps


def test_tf_keras_dropout_without_its_generator(tmp_path):
    tf_keras.backend.experimental.disable_tf_random_generator()
    model = tf_keras.Sequential([tf_keras.layers.Dropout(0.1), tf_keras.layers.Dense(3)])
    [message] = warned(lambda: quick(tmp_path, tf_keras, model=model).fit(20))
    assert "enable_tf_random_generator()" in message


def test_an_exact_run_has_nothing_to_warn_of(keras, tmp_path):
    for steps in (10, 20):
        assert warned(lambda: toy.trainer(keras, tmp_path).fit(steps)) == []  # noqa: B023


def test_a_changed_pipeline_costs_only_the_position(tmp_path):
    first = quick(tmp_path)
    first.fit(10)
    second = quick(tmp_path, seed=4, train_data=toy.eval_data().repeat())
    [message] = warned(lambda: second.fit(10))
    assert "does not carry over" in message
    np.testing.assert_array_equal(second.model.get_weights()[0], first.model.get_weights()[0])
    assert second.fit(15).step == 15


def test_a_large_shuffle_buffer_is_measured_and_can_be_left_out(tmp_path):
    def data():
        wide = tf.data.Dataset.from_tensor_slices(toy.arrays()).map(lambda x, y: (tf.tile(x, [15_000]), y))
        return wide.repeat().shuffle(100, seed=1).map(lambda x, y: (x[:6], y)).batch(8)

    [message] = warned(lambda: quick(tmp_path / "a", train_data=data()).fit(20))
    assert "takes 36 MB" in message and "save_data_position=False" in message
    for steps in (10, 20):
        assert warned(lambda: quick(tmp_path / "b", train_data=data(), save_data_position=False).fit(steps)) == []  # noqa: B023
    assert sum(path.stat().st_size for path in (tmp_path / "b").rglob("*")) < 1e6


def test_a_resume_does_not_read_the_batches_before_it(tmp_path):
    first = quick(tmp_path, train_data=toy.train_data().enumerate().map(lambda i, batch: batch))
    first.fit(10)

    def only_new(i, batch):
        return tf.debugging.check_numerics(batch[0] / tf.cast(i >= 10, tf.float32), "an old batch"), batch[1]

    assert quick(tmp_path, train_data=toy.train_data().enumerate().map(only_new)).fit(20).step == 20


def test_a_learning_rate_changed_in_code_is_named_with_its_cure(keras, tmp_path):
    class SetRate(actions.Action):
        def __call__(self, output):
            pass

        def begin(self, run):
            run.optimizer.learning_rate = 0.02

    halve = toy.Once(5, lambda run: setattr(run.optimizer, "learning_rate", 0.05))
    quick(tmp_path, keras, actions=[halve]).fit(10)
    assert warned(lambda: quick(tmp_path, keras).fit(10)) == []
    changed = quick(tmp_path, keras, rate=0.02)
    [message] = warned(lambda: changed.fit(15))
    assert "0.05, overrides the 0.02" in message and "run.optimizer.learning_rate = 0.02" in message
    changed.add_action(SetRate())
    assert [row["learning_rate"] for row in changed.fit(20).history[-2:]] == pytest.approx([0.05, 0.02])
    assert warned(lambda: quick(tmp_path, keras, rate=0.02).fit(20)) == []
