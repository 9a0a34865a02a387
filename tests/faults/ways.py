"""One run through any way in, described by plain values, so that a test can send it to other processes."""

import contextlib
import dataclasses
import errno
import os
import signal
import time
import warnings
from unittest import mock

import numpy as np
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from stationkeep.checkpoints.files import bundles
from stationkeep.step.drivers.xla import Compiler
from tests import loops, runners, toy
from tests.clusters import scenarios
from tests.trainers.keras_fit.scripts import dense


@dataclasses.dataclass(frozen=True)
class Script:
    """Adam inside an average, with a boundary, an evaluation and a checkpoint every `interval` steps."""

    way: str
    version: str
    workers: int = 1
    steps: int = 40
    interval: int = 10
    seed: int = 0
    model: str = "plain"
    # Batches by their index: those whose last row, which is the last worker's, is NaN; and those left out.
    bad: tuple = ()
    without: tuple = ()
    evaluates: bool = True
    # By their names in `ACTIONS`.
    actions: tuple = ("recovery", "pruning")
    # Pairs of a place, such as ("step", 12) or ("eval", 20), and a name in `FAULTS`. They strike the last worker.
    faults: tuple = ()
    # Pairs of a checkpoint's name and "disk full", "hang" or "kill".
    failing_saves: tuple = ()
    # The batch, by its index, that the input raises or blocks at.
    unreadable: int = -1
    blocked: int = -1
    seconds_per_step: float = 0.0
    # By its name in `OPTIMIZERS`.
    optimizer: str = "averaged"
    jit_compile: bool = False
    # Further arguments of the way in, as pairs.
    options: tuple = ()


@dataclasses.dataclass
class Ending:
    outcome: str
    step: int
    weights: list
    losses: list
    warnings: list
    signals: list
    error: str | None


class FromItsBeginning(actions.TimeLimit):
    """Tracing takes longer here than the whole run, so the clock starts at the first step."""

    def _look(self):
        if not self.run.activity.has_stepped:
            self._start()
        return super()._look()


class SkipAll(sk.Action):
    def __call__(self, output): ...

    def before_update(self, update):
        update.skip_if(tf.constant(True))


def _schedule(keras):
    return keras.optimizers.schedules.ExponentialDecay(0.01, 10, 1.0)


OPTIMIZERS = {
    "averaged": lambda keras: sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.01)),
    "plain": lambda keras: keras.optimizers.Adam(0.01),
    "slower": lambda keras: keras.optimizers.Adam(0.001),
    "scheduled": lambda keras: keras.optimizers.Adam(_schedule(keras)),
    "decayed": lambda keras: keras.optimizers.Adam(0.01, weight_decay=0.5),
    "legacy": lambda keras: keras.optimizers.legacy.Adam(0.01),
    "legacy, scheduled": lambda keras: keras.optimizers.legacy.Adam(_schedule(keras)),
}
ACTIONS = {
    "recovery": actions.Recovery,
    "skip all": SkipAll,
    "diagnose": lambda: actions.Diagnose(save_batches=True),
    "time limit": lambda: FromItsBeginning(0.35, margin=0),
    "watchdog": lambda: actions.Watchdog(2, exit_code=77),
    "pruning": lambda: actions.MagnitudePruning(0.5, begin_step=10, end_step=30, frequency=10),
}


def send(number):
    os.kill(os.getpid(), number)
    time.sleep(0.3)  # Lets the watching thread act, so that the step at which the loop ends is certain.


def _raise(run):
    raise KeyError("a fault")


FAULTS = {
    "poison": toy.poison,
    "raise": _raise,
    "SIGTERM": lambda run: send(signal.SIGTERM),
    "SIGINT": lambda run: send(signal.SIGINT),
    "SIGUSR1": lambda run: send(signal.SIGUSR1),
    "freeze": lambda run: send(signal.SIGSTOP),
    "hang": lambda run: time.sleep(600),
    "pause": lambda run: run.request_pause("asked for"),
    "kill": lambda run: send(signal.SIGKILL),
}


class FaultsBetweenLoops(sk.Action):
    on = ("train", "eval")
    changes_training = False  # It stands for what happens to a run.

    def __init__(self, faults, seconds_per_step):
        self.plan, self.outcome, self.losses, self._seconds = dict(faults), "failed", [], seconds_per_step

    def reach(self, *place):
        time.sleep(self._seconds * (place[0] == "step"))
        if name := self.plan.pop(place, None):
            FAULTS[name](self.run)

    def __call__(self, output):
        if self.run.phase == "train":
            self.losses.append(float(output.get("loss", output.get("training_loss", np.nan))))
        self.reach(self.run.phase, self.run.step)

    def end(self, outcome):
        self.outcome = outcome


class Faults(FaultsBetweenLoops):
    def after_update(self, step):
        tf.numpy_function(lambda step: self.reach("step", int(step)), [step], [])


@contextlib.contextmanager
def _after_each_compiled_step(faults):
    """XLA cannot call Python, so a fault strikes when it has returned."""
    on_batch = Compiler.on_batch

    def striking(compiler, use):
        def run(shards):
            with tf.control_dependencies([skipped := on_batch(compiler, use)(shards)]):
                tf.numpy_function(lambda step: faults.reach("step", int(step)), [use.global_step], [])
            return skipped

        return run

    with mock.patch.object(Compiler, "on_batch", striking):
        yield


def model_of(script):
    keras = toy.KERAS[script.version]
    if script.model in ("plain", "wider", "frozen"):
        model = toy.model(keras, seed=script.seed, units=9 if script.model == "wider" else 8)
        model.layers[0].trainable = script.model != "frozen"
        return model
    layers = [dense(keras, toy.FEATURES, ord(name), name=name) for name in script.model]
    return keras.Sequential([keras.Input((toy.FEATURES,)), *layers, dense(keras, toy.CLASSES, 1, name="out")])


def data_of(script):
    def among(index, indices):
        return tf.reduce_any(index == tf.constant(indices, tf.int64))

    def spoil(index, batch):
        is_bad = among(index, script.bad) & (tf.range(toy.BATCH) == toy.BATCH - 1)
        return batch[0] * tf.where(is_bad, np.nan, 1.0)[:, None], batch[1]

    def read(index, batch):
        if script.blocked >= 0:
            index = tf.numpy_function(
                lambda i: time.sleep(600 * int(i == script.blocked)) or i, [index], tf.int64
            )
        with tf.control_dependencies([tf.Assert(index != script.unreadable, ["an unreadable record"])]):
            return tf.nest.map_structure(tf.identity, spoil(index, batch))

    kept = toy.train_data().enumerate().filter(lambda index, _: ~among(index, script.without))
    return kept.map(read if script.unreadable != -1 or script.blocked >= 0 else spoil)


class OwnStep(sk.Trainer):
    def train_step(self, batch):
        variables = self.model.trainable_variables
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(batch, training=True)
            self.apply_gradients(
                self.optimizer, zip(tape.gradient(loss, variables), variables, strict=True), loss
            )


class HangsInEvaluation(sk.Trainer):
    def compute_loss(self, batch, training):
        if not training:
            tf.numpy_function(lambda: time.sleep(600), [], [])
        return super().compute_loss(batch, training)


def _through_trainer(script, directory, model, optimizer, added, faults):
    trainer = toy.trainer(
        toy.KERAS[script.version], directory, model=model, optimizer=optimizer, train_data=data_of(script),
        actions=added, steps_per_loop=script.interval, jit_compile=script.jit_compile,
        **({} if script.evaluates else {"eval_data": None}),
        **{"checkpoint_interval": script.interval, **dict(script.options)},
    )  # fmt: skip
    trainer.fit(script.steps, eval_interval=script.interval if script.evaluates else None)


def _through_fit(script, directory, model, optimizer, added, faults):
    loss = toy.KERAS[script.version].losses.SparseCategoricalCrossentropy(True)
    model.compile(optimizer, loss, jit_compile=script.jit_compile)
    sk.fit(
        model, data_of(script), epochs=script.steps // script.interval, steps_per_epoch=script.interval, verbose=0,
        validation_data=toy.eval_data() if script.evaluates else None,
        model_dir=directory, actions=added, default_actions=False, **dict(script.options),
    )  # fmt: skip


def _through_runner(script, directory, model, optimizer, added, faults):
    class Runner(runners.Classifier):
        def eval_end(self):
            output = {"validation_loss": self.eval_loss.result()}
            faults.reach("eval", int(self.global_step.numpy()))  # While the averages are swapped in.
            self.swap()
            return output

    data = runners.spread(tf.distribute.get_strategy(), data_of(script))
    runner = Runner(toy.KERAS[script.version], model, optimizer, data)
    if script.jit_compile:
        runner.descend = tf.function(runner.descend, jit_compile=True)
    controller = runners.controller(
        runner, directory, interval=script.interval, actions=added, **dict(script.options)
    )
    if script.evaluates:
        controller.train_and_evaluate(script.steps, eval_interval=script.interval)
    else:
        controller.train(script.steps)


def _through_own_loop(script, directory, model, optimizer, added, faults):
    """The way "loop" cuts each epoch out of the data, and the way "steps" reads it in one go."""
    strategy, data = tf.distribute.get_strategy(), data_of(script)
    train_step = loops.train_step_of(model, optimizer)

    def report():
        if script.evaluates:
            loop.report(validation_loss=lambda: loops.validation_loss(model))

    options = {
        "checkpoint_interval": script.interval if script.way == "steps" else None,
        **dict(script.options),
    }
    with sk.CustomLoop(
        model, optimizer, model_dir=directory, actions=added, default_actions=False, verbose=0, **options
    ) as loop:
        train_step = loop.guard(train_step)
        if script.way == "steps":
            for x, y in loop.steps(script.steps, runners.spread(strategy, data)):
                train_step(x, y)
                if loop.step % script.interval == 0:
                    report()
            return
        for epoch in loop.epochs(script.steps // script.interval):
            for x, y in loop.batches(
                runners.spread(strategy, data.skip(epoch * script.interval).take(script.interval))
            ):
                train_step(x, y)
            report()


WAYS = {
    "trainer": _through_trainer,
    "fit": _through_fit,
    "runner": _through_runner,
    "loop": _through_own_loop,
    "steps": _through_own_loop,
}


@contextlib.contextmanager
def _failing(saves):
    write = bundles.write

    def failing(prefix, tensors):
        write(prefix, tensors)
        if fault := saves.get(os.path.basename(prefix)):
            if fault == "hang":
                time.sleep(600)
            if fault == "kill":
                send(signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    bundles.write = failing
    try:
        yield
    finally:
        bundles.write = write


def run(script, directory):
    strategy = scenarios.strategy() if script.workers > 1 else tf.distribute.get_strategy()
    is_last = script.workers == 1 or scenarios.team().index == script.workers - 1
    kind = FaultsBetweenLoops if script.jit_compile else Faults
    faults, passed_on, error = kind(script.faults if is_last else (), script.seconds_per_step), [], None
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT):
            earlier = signal.signal(number, lambda n, _: passed_on.append(signal.Signals(n).name))
            stack.callback(signal.signal, number, earlier)
        stack.enter_context(_failing(dict(script.failing_saves)))
        if script.jit_compile:
            stack.enter_context(_after_each_compiled_step(faults))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", UserWarning)
        if script.workers > 1:
            stack.enter_context(strategy.scope())
        model = model_of(script)
        optimizer = OPTIMIZERS[script.optimizer](toy.KERAS[script.version])
        added = [*(ACTIONS[name]() for name in script.actions), faults]
        try:
            WAYS[script.way](script, directory, model, optimizer, added, faults)
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
    # A run's warnings point at the line of the script, which is among the tests.
    sources = (os.path.dirname(toy.__file__), os.path.dirname(sk.__file__))
    own = [str(each.message) for each in caught if each.filename.startswith(sources)]
    step = faults.run.step if hasattr(faults, "run") else 0
    weights = [weight.numpy() for weight in model.trainable_weights]
    return Ending(faults.outcome, step, weights, faults.losses, own, passed_on, error)
