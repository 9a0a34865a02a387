"""Runs in processes of their own, forked from a server that has imported TensorFlow but not started it."""

import multiprocessing
import os
import signal
import time

import tensorflow as tf

from stationkeep import actions
from tests import toy

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tensorflow", "keras", "tf_keras"])


def protected(keras, model_dir, seed=0, **arguments):
    """The toy trainer with recovery and pruning."""
    added = [actions.Recovery(), actions.MagnitudePruning(0.5, begin_step=5, end_step=25, frequency=10)]
    return toy.trainer(keras, model_dir, seed=seed, actions=added, **arguments)


def start(function, *arguments):
    process = PROCESSES.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode


class InStep(actions.Action):
    """Calls `do()` from inside the compiled loop, as `step` ends."""

    def __init__(self, step, do):
        self._step, self._do = step, do

    def __call__(self, output):
        pass

    def after_update(self, step):
        tf.numpy_function(lambda step: self._do() if step == self._step else None, [step], [])


def send(number):
    os.kill(os.getpid(), number)
    time.sleep(0.3)  # Lets the watching thread act, so that the step at which the loop ends is certain.


def finish(version, model_dir):
    protected(toy.KERAS[version], model_dir, seed=3).fit(40, eval_interval=10)


def signalled_in_a_loop(version, model_dir, number):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = protected(toy.KERAS[version], model_dir)
    trainer.add_action(InStep(22, lambda: send(number)))
    try:
        trainer.fit(40, eval_interval=10)
    except KeyboardInterrupt:
        os._exit(42)


def interrupted_twice(version, model_dir):
    trainer = protected(toy.KERAS[version], model_dir)
    trainer.add_action(InStep(22, lambda: (send(signal.SIGINT), send(signal.SIGINT), time.sleep(600))))
    trainer.fit(40, eval_interval=10)


def holding_the_lock(version, model_dir, is_holding):
    trainer = protected(toy.KERAS[version], model_dir)
    trainer.add_action(toy.Once(25, lambda run: (is_holding.set(), time.sleep(600))))
    trainer.fit(40, eval_interval=10)


def killed_while_writing(version, model_dir):
    """Dies between the data file of step 30 and its index."""
    trainer, replace = protected(toy.KERAS[version], model_dir), os.replace

    def fatal(source, target):
        if target == os.path.join(model_dir, "ckpt-30.index"):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = fatal
    trainer.fit(40, eval_interval=10)
