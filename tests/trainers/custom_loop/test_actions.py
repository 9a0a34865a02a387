"""The built-in actions in a loop of the user's own, against the same actions in a `Trainer`."""

import numpy as np
import pytest

import stationkeep as sk
from stationkeep import actions, cli
from tests import loops, toy
from tests.trainers.custom_loop.scripts import classifier, dataset, weights


def averaged(keras):
    return sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.01))


def test_pruning_spike_skipping_and_averages_give_a_trainers_checkpoint(keras, tmp_path):
    def added():
        pruning = actions.MagnitudePruning(0.5, begin_step=5, end_step=25, frequency=10)
        return [
            pruning,
            actions.ZClip(),
            actions.SkipSpikes(),
            actions.LayerStats(),
            actions.EMACheckpointing(),
        ]

    toy.trainer(keras, tmp_path / "trainer", actions=added(), steps_per_loop=10).fit(30, eval_interval=10)
    with classifier(keras, optimizer=averaged(keras), model_dir=tmp_path / "loop", actions=added()) as loop:
        for x, y in loop.steps(30, toy.train_data()):
            loop.train_step(x, y)
            if loop.step % 10 == 0:
                loop.report(val_loss=lambda: loops.validation_loss(loop.model))
    for inside, options in (("", {}), ("", {"averaged": True}), ("ema_checkpoints", {})):
        models = [toy.model(keras), toy.model(keras)]
        for model, name in zip(models, ("trainer", "loop"), strict=True):
            assert sk.load_weights(model, tmp_path / name / inside, **options) == 30
        for own, other in zip(*map(weights, models), strict=True):
            np.testing.assert_allclose(own, other, atol=1e-5)
    assert np.mean(loop.model.layers[0].kernel.numpy() == 0) == 0.5


@pytest.mark.filterwarnings("ignore:`ExportBest` exports the live")
@pytest.mark.parametrize(
    "scored", ["live", "in a context", "reported in a context", "by a function", "among all"]
)
def test_the_best_export_has_the_weights_that_were_scored(keras, scored, tmp_path):
    best, data = (
        actions.ExportBest("val_loss", "min", among="all" if scored == "among all" else None),
        dataset(),
    )
    with classifier(keras, optimizer=averaged(keras), model_dir=tmp_path, actions=[best]) as loop:

        def validate():
            return loops.validation_loss(loop.model)

        for _ in loop.epochs(3):
            for x, y in loop.batches(data):
                loop.train_step(x, y)
            if "context" not in scored:
                loop.report(val_loss=validate() if scored == "live" else validate)
                continue
            with loop.optimizer.averaged_weights():
                score = validate()
                if scored == "reported in a context":
                    loop.report(val_loss=score)
            if scored == "in a context":
                loop.report(val_loss=score)
    sk.load_weights(model := toy.model(keras), tmp_path, which="best")
    export = toy.events(tmp_path, "export")[-1]
    assert loops.validation_loss(model) == export["value"]
    assert scored == "among all" or (export["average"] is None) == (scored == "live")


def test_early_stopping_a_keras_callback_and_what_is_shown(keras, tmp_path, capsys):
    halving = actions.KerasCallback(
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
    )
    added, data = (
        [actions.EarlyStopping("val_loss", "min", patience=2), halving, actions.LayerStats()],
        dataset(),
    )
    with classifier(keras, model_dir=tmp_path, actions=added, verbose=1) as loop:
        for epoch in loop.epochs(9):
            for x, y in loop.batches(data):
                loop.train_step(x, y)
            loop.report({"accuracy": np.float32(0.5)}, val_loss=abs(epoch - 1))
    assert (loop.result.outcome, loop.result.step) == ("stopped", 24)
    assert [row["learning_rate"] for row in loop.result.history] == pytest.approx(0.01 / 2 ** np.arange(1, 5))
    assert all("gradient_norm" in event["layers"]["hidden"] for event in toy.events(tmp_path, "layer_stats"))
    assert "6/54" in capsys.readouterr().out and list((tmp_path / "validation").glob("events.out.*"))
    assert cli.main(["inspect", str(tmp_path)]) in (None, 0) and "val_loss" in capsys.readouterr().out
