"""A real network's guarded step through each way in, and the graph that is traced for it."""

import contextlib
from unittest import mock

import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from stationkeep.step.drivers import in_process as drivers
from tests import runners, toy

IMAGE, BATCH = (8, 8, 3), 8
PRUNING = {"begin_step": 0, "end_step": 0}


def network(keras, policy="float32", drops=True):
    """A residual block with BatchNorm and Dropout."""
    toy.KERAS["tf_keras"].backend.experimental.enable_tf_random_generator()
    layers, seeded = keras.layers, lambda seed: keras.initializers.GlorotUniform(seed)
    own = {"dtype": policy}
    images = keras.Input(IMAGE)
    stem = layers.Conv2D(4, 3, kernel_initializer=seeded(1), **own)(images)
    block = layers.Conv2D(4, 3, padding="same", kernel_initializer=seeded(2), **own)(stem)
    block = layers.ReLU(**own)(layers.BatchNormalization(**own)(block))
    pooled = layers.GlobalAveragePooling2D(**own)(layers.Add(**own)([stem, block]))
    logits = layers.Dense(toy.CLASSES, kernel_initializer=seeded(3))(
        layers.Dropout(0.1, seed=4, **own)(pooled) if drops else pooled
    )
    return keras.Model(images, logits)


def data(bad=-1):
    def batch(index):
        images = tf.random.stateless_normal([BATCH, *IMAGE], [index, 0]) * tf.where(
            index == bad, float("nan"), 1.0
        )
        return images, tf.range(BATCH) % toy.CLASSES

    return toy.untuned(tf.data.Dataset.range(100).map(batch))


def protections():
    return [actions.MagnitudePruning(0.5, **PRUNING), actions.SkipSpikes(), actions.ZClip()]


def averaged(keras, policy="float32", **options):
    adam = keras.optimizers.Adam(0.01)
    if policy == "mixed_float16":
        adam = keras.mixed_precision.LossScaleOptimizer(adam)
    return sk.optimization.ExponentialMovingAverage(adam, trainable_weights_only=False, **options)


def loss(keras):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def through_trainer(keras, model, optimizer, data, added, steps, **options):
    trainer = sk.Trainer(
        model, optimizer=optimizer, loss=loss(keras), train_data=data, actions=added, progress=False,
        metrics=[keras.metrics.SparseCategoricalAccuracy()], **options,
    )  # fmt: skip
    trainer.fit(steps)


def accumulating(*arguments, **options):
    through_trainer(*arguments, accumulation_steps=2, **options)


def through_fit(keras, model, optimizer, data, added, steps, jit_compile=False):
    model.compile(optimizer, loss(keras), metrics=["accuracy"], jit_compile=jit_compile)
    sk.fit(model, data, steps_per_epoch=steps, verbose=0, actions=added, default_actions=False)


def through_runner(keras, model, optimizer, data, added, steps, jit_compile=False):
    strategy = tf.distribute.get_strategy()
    runner = runners.Classifier(keras, model, optimizer, runners.spread(strategy, data))
    if jit_compile:
        runner.descend = tf.function(runner.descend, jit_compile=True)
    runners.controller(runner, actions=added).train(steps)


WAYS = {
    "trainer": through_trainer,
    "accumulation": accumulating,
    "fit": through_fit,
    "runner": through_runner,
}


@contextlib.contextmanager
def noting_loops():
    """Yields the concrete functions of the training loops that are traced inside."""
    traced, call = [], drivers.direct_call
    with mock.patch.object(
        drivers, "direct_call", lambda function: traced.append(function) or call(function)
    ):
        yield traced


def loop_graph(train):
    """Of the one training loop that `train()` traces."""
    with noting_loops() as loops:
        train()
    [loop] = loops
    return loop.graph


def bodies_of(op):
    """The graphs of an operation's branches, its loop or the function that it calls."""
    names = [
        function.name
        for attribute in op.node_def.attr.values()
        for function in (attribute.func, *attribute.list.func)
        if function.name
    ]
    return [op.graph._get_function(name).graph for name in names]


def operations(graph, enters=lambda op: True):
    for op in graph.get_operations():
        yield op
        for body in bodies_of(op) if enters(op) else ():
            yield from operations(body, enters)


def written_in(ops):
    """The shapes of the variables that some operations change."""
    writers = (op for op in ops if op.type.startswith(("Assign", "ResourceApply", "ResourceScatter")))
    return {tuple(op.inputs[-1].shape) for op in writers if op.inputs[-1].shape.is_fully_defined()}
