"""The same eventful run under each synchronous strategy. Each trainer is traced once and then reused."""

import functools
import shutil
import types

import numpy as np
import pytest
import tensorflow as tf

from stationkeep._compat.variables import plain
from stationkeep.checkpoints.objects import provenance
from stationkeep.optimization.adapters import adapt
from tests import toy
from tests.step.strategies import course

OTHERS = [name for name in course.STRATEGIES if name != "default"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    @functools.cache
    def run(keras, name):
        directory = tmp_path_factory.mktemp(name) / "run"
        trainer, pruning = course.eventful(keras, name, directory)
        trainer.fit(course.HALFWAY)
        halfway = shutil.copytree(directory, directory.with_name("halfway"))
        forget(trainer)
        result = trainer.fit(course.END)
        return types.SimpleNamespace(
            trainer=trainer, masks=pruning.state["masks"], result=result, directory=directory, halfway=halfway,
            state=toy.saved_state(directory), rollbacks=toy.events(directory, "rollback"),
            train=toy.events(directory, "train"),
        )  # fmt: skip

    return run


def forget(trainer):
    """After this, only a real restore lets the run go on."""
    adapt(trainer.optimizer).iterations.assign(0)
    for variable in [*map(plain, trainer.model.weights), *adapt(trainer.optimizer).variables()]:
        if variable.shape.rank:
            variable.assign(np.full(variable.shape, 7, "float32"))
            provenance.records_of(variable).clear()  # Or it would count as further training, and be refused.


def test_the_run_on_one_device_is_eventful(runs, keras):
    run = runs(keras, "default")
    assert [(event["step"], event["to_step"]) for event in run.rollbacks] == [(6, 4)]
    assert run.train[0]["metrics"]["skipped_steps"] == 1
    assert int(run.trainer.optimizer.iterations.numpy()) == course.END - 1
    assert np.mean(run.trainer.model.hidden.kernel.numpy() == 0) == 0.5


@pytest.mark.parametrize("name", OTHERS)
def test_weights_averages_and_outputs_match_one_device(runs, keras, name):
    run, reference = runs(keras, name), runs(keras, "default")
    course.assert_close(run.state, reference.state)
    assert run.result.metrics == pytest.approx(reference.result.metrics, abs=1e-4)
    assert [event["step"] for event in run.train] == [event["step"] for event in reference.train]
    for event, expected in zip(run.train, reference.train, strict=True):
        assert event["metrics"] == pytest.approx(expected["metrics"], abs=1e-4)


@pytest.mark.parametrize("name", course.STRATEGIES)
def test_evaluation_scores_every_row_once(runs, keras, name):
    run, (features, y) = runs(keras, name), course.arrays(course.EVAL_ROWS, seed=1)
    model = run.trainer.model
    with run.trainer.optimizer.averaged_weights():
        words, kernel, bias, last_kernel, last_bias = (
            weight for layer in (model.words, model.hidden, model.logits) for weight in layer.get_weights()
        )
    logits = (np.tanh(features["x"] @ kernel + bias) + words[features["word"]]) @ last_kernel + last_bias
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y]
    assert run.result.metrics["validation_loss"] == pytest.approx(losses.mean(), abs=1e-5)
    assert run.result.metrics["accuracy"] == pytest.approx(np.mean(logits.argmax(1) == y))


def followers(run, weight):
    """Adam's two slots, the average and the mask."""
    slots = [slot for slot, owner in adapt(run.trainer.optimizer).slot_owners() if owner is plain(weight)]
    masks = [mask for mask in run.masks.values() if mask.shape == weight.shape]
    assert (len(slots), len(masks)) == (3, 1)
    return [plain(weight), *slots, *masks]


def test_slots_averages_and_masks_are_split_like_their_variable(runs, keras):
    run = runs(keras, "spmd")
    for variable in followers(run, run.trainer.model.hidden.kernel):
        blocks = tf.experimental.dtensor.unpack(variable.read_value())
        assert [block.shape for block in blocks] == [(toy.FEATURES, 4)] * 4


def test_slots_averages_and_masks_are_placed_with_their_variable(runs, keras):
    run = runs(keras, "placement")
    for layer, devices in ((run.trainer.model.hidden, ["0", "2"]), (run.trainer.model.logits, ["1", "3"])):
        for variable in followers(run, layer.kernel):
            assert [copy.device[-1] for copy in variable.values] == devices


@pytest.mark.parametrize("target", course.STRATEGIES)
def test_a_checkpoint_of_any_strategy_resumes_under_any_other(runs, keras, target):
    run = runs(keras, target)
    for source in (name for name in course.STRATEGIES if name != target):
        shutil.rmtree(run.directory)
        shutil.copytree(runs(keras, source).halfway, run.directory)
        forget(run.trainer)
        run.trainer.fit(course.END)
        course.assert_close(toy.saved_state(run.directory), runs(keras, "default").state)
        [warning] = toy.events(run.directory, "warning")  # That of the first call, which ended halfway.
        assert "`MagnitudePruning` ends at step 10" in warning["message"]
