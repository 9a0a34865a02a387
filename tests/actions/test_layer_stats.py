import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stationkeep as sk
from stationkeep import actions
from tests import runners, toy
from tests.trainers.controller import jobs


def norm(arrays):
    return np.sqrt(sum(np.sum(np.square(array)) for array in arrays))


def by_hand(keras, steps):
    """Plain descent, with the statistics of each step."""
    model, found = toy.model(keras, stateful=False), {}
    for step, (x, y) in enumerate(toy.train_data().take(steps), 1):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
        found[step] = {}
        for layer, gradients in zip(
            model.layers, tape.gradient(loss, [each.weights for each in model.layers]), strict=True
        ):
            before = layer.get_weights()
            layer.set_weights(
                [weight - 0.1 * gradient for weight, gradient in zip(before, gradients, strict=True)]
            )
            found[step][layer.name] = {
                "weight_norm": norm(layer.get_weights()),
                "gradient_norm": norm(gradients),
                "update_ratio": 0.1 * norm(gradients) / norm(before),
            }
    return found


def through_trainer(keras, model, optimizer, action, directory):
    toy.trainer(keras, directory, model=model, optimizer=optimizer, actions=[action]).fit(12)


def through_fit(keras, model, optimizer, action, directory):
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True))
    sk.fit(
        model, toy.train_data(), epochs=2, steps_per_epoch=6, verbose=0, model_dir=directory, actions=[action]
    )


def through_runner(keras, model, optimizer, action, directory):
    runner = runners.Classifier(keras, model, optimizer, toy.train_data())
    runners.controller(runner, directory, actions=[action], summary_dir=directory / "train").train(12)


@pytest.mark.parametrize(
    ("way", "when", "steps"),
    [
        (through_trainer, actions.Every(steps=4), [4, 8, 12]),
        (through_fit, None, [6, 12]),
        (through_runner, actions.At(1, 7), [1, 7]),
    ],
)
def test_they_are_those_of_the_step_before_the_call(keras, way, when, steps, tmp_path):
    (action := actions.LayerStats()).when = when
    way(keras, toy.model(keras, stateful=False), keras.optimizers.SGD(0.1), action, tmp_path)
    expected, events = by_hand(keras, 12), toy.events(tmp_path, "layer_stats")
    assert [event["step"] for event in events] == steps
    for event in events:
        assert event["layers"] == {
            name: pytest.approx(own, 1e-4) for name, own in expected[event["step"]].items()
        }
    if way is through_runner:
        charted = {
            step: value for _, tag, step, value in jobs.summaries(tmp_path) if tag == "gradient_norm/logits"
        }
    else:
        charted = {
            e.step: e.value
            for e in EventAccumulator(str(tmp_path / "train")).Reload().Scalars("gradient_norm/logits")
        }
    assert charted == pytest.approx({step: expected[step]["logits"]["gradient_norm"] for step in steps}, 1e-4)


def test_an_earlier_action_is_no_part_of_the_update(keras, tmp_path):
    halve = toy.Once(5, lambda run: [weight.assign(weight / 2) for weight in run.model.weights])
    model, optimizer = toy.model(keras, stateful=False), keras.optimizers.SGD(0.1)
    toy.trainer(keras, tmp_path, model=model, optimizer=optimizer, actions=[halve, actions.LayerStats()]).fit(
        5
    )
    assert toy.events(tmp_path, "layer_stats")[0]["layers"]["hidden"] == pytest.approx(
        by_hand(keras, 5)[5]["hidden"], 1e-4
    )


def test_after_a_skipped_step_only_the_weights_are_measured(keras, tmp_path):
    data = toy.train_data(lambda index: index == 4)
    toy.trainer(keras, tmp_path, train_data=data, actions=[actions.LayerStats()]).fit(10)
    assert [len(event["layers"]["hidden"]) for event in toy.events(tmp_path, "layer_stats")] == [1, 3]
