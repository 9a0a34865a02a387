"""Starts a script for each line of its input, in a process forked from this one, which has done the slow imports."""

import gc
import json
import os
import runpy
import signal
import sys
import time

import keras
import mlflow.store.tracking.sqlalchemy_store
import mlflow.tensorflow  # noqa: F401
import tensorflow as tf
import tf_keras  # noqa: F401
import wandb.integration.keras  # noqa: F401

import stationkeep.trainers.keras_fit.fit  # noqa: F401


def send_at(hook, count, number):
    """Sends a signal at that call of a callback's hook. `History` comes after every other callback."""
    for history in {keras.callbacks.History, tf.keras.callbacks.History}:
        calls = iter(range(count - 1, -1000, -1))

        def counted(self, *args, own=getattr(history, hook), calls=calls):  # noqa: B008
            own(self, *args)
            if not next(calls):
                os.kill(os.getpid(), number)
                time.sleep(0.01)

        setattr(history, hook, counted)


def next_job():
    """Returns in a new process for each job, and reports that process's exit code."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
    job = next_job()
    signal.alarm(150)
    os.chdir(job["directory"])
    for stream, name in ((sys.stdout, "out"), (sys.stderr, "err")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream.fileno())
    if job["signal"]:
        send_at(*job["signal"])
    sys.argv, sys.path[0] = job["command"], job["directory"]
    runpy.run_path(sys.argv[0], run_name="__main__")
