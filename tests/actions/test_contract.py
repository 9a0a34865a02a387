"""Every built-in action, through a stop and resume and through a rollback, ends as in an unbroken run.

They all run in one trainer, since tracing is what takes the time. An action joins by being exported.
"""

import dataclasses
import inspect
import pathlib

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from tests import toy

NOT_ACTIONS = {"Action", "At", "Every", "Run", "ExportFileManager", "JSONPersistedValue"}
# These work on a `Controller`'s own objects and keep no state in the run. tests/trainers/controller/ covers them.
FOR_RUNNERS = {
    "NewBestMetric",
    "ExportSavedModel",
    "PruningAction",
    "RecoveryAction",
    "RecoveryCondition",
    "SaveCheckpointIfPreempted",
}
NAMES = [
    n for n in actions.__all__ if inspect.isclass(getattr(actions, n)) and n not in NOT_ACTIONS | FOR_RUNNERS
]
# What these do shows in the history and the exports alone.
# `Diagnose` remembers the incidents of an abandoned stretch, on purpose.
STATELESS = {
    "Diagnose",
    "LayerStats",
    "TimeLimit",
    "Watchdog",
    "EMACheckpointing",
    "EvaluateAverages",
    "ExportBest",
}


def construct(name, keras):
    """Each parameter that has one of these names gets that value."""
    cls = getattr(actions, name)
    values = {
        "metric": "validation_loss",
        "mode": "min",
        "seconds": 10**6,
        "patience": 100,
        "sparsity": 0.5,
        "begin_step": 5,
        "end_step": 45,
        "frequency": 10,
        "every_steps": 10,
        "window": 8,
        "warmup_steps": 4,
        "threshold": 1.5,
        "spike_threshold": 1e6,
        "callback": keras.callbacks.ReduceLROnPlateau(min_delta=1.0, patience=2, factor=0.5),
        "condition": lambda output: output["accuracy"] > 0,
        "action": actions.EarlyStopping("accuracy", "max", 100),
    }
    return cls(**{key: values[key] for key in inspect.signature(cls).parameters if key in values})


def trainer(keras, strategy, directory, *more, seed=0):
    built = toy.trainer(keras, directory, seed=seed, strategy=strategy, actions=more)
    for name in NAMES:
        built.add_action(construct(name, keras), name=name)
    return built


def exports(directory):
    """The tensors of every checkpoint that an action shows in a directory of its own."""
    found = {}
    for index in directory.glob("*/*.index"):
        reader = tf.train.load_checkpoint(str(index.with_suffix("")))
        keys = reader.get_variable_to_shape_map().keys() - {"_CHECKPOINTABLE_OBJECT_GRAPH"}
        found |= {f"{index.relative_to(directory)}/{key}": reader.get_tensor(key) for key in keys}
    return found


def wander_off(run):
    for weight in run.model.trainable_weights:
        weight.assign(weight * 1.5)


@dataclasses.dataclass
class Ending:
    directory: pathlib.Path
    result: sk.Result


@pytest.fixture(
    scope="module", params=[(version, devices) for version in toy.KERAS for devices in (1, 2)], ids=str
)
def endings(request, tmp_path_factory):
    """The broken run strays from step 25, is rolled back from 40 to 20, stops at 30, and resumes elsewhere."""
    keras, root = toy.KERAS[request.param[0]], tmp_path_factory.mktemp("contract")
    strategy = toy.mirrored(["/cpu:0", "/cpu:1"]) if request.param[1] > 1 else None
    unbroken = trainer(keras, strategy, root / "unbroken").fit(50, eval_interval=10)

    back = toy.Once(40, lambda run: run.request_rollback("strayed", min_steps_back=20), on="eval")
    first = trainer(keras, strategy, root / "broken", toy.Once(25, wander_off), back)
    stop = lambda output: back.run.rollbacks and back.run.request_stop("to resume")  # noqa: E731
    stop.changes_training = False  # The resumed run lacks it.
    first.add_action(stop, when=actions.At(30))
    assert first.fit(45, eval_interval=10).outcome == "stopped"
    assert [event["to_step"] for event in toy.events(root / "broken", "rollback")] == [20]
    resumed = trainer(keras, strategy, root / "broken", seed=9).fit(50, eval_interval=10)
    return Ending(root / "unbroken", unbroken), Ending(root / "broken", resumed)


@pytest.mark.parametrize("name", sorted(set(NAMES) - STATELESS))
def test_its_state_is_that_of_the_unbroken_run(endings, name):
    def own(ending, step=None):
        state = toy.saved_state(ending.directory, step)
        values = {key: value for key, value in state.pop("actions").items() if key.partition("/")[0] == name}
        return {"actions": values, **{key: value for key, value in state.items() if key.startswith(name)}}

    toy.assert_same_state(*map(own, endings))
    with pytest.raises(AssertionError):  # It has changed since the step that the rollback returned to.
        toy.assert_same_state(own(endings[0]), own(endings[0], 20))


def test_so_are_the_model_the_history_and_every_export(endings):
    unbroken, broken = endings
    toy.assert_same_state(unbroken.directory, broken.directory, ignore=["Diagnose"])
    assert broken.result == unbroken.result
    ours, theirs = exports(broken.directory), exports(unbroken.directory)
    assert ours.keys() == theirs.keys()
    assert {key.partition("/")[0] for key in ours} == {"best", "ema_checkpoints", "posthoc"}
    for key in theirs:
        np.testing.assert_array_equal(ours[key], theirs[key], err_msg=key)
    last = unbroken.result.history[-1]
    assert last["learning_rate"] < 0.01 and last["sparsity"] == 0.5
    assert last["validation_loss/live"] != last["validation_loss/average"]
    assert any(row["skipped_steps"] for row in unbroken.result.history)
