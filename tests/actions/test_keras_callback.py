import csv
import pathlib

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from stationkeep.actions import KerasCallback
from tests import toy
from tests.trainers.controller.jobs import Job, summaries


def recorder(keras):
    calls = []

    def hook(name):
        return lambda self, *arguments: calls.append((name, *arguments[:-1], dict(arguments[-1])))

    hooks = [
        f"on_{what}_{end}" for what in ("train", "epoch", "train_batch", "test") for end in ("begin", "end")
    ]
    return type("Recorder", (keras.callbacks.Callback,), {name: hook(name) for name in hooks})(), calls


def scripted(keras, *scores):
    """Adds `val_score` to each epoch's logs, for the callbacks after it."""
    return keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(val_score=scores[epoch])
    )


def rows(path):
    return list(csv.DictReader(pathlib.Path(path).read_text().splitlines()))


def five(keras, *extra):
    """The best epoch is the second, and the fifth stops the run. They write to the working directory."""
    callbacks, watch = keras.callbacks, {"monitor": "val_score", "mode": "min"}
    listed = [
        scripted(keras, 5.0, 3.0, 2.95, 4.0, 4.0, 4.0),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=0.1, **watch),
        callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.9),
        callbacks.EarlyStopping(patience=3, min_delta=0.1, restore_best_weights=True, **watch),
        callbacks.CSVLogger("log.csv"),
        callbacks.ModelCheckpoint("{epoch}.weights.h5", save_best_only=True, save_weights_only=True, **watch),
        callbacks.TensorBoard("board", histogram_freq=1, update_freq="batch"),
    ]
    return toy.trainer(keras, "run", checkpoint_interval=5, actions=[*extra, *map(KerasCallback, listed)])


@pytest.fixture(scope="module", params=toy.KERAS.values(), ids=toy.KERAS)
def whole(request, tmp_path_factory):
    """The Keras, and the directory, trainer and result of an unbroken run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("whole"))
        trainer = five(request.param)
        return request.param, directory, trainer, trainer.fit(100, eval_interval=10)


def test_early_stopping_stops_and_puts_back_the_averages_that_scored_best(whole):
    keras, directory, trainer, result = whole
    assert (result.outcome, result.step) == ("stopped", 50)
    (best := toy.model(keras, seed=9)).load_weights(directory / "2.weights.h5")
    np.testing.assert_equal(trainer.model.get_weights(), best.get_weights())
    x, y = toy.arrays(20, seed=1)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, best(x))
    assert float(loss) == pytest.approx(float(rows(directory / "log.csv")[1]["val_loss"]), rel=1e-5)
    assert getattr(trainer.model, "optimizer", None) is None


def test_learning_rates_reach_the_compiled_loop_through_the_average(whole):
    rates = {
        event["step"]: event["metrics"]["learning_rate"] for event in toy.events(whole[1] / "run", "train")
    }
    expected = 0.01 * 0.9 ** np.arange(1, 6) * [1, 1, 1, 1, 0.5]
    np.testing.assert_allclose([rates[step] for step in range(10, 51, 10)], expected, rtol=1e-5)


def test_files_have_kerass_names_and_an_epochs_means(whole):
    directory = whole[1]
    assert sorted(path.name for path in directory.glob("*.h5")) == [f"{n}.weights.h5" for n in (1, 2, 3)]
    table = rows(directory / "log.csv")
    assert {"epoch", "loss", "accuracy", "val_loss", "val_accuracy", "learning_rate"} <= table[0].keys()
    losses = [event["metrics"]["training_loss"] for event in toy.events(directory / "run", "train")]
    np.testing.assert_allclose([float(row["loss"]) for row in table], np.reshape(losses, (5, 2)).mean(1))
    board = summaries(directory / "board")
    curve = [value for where, tag, _, value in board if (where, tag) == ("validation", "epoch_loss")]
    np.testing.assert_allclose(curve, [float(row["val_loss"]) for row in table], rtol=1e-6)
    assert len({step for _, tag, step, _ in board if tag == "batch_loss"}) == 10


def test_a_resumed_and_rolled_back_run_equals_an_unbroken_one(whole, tmp_path, monkeypatch):
    keras, directory, unbroken, _ = whole
    monkeypatch.chdir(tmp_path)
    back = toy.Once(25, lambda run: run.request_rollback("again", min_steps_back=20))

    def crash(run):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        five(keras, back, toy.Once(40, crash)).fit(100, eval_interval=10)  # It resumes inside an epoch.
    resumed = five(keras)
    assert resumed.fit(100, eval_interval=10).step == 50
    toy.assert_same_state(tmp_path / "run", directory / "run")
    np.testing.assert_equal(resumed.model.get_weights(), unbroken.model.get_weights())
    assert [row["epoch"] for row in rows("log.csv")] == list("0101234")
    assert rows("log.csv")[2:] == rows(directory / "log.csv")


def test_hooks_fire_in_kerass_order_with_a_batch_for_each_loop(keras, tmp_path):
    callback, calls = recorder(keras)
    job = Job(tmp_path, eval_actions=lambda job: [KerasCallback(callback)])
    output = job.controller.train_and_evaluate(8)
    assert [call[:-1] for call in calls] == [
        ("on_train_begin",), ("on_epoch_begin", 0),
        ("on_train_batch_begin", 0), ("on_train_batch_end", 4),
        ("on_train_batch_begin", 5), ("on_train_batch_end", 7),
        ("on_test_begin",), ("on_test_end",), ("on_epoch_end", 0), ("on_train_end",),
    ]  # fmt: skip
    mean = (5 * calls[3][-1]["loss"] + 3 * float(job.runner.loss)) / 8
    assert calls[-2][-1] == pytest.approx(
        {"loss": mean, "val_loss": output["validation_loss"], "val_batches": 3}
    )
    calls.clear()
    job.controller.evaluate()
    assert [call[0] for call in calls] == ["on_test_begin", "on_test_end"]


def test_without_evaluations_each_loop_is_an_epoch_unless_a_trigger_lengthens_it(keras):
    (each, each_calls), (long, long_calls) = recorder(keras), recorder(keras)
    trainer = toy.trainer(keras, stateful=False, eval_data=None, actions=[KerasCallback(each)])
    trainer.add_action(KerasCallback(long), when=actions.Every(steps=10))
    trainer.fit(20)
    for calls, epochs in ((each_calls, 4), (long_calls, 2)):
        ends = [call for call in calls if call[0] == "on_epoch_end"]
        assert [(epoch, set(logs)) for _, epoch, logs in ends] == [
            (epoch, {"loss", "accuracy", "learning_rate"}) for epoch in range(epochs)
        ]


def test_a_callbacks_variables_resume_and_its_settings_stay_editable(keras, tmp_path):
    class Anneal(keras.callbacks.Callback):
        def __init__(self, by):
            super().__init__()
            self.by, self.beta = by, tf.Variable(0.0)

        def on_train_begin(self, logs=None):
            self.beta.assign(0)
            self.seen = []

        def on_epoch_begin(self, epoch, logs=None):
            self.beta.assign_add(self.by)
            self.seen.append(epoch)

    Job(tmp_path, actions=lambda job: [KerasCallback(Anneal(1.0))]).trained(10)
    callback = Anneal(10.0)
    Job(tmp_path, actions=lambda job: [KerasCallback(callback)]).trained(15)
    assert (float(callback.beta), callback.seen) == (12.0, [0, 1, 2])


def test_accuracy_is_maximized_without_a_mode_and_whole_models_are_saved(keras, tmp_path):
    scores = iter([0.5, 0.7, 0.6])
    path = str(tmp_path / "{epoch}.keras")
    save = KerasCallback(keras.callbacks.ModelCheckpoint(path, "val_accuracy", save_best_only=True))
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    added = [lambda output: output.update(accuracy=next(scores)), save]
    optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.SGD())
    job = Job(tmp_path / "run", model=model, optimizer=optimizer, eval_actions=lambda job: added)
    job.controller.train_and_evaluate(3, eval_interval=1)
    assert sorted(path.name for path in tmp_path.glob("*.keras")) == ["1.keras", "2.keras"]
    assert keras.models.load_model(tmp_path / "2.keras").output_shape == (None, 2)


def test_bad_callbacks_are_refused_early(tmp_path):
    with pytest.raises(TypeError, match="instance of a Keras `Callback`"):
        KerasCallback(toy.keras3.callbacks.EarlyStopping)
    action = KerasCallback(toy.tf_keras.callbacks.EarlyStopping())
    with pytest.raises(ValueError, match="model is from keras and the callback from tf_keras"):
        Job(tmp_path, model=toy.model(toy.keras3), checkpoint_manager=None, actions=lambda job: [action])
