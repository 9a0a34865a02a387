"""Things that people do around a run, none of which may change it in silence."""

import collections
import multiprocessing
import signal

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from tests import toy
from tests.faults import children

KERAS3 = toy.KERAS["keras3"]


def quick(model_dir=None, keras=KERAS3, **arguments):
    return toy.trainer(
        keras, model_dir, stateful=False, **{"optimizer": keras.optimizers.SGD(0.1), **arguments}
    )


@pytest.mark.filterwarnings("error:`ExportBest` exports the live weights")
def test_evaluate_scores_loaded_weights_and_never_replaces_the_best(tmp_path):
    worst = actions.ExportBest("validation_loss", "max")
    trainer = toy.trainer(KERAS3, tmp_path, stateful=False, actions=[worst])
    history = trainer.fit(30, eval_interval=5).history
    assert sk.load_weights(trainer.model, tmp_path, "best") == 5
    assert trainer.evaluate()["validation_loss"] == history[0]["validation_loss"]
    assert trainer.fit(30).metrics == trainer.evaluate()

    harder = toy.eval_data().map(lambda x, y: (-x * 9, y))
    reader = toy.trainer(KERAS3, tmp_path, stateful=False, actions=[worst], eval_data=harder)
    assert reader.evaluate()["validation_loss"] > history[0]["validation_loss"]
    assert sk.load_weights(trainer.model, tmp_path, "best") == 5


def test_an_action_with_nothing_to_score_is_refused_and_not_kept(tmp_path):
    trainer = quick(tmp_path, eval_data=None)
    with pytest.raises(ValueError, match="`best` runs after evaluations, but the trainer has no `eval_data`"):
        trainer.add_action(actions.ExportBest("validation_loss", "min"), name="best")
    trainer.add_action((outputs := []).append, name="best")
    assert trainer.fit(5).outcome == "completed" and len(outputs) == 1


def test_a_misspelt_metric_costs_no_training(tmp_path):
    def trainer(metric):
        added = [actions.EarlyStopping("accuracy", "max", 5), actions.ExportBest(metric, "min")]
        return quick(tmp_path, actions=added, checkpoint_interval=1000)

    with pytest.raises(ValueError, match="no metric 'val_loss'.*validation_loss"):
        trainer("val_loss").fit(25)
    assert trainer("validation_loss").fit(25).outcome == "completed"
    assert [event["step"] for event in toy.events(tmp_path, "train")] == [5, 10, 15, 20, 25]
    assert sk.load_weights(toy.model(KERAS3, stateful=False), tmp_path, "best") == 25


def test_an_action_starts_afresh_in_a_second_run_and_keeps_its_kind_of_dict(tmp_path):
    class Counting(actions.Action):
        def __init__(self):
            self.state = {"steps": collections.defaultdict(int), "calls": tf.Variable(0)}

        def __call__(self, output):
            self.state["steps"][self.run.step] += 1
            self.state["calls"].assign_add(1)

    action = Counting()
    quick(tmp_path / "a", actions=[action], eval_data=None).fit(10)
    second = quick(tmp_path / "b", actions=[action], eval_data=None)
    second.fit(5)
    second.fit(7)
    assert (action.state["steps"], int(action.state["calls"])) == ({5: 1, 7: 1}, 2)


def test_an_action_may_evaluate_fork_and_set_a_schedule(keras):
    def fork(run):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(abs, [-1, 2]) == [1, 2]

    def freeze(run):
        run.model.layers[0].trainable = False

    schedule = keras.optimizers.schedules.ExponentialDecay(0.001, 10, 1.0)
    optimizer = KERAS3.optimizers.SGD(0.1) if keras is KERAS3 else keras.optimizers.legacy.SGD(0.1)
    trainer = quick(keras=keras, optimizer=optimizer, actions=[toy.Once(5, fork), toy.Once(15, freeze)])
    trainer.add_action(toy.Once(5, lambda run: trainer.evaluate(1)))
    trainer.add_action(toy.Once(5, lambda run: setattr(optimizer, "learning_rate", schedule)))
    with pytest.warns(UserWarning, match="frozen or unfrozen, which has no effect"):
        result = trainer.fit(15)
    assert (result.outcome, result.metrics) == ("completed", trainer.evaluate())
    assert [row["learning_rate"] for row in result.history] == pytest.approx([0.1, 0.001, 0.001])


def test_a_signal_that_was_ignored_still_preempts():
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        trainer = quick(actions=[toy.Once(5, lambda run: children.send(signal.SIGINT))], eval_data=None)
        assert trainer.fit(10).outcome == "preempted"
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_a_saved_cache_does_not_hide_changed_data(tmp_path):
    def fit(label, steps, **options):
        data = toy.untuned(tf.data.Dataset.from_tensors(([[1.0]], [[label]]))).cache().repeat()
        model = KERAS3.Sequential([KERAS3.layers.Dense(1)])
        quick(tmp_path, model=model, loss="mse", metrics=(), train_data=data, eval_data=None, **options).fit(
            steps
        )
        return float(model(tf.ones([1, 1]))[0, 0])

    fit(1.0, 10)
    with pytest.warns(UserWarning, match="does not carry over"):
        assert fit(-5.0, 50, on_change="apply") == pytest.approx(-5, abs=1e-3)


def test_a_model_compiled_since_the_save_still_resumes(keras, tmp_path):
    first = quick(tmp_path, keras, eval_data=None)
    first.fit(5)
    first.model.compile(keras.optimizers.Adam(), "mse")
    assert quick(tmp_path, keras, model=first.model, eval_data=None).fit(10).history[0]["step"] == 5


def test_weights_and_methods_that_would_go_unused_are_named():
    class Tempered(sk.Trainer):
        def compute_loss(self, batch, training):
            return super().compute_loss(batch, training) * self.temperature

    class Ported(KERAS3.Sequential):
        def compute_loss(self, *args, **kwargs):
            raise NotImplementedError

    trainer = quick(cls=Tempered)
    trainer.temperature = tf.Variable(1.0)
    with pytest.warns(UserWarning, match="`self.temperature` has trainable weights"):
        trainer.evaluate()
    with pytest.warns(UserWarning, match="does not call the model's own `compute_loss`"):
        quick(model=Ported([KERAS3.layers.Dense(3)])).evaluate()


def test_a_loss_given_by_name_keeps_class_numbers_that_bfloat16_would_round(keras):
    loss = quick(keras=keras, loss="sparse_categorical_crossentropy").loss
    assert float(loss(np.array([301]), tf.one_hot([301], 400, dtype=tf.bfloat16))) < 1e-3


def test_a_printed_path_loads_that_checkpoint(tmp_path):
    trainer = toy.trainer(KERAS3, tmp_path, actions=[actions.ExportBest("validation_loss", "max")])
    trainer.fit(30, eval_interval=5)
    for path, which, averaged, step in [
        ("best/ckpt-5", "best", False, 5),
        ("ckpt-20", 20, False, 20),
        ("ckpt-20", 20, True, 20),
    ]:
        by_path, by_step = toy.model(KERAS3, seed=1), toy.model(KERAS3, seed=2)
        assert sk.load_weights(by_path, tmp_path / path, averaged=averaged) == step
        sk.load_weights(by_step, tmp_path, which, averaged)
        np.testing.assert_equal(by_path.get_weights(), by_step.get_weights())
    with pytest.raises(ValueError, match="leave out `which`"):
        sk.load_weights(by_path, tmp_path / "ckpt-20", "best")
    with pytest.raises(FileNotFoundError, match="no directory or checkpoint"):
        sk.load_weights(by_path, tmp_path / "ckpt-25")


def test_a_finished_run_says_that_it_trained_nothing(tmp_path, capsys):
    trainer = quick(tmp_path, progress=True)
    for steps, is_idle in [(10, False), (10, True), (5, True), (15, False)]:
        trainer.fit(steps)
        said = [line for line in capsys.readouterr().out.splitlines() if "Nothing was trained" in line]
        assert [str(tmp_path) in line for line in said] == [True] * is_idle


def test_data_with_vector_labels_that_is_not_batched_is_named(recwarn):
    rows = tf.data.Dataset.from_tensor_slices((tf.zeros([8, 4]), tf.zeros([8, 3])))
    quick(train_data=rows.batch(2), eval_data=rows.batch(2, drop_remainder=True))
    assert not [warning for warning in recwarn if "batched" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"`train_data` does not look batched.*`.batch\(size\)`"):
        quick(train_data=rows)
