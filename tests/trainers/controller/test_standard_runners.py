"""Orbit's runners and utilities, where its own tests leave off."""

import pytest
import tensorflow as tf

import stationkeep as orbit
from stationkeep import utils
from tests import toy
from tests.trainers.controller.jobs import summaries


def test_orbits_modules_resolve_as_attributes():
    assert orbit.controller.Controller is orbit.Controller
    assert orbit.standard_runner.StandardTrainer is orbit.StandardTrainer
    assert orbit.runner.AbstractTrainer is orbit.AbstractTrainer and orbit.runner.Output
    assert orbit.actions.new_best_metric.NewBestMetric is orbit.actions.NewBestMetric


class Summer(orbit.StandardTrainer):
    def __init__(self, dataset, *options):
        super().__init__(dataset, orbit.StandardTrainerOptions(*options))
        self.total = tf.Variable(0, dtype=tf.int64)

    def train_step(self, iterator):
        number = next(iterator["numbers"])
        tf.summary.scalar("number", number, step=number)
        self.total.assign_add(number)


@pytest.mark.parametrize(
    ("options", "recorded"),
    [((False, False), range(6)), ((True, False), range(6)), ((), range(6)), ((True, True, True), [0, 4])],
)
def test_each_kind_of_loop_takes_the_same_steps(options, recorded, tmp_path):
    trainer = Summer({"numbers": tf.data.Dataset.range(9)}, *options)
    with (writer := tf.summary.create_file_writer(str(tmp_path))).as_default():
        trainer.train(tf.constant(4))
        trainer.train(2)
    writer.flush()
    assert trainer.total == 15
    assert [(tag, step) for _, tag, step, _ in summaries(tmp_path)] == [("number", n) for n in recorded]


def test_a_checkpoint_of_the_runner_holds_its_place_in_the_data(tmp_path):
    first, second = (Summer({"numbers": tf.data.Dataset.range(9)}) for _ in range(2))
    first.train(3)
    tf.train.Checkpoint(runner=second).read(tf.train.Checkpoint(runner=first).write(str(tmp_path / "c")))
    second.train(2)
    assert second.total == 10


class Collector(orbit.StandardEvaluator):
    def eval_begin(self):
        return tf.zeros([0], tf.int64)

    def eval_step(self, iterator):
        return next(iterator)

    def eval_reduce(self, state, step_outputs):
        return tf.concat([state, [step_outputs]], 0)

    def eval_end(self, state):
        return state.numpy().tolist()


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(("recreate", "second"), [(True, [0, 1]), (False, [3, 4])])
def test_an_evaluation_folds_a_growing_state(compiled, recreate, second):
    evaluator = Collector(tf.data.Dataset.range(9), orbit.StandardEvaluatorOptions(True, compiled, recreate))
    assert [evaluator.evaluate(tf.constant(steps)) for steps in (3, 2)] == [[0, 1, 2], second]


def test_a_dataset_function_gets_its_arguments_and_the_context():
    def numbers(count, input_context):
        return tf.data.Dataset.range(count).map(lambda n: n * input_context.num_replicas_in_sync)

    strategy = toy.mirrored(["CPU:0", "CPU:1"])
    first = next(iter(utils.make_distributed_dataset(strategy, numbers, 4)))
    assert [int(n) for n in strategy.experimental_local_results(first)] == [0, 2]


def test_nested_outputs_go_to_subdirectories(tmp_path):
    manager = utils.SummaryManager(tmp_path, tf.summary.scalar, tf.Variable(3, dtype=tf.int64))
    manager.write_summaries({"a": 1.0, "/test": {"deep": {"b": 2.0}}})
    manager.flush()
    assert summaries(tmp_path) == [(".", "a", 3, 1.0), ("test/deep", "b", 3, 2.0)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Summer(None, False, True), "needs `use_tf_function=True`"),
        (lambda: Summer(lambda: None).train(1), "make_distributed_dataset"),
        (lambda: Collector(None, orbit.StandardEvaluatorOptions(True, True)).evaluate(-1), "number of steps"),
        (lambda: utils.create_tf_while_loop_fn(next)(None, 3), "must be a tensor"),
        (lambda: utils.EpochHelper(5, tf.Variable(0)).epoch_end(), "No epoch is open"),
        (lambda: utils.make_distributed_dataset(None, [1]), "`dataset_or_fn` must be"),
    ],
)
def test_errors_name_the_cure(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
