"""What the tasks of a parameter-server cluster run. All but `serve` is for the chief."""

import functools
import os
import signal
import time
import types

import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from tests import toy

MARK = "took a step"


def serve():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc").join()


@functools.cache
def strategy():
    return sk.distribute.get_distribution_strategy("parameter_server")


def connect():
    """Returns the refusal of a dataset that was made too early."""
    early = toy.train_data()
    return _refusal(lambda: toy.trainer(toy.KERAS["keras3"], strategy=strategy(), train_data=early))


def pruning():
    return actions.MagnitudePruning(0.5, begin_step=0, end_step=10, frequency=10)


def train_data(_=None):
    """Every seventh batch is NaN."""
    return toy.train_data(spoil=lambda index: index % 7 == 3)


def fit(version, directory, steps):
    """A model with BatchNorm and dropout, whose weights turn to NaN once, at step 35."""
    added = [actions.Recovery(), pruning(), toy.Once(35, toy.poison)]
    trainer = toy.trainer(
        toy.KERAS[version], directory, strategy=strategy(), train_data=train_data, actions=added
    )
    result = trainer.fit(steps)
    with trainer.optimizer.averaged_weights():
        averaged = trainer.model.get_weights()
    return types.SimpleNamespace(
        result=result,
        iterations=int(trainer.optimizer.iterations.numpy()),
        weights=trainer.model.get_weights(),
        averaged=averaged,
        devices={weight.handle.device for weight in trainer.model.weights},
    )


class OwnStep(sk.Trainer):
    calls = 1

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(batch, training=True)
        variables = self.model.trainable_variables
        pairs = list(zip(tape.gradient(loss, variables), variables, strict=True))
        for _ in range(self.calls):
            self.apply_gradients(self.optimizer, pairs, loss)


class TwoUpdates(OwnStep):
    calls = 2


def one_at_a_time(version):
    """Loops of one step, so nothing overlaps."""
    keras, weights = toy.KERAS[version], []
    for chosen in (strategy(), tf.distribute.get_strategy()):
        with chosen.scope():
            model = toy.model(keras, stateful=False)
            optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.SGD(0.01))
        trainer = toy.trainer(
            keras, cls=OwnStep, strategy=chosen, model=model, optimizer=optimizer, train_data=train_data,
            eval_data=None, steps_per_loop=1, actions=[actions.MagnitudePruning(0.5, begin_step=0, end_step=0)],
        )  # fmt: skip
        trainer.fit(5)
        with optimizer.averaged_weights():
            weights.append(model.get_weights())
        weights[-1] += model.get_weights()
    return weights


def refusals():
    keras = toy.KERAS["keras3"]
    with strategy().scope():
        scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    cases = {
        "run_eagerly": {"run_eagerly": True},
        "jit_compile": {"jit_compile": True},
        "accumulation_steps": {"accumulation_steps": 2},
        "apply_gradients": {"cls": TwoUpdates},
        "loss scale": {"optimizer": scaled},
    }
    make = functools.partial(toy.trainer, keras, strategy=strategy(), stateful=False)
    return {name: _refusal(lambda case=case: make(**case).fit(1)) for name, case in cases.items()}


def _refusal(attempt):
    try:
        attempt()
    except ValueError as error:
        return str(error)


class UntilTheWorkerIsBack(actions.Action):
    """Each step leaves a mark in its worker's log."""

    def __init__(self, log):
        self._log, self._marks = log, None

    def after_update(self, step):
        tf.print(MARK)

    def __call__(self, output):
        marks = self._log.read_text().count(MARK)
        if self.run.step == 40:
            self._marks = marks
        elif self.run.step > 40 and marks > self._marks:
            self.run.request_stop("the worker is back")
        elif self.run.step > 40:
            time.sleep(1)  # Leaves the processor to the worker that is starting.


def through_fit(directory, epochs, kill=None):
    """`kill` is the process to end, at step 25."""
    with strategy().scope():
        model = toy.model(keras := toy.KERAS["tf_keras"], stateful=False)
        model.compile(keras.optimizers.legacy.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    added = [toy.Once(25, lambda _: os.kill(kill, signal.SIGKILL))] if kill else []
    return sk.fit(
        model, train_data, epochs=epochs, steps_per_epoch=10, verbose=0, model_dir=directory, actions=added
    ).history


def outlive_a_worker(pid, log):
    """The worker is killed in the middle of the second loop, with steps under way."""

    def batches():
        for index, batch in enumerate(toy.train_data()):
            if index == 30:
                os.kill(pid, signal.SIGKILL)
            yield batch

    data = tf.data.Dataset.from_generator(batches, output_signature=toy.train_data().element_spec)
    trainer = toy.trainer(
        toy.KERAS["keras3"], strategy=strategy(), train_data=data, actions=[UntilTheWorkerIsBack(log)],
        stateful=False, steps_per_loop=20, checkpoint_interval=None,
    )  # fmt: skip
    result = trainer.fit(4000)
    return result, int(trainer.optimizer.iterations.numpy()), trainer.evaluate()
