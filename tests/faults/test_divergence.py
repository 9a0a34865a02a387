"""Bad batches, divergence, rollbacks, and evaluations that must leave no trace."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from tests import toy
from tests.faults.children import protected


def weights_of(model_dir):
    """The model, slots and averages, without the step and the loop's own counts."""
    state = toy.saved_state(model_dir)
    return {
        "actions": None,
        **{k: v for k, v in state.items() if k.startswith(("model", "optimizer", "loose/seeds"))},
    }


def without(batches):
    return toy.train_data().enumerate().filter(lambda i, _: ~batches(i)).map(lambda _, batch: batch)


def test_a_nan_batch_every_40_steps_leaves_no_trace(keras, tmp_path):
    def is_bad(i):
        return i % 40 == 0

    settings = {"steps_per_loop": 200, "checkpoint_interval": None}
    spoiled = toy.trainer(
        keras, tmp_path / "a", train_data=toy.train_data(is_bad), actions=[actions.Recovery()], **settings
    )
    [row] = spoiled.fit(200).history
    [clean] = toy.trainer(keras, tmp_path / "b", train_data=without(is_bad), **settings).fit(195).history
    toy.assert_same_state(weights_of(tmp_path / "a"), weights_of(tmp_path / "b"))
    assert row == {**clean, "step": 200, "skipped_steps": 5}
    assert int(spoiled.optimizer.iterations.numpy()) == 195


@pytest.mark.parametrize("recovery", [False, True])
def test_if_every_step_is_bad_the_error_is_prompt(keras, recovery, tmp_path):
    outputs, added = [], [actions.Recovery()] if recovery else []
    data = toy.train_data(lambda i: i >= 0)
    trainer = toy.trainer(
        keras,
        tmp_path,
        train_data=data,
        actions=[*added, outputs.append],
        steps_per_loop=40,
        checkpoint_interval=1000,
    )
    with pytest.raises(RuntimeError, match="50 steps in a row were skipped"):
        trainer.fit(10**6)
    assert int(trainer.global_step) == 50
    assert outputs[0] == {"learning_rate": pytest.approx(0.01), "skipped_steps": 40}
    assert len(toy.events(tmp_path, "rollback")) == 3 * recovery


def poison_a_slot(run):
    slot = run.optimizer.variables
    slot = (slot() if callable(slot) else slot)[-1]
    slot.assign(slot + np.inf)


def test_non_finite_state_is_never_saved_and_rolls_back_even_to_the_start(runs, tmp_path):
    trainer = protected(runs.keras, tmp_path)
    for step, spoil in [(5, toy.poison), (20, poison_a_slot), (40, toy.poison)]:
        trainer.add_action(toy.Once(step, spoil))
    assert trainer.fit(40, eval_interval=10).outcome == "completed"
    assert [(event["step"], event["to_step"]) for event in toy.events(tmp_path, "rollback")] == [
        (10, 0),
        (20, 10),
        (40, 30),
    ]
    toy.assert_same_state(tmp_path, runs.unbroken, ignore=["Recovery"])


def test_no_action_sees_weights_that_a_loops_last_update_spoiled(tmp_path):
    class Overflow(actions.Action):
        def __call__(self, output):
            seen.append(np.isfinite(self.run.model.get_weights()[0]).all())

        def after_update(self, step):
            kernel = self.run.model.trainable_weights[0]
            kernel.assign(kernel * tf.where(step == 15, np.inf, 1.0))

    seen, added = [], [Overflow(), actions.Recovery(max_trials=1)]
    with pytest.raises(RuntimeError, match="diverged at step 15: .*hidden/kernel"):
        toy.trainer(toy.KERAS["keras3"], tmp_path, actions=added, eval_data=None).fit(20)
    assert seen == [True, True]


def test_without_recovery_non_finite_state_fails_the_run(keras, tmp_path):
    with pytest.raises(RuntimeError, match="Step 20 was not saved.*hidden/kernel"):
        toy.trainer(keras, tmp_path, actions=[toy.Once(20, toy.poison)]).fit(20)
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("ckpt-10")


def test_a_constant_that_was_always_infinite_is_no_fault(keras, tmp_path):
    model = toy.model(keras, stateful=False)
    model.layers[0].mask = tf.Variable(-np.inf, trainable=False)
    trainer = toy.trainer(keras, tmp_path, model=model, actions=[actions.Recovery()], eval_data=None)
    trainer.fit(10)
    assert trainer.fit(20).outcome == "completed"


def test_a_finite_but_ruinous_batch_is_left_out_on_the_second_try(keras, tmp_path):
    def trainer(directory, data, added):
        arguments = {"optimizer": keras.optimizers.SGD(0.1), "stateful": False, "eval_data": None}
        return toy.trainer(keras, tmp_path / directory, train_data=data, actions=added, **arguments)

    data = toy.train_data(lambda i: i == 27, by=1e4)
    assert trainer("a", data, [actions.Recovery(loss_upper_bound=5)]).fit(40).outcome == "completed"
    assert [event["to_step"] for event in toy.events(tmp_path / "a", "rollback")] == [20, 10]
    trainer("b", without(lambda i: (i >= 10) & (i < 30)), []).fit(40)
    toy.assert_same_state(weights_of(tmp_path / "a"), weights_of(tmp_path / "b"))


class Crash(Exception):
    pass


class CrashAfterRollback(actions.Action):
    def __call__(self, output):
        pass

    def after_rollback(self, run):
        raise Crash


def test_the_trials_count_across_restarts_and_good_checkpoints_remain(keras, tmp_path):
    outcomes = []

    def attempt():
        crash = CrashAfterRollback()
        crash.end = outcomes.append
        trainer = toy.trainer(
            keras, tmp_path, actions=[actions.Recovery(max_trials=1), crash], eval_data=None
        )
        trainer.add_action(toy.Once(25, toy.poison))
        trainer.fit(40)

    with pytest.raises(Crash):
        attempt()
    with pytest.raises(RuntimeError, match=r"diverged at step 30.*max_trials=1"):
        attempt()
    assert outcomes == ["failed", "failed"]
    assert sk.load_weights(toy.model(keras), tmp_path) == 20


def test_the_trials_refill_after_a_healthy_stretch_and_a_spike_is_a_fault(tmp_path):
    keras = toy.KERAS["keras3"]

    def inflate(run):
        kernel = run.model.trainable_weights[-2]
        kernel.assign(kernel * -100)

    added = [
        actions.Recovery(max_trials=1, spike_threshold=8),
        *(toy.Once(step, inflate) for step in (35, 105, 135)),
    ]
    with pytest.raises(RuntimeError, match="diverged at step 140: the loss .* is a spike"):
        toy.trainer(keras, tmp_path, actions=added, eval_data=None).fit(200)
    assert [event["step"] for event in toy.events(tmp_path, "rollback")] == [40, 110]


@pytest.mark.parametrize("schedule", [False, True])
def test_a_rollbacks_distance_skipped_batches_and_lower_rate_last_across_a_restart(keras, schedule, tmp_path):
    def trainer(directory, *added):
        rate = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 1.0) if schedule else 0.1
        recovery = actions.Recovery(min_steps_back=15, skip_batches=4, learning_rate_factor=0.5)
        arguments = {"optimizer": keras.optimizers.SGD(rate), "eval_data": None, "stateful": False}
        return toy.trainer(keras, tmp_path / directory, actions=[recovery, *added], **arguments)

    with pytest.raises(Crash):
        trainer("a", toy.Once(25, toy.poison), CrashAfterRollback()).fit(40)
    resumed = trainer("a")
    history = resumed.fit(40).history
    assert [row["learning_rate"] for row in history] == pytest.approx([0.1] * 2 + [0.05] * 6)

    model = toy.model(keras, stateful=False)

    @tf.function
    def step(x, y, rate):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
        for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights), strict=True):
            weight.assign_sub(rate * gradient)

    for index, (x, y) in enumerate(toy.train_data().take(44)):
        step(x, y, tf.constant(0.1 if index < 10 else 0.0 if index < 14 else 0.05))
    for ours, by_hand in zip(resumed.model.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, by_hand, atol=1e-5)


def test_evaluating_the_averages_changes_nothing_even_if_it_fails(runs, tmp_path):
    trainer, scored, live = protected(runs.keras, tmp_path), [], []

    def fail(run):
        scored.extend(run.model.get_weights())
        raise Crash

    trainer.add_action(toy.Once(10, lambda run: live.extend(run.model.get_weights())))
    trainer.add_action(toy.Once(10, fail, on="eval"))
    with pytest.raises(Crash):
        trainer.fit(40, eval_interval=10)
    assert not np.array_equal(scored[0], live[0])
    for now, before in zip(trainer.model.get_weights(), live, strict=True):
        np.testing.assert_array_equal(now, before)
    protected(runs.keras, tmp_path / "blind", eval_data=None).fit(40)
    toy.assert_same_state(tmp_path / "blind", runs.unbroken)
