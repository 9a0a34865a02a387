import math
import types

import numpy as np
import pytest
import tensorflow as tf

from stationkeep import actions
from tests import toy

NAN, INF = math.nan, math.inf


def stopped_at(action, scores):
    """The index of the score at which `action` first asks to stop."""
    for step, score in enumerate(scores):
        reasons = []
        action.run = types.SimpleNamespace(step=step, request_stop=reasons.append)
        action({"score": score})
        if reasons:
            return step
    return None


@pytest.mark.parametrize(
    ("scores", "patience", "min_delta", "expected"),
    [
        ([1, 2, 3, 4], 1, 0, None),
        ([1, 1], 1, 0, 1),
        ([3, 2, 4, 3, 4, 5], 2, 0, 4),
        ([1, 1.25, 1.5, 2], 2, 0.5, 2),
        ([1, 1.375, 1.75, 2.125], 2, 0.5, None),  # Small gains add up.
        ([NAN, NAN], 2, 0, 1),
        ([NAN, 1, NAN, 2], 2, 0, None),
        ([-INF, 0, INF, INF], 1, 0, 3),
    ],
)
@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_it_counts_evaluations_without_a_gain(scores, patience, min_delta, expected, mode, sign):
    action = actions.EarlyStopping("score", mode, patience, min_delta)
    assert stopped_at(action, [sign * score for score in scores]) == expected


def test_a_score_may_be_a_tensor_or_an_array():
    scores = [tf.constant(1.0), np.array([2.0]), np.float32(2), tf.constant(2, tf.bfloat16)]
    assert stopped_at(actions.EarlyStopping("score", "max", 2), scores) == 3


def test_a_best_score_of_another_mode_is_forgotten():
    stopped_at(earlier := actions.EarlyStopping("score", "max", 3), [1, 0, 0])
    action = actions.EarlyStopping("score", "min", 2)
    action.state = earlier.state
    assert stopped_at(action, [5, 4, 3, 3, 3]) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("score", "auto", 1), "`mode` .* 'auto'"),
        ((None, "max", 1), "`metric` .* None"),
        (("score", "max", 0), "`patience` .* 0"),
        (("score", "max", 1.5), "`patience` .* 1.5"),
        (("score", "max", 1, -0.1), "`min_delta` .* -0.1"),
        (("score", "max", 1, NAN), "`min_delta` .* nan"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        actions.EarlyStopping(*arguments)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ({"accuracy": 1, "validation_loss": 2}, r"no metric 'score'.*\['accuracy', 'validation_loss'\]"),
        ({"score": [1, 2]}, r"one number.*\[1, 2\]"),
        ({"score": "high"}, "one number.*'high'"),
        ({"score": None}, "one number.*None"),
    ],
)
def test_bad_outputs(output, message):
    with pytest.raises(ValueError, match=message):
        actions.EarlyStopping("score", "max", 1)(output)


def test_a_loop_of_skipped_steps_is_no_gain():
    action, reasons = actions.EarlyStopping("training_loss", "min", 1), []
    action.run = types.SimpleNamespace(step=5, request_stop=reasons.append)
    action({"learning_rate": 0.1, "skipped_steps": 5})
    assert reasons == ["training_loss has not improved in 1 evaluation"]


def test_it_stops_a_run_and_an_extra_evaluation_costs_no_patience():
    scores = {5: 1, 10: 2, 15: 2, 20: 1, 25: 3, 30: 3, 35: 3}
    stopping = actions.EarlyStopping("score", "max", patience=2)
    trainer = toy.trainer(toy.tf_keras)
    trainer.add_action(lambda output: output.update(score=scores[stopping.run.step]), on="eval")
    trainer.add_action(stopping)
    assert trainer.fit(10, eval_interval=5).outcome == "completed"
    trainer.evaluate()
    result = trainer.fit(50, eval_interval=5)
    assert (result.outcome, result.step) == ("stopped", 20)
    assert trainer.fit(60, eval_interval=5).step == 35
