"""What each worker of the test cluster runs. A function's result goes back to the test."""

import functools
import gc
import os
import shutil
import signal
import sys
import time

import numpy as np
import tensorflow as tf

import stationkeep as sk
from stationkeep.distribute.team import team_of
from tests import toy
from tests.accelerators.steps import loop_graph
from tests.accelerators.waits import waits_in_a_step

STEPS = 30
TRAINERS = {}


@functools.cache
def strategy():
    gc.disable()  # Collecting earlier scenarios' iterators can block too; see `untuned`.
    return sk.distribute.get_distribution_strategy("multi_worker_mirrored")


def team():
    return team_of(strategy())


def share(values):
    return team().share(values[team().index])


def set_patience(seconds):
    team().patience = seconds


def share_position(size):
    """Returns the names that arrived, and whether worker 1's tensors are intact."""
    position = np.random.default_rng(0).bytes(size)
    own = {"1/iterator": tf.constant(position), "1/mean": tf.constant([[0.5], [2.0]], tf.float16)}
    union = team().share_tensors({"0/iterator": tf.constant(b"")} if team().is_chief else own)
    return sorted(union), [bool(tf.reduce_all(union[key] == own[key])) for key in own]


class Faults(sk.actions.Action):
    """Calls `FAULTS[name]` once, on the planned worker, when the run reaches the planned hook and step."""

    on = ("train", "eval")

    def __init__(self):
        self.plan, self.outcome = {}, None

    def _reach(self, *place):
        if name := self.plan.pop((team().index, *place), None):
            FAULTS[name](self.run)

    def __call__(self, output):
        self._reach(self.run.phase, self.run.step)

    def after_update(self, step):
        tf.numpy_function(lambda step: self._reach("step", int(step)), [step], [])

    def begin(self, run):
        self._reach("begin")

    def after_rollback(self, run):
        self._reach("after_rollback")

    def end(self, outcome):
        self.outcome = outcome
        self._reach("end")


def _raise(run):
    raise ValueError("the disk is on fire \N{FIRE}")


def _signal(number):
    os.kill(os.getpid(), number)
    time.sleep(0.3)  # These steps are so short that the loop would be over before the signal was noticed.


def _copy_directory(run):
    TRAINERS[run.model_dir][0]._session.parts.checkpointer.saver.report_writes(wait=True)
    shutil.copytree(run.model_dir, f"{run.model_dir}-copy")


FAULTS = {
    "raise": _raise,
    "kill": lambda run: _signal(signal.SIGKILL),
    "poison": toy.poison,
    "stop": lambda run: run.request_stop("enough"),
    "roll back": lambda run: run.request_rollback("asked for"),
    "sigterm": lambda run: _signal(signal.SIGTERM),
    "copy": _copy_directory,
    "dawdle": lambda run: time.sleep(1),
}


def shard(context):
    """Each worker shuffles rows of its own. Only worker 1 meets a NaN, in the batch of step 13."""
    worker = context.input_pipeline_id
    rows = toy.untuned(tf.data.Dataset.from_tensor_slices(toy.arrays())).shard(
        context.num_input_pipelines, worker
    )
    batches = rows.shuffle(48, seed=worker).repeat().batch(4).enumerate()
    return batches.map(lambda i, xy: (xy[0] * tf.where((i == 12) & (worker == 1), np.nan, 1.0), xy[1]))


def sharded_trainer(keras, directory):
    """With Dropout and BatchNorm. There is one for each directory, so that many faults cost one trace."""
    if str(directory) not in TRAINERS:
        faults = Faults()
        actions = [faults, sk.actions.Recovery(), sk.actions.ExportBest("validation_loss", "min")]
        made = toy.trainer(
            toy.KERAS[keras], directory, strategy=strategy(), train_data=shard, actions=actions
        )
        TRAINERS[str(directory)] = made, faults
    return TRAINERS[str(directory)]


def fit(keras, directory, plan=(), steps=STEPS):
    trainer, faults = sharded_trainer(keras, directory)
    faults.plan, faults.outcome, passed_on = dict(plan), None, []
    signal.signal(signal.SIGTERM, lambda *_: passed_on.append("SIGTERM"))
    return trainer.fit(steps, eval_interval=20), passed_on


def last_seen(directory):
    """The step that this worker is at, and the outcome that its actions were told."""
    trainer, faults = TRAINERS[str(directory)]
    return int(trainer.global_step.numpy()), faults.outcome


def pruning_trainer(keras, directory, strategy=None):
    """Without Dropout or BatchNorm. It skips step 13, where only the last row is bad, and is spoilt at 25."""
    spoil = lambda i, x: x * tf.where((i == 12) & (tf.range(toy.BATCH) == 7), np.nan, 1.0)[:, None]  # noqa: E731
    actions = [
        toy.Once(25, toy.poison_output),
        sk.actions.Recovery(),
        sk.actions.MagnitudePruning(0.5, begin_step=4, end_step=24, frequency=4),
        sk.actions.EMACheckpointing(),
        sk.actions.ExportBest("validation_loss", "min"),
    ]
    data = toy.train_data().enumerate().map(lambda i, xy: (spoil(i, xy[0]), xy[1]))
    return toy.trainer(
        toy.KERAS[keras], directory, strategy=strategy, stateful=False, train_data=data, actions=actions
    )


def fit_with_pruning(keras, directory, targets):
    trainer = pruning_trainer(keras, directory, strategy())
    return [trainer.fit(steps, eval_interval=10) for steps in targets][-1]


def uneven(rows, seed):
    """Worker 0 has 5 rows, which is a batch and one row. Worker 1 has the rest."""

    def data(context):
        own = slice(5, None) if context.input_pipeline_id else slice(5)
        arrays = tuple(array[own] for array in toy.arrays(rows, seed))
        return toy.untuned(tf.data.Dataset.from_tensor_slices(arrays).batch(4))

    return data


def fit_until_the_data_ends(directory):
    """Returns the result, the steps at which a timed action ran, and the files that Python opened to write."""
    ticks, timed, written = iter(range(100)), [], []
    clock = (lambda: next(ticks)) if team().is_chief else (lambda: 0)
    trainer = toy.trainer(
        toy.KERAS["keras3"], directory, strategy=strategy(), stateful=False, steps_per_loop=1, progress=True,
        optimizer=_sgd(toy.KERAS["keras3"]), train_data=uneven(23, 0), eval_data=uneven(20, 1),
    )  # fmt: skip
    trainer.add_action(
        lambda _: timed.append(int(trainer.global_step.numpy())),
        when=sk.actions.Every(seconds=2, clock=clock),
    )

    def note(event, args):
        if (
            event == "open"
            and str(args[0]).startswith(str(directory))
            and args[2] & (os.O_WRONLY | os.O_RDWR)
        ):
            written.append(str(args[0]))

    sys.addaudithook(note)
    return trainer.fit(100), timed, written


def _sgd(keras):
    with strategy().scope():
        return keras.optimizers.SGD(0.1)


def start_with_a_difference(directory, what):
    """Worker 1 has no rows, or an action of its own."""
    is_odd = team().index == 1
    toy.trainer(
        toy.KERAS["keras3"], directory, strategy=strategy(), stateful=False,
        train_data=lambda _: toy.train_data().take(0 if is_odd and what == "data" else -1),
        actions=[print] if is_odd else [],
    ).evaluate()  # fmt: skip


def regression_data():
    x, _ = toy.arrays(32)
    return x, x @ np.arange(toy.FEATURES, dtype="float32")


class Regression(sk.StandardTrainer, sk.StandardEvaluator):
    """An Orbit program: gradient descent on a linear model, with each batch the whole data."""

    def __init__(self):
        data = tf.data.Dataset.from_tensor_slices(regression_data()).batch(32).repeat()
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
        data = sk.utils.make_distributed_dataset(strategy(), toy.untuned(data).with_options(options))
        sk.StandardTrainer.__init__(self, data)
        sk.StandardEvaluator.__init__(self, data)
        self.weight = tf.Variable(tf.zeros(toy.FEATURES), aggregation=tf.VariableAggregation.SUM)
        self.global_step = sk.utils.create_global_step()

    def _errors(self, batch):
        return tf.linalg.matvec(batch[0], self.weight) - batch[1]

    def train_step(self, iterator):
        def step(batch):
            self.weight.assign_sub(
                0.1 / 32 * tf.linalg.matvec(batch[0], self._errors(batch), transpose_a=True)
            )

        strategy().run(step, (next(iterator),))
        self.global_step.assign_add(1)

    def eval_step(self, iterator):
        squares = strategy().run(lambda batch: self._errors(batch) ** 2, (next(iterator),))
        return strategy().reduce("MEAN", squares, axis=0)

    def eval_begin(self):
        return {}

    def eval_reduce(self, state, step_outputs):
        return {"error": step_outputs}

    def eval_end(self, state):
        return state


def control(directory, steps, stop_at=None):
    """Returns the step that it resumed from, the last step, the weight and the last evaluation."""
    with strategy().scope():
        runner = Regression()
    step = runner.global_step
    manager = tf.train.CheckpointManager(
        tf.train.Checkpoint(weight=runner.weight, global_step=step), directory, 2, step_counter=step,
        checkpoint_interval=4,
    )  # fmt: skip
    stop = toy.Once(stop_at or 1000, lambda run: run.is_chief or run.request_stop("enough"))
    controller = sk.Controller(
        global_step=step, trainer=runner, evaluator=runner, strategy=strategy(), steps_per_loop=2,
        checkpoint_manager=manager, train_actions=[stop], summary_dir=directory / "summaries",
        eval_summary_dir=directory / "summaries",
    )  # fmt: skip
    resumed = int(step.numpy())
    output = controller.train_and_evaluate(steps, eval_steps=1)
    return resumed, int(step.numpy()), runner.weight.numpy(), output


def count_waits(keras, directory):
    trainer = toy.trainer(toy.KERAS[keras], directory, strategy=strategy(), train_data=shard)
    return waits_in_a_step(loop_graph(lambda: trainer.fit(1)))
