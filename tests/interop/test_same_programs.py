"""One program, run by Orbit and by this package, gives the same outputs, boundaries, checkpoints and summaries."""

import os

import numpy as np
import orbit
import pytest
import tensorflow as tf
from official.core import actions as garden_actions

import stationkeep as sk
from tests.trainers.controller import jobs
from tests.trainers.controller.jobs import Job

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def train_in_pieces(make, library):
    job = make(summary_dir="log", summary_interval=10, compiled=True, manager={"max_to_keep": 3})
    return [job.controller.train(7), job.controller.train(33, False), job.controller.train(33, False)]


@program
def train_and_evaluate_and_resume(make, library):
    settings = {"summary_dir": "train", "eval_summary_dir": "eval", "manager": {"max_to_keep": None}}
    first = make(**settings).controller.train_and_evaluate(13, 2, 8)
    resumed = make(**settings).controller
    return [
        first,
        resumed.train_and_evaluate(40, -1, 12),
        resumed.train_and_evaluate(40),
        resumed.evaluate(1),
    ]


@program
def one_directory_for_summaries_and_growing_loops(make, library):
    job = make(summary_dir="log", steps_per_loop=lambda step: step // 2 + 1)
    return [job.controller.train_and_evaluate(30), job.controller.steps_per_loop]


@program
def saves_and_restores_by_hand(make, library):
    controller = make(manager={"checkpoint_interval": 100, "checkpoint_name": "model"}).controller
    results = [controller.restore_checkpoint(), controller.train(10, False), controller.save_checkpoint()]
    return [*results, controller.train(20, False), os.path.basename(controller.restore_checkpoint())]


@program
def a_separate_evaluation_job(make, library):
    make().trained(20)
    reader = make(trainer=None, steps_per_loop=None, eval_summary_dir="eval").controller
    return [reader.evaluate_continuously(2, timeout=0), reader.evaluate_continuously(timeout=0)]


@program
def an_evaluator_with_only_a_summary_dir(make, library):
    return [make(trainer=None, summary_dir="log").controller.evaluate()]


@program
def summary_managers_of_its_own(make, library):
    step = tf.Variable(77, dtype=tf.int64)
    managers = [library.utils.SummaryManager(name, tf.summary.scalar, step) for name in "abc"]
    both = make(summary_manager=managers[0], eval_summary_manager=managers[1], eval_summary_dir="unused")
    return [
        both.controller.train_and_evaluate(5),
        make(summary_manager=managers[2]).controller.train_and_evaluate(10),
    ]


@program
def exports_the_best(make, library):
    actions = library.actions
    files = actions.ExportFileManager("export/best", max_to_keep=2)
    best = actions.NewBestMetric("validation_loss", higher_is_better=False, filename="export/best.json")
    added = lambda job: [actions.ConditionalAction(best, actions.ExportSavedModel(job.model, files, {}))]  # noqa: E731
    make(eval_actions=added).controller.train_and_evaluate(30, eval_interval=10)
    return [best.best_value, sorted(os.listdir("export"))]


@program
def recovers_from_a_nan(make, library):
    spoil = jobs.once(20, Job.poison)

    def added(job):
        source = garden_actions if library is orbit else sk.actions
        diverged = source.RecoveryCondition(job.global_step, 100.0)
        return [library.actions.ConditionalAction(diverged, source.RecoveryAction(job.manager)), *spoil(job)]

    return [make(actions=added).controller.train(40)]


def observe(run, directory, library, controller):
    made = []

    def make(**arguments):
        made.append(Job("ckpt", orbit=library, controller=controller, **arguments))
        return made[-1]

    directory.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        results = run(make, library)
    for output in results:
        if isinstance(output, dict) and "steps_per_second" in output:
            output["steps_per_second"] = "timed"
    names = jobs.names(directory / "ckpt") if (directory / "ckpt").exists() else []
    written = jobs.summaries(directory)
    return {
        "results": results,
        "boundaries": [(job.boundaries, job.evaluations, job.step) for job in made],
        "names": names,
        "listed": [os.path.basename(path) for path in made[-1].manager.checkpoints],
        "saved": names and jobs.saved(directory / "ckpt"),
        "summaries": [(*row[:3], None if row[1] == "steps_per_second" else row[3]) for row in written],
    }


@pytest.mark.filterwarnings("ignore:Training went back")
@pytest.mark.parametrize("run", PROGRAMS)
def test_our_controller_does_what_orbits_does_with_either_librarys_runners_and_actions(run, tmp_path):
    expected = observe(run, tmp_path / "theirs", orbit, orbit)
    for name, library in (("mixed", orbit), ("ours", sk)):
        np.testing.assert_equal(
            observed := observe(run, tmp_path / name, library, sk),
            expected,
            f"{name}\n{observed}\n{expected}",
        )


@pytest.mark.parametrize(("library", "names"), [(orbit, []), (sk, ["ckpt-5"])])
def test_only_our_save_checkpoint_works_without_an_interval(library, names, tmp_path):
    job = Job(tmp_path, orbit=orbit, controller=library, manager={"checkpoint_interval": None}).trained(5)
    job.controller.save_checkpoint()
    assert jobs.names(tmp_path) == names


def test_epoch_helper_counts_as_orbits_does():
    def trace(library):
        helper = library.utils.EpochHelper(10, step := tf.Variable(3))
        for steps in (4, 3, 5, 25, 1):
            yield helper.epoch_begin(), helper.current_epoch
            step.assign_add(steps)
            yield helper.batch_index, helper.epoch_end()

    assert list(trace(sk)) == list(trace(orbit))
