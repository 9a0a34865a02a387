"""The four outer loops, and actions in them."""

import logging
import threading

import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from tests import toy
from tests.trainers.controller import jobs
from tests.trainers.controller.jobs import Job, names


def test_train_counts_loops_and_intervals_from_where_it_is(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "stationkeep"):
        job = Job(tmp_path).trained(7).trained(23).trained(23)
    assert job.boundaries == [5, 7, 12, 17, 22, 23]
    assert names(tmp_path) == ["ckpt-5", "ckpt-7", "ckpt-17", "ckpt-23"]
    assert "step 12, train: training_loss" in caplog.text
    job.controller.train(25, checkpoint_at_completion=False)
    assert (job.step, names(tmp_path)[-1]) == (25, "ckpt-23")


def test_steps_per_loop_may_depend_on_the_step(tmp_path):
    assert Job(tmp_path, steps_per_loop=lambda step: step + 1).trained(20).boundaries == [1, 3, 7, 15, 20]


def test_evaluate_returns_numpy_values_with_what_actions_added(tmp_path):
    job = Job(tmp_path, eval_actions=lambda job: [lambda output: output.update(twice=2 * output["batches"])])
    output = job.controller.evaluate()
    losses = [tf.reduce_mean((x @ job.model.kernel - y) ** 2) for x, y in map(jobs.batch, range(3))]
    assert output == {"validation_loss": pytest.approx(float(sum(losses)) / 3), "batches": 3, "twice": 6}
    assert not tf.is_tensor(output["validation_loss"])
    assert job.controller.evaluate(2).keys() - output.keys() == {"steps_per_second"}


def test_train_and_evaluate_scores_each_interval_and_the_end(tmp_path):
    job = Job(tmp_path, summary_dir=tmp_path / "log", summary_interval=10)
    assert job.controller.train_and_evaluate(20, 2, 8)["batches"] == 2
    assert (job.boundaries, job.evaluations) == ([5, 8, 13, 16, 20], [8, 16, 20])
    written = jobs.summaries(tmp_path / "log")
    steps = {tag: [step for _, name, step, _ in written if name == tag] for _, tag, _, _ in written}
    assert (steps["training_loss"], steps["batches"]) == (job.boundaries, job.evaluations)
    assert steps["inside"] == [0, 10]
    assert job.controller.train_and_evaluate(20) is None


def test_a_step_set_back_between_calls_is_saved_and_evaluated_again(tmp_path):
    job = Job(tmp_path)
    job.controller.train_and_evaluate(20)
    job.global_step.assign(7)
    job.controller.train_and_evaluate(20)
    assert job.evaluations == [20, 20]
    assert "ckpt-12" in names(tmp_path)


def test_evaluate_continuously_follows_a_live_run_past_a_damaged_checkpoint(tmp_path):
    scored, written = threading.Semaphore(0), threading.Semaphore(0)

    def wait_for_the_writer():
        scored.release()
        if 15 in reader.evaluations:
            return True
        assert written.acquire(timeout=60)
        return False

    def wait_for_the_reader(job):
        job.manager.save(job.step, check_interval=False)
        if job.step == 10:
            jobs.truncate(tmp_path / "ckpt-10.data-00000-of-00001")
        written.release()
        assert scored.acquire(timeout=60)

    reader = Job(tmp_path, trainer=None)
    writer = Job(tmp_path, actions=lambda job: [lambda _: wait_for_the_reader(job)])
    thread = threading.Thread(target=writer.trained, args=[15])
    thread.start()
    assert written.acquire(timeout=60)
    with pytest.warns(UserWarning, match="Passing over .*ckpt-10"):
        output = reader.controller.evaluate_continuously(timeout=0, timeout_fn=wait_for_the_writer)
    thread.join()
    assert reader.evaluations == [5, 15]
    assert output == writer.controller.evaluate()


def test_evaluate_continuously_needs_no_state_file_and_scores_the_newest_that_verifies(halfway):
    reader = Job(halfway, trainer=None)
    (halfway / "checkpoint").write_bytes(b"")
    jobs.truncate(halfway / "ckpt-25.index")
    before = jobs.contents(halfway)
    with pytest.warns(UserWarning, match="ckpt-25"):
        reader.controller.evaluate_continuously(timeout=0)
    assert reader.evaluations == [15]
    assert jobs.contents(halfway) == before


def test_an_action_can_end_evaluate_continuously(halfway):
    stop = toy.Once(25, lambda run: run.request_stop("seen enough"))
    reader = Job(halfway, trainer=None, eval_actions=lambda job: [stop])
    assert reader.controller.evaluate_continuously()["batches"] == 3


class Tally(actions.Action):
    def __init__(self, when=None):
        self.when, self.state, self.outcomes = when, {"steps": []}, []

    def __call__(self, output):
        self.state["steps"].append(self.run.step)

    def end(self, outcome):
        self.outcomes.append(outcome)


def test_an_actions_state_resumes_and_its_trigger_shortens_the_loop(tmp_path):
    Job(tmp_path, actions=lambda job: [Tally(actions.Every(steps=7))]).trained(15)
    tally = Tally(actions.Every(steps=7))
    job = Job(tmp_path, actions=lambda job: [tally]).trained(25)
    assert (job.boundaries, tally.state["steps"], tally.outcomes) == (
        [20, 21, 25],
        [7, 14, 21],
        ["completed"],
    )


def test_a_requested_stop_saves_and_holds_until_the_target_is_raised(tmp_path):
    tally, stop = Tally(), toy.Once(10, lambda run: run.request_stop("enough"))
    assert Job(tmp_path, actions=lambda job: [tally, stop]).trained(30).step == 10
    assert (tally.outcomes, names(tmp_path)[-1]) == (["stopped"], "ckpt-10")
    assert Job(tmp_path).trained(30).step == 10
    assert Job(tmp_path).trained(31).step == 31


def test_a_checkpoint_can_be_requested_without_an_interval(tmp_path):
    ask = toy.Once(7, lambda run: run.request_checkpoint())
    Job(tmp_path, actions=lambda job: [ask], manager={"checkpoint_interval": None}).trained(20)
    assert names(tmp_path) == ["ckpt-7"]


def test_a_requested_rollback_rewinds_state_and_abandons_later_checkpoints(tmp_path, unbroken):
    tally, seen = Tally(), []
    back = toy.Once(30, lambda run: run.request_rollback("again", min_steps_back=10, skip_batches=1))
    look = lambda _: seen.append(names(tmp_path))  # noqa: E731
    with pytest.warns(UserWarning, match="`skip_batches` has no effect"):
        job = Job(tmp_path, actions=lambda job: [tally, back, look]).trained(40)
    assert job.boundaries == [5, 10, 15, 20, 25, 30, 20, 25, 30, 35, 40]
    assert tally.state["steps"] == list(range(5, 41, 5))
    assert seen[6] == ["ckpt-5", "ckpt-15"]
    jobs.assert_equal_runs(tmp_path, unbroken)


def test_a_rollback_needs_a_manager(tmp_path):
    back = toy.Once(5, lambda run: run.request_rollback("again"))
    with pytest.raises(RuntimeError, match="needs a `checkpoint_manager`"):
        Job(tmp_path, actions=lambda job: [back], checkpoint_manager=None).trained(10)


def test_an_action_that_works_inside_the_step_is_refused(tmp_path):
    pruning = actions.MagnitudePruning(0.5, begin_step=5, end_step=25)
    with pytest.raises(ValueError, match=r"`MagnitudePruning` works inside .*stationkeep\.Trainer"):
        Job(tmp_path, actions=lambda job: [pruning])


def test_a_trainer_that_does_not_advance_the_step_is_an_error_and_not_a_hang():
    class Stuck(sk.AbstractTrainer):
        def train(self, num_steps):
            pass

    with pytest.raises(RuntimeError, match="must advance"):
        sk.Controller(trainer=Stuck(), global_step=tf.Variable(0), steps_per_loop=1).train(2)


@pytest.mark.parametrize(
    ("arguments", "method", "message"),
    [
        ({"trainer": None, "evaluator": None}, None, "Both are None"),
        ({"steps_per_loop": None}, None, "`steps_per_loop` must be an integer"),
        ({"summary_interval": 7}, None, r"\(7\) must be a multiple"),
        ({"trainer": None}, "train", "`trainer` is required"),
        ({"evaluator": None}, "train_and_evaluate", "`evaluator` is required"),
        ({"checkpoint_manager": None}, "evaluate_continuously", "`checkpoint_manager` is required"),
    ],
)
def test_errors_name_the_argument(tmp_path, arguments, method, message):
    with pytest.raises(ValueError, match=message):
        getattr(Job(tmp_path, **arguments).controller, method)(5)
