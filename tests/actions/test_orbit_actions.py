"""Orbit's and Model Garden's actions, where their own tests leave off."""

import json
import types

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from stationkeep import actions
from tests.trainers.controller.jobs import Job, Linear, names, summaries


def test_a_conditional_action_runs_its_actions_in_order_and_saves_their_state(tmp_path):
    class Count(actions.Action):
        state = {"steps": []}

        def __call__(self, output):
            self.state["steps"].append((self.run.step, output["marked"]))

    def added(job):
        mark = lambda output: output.update(marked=True)  # noqa: E731
        job.count = Count()
        return [actions.ConditionalAction(lambda _: job.step % 10 == 0, [mark, job.count])]

    Job(tmp_path, actions=added).trained(15)
    assert Job(tmp_path, actions=added).trained(20).count.state["steps"] == [(10, True), (20, True)]


def test_a_record_outlasts_the_process_and_a_nan_never_sets_one(tmp_path):
    best = actions.NewBestMetric(
        "loss", higher_is_better=False, filename=(path := tmp_path / "new/best.json")
    )
    assert [best({"loss": tf.constant(loss)}) for loss in (np.nan, 2.0, 2.0, 1.0)] == [
        False,
        True,
        False,
        True,
    ]
    follower = actions.NewBestMetric(lambda output: output["loss"], False, path, write_metric=False)
    assert (follower.test({"loss": 0.7}), follower({"loss": 1.5}), follower({"loss": 0.9})) == (
        True,
        False,
        True,
    )
    assert (json.loads(path.read_text()), follower.best_value) == (1.0, 0.9)


@pytest.mark.parametrize(
    ("content", "message"), [("{", "not valid JSON"), ('"high"', "must hold one number")]
)
def test_a_spoiled_record_is_named_and_left_alone(tmp_path, content, message):
    (path := tmp_path / "best.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        actions.NewBestMetric("loss", filename=path)
    assert path.read_text() == content


def test_a_value_that_cannot_be_written_leaves_the_old_one(tmp_path):
    value = actions.JSONPersistedValue(np.arange(2), tmp_path / "value.json")
    with pytest.raises(TypeError, match="only JSON values"):
        value.write(object())
    assert actions.JSONPersistedValue(None, tmp_path / "value.json").read() == [0, 1] == list(value.read())


def test_exports_rotate_and_a_failed_one_displaces_nothing(tmp_path):
    model, ids = Linear(), iter([9, 10, 10, 11])
    (tmp_path / "model-notes").write_text("mine")
    manager = actions.ExportFileManager(tmp_path / "model", 1, lambda: next(ids))
    for value in (1.0, 2.0, 3.0):
        model.kernel.assign(tf.fill([3, 2], value))
        actions.ExportSavedModel(model, manager, {})({})
    with pytest.raises(ValueError):
        actions.ExportSavedModel(model, manager, "not a signature")({})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model-10", "model-notes"]
    assert tf.saved_model.load(manager.managed_files[0]).kernel[0, 0] == 3


def test_recovery_condition_bounds_the_loss_from_its_first_step_and_counts_trials():
    diverged = actions.RecoveryCondition(step := tf.Variable(0), 1.0, 5, recovery_max_trials=2)
    assert [diverged({"training_loss": loss}) for loss in (9.0, np.nan)] == [False, True]
    step.assign(5)
    assert [diverged({"training_loss": loss}) for loss in (1.0, np.inf)] == [False, True]
    with pytest.raises(RuntimeError, match="recovery_max_trials=2"):
        diverged({"training_loss": 2.0})


def test_recovery_action_says_when_there_is_nothing_to_go_back_to(tmp_path):
    with pytest.warns(UserWarning, match="no checkpoint in"):
        actions.RecoveryAction(Job(tmp_path).manager)({})


def test_pruning_action_zeroes_what_the_last_update_moved(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")  # The import sets it, and this takes it back afterwards.
    pruning = pytest.importorskip("tensorflow_model_optimization").sparsity.keras
    dense = tf_keras.layers.Dense(2, use_bias=False)
    layer = pruning.prune_low_magnitude(dense, pruning.ConstantSparsity(0.5, 0, frequency=1))
    model, optimizer = tf_keras.Sequential([tf_keras.Input([3]), layer]), tf_keras.optimizers.SGD()
    action = actions.PruningAction(tmp_path, model, optimizer)
    for _ in range(2):
        model(tf.ones([1, 3]), training=True)
    dense.kernel.assign_add(tf.ones([3, 2]) * 5)
    action({})
    assert np.count_nonzero(dense.kernel) == 3
    assert [value for _, tag, _, value in summaries(tmp_path) if tag.endswith("sparsity")] == [0.5]
    with pytest.warns(UserWarning, match="does nothing"):
        actions.PruningAction(tmp_path, dense, optimizer)


@pytest.mark.parametrize("keep_running", [True, False])
def test_a_preemption_notice_saves_whatever_the_interval(tmp_path, monkeypatch, keep_running):
    """The handler is a fake: TensorFlow's would call a cloud's metadata address."""
    notice = types.SimpleNamespace(step=10)

    class Handler:
        def __init__(self, cluster_resolver, manager, termination_config):
            self._manager, notice.exit_fn = manager, termination_config.exit_fn

        def save_checkpoint_if_preempted(self, **arguments):
            if arguments["checkpoint_number"] == notice.step:
                self._manager.save(**arguments)

    monkeypatch.setattr(tf.distribute.experimental, "PreemptionCheckpointHandler", Handler)
    added = lambda job: [actions.SaveCheckpointIfPreempted(None, job.manager, job.global_step, keep_running)]  # noqa: E731
    Job(tmp_path, actions=added).trained(15)
    assert names(tmp_path) == ["ckpt-5", "ckpt-10", "ckpt-15"]
    assert (notice.exit_fn is not None) == keep_running
