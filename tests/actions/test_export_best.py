import math
import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from tests import toy
from tests.toy import Crash, crash


class Script(actions.Action):
    """Gives each evaluation the next `score`, or does what stands in its place, and notes the scored weights."""

    on = "eval"

    def __init__(self):
        self.plan, self.weights, self.dies_in_rollback = [], {}, False

    def __call__(self, output):
        item = self.plan.pop(0)
        output["score"] = math.nan if callable(item) else item
        self.weights[output["score"]] = self.run.model.get_weights()
        if callable(item):
            item(self.run)

    def after_rollback(self, run):
        if self.dies_in_rollback:  # The run's ledger has the rollback, and `ExportBest` has not heard of it.
            raise Crash


def back_to(step):
    return lambda run: run.request_rollback("test", min_steps_back=run.step - step)


class Bench:
    """One traced trainer, which evaluates every 5 steps and saves every 10, for many short runs."""

    def __init__(self, directory):
        self.directory, self.script = directory, Script()
        self.export = actions.ExportBest("score", "min")
        self.trainer = toy.trainer(toy.tf_keras, directory, actions=[self.script, self.export])
        self.fit(10, 9.0, 8.0)
        self.start = shutil.copytree(directory, directory.with_name("start"))

    def reset(self):
        """Returns to step 10, where the best score is 8."""
        shutil.rmtree(self.directory)
        shutil.copytree(self.start, self.directory)
        self.script.dies_in_rollback = False
        self.configure("score", "min")

    def configure(self, *arguments, **named):
        """As if the program had been edited before a restart."""
        self.export.__init__(*arguments, **named)

    def fit(self, steps, *plan):
        self.script.plan = list(plan)
        self.trainer.fit(steps, eval_interval=5)
        assert not self.script.plan

    def crash(self, *plan):
        with pytest.raises(Crash):
            self.fit(100, *plan)

    def assert_best(self, score, step, directory=None):
        model = toy.model(toy.tf_keras, seed=5)
        assert sk.load_weights(model, directory or self.directory, which="best") == step
        assert_equal(model.get_weights(), self.script.weights[score])

    def visible(self):
        names = [path.stem for path in (self.directory / "best").glob("*.index")]
        assert names == [pathlib.Path(tf.train.latest_checkpoint(str(self.directory / "best"))).name]
        return names[0]

    def assert_kept(self, *scores, directory=None):
        """From the worst to the best, by TensorFlow's own list, and no others."""
        best, model = (directory or self.directory) / "best", toy.model(toy.tf_keras, seed=5)
        prefixes = tf.train.get_checkpoint_state(str(best)).all_model_checkpoint_paths
        assert len(list(best.glob("*.index"))) == len(scores)
        for prefix, score in zip(prefixes, scores, strict=True):
            sk.load_weights(model, prefix)
            assert_equal(model.get_weights(), self.script.weights[score])

    def stored(self):
        return sorted(int(path.stem[5:]) for path in (self.directory / "best").rglob("*.index"))


def assert_equal(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("export") / "run")


@pytest.fixture
def bench(traced):
    traced.reset()
    return traced


def test_the_earliest_best_score_stays_and_a_nan_is_never_best(bench):
    bench.fit(35, math.nan, 0.3, 0.5, math.nan, 0.3 + 1e-12)
    bench.assert_best(0.3, 20)
    weights = bench.script.weights[0.3]
    bench.fit(40, 0.3)
    bench.script.weights[0.3] = weights
    bench.assert_best(0.3, 20)
    assert bench.visible() == "ckpt-20"
    logged = [(event["step"], event["value"]) for event in toy.events(bench.directory, "export")]
    assert logged == [(5, 9), (10, 8), (20, 0.3)]


def test_the_score_to_beat_outlasts_a_restart(bench):
    bench.fit(20, 0.5, 0.2)
    bench.fit(25, 0.4)
    bench.assert_best(0.2, 20)


def test_a_crash_between_the_export_and_the_checkpoint_keeps_the_export(bench):
    bench.crash(0.7, 0.5, 0.2, crash)
    bench.fit(30, 0.4, 0.3)
    bench.assert_best(0.2, 25)
    assert bench.visible() == "ckpt-25"


def test_a_rollback_finds_the_best_that_a_crashed_runs_export_overshadowed(bench):
    bench.trainer.add_action(toy.Once(20, crash, on="eval"))
    bench.crash(0.7, 0.2)
    bench.script.plan = [0.4]
    bench.trainer.fit(15, eval_interval=5)
    bench.assert_best(0.2, 20)
    bench.fit(20, back_to(15), 0.6)
    bench.assert_best(0.4, 15)


def test_a_rollback_reinstates_the_superseded_export(bench):
    bench.fit(30, 0.5, 0.6, 0.1, back_to(20), 0.7, 0.8)
    bench.assert_best(0.5, 15)
    assert bench.visible() == "ckpt-15"
    bench.fit(35, 0.3)
    bench.assert_best(0.3, 35)


def test_an_export_stays_abandoned_after_a_death_in_the_rollback(bench):
    bench.script.dies_in_rollback = True
    bench.crash(0.5, 0.6, 0.1, back_to(20))
    assert bench.visible() == "ckpt-25"
    bench.assert_best(0.5, 15)
    assert sk.load_weights(toy.model(toy.tf_keras), bench.directory / "best") == 15
    bench.assert_best(0.5, 15, shutil.copytree(bench.directory, bench.directory.with_name("copy")))
    bench.fit(25, 0.4)
    bench.assert_best(0.4, 25)


def test_superseded_exports_go_with_the_checkpoints_that_could_revive_them(bench):
    bench.fit(100, *np.linspace(7, 1, 18))
    bench.fit(100)
    assert bench.stored() == [60, 70, 80, 90, 100]
    assert bench.visible() == "ckpt-100"


def test_scores_of_another_mode_metric_or_start_are_not_compared(bench):
    bench.configure("score", "max")
    bench.fit(20, 2.0, 1.0)
    bench.assert_best(2.0, 15)
    bench.configure("score", "min")
    bench.fit(30, 20.0, 30.0)
    bench.assert_best(20.0, 25)
    bench.configure("score", "min", 40)
    bench.fit(45, 1.0, 40.0, 50.0)
    bench.assert_best(40.0, 40)
    bench.configure("validation_loss", "min")
    bench.fit(50, 60.0)
    assert toy.events(bench.directory, "export")[-1]["metric"] == "validation_loss"
    bench.assert_best(60.0, 50)


@pytest.mark.parametrize(("mode", "most"), [("min", 2), ("min", 4), ("max", 3)])
def test_it_keeps_the_best_few_across_restarts(bench, mode, most):
    scores = np.random.default_rng(most).uniform(0, 7, 12).tolist()
    shutil.rmtree(bench.directory / "best")
    bench.configure("score", mode, max_to_keep=most)
    for count in (3, 6, 9, 12):
        bench.fit(10 + 5 * count, *scores[count - 3 : count])
        ranked = sorted(scores[:count], reverse=mode == "min")
        bench.assert_kept(*ranked[-most:])
        bench.assert_best(ranked[-1], 15 + 5 * scores.index(ranked[-1]))


def test_a_rollback_and_a_fork_have_the_best_few_of_their_step(bench, tmp_path):
    bench.configure("score", "min", max_to_keep=3)
    bench.fit(35, 0.5, 0.6, 0.1, 0.2, 0.3)
    bench.assert_kept(0.3, 0.2, 0.1)
    sk.fork(bench.directory, tmp_path / "fork", 20)
    bench.fit(40, back_to(20), math.nan, 8.5, 8.6, 8.7)
    bench.assert_kept(8.0, 0.6, 0.5)
    shutil.rmtree(bench.directory)
    shutil.move(tmp_path / "fork", bench.directory)
    bench.fit(20)
    bench.assert_kept(8.0, 0.6, 0.5)


def test_a_step_that_is_scored_again_keeps_its_better_export(bench):
    bench.configure("score", "min", max_to_keep=4)
    bench.crash(0.2, crash)
    bench.fit(15, 0.4)
    bench.assert_kept(8.0, 0.2)
    assert [event["value"] for event in toy.events(bench.directory, "export")] == [9, 8, 0.2]


def test_the_best_few_follow_edited_arguments(bench):
    bench.configure("score", "min", max_to_keep=3)
    bench.fit(25, 0.5, 0.6, 0.1)
    bench.configure("score", "min", 20, max_to_keep=3)
    bench.fit(30, 0.9)
    bench.assert_kept(0.9, 0.6, 0.1)
    bench.configure("score", "min", 20, max_to_keep=2)
    bench.fit(30)
    bench.assert_kept(0.6, 0.1)
    bench.configure("score", "max", max_to_keep=3)
    bench.fit(40, 0.05, 0.02)
    bench.assert_kept(0.02, 0.05)


def test_an_unknown_metric_shows_before_begin_step(bench):
    bench.configure("acuracy", "max", 1000)
    with pytest.raises(ValueError, match=r"'acuracy'.*'validation_loss', 'accuracy', 'score'"):
        bench.fit(20, 1.0, 2.0)
    bench.assert_best(8.0, 10)


def test_a_damaged_export_is_passed_over_and_then_holds_off_no_successor(bench):
    bench.fit(20, 0.6, 0.1)
    (bench.directory / "best/ckpt-20.data-00000-of-00001").write_bytes(b"cut")
    with pytest.warns(UserWarning, match="damaged checkpoint .*ckpt-20"):
        bench.assert_best(8.0, 10)
    with pytest.warns(UserWarning, match="damaged export .*ckpt-20"):
        bench.fit(25, 0.5)
    bench.assert_best(0.5, 25)


def test_an_export_outlasts_the_loss_of_its_score(bench):
    (bench.directory / "best/_stationkeep/ledger.json").unlink()
    bench.fit(15, math.nan)
    bench.assert_best(8.0, 10)
    bench.fit(20, 9.5)
    bench.assert_best(9.5, 20)


def test_a_failed_write_is_a_warning_and_the_next_score_is_compared_with_what_exists(bench):
    blocker = bench.directory / "best/_stationkeep/ledger.json.tmp"
    blocker.mkdir()
    with pytest.warns(UserWarning, match="`ExportBest` failed at step 15.*Could not write"):
        bench.fit(15, 0.1)
    bench.assert_best(8.0, 10)
    blocker.rmdir()
    bench.fit(20, 0.5)
    bench.assert_best(0.5, 20)


def test_it_exports_the_averages_that_were_scored_to_each_directory(keras, tmp_path):
    worst = actions.ExportBest("validation_loss", "max", directory="kept/worst")
    trainer = toy.trainer(keras, tmp_path, actions=[actions.ExportBest("validation_loss", "min", 10), worst])
    trainer.fit(20, eval_interval=5)
    losses = {event["step"]: event["metrics"]["validation_loss"] for event in toy.events(tmp_path, "eval")}
    model, (x, y) = toy.model(keras, seed=5), toy.arrays(20, seed=1)
    for source, which, expected in (
        (tmp_path, "best", min([10, 15, 20], key=losses.get)),
        (tmp_path / "kept/worst", "latest", max(losses, key=losses.get)),
    ):
        assert sk.load_weights(model, source, which) == expected
        loss = np.mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
        assert loss == pytest.approx(losses[expected], rel=1e-5)
    event = toy.events(tmp_path, "export")[0]
    assert (event["action"], event["average"], event["value"]) == ("ExportBest", "average", losses[5])

    trainer.add_action(actions.ExportBest("accuracy", "max", directory=tmp_path / "best"))
    before = CheckpointDirectory(tmp_path / "best").entries
    with pytest.raises(ValueError, match=r"best is taken.*another `directory`"):
        trainer.fit(25)
    assert CheckpointDirectory(tmp_path / "best").entries[-1] == before[-1]


def test_it_needs_a_model_dir():
    trainer = toy.trainer(toy.tf_keras, actions=[actions.ExportBest("accuracy", "max")])
    with pytest.raises(ValueError, match="no `model_dir`"):
        trainer.fit(5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "maximum"}, "`mode` .* 'maximum'"),
        ({"metric": ""}, "`metric` .* ''"),
        ({"begin_step": -1}, "`begin_step` .* -1"),
        ({"max_to_keep": 0}, "`max_to_keep` .* 0"),
        ({"directory": None}, "`directory` .* None"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        actions.ExportBest(**{"metric": "accuracy", "mode": "max", **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"which": "newest"}, "`which` .* 'newest'"),
        ({"which": 7}, r"no checkpoint of step 7. It has steps \[10\]"),
        ({"averaged": "slow"}, r"no average named 'slow'. It has \['average'\]"),
    ],
)
def test_load_weights_names_what_there_is(bench, arguments, message):
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        sk.load_weights(toy.model(toy.tf_keras), bench.directory, **arguments)


def test_load_weights_leaves_a_model_alone_unless_it_can_load_it_all(bench):
    model = toy.model(toy.tf_keras, units=9)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"hidden/kernel.*\(6, 9\)"):
        sk.load_weights(model, bench.directory, "best")
    shutil.rmtree(bench.directory / "best")
    with pytest.raises(FileNotFoundError, match=r"no best weights\. Add `actions\.ExportBest`"):
        sk.load_weights(model, bench.directory, "best")
    assert_equal(model.get_weights(), before)
