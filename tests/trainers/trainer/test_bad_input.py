"""Mistakes get an error that names the cause, before anything is written."""

import pytest

import stationkeep as sk
from stationkeep import actions
from tests import toy

KERAS3, TF_KERAS = toy.KERAS["keras3"], toy.KERAS["tf_keras"]


def noop(output):
    pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            lambda: {"optimizer": TF_KERAS.optimizers.Adam()},
            "model is from Keras 3 and the optimizer is from tf_keras",
        ),
        (lambda: {"optimizer": "adam"}, "optimizer object.*'adam'"),
        (
            lambda: {"optimizer": {"a": KERAS3.optimizers.SGD(), "b": KERAS3.optimizers.SGD()}},
            "override `train_step`",
        ),
        (lambda: {"model": "mlp"}, "`model` must be.*'mlp'"),
        (lambda: {"loss": KERAS3.losses.MeanSquaredError}, "`loss` must be"),
        (lambda: {"metrics": ["accuracy"]}, "metric objects.*'accuracy'"),
        (
            lambda: {"metrics": [KERAS3.metrics.Accuracy(), KERAS3.metrics.Accuracy()]},
            "two entries called 'accuracy'",
        ),
        (lambda: {"train_data": toy.arrays()}, "`train_data` must be a batched.*from_tensor_slices"),
        (lambda: {"train_data": toy.train_data().unbatch()}, "`train_data` is not batched"),
        (lambda: {"train_data": toy.train_data().take(0)}, "`train_data` is empty"),
        (lambda: {"eval_data": toy.eval_data().take(0)}, "`eval_data` is empty"),
        (lambda: {"steps_per_loop": 0}, "`steps_per_loop`.*0"),
        (lambda: {"checkpoint_interval": 2.5}, "`checkpoint_interval`.*2.5"),
        (lambda: {"accumulation_steps": 0}, "`accumulation_steps`.*0"),
        (lambda: {"actions": [actions.Recovery]}, r"Call it, as in `Recovery\(...\)`"),
        (lambda: {"actions": [KERAS3.callbacks.Callback()]}, "actions.KerasCallback"),
        (lambda: {"actions": [toy.Once(1, noop, on="eval")], "eval_data": None}, "`Once`.*no `eval_data`"),
        (
            lambda: {
                "model": toy.model(KERAS3),
                "strategy": toy.mirrored(["/cpu:0", "/cpu:1"]),
            },
            "scope",
        ),
    ],
)
def test_the_constructor_refuses(arguments, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        toy.trainer(KERAS3, tmp_path / "run", **arguments())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "fit", "message"),
    [
        (dict, {"steps": -3}, "`steps`.*-3"),
        (dict, {"steps": 5, "eval_steps": 0}, "`eval_steps`.*0"),
        (lambda: {"eval_data": toy.train_data()}, {"steps": 5}, "repeats endlessly"),
        (
            lambda: {"eval_data": toy.train_data().filter(lambda x, y: True)},
            {"steps": 5},
            "repeats endlessly",
        ),
        (lambda: {"eval_data": None}, {"steps": 5, "eval_interval": 2}, "no `eval_data`"),
        (lambda: {"train_data": None}, {"steps": 5}, "no `train_data`"),
        (lambda: {"loss": None}, {"steps": 5}, "no `loss`"),
        (
            lambda: {"loss": {"other": "mse"}},
            {"steps": 5},
            r"losses for \['other'\], but the model's outputs",
        ),
        (lambda: {"metrics": [KERAS3.metrics.Mean(name="lonely")]}, {"steps": 5}, "'lonely' takes values"),
    ],
)
def test_fit_refuses_before_the_first_step(arguments, fit, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        toy.trainer(KERAS3, tmp_path / "run", **arguments()).fit(**fit)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["train_data", "eval_data"])
def test_data_that_turns_out_empty_is_an_error(name):
    empty = toy.eval_data().filter(lambda x, y: False)
    with pytest.raises(ValueError, match=f"`{name}` is empty"):
        toy.trainer(KERAS3, stateful=False, **{name: empty}).fit(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda add: add(noop, on="test"), "`on` must be one of 'train', 'eval'.*'test'"),
        (lambda add: add(noop, when=100), "`when` must be.*100"),
        (lambda add: [add(noop, name="twin"), add(print, name="twin")], "Two actions have the name 'twin'"),
        (lambda add: actions.Every(), "either `steps` or `seconds`"),
        (lambda add: actions.Every(steps=0), "`steps`.*0"),
        (lambda add: actions.At(), "at least one step"),
        (lambda add: actions.Recovery(max_trials=-1), "`max_trials`.*-1"),
        (lambda add: actions.Recovery(learning_rate_factor=0), "`learning_rate_factor`.*0"),
    ],
)
def test_bad_registrations(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(toy.trainer(KERAS3).add_action)


def test_state_that_cannot_be_saved_is_named_before_the_first_step():
    class Hoarder(actions.Action):
        state = {"seen": range(2)}

    trainer = toy.trainer(KERAS3, actions=[Hoarder()])
    with pytest.raises(TypeError, match=r"Hoarder.state\['seen'\] cannot be saved"):
        trainer.fit(5)
    assert int(trainer.global_step) == 0


def test_unfreezing_a_layer_between_fits_is_not_ignored(keras):
    model = toy.model(keras, stateful=False)
    model.layers[0].trainable = False
    trainer = toy.trainer(keras, model=model, eval_data=None)
    trainer.fit(1)
    model.layers[0].trainable = True
    with pytest.raises(ValueError, match="frozen or unfrozen"):
        trainer.fit(2)


def test_an_action_outside_a_run_says_what_it_needs():
    with pytest.raises(RuntimeError, match="`Recovery` needs the `run` handle.*stationkeep.Controller"):
        sk.actions.Recovery()({"training_loss": 1.0})
