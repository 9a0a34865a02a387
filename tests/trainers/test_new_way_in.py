"""The way in that docs/contributing/architecture.md shows gets the protections without asking for each."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests.pages import blocks

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def test_it_skips_scores_the_averages_and_refuses_another_teacher_or_other_data(tmp_path):
    [block] = blocks("docs/contributing/architecture.md")
    exec(block.partition("\nteacher, data")[0], page := {})

    def trained(target):
        teacher = page["linear"]()
        teacher.compile(keras.optimizers.SGD(0.1), "mse")
        teacher.train_on_batch(X, np.full((8, 2), target, "float32"))
        return teacher

    def distill(teacher, held_out):
        student, optimizer = (
            page["linear"](),
            sk.optimization.ExponentialMovingAverage(keras.optimizers.SGD()),
        )
        data = tf.data.Dataset.from_tensor_slices(np.stack([X, X * np.nan, X]))
        held_out = tf.data.Dataset.from_tensors(held_out)
        result = page["distill"](student, teacher, optimizer, data, held_out, 3, tmp_path)
        with optimizer.averaged_weights():
            return result, np.mean(np.square(student(X) - teacher(X)))

    result, loss = distill(teacher := trained(1), X)
    assert result.history[-1]["skipped_steps"] == 1
    assert result.metrics["validation_loss"] == pytest.approx(loss, rel=1e-5)
    with pytest.raises(ValueError, match="weights that do not train"):
        distill(trained(-1), X)
    with pytest.raises(ValueError, match="eval_data"):
        distill(teacher, X + 1)
