"""Programs edit `train_actions` and `eval_actions` after construction, and during a run."""

import gc

import stationkeep as sk
from tests.trainers.controller.jobs import Job, once


class Counter(sk.Action):
    def __init__(self):
        self.calls = []

    def build(self, run):
        self.calls.append("build")
        self.state["loops"] = 0

    def begin(self, run):
        self.calls.append("begin")

    def __call__(self, output):
        self.state["loops"] += 1

    def end(self, outcome):
        self.calls.append("end")


def test_an_appended_action_resumes_with_its_state(tmp_path):
    for steps in (10, 30):
        job = Job(tmp_path)
        job.controller.train_actions.append(counter := Counter())
        job.trained(steps)
    assert (counter.state, counter.calls) == ({"loops": 6}, ["build", "begin", "end"])


def test_also_if_a_save_comes_before_it_is_appended(tmp_path):
    Job(tmp_path, actions=lambda job: [Counter()]).trained(10)
    Job(tmp_path).trained(15)
    assert Job(tmp_path, actions=lambda job: [Counter()]).controller.train_actions[-1].state == {"loops": 2}


def test_a_replacement_is_built_and_takes_over_the_state_as_after_a_restart(tmp_path):
    job = Job(tmp_path)
    for loop in range(1, 9):  # Python gives a new object the id of one that it has freed.
        job.controller.train_actions = []
        job.controller.evaluate()
        gc.collect()
        job.controller.train_actions = [Counter()]
        job.trained(5 * loop)
        assert job.controller.train_actions[0].calls == ["build", "begin", "end"]
        assert job.controller.train_actions[0].state == {"loops": loop}


def test_one_that_is_put_in_front_takes_nothing_from_the_others(tmp_path):
    job = Job(tmp_path, actions=lambda job: [Counter()]).trained(10)
    old = job.controller.train_actions[-1]
    job.controller.train_actions.insert(0, new := Counter())
    job.trained(15)
    assert (new.state, old.state) == ({"loops": 1}, {"loops": 3})


def test_an_action_may_add_and_remove_others(tmp_path):
    added = Counter()
    add = once(10, lambda job: job.controller.train_actions.append(added))
    remove = once(20, lambda job: job.controller.train_actions.remove(added))
    Job(tmp_path, actions=lambda job: add(job) + remove(job)).trained(40)
    assert (added.state, added.calls) == ({"loops": 2}, ["build", "begin", "end"])
