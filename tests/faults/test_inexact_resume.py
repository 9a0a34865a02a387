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


def from_generator():
    return tf.data.Dataset.from_generator(
        lambda: iter(toy.train_data()), output_signature=toy.train_data().element_spec
    )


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


def optimized_differently():
    """It has the same stages, so only TensorFlow's restore finds the change."""
    options = tf.data.Options()
    options.autotune.enabled = True  # It makes the map a parallel one.
    return toy.train_data(lambda i: i < 0).with_options(options)


@pytest.mark.parametrize("changed", [lambda: toy.eval_data().repeat(), optimized_differently])
def test_a_changed_pipeline_costs_only_the_position(changed, tmp_path):
    first = quick(tmp_path, train_data=toy.train_data(lambda i: i < 0).with_options(tf.data.Options()))
    first.fit(10)
    second = quick(tmp_path, seed=4, train_data=changed())
    [message] = warned(second.fit, 10)
    assert "does not carry over" in message
    np.testing.assert_array_equal(second.model.get_weights()[0], first.model.get_weights()[0])
    assert second.fit(15).step == 15


def test_a_large_shuffle_buffer_is_measured_and_can_be_left_out(tmp_path):
    def data():
        wide = tf.data.Dataset.from_tensor_slices(toy.arrays()).map(
            lambda x, y: (tf.random.stateless_normal([90_000], [y, y]), y)
        )
        return wide.repeat().shuffle(100, seed=1).map(lambda x, y: (x[:6], y)).batch(8)

    [message] = warned(quick(tmp_path / "a", train_data=data()).fit, 20)
    assert "takes 36 MB" in message and "save_data_position=False" in message
    for steps in (10, 20):
        assert warned(quick(tmp_path / "b", train_data=data(), save_data_position=False).fit, steps) == []
    assert sum(path.stat().st_size for path in (tmp_path / "b").rglob("*")) < 1e6


def test_a_resume_does_not_read_the_batches_before_it(tmp_path):
    def failing_before(first):
        def read(index, batch):
            return tf.gather([batch[0]], tf.cast(index < first, tf.int32)), batch[1]

        return toy.train_data().enumerate().map(read)

    quick(tmp_path, train_data=failing_before(0)).fit(10)
    assert quick(tmp_path, train_data=failing_before(10)).fit(20).step == 20
    with pytest.raises(tf.errors.InvalidArgumentError):
        next(iter(failing_before(10)))


def test_a_learning_rate_changed_in_code_is_named_with_its_cure(keras, tmp_path):
    class SetRate(actions.Action):
        def __call__(self, output):
            pass

        def begin(self, run):
            run.optimizer.learning_rate = 0.02

    halve = toy.Once(5, lambda run: setattr(run.optimizer, "learning_rate", 0.05))
    quick(tmp_path, keras, actions=[halve]).fit(10)
    assert warned(quick(tmp_path, keras).fit, 10) == []
    changed = quick(tmp_path, keras, rate=0.02)
    [message] = warned(changed.fit, 15)
    assert "0.05, overrides the 0.02" in message and "run.optimizer.learning_rate = 0.02" in message
    changed.add_action(SetRate())
    assert [row["learning_rate"] for row in changed.fit(20).history[-2:]] == pytest.approx([0.05, 0.02])
    assert warned(quick(tmp_path, keras, rate=0.02).fit, 20) == []
