"""Several averages and the live weights: scored side by side, exported and loaded by name."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions, optimization
from tests import toy

# A checkpoint must not take the first by the alphabet for the default.
DECAYS = {"slow": 0.99, "fast": 0.5}
NAMES = [*DECAYS, "live"]


def averaging(keras):
    inner = keras.optimizers.Adam(0.02)
    return optimization.ExponentialMovingAverage(inner, False, average_decay=DECAYS, dynamic_decay=False)


def loss_of(keras, model_dir, **which):
    """The validation loss of saved weights, by NumPy."""
    sk.load_weights(model := toy.model(keras, seed=7), model_dir, **which)
    x, y = toy.arrays(20, seed=1)
    logits = model(x).numpy()
    return pytest.approx(np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(20), y]), rel=1e-5)


@pytest.mark.parametrize(
    ("keras", "replicas"), [(toy.tf_keras, 1), (toy.keras3, 2)], ids=["tf_keras", "keras3-mirrored"]
)
def test_each_is_scored_and_the_winner_is_kept(keras, replicas, tmp_path):
    strategy = toy.mirrored(["CPU:0", "CPU:1"]) if replicas > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        optimizer = averaging(keras)
    added = [
        actions.EvaluateAverages(),
        actions.ExportBest("validation_loss", "min", among="all"),
        actions.ExportBest("validation_loss", "min", among=["slow", "fast"], directory="averages"),
        actions.ExportBest("validation_loss/fast", "max", directory="worst"),
        actions.EMACheckpointing(average="fast"),
    ]
    toy.trainer(keras, tmp_path, optimizer=optimizer, strategy=strategy, actions=added).fit(
        20, eval_interval=10
    )
    first, last = (event["metrics"] for event in toy.events(tmp_path, "eval"))
    losses = {name: last[f"validation_loss/{name}"] for name in NAMES}
    assert losses["live"] < losses["fast"] < losses["slow"] == last["validation_loss"]
    assert {f"accuracy/{name}" for name in NAMES} < last.keys()
    for name in NAMES:
        assert losses[name] == loss_of(keras, tmp_path, averaged=name)
    assert losses["slow"] == loss_of(keras, tmp_path, averaged=True)
    assert losses["live"] == loss_of(keras, tmp_path, which="best", averaged="slow")
    assert losses["fast"] == loss_of(keras, tmp_path / "averages")
    assert losses["fast"] == loss_of(keras, tmp_path / "ema_checkpoints")
    assert first["validation_loss/fast"] == loss_of(keras, tmp_path / "worst")
    exports = [event for event in toy.events(tmp_path, "export") if event["step"] == 20]
    assert [event["average"] for event in exports] == ["live", "fast", "fast"]


def test_export_best_scores_by_itself_and_training_is_as_without_it(tmp_path):
    keras, best = toy.tf_keras, actions.ExportBest("validation_loss", "min", among=["fast", "live"])
    trainer = toy.trainer(keras, tmp_path / "a", optimizer=averaging(keras), actions=[best])
    metrics = trainer.fit(10, eval_interval=5).metrics
    assert metrics["validation_loss/live"] == loss_of(keras, tmp_path / "a", which="best")
    assert "validation_loss/slow" not in metrics
    toy.trainer(keras, tmp_path / "b", optimizer=averaging(keras), eval_data=None).fit(10)
    toy.assert_same_state(tmp_path / "a", tmp_path / "b")


def test_live_nests_among_the_averages(keras):
    model, optimizer = toy.model(keras), averaging(keras)
    optimizer.shadow_copy(model)
    bias = model.get_layer("logits").bias
    bias.assign([1.0] * 3)
    seen = []
    with optimizer.averaged_weights():
        with (
            optimizer.averaged_weights("fast"),
            optimizer.averaged_weights("live"),
            optimizer.averaged_weights(),
        ):
            seen.append(bias.numpy()[0])
            bias.assign([5.0] * 3)
        seen.append(bias.numpy()[0])
    optimizer.swap_weights("fast")
    with optimizer.averaged_weights("live"):
        seen.append(bias.numpy()[0])
    seen.append(bias.numpy()[0])
    optimizer.swap_weights()
    assert [*seen, bias.numpy()[0]] == [1, 0, 1, 0, 1]
    with pytest.raises(ValueError, match=r"one of 'slow', 'fast'\. Received: 'live'"):
        optimizer.swap_weights("live")


def test_bad_names_are_refused_before_the_first_step(tmp_path):
    keras = toy.tf_keras
    for names in ("fast", [], [1]):
        with pytest.raises(ValueError, match='`names` must be "all", or a list'):
            actions.EvaluateAverages(names)
    cases = {
        "no averages to compare": (keras.optimizers.SGD(), actions.EvaluateAverages()),
        "one of 'slow', 'fast', 'live'. Received: 'x'": (averaging(keras), actions.EvaluateAverages(["x"])),
        "the metric is 'accuracy'": (
            averaging(keras),
            actions.ExportBest("accuracy/fast", "max", among="all"),
        ),
    }
    for message, (optimizer, action) in cases.items():
        trainer = toy.trainer(keras, tmp_path, optimizer=optimizer, actions=[action])
        with pytest.raises(ValueError, match=message):
            trainer.fit(5)
        assert trainer.global_step == 0
