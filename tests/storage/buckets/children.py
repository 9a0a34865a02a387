"""Runs in a bucket that a test kills or signals."""

import os
import signal

import numpy as np
import tensorflow as tf
import tf_keras

from stationkeep import actions
from stationkeep.storage import buckets, deadline, lease
from tests import toy
from tests.faults import children


def shorten():
    lease.RENEW_SECONDS, lease.EXPIRE_SECONDS = 0.3, 2.0
    buckets.RETRY_SECONDS, buckets.SILENT_SECONDS = 1.5, 1.5


def protected(model_dir, seed=0, **arguments):
    """A run with every kind of export."""
    trainer = children.protected(tf_keras, model_dir, seed, max_to_keep=2, **arguments)
    trainer.add_action(actions.ExportBest("validation_loss", "min"))
    trainer.add_action(actions.EMACheckpointing())
    trainer.add_action(actions.PostHocSnapshots(20))
    return trainer


def ballasted(model_dir):
    """Its checkpoints have 20 MB, which are uploaded in three parts."""
    model = toy.model(tf_keras)
    model.ballast = tf.Variable(np.random.default_rng(0).random(2_500_000), trainable=False)
    return toy.trainer(tf_keras, model_dir, model=model, eval_data=None, max_to_keep=2)


def train_ballasted(model_dir):
    shorten()
    ballasted(model_dir).fit(30)


def terminated(model_dir, stderr, is_due=None, may_go_on=None):
    """Gets SIGTERM in step 23. Requests have their usual timeouts, and only the deadline is shorter."""
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_CREAT), 2)
    deadline.SECONDS, lease.RENEW_SECONDS = 4.0, 0.3

    def terminate():
        if is_due:
            is_due.set()
            may_go_on.wait()
        children.send(signal.SIGTERM)

    trainer = protected(model_dir)
    trainer.add_action(children.InStep(22, terminate))
    trainer.fit(40, eval_interval=10)
