"""Orbit programs in miniature. A batch depends on the step alone, so a resumed run can equal an unbroken one."""

import os
import pathlib

import numpy as np
import tensorflow as tf

import stationkeep as sk

# AutoGraph would spend most of a test's time converting tf_keras.
as_written = tf.autograph.experimental.do_not_convert


def batch(step):
    x = tf.sin(tf.reshape(tf.range(12.0), [4, 3]) * tf.cast(step + 1, tf.float32))
    return x, x[:, :2] * 2


class Linear(tf.Module):
    def __init__(self, start=0.5, rows=3):
        self.kernel = tf.Variable(tf.fill([rows, 2], start), name="kernel")

    def __call__(self, x):
        return x @ self.kernel


class Momentum(tf.Module):
    def __init__(self):
        self.velocity = tf.Variable(tf.zeros([3, 2]), trainable=False, name="velocity")

    def apply_gradients(self, pairs):
        for gradient, weight in pairs:
            weight.assign_sub(0.05 * self.velocity.assign(0.9 * self.velocity + gradient))


def runner(orbit, model, optimizer, global_step, compiled):
    class Runner(orbit.StandardTrainer, orbit.StandardEvaluator):
        def __init__(self):
            self.model, self.optimizer, self.loss = model, optimizer, tf.Variable(0.0, trainable=False)
            ticks = tf.data.Dataset.range(1000)
            orbit.StandardTrainer.__init__(self, ticks, orbit.StandardTrainerOptions(compiled, compiled))
            orbit.StandardEvaluator.__init__(self, ticks.take(3), orbit.StandardEvaluatorOptions(compiled))

        @as_written
        def train_step(self, iterator):
            next(iterator)
            x, y = batch(global_step)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            weights = model.trainable_variables
            optimizer.apply_gradients(list(zip(tape.gradient(loss, weights), weights, strict=True)))
            tf.summary.scalar("inside", loss)
            self.loss.assign(loss)
            global_step.assign_add(1)

        def train_loop_end(self):
            return {"training_loss": self.loss.read_value()}

        @as_written
        def eval_step(self, iterator):
            x, y = batch(next(iterator))
            return tf.reduce_mean((model(x) - y) ** 2)

        def eval_reduce(self, state, step_outputs):
            return [*(state or ()), step_outputs]

        def eval_end(self, losses):
            return {"validation_loss": tf.reduce_mean(losses), "batches": len(losses)}

    return Runner()


class Job:
    """Loops of 5 steps and a checkpoint every 10. `boundaries` and `evaluations` list the steps that had one.

    Args:
        orbit: The library of the runner. `controller` is that of the controller.
        actions: Makes the train actions from the job, since some need its manager.
        manager: Replaces arguments of the manager, as `arguments` do the controller's.
    """

    def __init__(
        self, directory, *, model=None, optimizer=None, orbit=sk, controller=sk, compiled=False,
        actions=lambda job: [], eval_actions=lambda job: [], manager=(), saves_step=True, **arguments,
    ):  # fmt: skip
        self.model, self.optimizer = model or Linear(), optimizer or Momentum()
        self.global_step = orbit.utils.create_global_step()
        self.runner = runner(orbit, self.model, self.optimizer, self.global_step, compiled)
        parts = {"global_step": self.global_step} if saves_step else {}
        self.checkpoint = tf.train.Checkpoint(model=self.model, optimizer=self.optimizer, **parts)
        settings = {"max_to_keep": 5, "step_counter": self.global_step, "checkpoint_interval": 10}
        self.manager = tf.train.CheckpointManager(self.checkpoint, directory, **settings | dict(manager))
        self.boundaries, self.evaluations = [], []
        defaults = {
            "trainer": self.runner,
            "evaluator": self.runner,
            "steps_per_loop": 5,
            "checkpoint_manager": self.manager,
            "train_actions": [lambda _: self.boundaries.append(self.step), *actions(self)],
            "eval_actions": [lambda _: self.evaluations.append(self.step), *eval_actions(self)],
        }
        self.controller = controller.Controller(global_step=self.global_step, **defaults | arguments)

    @property
    def step(self):
        return int(self.global_step.numpy())

    def trained(self, steps):
        self.controller.train(steps)
        return self

    def poison(self):
        weight = self.model.trainable_variables[0]
        weight.assign(weight * np.nan)


def once(step, do):
    """For `Job(actions=)`: calls `do(job)` the first time that it is at `step`."""
    pending = [do]
    return lambda job: [lambda _: pending.pop()(job) if pending and job.step == step else None]


def names(directory):
    found = (
        name.removesuffix(".index") for name in tf.io.gfile.listdir(directory) if name.endswith(".index")
    )
    return sorted(found, key=lambda name: int(name.rpartition("-")[2]))


def saved(directory):
    """The newest checkpoint's values, as TensorFlow alone reads them."""
    reader = tf.train.load_checkpoint(os.fspath(directory))
    keys = [
        key for key in reader.get_variable_to_shape_map() if not key.startswith(("_CHECK", "save_counter"))
    ]
    return {key: reader.get_tensor(key) for key in keys}


def assert_equal_runs(first, second):
    np.testing.assert_equal(saved(first), saved(second))


def contents(directory):
    found = (path for path in pathlib.Path(directory).rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(directory)): path.read_bytes() for path in found}


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


def summaries(directory):
    """Each scalar below `directory`, as (subdirectory, tag, step, value)."""
    return sorted(
        (str(path.parent.relative_to(directory)), value.tag, event.step, float(tf.make_ndarray(value.tensor)))
        for path in pathlib.Path(directory).rglob("events.out.*")
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.metadata.plugin_data.plugin_name == "scalars"
    )
