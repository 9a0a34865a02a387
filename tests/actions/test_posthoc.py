"""Post-hoc averages against averages that NumPy keeps of every step's weights."""

import json
import os
import shutil
import signal
import weakref

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from stationkeep.checkpoints.files.bundles import Bundle
from stationkeep.optimization.posthoc import gamma_of
from tests import toy

SIZE, STEPS, NAN_STEPS = 2000, 1000, [3, 420, 421, 990]
MOVES = np.random.default_rng(0).normal(size=(STEPS, SIZE)).astype("float32")
poor_fit_ignored = pytest.mark.filterwarnings("ignore:.*poorly")


class Walk(tf.Module):
    """Under plain SGD its position is the sum of the batches."""

    def __init__(self, size=SIZE):
        self.position = tf.Variable(tf.zeros([size]))
        self.calls = tf.Variable(0, trainable=False)


class Walker(sk.Trainer):
    def compute_loss(self, batch, training):
        self.model.calls.assign_add(1)
        return -tf.reduce_sum(self.model.position * batch)


def walker(model_dir, *added, moves=MOVES, **settings):
    data = tf.data.Dataset.from_tensor_slices(moves).batch(1)
    settings = {"optimizer": toy.tf_keras.optimizers.legacy.SGD(1.0), "checkpoint_interval": 10} | settings
    return Walker(Walk(), train_data=data, model_dir=model_dir, actions=added, progress=False, **settings)


def power_average(moves, sigma_rel):
    average = 0
    for t, position in enumerate(np.cumsum(moves, axis=0, dtype=np.float64), 1):
        decay = (1 - 1 / t) ** (gamma_of(sigma_rel) + 1)
        average = decay * average + (1 - decay) * position
    return average


def error(model, moves, sigma_rel, start=0):
    expected = start + power_average(moves, sigma_rel)
    return np.linalg.norm(model.position.numpy() - expected) / np.linalg.norm(expected)


def applied(step):
    return np.delete(MOVES[:step], [index for index in NAN_STEPS if index < step], axis=0)


def stored(model_dir):
    return sorted(int(path.stem.removeprefix("ckpt-")) for path in (model_dir / "posthoc").glob("*.index"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    model_dir, moves = tmp_path_factory.mktemp("walk"), MOVES.copy()
    moves[NAN_STEPS] = np.nan
    walker(model_dir, actions.PostHocSnapshots(every_steps=50), moves=moves, checkpoint_interval=None).fit(
        STEPS
    )
    return model_dir


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("sigma_rel", [0.03, 0.04, 0.05, 0.075, 0.1, 0.125, 0.15])
def test_twenty_snapshots_rebuild_other_profiles_without_the_skipped_steps(finished, sigma_rel):
    assert stored(finished) == list(range(50, STEPS + 1, 50))
    assert sk.load_posthoc_average(model := Walk(), finished, sigma_rel=sigma_rel) == STEPS
    assert error(model, applied(STEPS), sigma_rel) < (2e-6 if sigma_rel in (0.05, 0.1) else 1e-3)


def test_an_earlier_step_and_the_nearest_state(finished):
    model = Walk()
    assert sk.load_posthoc_average(model, finished, 0.08, step=700) == 700
    assert error(model, applied(700), 0.08) < 1e-3 and model.calls == 697
    for step, calls in ((710, 697), (740, 747)):
        with pytest.warns(UserWarning, match=f"at step {step} poorly"):
            sk.load_posthoc_average(model, finished, 0.08, step)
        assert error(model, applied(step), 0.08) < 0.02 and model.calls == calls


def test_a_profile_out_of_reach_warns(finished):
    with pytest.warns(UserWarning, match="20 snapshots .* sigma_rel=0.01 .* poorly"):
        sk.load_posthoc_average(Walk(), finished, 0.01)


def test_memory_does_not_grow_with_the_snapshots(finished, monkeypatch):
    read, tensors, most = Bundle.read, [], []

    def watched(self, keys):
        tensors.extend(map(weakref.ref, result := read(self, keys)))
        most.append(sum(tensor() is not None for tensor in tensors))
        return result

    monkeypatch.setattr(Bundle, "read", watched)
    sk.load_posthoc_average(Walk(), finished, 0.08)
    assert len(tensors) > 40 and max(most) <= 3


def test_bad_requests_leave_the_model_alone(finished, tmp_path):
    model = Walk()
    with pytest.raises(ValueError, match=r"newest snapshot, which is of step 1000\. Received: 1001"):
        sk.load_posthoc_average(model, finished, 0.1, step=1001)
    with pytest.raises(ValueError, match=r"`sigma_rel`.*Received: 0\.5"):
        sk.load_posthoc_average(model, finished, 0.5)
    with pytest.raises(FileNotFoundError, match="PostHocSnapshots"):
        sk.load_posthoc_average(model, tmp_path, 0.1)
    with pytest.raises(ValueError, match="does not match the model"):
        sk.load_posthoc_average(Walk(size=3), finished, 0.1)
    assert not model.position.numpy().any() and not list(tmp_path.iterdir())


def test_a_damaged_snapshot_is_left_out_of_the_fit(run):
    next((run / "posthoc").glob("ckpt-1000.data*")).write_bytes(b"cut")
    with pytest.warns(UserWarning, match="damaged snapshot .*ckpt-1000"):
        assert sk.load_posthoc_average(model := Walk(), run, 0.08) == 950
    assert error(model, applied(950), 0.08) < 1e-3


def test_a_reader_ignores_what_a_rollback_abandoned_just_before_a_kill(run):
    ledger = run / "_stationkeep" / "ledger.json"
    ledger.write_text(json.dumps(json.loads(ledger.read_text()) | {"rollbacks": [820]}))
    assert sk.load_posthoc_average(Walk(), run, 0.1) == 800


def test_a_rollback_replaces_snapshots_and_averages(tmp_path):
    back = toy.Once(28, lambda run: run.request_rollback("test", min_steps_back=10, replay=False))
    walker(tmp_path, actions.PostHocSnapshots(every_steps=5), back).fit(30)
    taken = np.concatenate([MOVES[:10], MOVES[28:48]])
    for step in stored(tmp_path):
        sk.load_posthoc_average(model := Walk(), tmp_path, 0.1, step)
        assert error(model, taken[:step], 0.1) < 1e-6
    assert stored(tmp_path) == [5, 10, 15, 20, 25, 30]


def test_the_last_step_is_stored_on_a_stop_at_the_target_and_when_data_ends(tmp_path):
    stop = toy.Once(7, lambda run: run.request_stop("enough"))
    trainer = walker(tmp_path, actions.PostHocSnapshots(every_steps=10), stop, moves=MOVES[:33])
    for steps, outcome in ((12, "stopped"), (15, "completed"), (15, "completed"), (40, "data_exhausted")):
        assert (result := trainer.fit(steps)).outcome == outcome
        assert sk.load_posthoc_average(model := Walk(), tmp_path, 0.05) == result.step
        assert error(model, MOVES[: result.step], 0.05) < 1e-6
    assert [event["step"] for event in toy.events(tmp_path, "export")] == [7, 10, 15, 20, 30, 33]


def test_a_preempted_or_failed_run_ends_with_the_snapshots_of_an_unbroken_one(tmp_path):
    preempt = toy.Once(7, lambda run: os.kill(os.getpid(), signal.SIGTERM))
    trainer = walker(tmp_path, actions.PostHocSnapshots(every_steps=4), preempt, toy.Once(19, toy.crash))
    earlier = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        assert trainer.fit(20).outcome == "preempted"
    finally:
        signal.signal(signal.SIGTERM, earlier)
    with pytest.raises(toy.Crash):
        trainer.fit(20)
    assert stored(tmp_path) == [4, 8, 12, 16]
    trainer.fit(14)  # From the checkpoint of step 10, so the snapshot of step 16 is of another course.
    assert stored(tmp_path) == [4, 8, 12, 14]


def test_other_widths_are_refused_or_start_new_averages_under_another_name(tmp_path):
    walker(tmp_path, actions.PostHocSnapshots(5)).fit(10)
    with pytest.raises(ValueError, match=r"have `sigma_rels=\(0.05, 0.1\)`.*Received: \(0.2,\)"):
        walker(tmp_path, actions.PostHocSnapshots(5, [0.2])).fit(20)
    trainer = walker(tmp_path)
    trainer.add_action(actions.PostHocSnapshots(5, [0.2]), name="wider")
    trainer.fit(20)
    sk.load_posthoc_average(model := Walk(), tmp_path, 0.2)
    assert error(model, MOVES[10:20], 0.2, start=MOVES[:10].sum(0)) < 1e-6
    sk.load_posthoc_average(model, tmp_path, 0.1, step=10)
    assert error(model, MOVES[:10], 0.1) < 1e-6


@poor_fit_ignored
def test_keras_models_on_two_replicas_keep_pruned_weights_at_zero(keras, tmp_path):
    strategy = toy.mirrored(["CPU:0", "CPU:1"])
    with strategy.scope():
        decay = sk.optimization.PowerDecay(0.1)
        optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.01), average_decay=decay)
    # The masks change last at a snapshot's own step, and after its turn.
    added = [
        actions.PostHocSnapshots(5),
        actions.MagnitudePruning(0.5, begin_step=10, end_step=15, frequency=5),
    ]
    toy.trainer(keras, tmp_path, strategy=strategy, optimizer=optimizer, eval_data=None, actions=added).fit(
        20
    )
    expected, model = toy.model(keras), toy.model(keras, seed=5)
    sk.load_weights(expected, tmp_path, averaged=True)
    sk.load_posthoc_average(model, tmp_path, 0.1)
    for ours, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    for step in (15, 20):
        sk.load_posthoc_average(model, tmp_path, 0.15, step)
        np.testing.assert_array_equal(model.get_weights()[0] == 0, expected.get_weights()[0] == 0)
    assert np.mean(model.get_weights()[0] == 0) == 0.5


def test_only_the_chief_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(actions.Run, "is_chief", False)
    assert walker(tmp_path, actions.PostHocSnapshots(2)).fit(5).step == 5
    assert not (tmp_path / "posthoc").exists()


def test_a_sweep_saves_strict_json_and_puts_the_model_back(run):
    model, scores = Walk(), []

    def score(model):
        scores.append(error(model, applied(STEPS), 0.1))
        return {"distance": np.float32(scores[-1]) if len(scores) > 1 else np.nan}

    sweep = sk.sweep_posthoc_average(
        model, run, score, metric="distance", mode="min", sigma_rels=[0.03, 0.1, 0.15]
    )
    saved = json.loads((run / "posthoc_sweep.json").read_text(), parse_constant=pytest.fail)
    assert saved == {
        "format": 1,
        "step": STEPS,
        "metric": "distance",
        "mode": "min",
        "results": sweep.results,
    }
    assert [list(result) for result in sweep.results] == [["sigma_rel", "value", "fit_error"]] * 3
    assert [result["value"] for result in sweep.results] == [None, *map(pytest.approx, scores[1:])]
    assert sweep.results[0]["fit_error"] > 0.01 > 1e-6 > sweep.results[1]["fit_error"]
    assert sweep.best_sigma_rel == 0.1 and not model.position.numpy().any() and model.calls == 0


def test_a_failed_sweep_keeps_the_last_results(run):
    settings = {"metric": "accuracy", "mode": "max", "sigma_rels": [0.05, 0.08, 0.1]}
    with pytest.warns(UserWarning, match="Every average has the same 'accuracy'"):
        sk.sweep_posthoc_average(model := Walk(), run, lambda model: 1, **settings)
    before = (run / "posthoc_sweep.json").read_text()
    with pytest.raises(ValueError, match=r"no metric 'accuracy'. It returned: \['loss'\]"):
        sk.sweep_posthoc_average(model, run, lambda model: {"loss": 1}, **settings)
    with pytest.raises(TypeError, match=r"must return a number.*\[1, 2\]"):
        sk.sweep_posthoc_average(model, run, lambda model: [1, 2], **settings)
    assert (run / "posthoc_sweep.json").read_text() == before and not model.position.numpy().any()


@poor_fit_ignored
def test_a_sweep_of_a_live_run_stays_at_one_step(tmp_path):
    sweeps = []

    def sweep(score, model):
        sweeps.append(
            sk.sweep_posthoc_average(model, tmp_path, score, metric="e", mode="min", sigma_rels=[0.1, 0.05])
        )

    def train_on(model):
        trainer.fit(20)
        return error(model, MOVES[:15], 0.05)

    inside = toy.Once(12, lambda run: sweep(lambda model: error(model, MOVES[:10], 0.05), run.model))
    trainer = walker(tmp_path, actions.PostHocSnapshots(5), inside)
    trainer.fit(15)
    sweep(train_on, Walk())
    assert [(each.step, each.results[1]["value"] < 1e-6) for each in sweeps] == [(10, True), (15, True)]
    np.testing.assert_allclose(trainer.model.position, MOVES[:20].sum(0), atol=1e-5)


def test_bad_arguments_are_named(tmp_path):
    for sigma_rels in (0.1, [], [0.1, 0.1], [0.3], "0.1"):
        with pytest.raises(ValueError, match="`sigma_rels`"):
            actions.PostHocSnapshots(10, sigma_rels)
    with pytest.raises(ValueError, match="`every_steps`"):
        actions.PostHocSnapshots(every_steps=0)
    with pytest.raises(ValueError, match="no `model_dir`"):
        walker(None, actions.PostHocSnapshots(5)).fit(5)
    with pytest.raises(ValueError, match="takes one `PostHocSnapshots`"):
        walker(tmp_path, actions.PostHocSnapshots(5), actions.PostHocSnapshots(7)).fit(5)
