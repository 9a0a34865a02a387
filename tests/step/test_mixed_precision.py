"""bfloat16, and float16 with loss scaling, in a `Trainer`."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep.optimization import ExponentialMovingAverage
from tests import toy

X = np.random.default_rng(0).uniform(0.5, 1, (12, 4, 3)).astype("float32")
RATE, DECAY, SCALE, GROWTH_STEPS = 0.1, 0.5, 1024.0, 3


def linear(keras, policy):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype=policy)
    return keras.Sequential([keras.Input([3]), layer])


def scaling(keras, optimizer):
    return keras.mixed_precision.LossScaleOptimizer(
        optimizer, initial_scale=SCALE, dynamic_growth_steps=GROWTH_STEPS
    )


def averaging(optimizer):
    return ExponentialMovingAverage(optimizer, average_decay=DECAY, dynamic_decay=False)


def trainer(model, optimizer, x=X, cls=sk.Trainer, **arguments):
    data = tf.data.Dataset.from_tensor_slices((x, np.zeros((*x.shape[:2], 1), "float32")))
    loss = lambda y, prediction: tf.square(tf.cast(prediction, tf.float32) - y)  # noqa: E731
    return cls(model, optimizer=optimizer, loss=loss, train_data=data, progress=False, **arguments)


def numpy_run(batches):
    weight = average = np.ones((3, 1))
    for x in batches:
        weight = weight - RATE * 2 * x.T @ (x @ weight) / len(x)
        average = DECAY * average + (1 - DECAY) * weight
    return weight, average


def saved(keras, model_dir, step):
    """The weight, its average and the loss scale."""
    weights = []
    for averaged in (False, True):
        sk.load_weights(model := linear(keras, "float32"), model_dir, step, averaged)
        weights += model.get_weights()
    state = toy.saved_state(model_dir, step)
    scales = [value for value in state.values() if isinstance(value, np.float32) and value >= SCALE / 8]
    return *weights, *scales


def test_bfloat16_trains_float32_weights_as_numpy_does(keras):
    model, optimizer = linear(keras, "mixed_bfloat16"), averaging(keras.optimizers.SGD(RATE))
    trainer(model, optimizer).fit(4)
    with optimizer.averaged_weights():
        average = model.get_weights()[0]
    assert model(X[0]).dtype == tf.bfloat16 and average.dtype == np.float32
    np.testing.assert_allclose([model.get_weights()[0], average], numpy_run(X[:4]), atol=1e-2)


@pytest.mark.parametrize("outermost", ["average", "scaling"])
def test_an_infinite_gradient_moves_only_the_scale_which_resumes(keras, outermost, tmp_path):
    x = X.copy()
    x[1] *= 100  # The loss is finite, and its scaled gradient is too large for float16.

    def fit(steps):
        core = keras.optimizers.SGD(RATE)
        nested = (
            averaging(scaling(keras, core)) if outermost == "average" else scaling(keras, averaging(core))
        )
        settings = {"model_dir": tmp_path, "checkpoint_interval": 1, "max_to_keep": None}
        trainer(linear(keras, "mixed_float16"), nested, x, **settings).fit(steps)
        return int(core.iterations.numpy())

    assert [fit(3), fit(6)] == [2, 5]
    weights, averages, scales = zip(*(saved(keras, tmp_path, step) for step in range(1, 7)), strict=True)
    assert [scale / SCALE for scale in scales] == [1, 0.5, 0.5, 0.5, 1, 1]
    np.testing.assert_array_equal([weights[1], averages[1]], [weights[0], averages[0]])
    np.testing.assert_allclose([weights[-1], averages[-1]], numpy_run(x[[0, 2, 3, 4, 5]]), atol=2e-3)
    assert [event["step"] for event in toy.events(tmp_path, "skip")] == [2]


def test_rules_see_unscaled_gradients_of_an_own_step_accumulated_on_two_replicas(keras, tmp_path):
    class OwnStep(sk.Trainer):
        def train_step(self, batch):
            is_keras3, variables = keras is toy.keras3, self.model.trainable_variables
            with tf.GradientTape() as tape:
                loss = self.compute_loss(batch, training=True)
                scaled = (
                    self.optimizer.scale_loss(loss) if is_keras3 else self.optimizer.get_scaled_loss(loss)
                )
            gradients = tape.gradient(scaled, variables)
            gradients = gradients if is_keras3 else self.optimizer.get_unscaled_gradients(gradients)
            self.apply_gradients(self.optimizer, zip(gradients, variables, strict=True), loss)

    class SkipLarge(sk.Action):
        def __call__(self, output): ...

        def before_update(self, update):
            update.skip_if(update.gradient_norm > 10.0)

    x = X.copy()
    x[2, 3] *= 100  # It overflows on one replica, in one batch of the second step.
    x[4] *= 4  # The rule skips the third step, which is no reason to lower the scale.
    with toy.mirrored(["CPU:0", "CPU:1"]).scope():
        model, optimizer = (
            linear(keras, "mixed_float16"),
            averaging(scaling(keras, keras.optimizers.SGD(RATE))),
        )
    trainer(
        model, optimizer, x, OwnStep, model_dir=tmp_path, accumulation_steps=2, actions=[SkipLarge()]
    ).fit(4)
    *weights, scale = saved(keras, tmp_path, 4)
    np.testing.assert_allclose(weights, numpy_run(x.reshape(6, 8, 3)[[0, 3]]), atol=2e-3)
    assert scale == SCALE / 2


def test_float16_without_loss_scaling_warns(keras):
    with pytest.warns(UserWarning, match="LossScaleOptimizer"):
        trainer(linear(keras, "mixed_float16"), keras.optimizers.SGD(RATE)).fit(1)
