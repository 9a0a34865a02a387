"""A real chief, two workers and a parameter server. All tests share them."""

import functools

import numpy as np
import pytest

from tests import toy
from tests.clusters import parameter_server as script
from tests.clusters.launcher import DEADLINE, Cluster, TaskError

both_versions = pytest.mark.parametrize("version", toy.KERAS)


def answer(task):
    if isinstance(result := task.result(), TaskError):
        raise result
    return result


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs"), chief=1, worker=2, ps=1) as cluster:
        chief, *servers = cluster.tasks
        for server in servers:
            server.send(script.serve)
        chief.send(script.connect)
        cluster.early_data = answer(chief)
        yield cluster


@pytest.fixture(scope="module")
def on_chief(cluster):
    return lambda *call: (cluster.tasks[0].send(*call), answer(cluster.tasks[0]))[1]


@pytest.fixture(scope="module")
def runs(on_chief, tmp_path_factory):
    @functools.cache
    def run(version):
        """One device takes the first 20 steps, and the cluster the next 40."""
        directory = tmp_path_factory.mktemp(version)
        local = toy.trainer(
            toy.KERAS[version], directory, train_data=script.train_data, actions=[script.pruning()]
        )
        first = local.fit(20)
        report = on_chief(script.fit, version, directory, 60)
        report.directory, report.local, report.first = directory, local, first
        return report

    return run


@both_versions
def test_it_resumes_trains_skips_and_rolls_back(runs, version):
    run = runs(version)
    assert (run.result.outcome, run.result.step) == ("completed", 60)
    assert run.devices == {"/job:ps/replica:0/task:0/device:CPU:0"}
    assert [event["step"] for event in toy.events(run.directory, "restore")][:1] == [20]
    assert [(event["step"], event["to_step"]) for event in toy.events(run.directory, "rollback")] == [
        (40, 30)
    ]
    assert toy.events(run.directory, "warning") == []
    # This count needs the data position to have survived both the resume and the rollback.
    assert run.iterations == 60 - len(range(3, 60, 7))
    assert all(np.isfinite(weight).all() for weight in run.weights)
    assert run.result.metrics["validation_loss"] < run.first.metrics["validation_loss"]


@both_versions
def test_averages_are_pruned_like_the_weights(runs, version):
    kernel, average = runs(version).weights[0], runs(version).averaged[0]
    assert np.mean(kernel == 0) == 0.5
    np.testing.assert_array_equal(average == 0, kernel == 0)
    assert not np.allclose(average, kernel, atol=1e-3)


@both_versions
def test_one_device_gives_its_checkpoint_the_same_score(runs, version):
    run = runs(version)
    assert run.local.fit(60).step == 60
    assert run.local.evaluate() == pytest.approx(run.result.metrics, abs=1e-5)
    for restored, trained in zip(run.local.model.get_weights(), run.weights, strict=True):
        np.testing.assert_array_equal(restored, trained)


@both_versions
def test_own_steps_that_do_not_overlap_match_one_device(on_chief, version):
    for remote, local in zip(*on_chief(script.one_at_a_time, version), strict=True):
        np.testing.assert_allclose(remote, local, atol=1e-6)


def test_what_cannot_work_is_refused(cluster, on_chief):
    assert "Build the strategy first" in cluster.early_data
    for cause, message in on_chief(script.refusals).items():
        assert cause in message and "under ParameterServerStrategy" in message


def test_a_killed_worker_loses_no_step_and_rejoins(cluster):
    chief, worker = cluster.tasks[:2]
    chief.send(script.outlive_a_worker, worker.process.pid, worker.stderr)
    worker.process.wait(DEADLINE)
    worker.kill()
    worker.start()
    worker.send(script.serve)
    result, iterations, metrics = answer(chief)
    assert (result.outcome, iterations) == ("stopped", result.step)
    assert metrics["accuracy"] > 0.6


@pytest.mark.parametrize("victim", [-1, 0], ids=["the server", "the chief"])
def test_a_death_ends_the_run_and_a_restart_resumes_it(cluster, victim, tmp_path):
    chief, *servers = cluster.tasks
    chief.send(script.through_fit, tmp_path, 4, kill=cluster.tasks[victim].process.pid)
    assert isinstance(chief.result(), TaskError)
    cluster.restart()
    for server in servers:
        server.send(script.serve)
    chief.send(script.through_fit, tmp_path, 4)
    losses = answer(chief)["loss"]
    assert len(losses) == 4 and np.isfinite(losses).all() and losses[-1] < losses[0]
    assert (
        toy.events(tmp_path, "restore")[0]["step"] in (10, 20)
        and toy.events(tmp_path, "end")[-1]["step"] == 40
    )
