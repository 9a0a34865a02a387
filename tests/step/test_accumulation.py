"""`accumulation_steps` against one large batch."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import toy

# Three steps of 32 rows, and a last one of a whole batch of 8 and a single row.
ROWS = 105


def batches(size, rows=None):
    return tf.data.Dataset.from_tensor_slices(rows or toy.arrays(ROWS)).batch(size)


def train(keras, data, *, strategy=None, model_dir=None, **arguments):
    """Returns the weights and their averages, the count of updates, and the outputs. Adam would hide a scale."""
    with (strategy or tf.distribute.get_strategy()).scope():
        inner = keras.optimizers.SGD(0.1, momentum=0.9)
        optimizer = sk.optimization.ExponentialMovingAverage(inner, average_decay=0.5, dynamic_decay=False)
    outputs = []
    settings = {"eval_data": None, "stateful": False, "steps_per_loop": 2} | arguments
    trainer = toy.trainer(
        keras, model_dir, optimizer=optimizer, train_data=data, strategy=strategy, **settings
    )
    trainer.add_action(outputs.append)
    assert trainer.fit(10).outcome == "data_exhausted"
    with optimizer.averaged_weights():
        averages = trainer.model.get_weights()
    return [*trainer.model.get_weights(), *averages], int(optimizer.iterations.numpy()), outputs


@pytest.fixture(scope="module")
def large_batches():
    """The toy model starts from the same weights in both Keras versions, so one run serves both."""
    return train(toy.tf_keras, batches(32))


def assert_equal_runs(run, expected, tolerance=1e-6):
    for ours, theirs in zip(run[0], expected[0], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
    assert run[1] == expected[1]
    for ours, theirs in zip(run[2], expected[2], strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=1e-6)


class OwnStep(sk.Trainer):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(batch, training=True)
        variables = self.model.trainable_variables
        self.apply_gradients(
            self.optimizer, zip(tape.gradient(loss, variables), variables, strict=True), loss
        )
        return {"label": tf.reduce_mean(tf.cast(batch[1], tf.float32))}


def test_four_batches_of_8_make_the_update_and_the_average_of_one_of_32(keras, large_batches):
    assert large_batches[1] == 4
    assert_equal_runs(train(keras, batches(8), accumulation_steps=4), large_batches)


def test_an_own_step_accumulates_on_two_replicas(keras, large_batches):
    strategy = toy.mirrored(["CPU:0", "CPU:1"])
    run = train(keras, batches(8), accumulation_steps=4, strategy=strategy, cls=OwnStep)
    assert_equal_runs(run, large_batches)
    labels = toy.arrays(ROWS)[1]
    assert [output["label"] for output in run[2]] == pytest.approx([labels[:64].mean(), labels[64:].mean()])


def test_one_nan_batch_skips_its_whole_step_and_no_other(keras):
    """With BatchNorm and Dropout, whose state the step's sound batches have moved too."""
    x, y = toy.arrays(48)
    x[17] = np.nan
    settings = {"accumulation_steps": 2, "stateful": True, "steps_per_loop": 5}
    run = train(keras, batches(8, (x, y)), **settings)
    without = train(
        keras, batches(8, tuple(np.delete(part, range(16, 32), 0) for part in (x, y))), **settings
    )
    assert [each[2][0].pop("skipped_steps") for each in (run, without)] == [1, 0]
    assert_equal_runs(run, without, tolerance=0)
