"""A step of a hand-written loop under `CustomLoop`, against the same loop without it."""

import contextlib
import io
import tempfile

import tensorflow as tf
import tf_keras

import stationkeep as sk
from benchmarks.speed.rounds import milliseconds, pooled_race, ratio, row, timed
from benchmarks.speed.steps import FAR, descend, images, mlp, sentences, transformer


def rounds_of(model, data, steps, root):
    """Yields after every `steps` steps. Without a `root`, the loop is a plain one."""
    optimizer = tf_keras.optimizers.legacy.Adam()
    train_step = tf.function(lambda x, y: descend(model, optimizer, (x, y)))
    with contextlib.ExitStack() as stack:
        if root:
            loop = sk.CustomLoop(model, optimizer, model_dir=tempfile.mkdtemp(dir=root), signals=())
            stack.enter_context(loop)
            train_step = loop.guard(train_step)
            data = loop.steps(FAR, data)
        for step, (x, y) in enumerate(data, 1):
            train_step(x, y)
            if step % steps == 0:
                yield


def loop_row(root, rounds, title, model, data, steps):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as stack:

        def contender(root):
            loop = stack.enter_context(contextlib.closing(rounds_of(model(), data(), steps, root)))
            return timed(lambda: next(loop))

        seconds = pooled_race(lambda: {"plain": contender(None), "ours": contender(root)}, rounds)
    name = f"A step under `CustomLoop`, against the plain loop: {title}"
    row(name, milliseconds(seconds, "ours", steps), ratio(seconds, "ours", "plain"))


def other_rows(root, rounds):
    loop_row(root, rounds, "MLP", mlp, images, 100)
    loop_row(root, rounds, "transformer", transformer, sentences, 5)
