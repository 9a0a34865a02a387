"""The cost of a step: ours, Model Garden's and a bare loop's."""

import tempfile

import keras
import numpy as np
import orbit
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras
from official.core import actions as garden_actions
from official.modeling import optimization as garden

import stationkeep as sk
from benchmarks.speed.rounds import against_both, fitting, milliseconds, pooled_race, race, ratio, row, timed

FAR = 10**6


def mlp(library=tf_keras):
    dense = library.layers.Dense
    return library.Sequential([library.Input((784,)), dense(512, "relu"), dense(512, "relu"), dense(10)])


def transformer():
    layers = tf_keras.layers
    tokens = tf_keras.Input((32,), dtype="int32")
    hidden = layers.Embedding(1000, 256)(tokens)
    for _ in range(4):
        hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(4, 64)(hidden, hidden))
        hidden = layers.LayerNormalization()(hidden + layers.Dense(256)(layers.Dense(1024, "relu")(hidden)))
    return tf_keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(hidden)))


def cached(x, batch=64):
    # Random labels on enough rows are never learnt, so gradients do not shrink into slow denormals.
    labels = np.random.default_rng(0).integers(10, size=len(x))
    return tf.data.Dataset.from_tensor_slices((x, labels)).batch(batch, drop_remainder=True).cache().repeat()


def images():
    return cached(np.random.default_rng(0).random((12_800, 784), dtype="float32"))


def cross_entropy(y, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(y, tf.int64), logits)


def descend(model, optimizer, batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(cross_entropy(batch[1], model(batch[0], training=True)))
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    return loss


def bare(model, data, steps, per_loop, make_optimizer=tf_keras.optimizers.legacy.Adam):
    optimizer, iterator, count = make_optimizer(), iter(data), tf.constant(per_loop)

    @tf.function
    def loop(count):
        for _ in tf.range(count):
            descend(model, optimizer, next(iterator))

    return timed(lambda: [loop(count) for _ in range(steps // per_loop)])


class GardenRunner(orbit.StandardTrainer):
    def __init__(self, model, data):
        super().__init__(data)
        self.model, self.step = model, orbit.utils.create_global_step()
        self.optimizer = garden.ExponentialMovingAverage(tf_keras.optimizers.legacy.Adam())
        self.optimizer.shadow_copy(model)
        self.loss = tf_keras.metrics.Mean()

    def train_step(self, iterator):
        self.loss.update_state(descend(self.model, self.optimizer, next(iterator)))
        self.step.assign_add(1)

    def train_loop_end(self):
        output = {"training_loss": self.loss.result()}
        self.loss.reset_state()
        return output


def gardens(model, data, steps, per_loop, root, prune_until=None, cls=orbit.Controller):
    if pruned := prune_until is not None:
        schedule = tfmot.sparsity.keras.PolynomialDecay(0, 0.8, 0, prune_until, frequency=100)
        model = tfmot.sparsity.keras.prune_low_magnitude(model, schedule)
    runner, directory = GardenRunner(model, data), tempfile.mkdtemp(dir=root)
    controller = cls(
        trainer=runner,
        global_step=runner.step,
        steps_per_loop=per_loop,
        summary_dir=directory,
        train_actions=[garden_actions.PruningAction(directory, model, runner.optimizer)] if pruned else [],
    )
    return timed(lambda: controller.train(int(runner.step) + steps))


def ours(model, data, steps, per_loop, root, prune_until=None, adam=tf_keras.optimizers.legacy.Adam, more=()):
    pruning = [sk.actions.MagnitudePruning(0.8, begin_step=0, end_step=prune_until)] if prune_until else []
    trainer = sk.Trainer(
        model,
        optimizer=sk.optimization.ExponentialMovingAverage(adam()),
        loss=cross_entropy,
        train_data=data,
        model_dir=tempfile.mkdtemp(dir=root),
        actions=[sk.actions.Recovery(), *pruning, *more],
        steps_per_loop=per_loop,
        checkpoint_interval=FAR,
        save_data_position=False,  # It would hold the cache, and no save is timed here.
    )
    return fitting(trainer, steps)


def main_rows(root, rounds):
    cases = {
        "Step with EMA": (100, None),
        "The same with pruning": (100, 200 * (rounds + 1)),  # So that the masks change in every round.
        "EMA, 1 step a loop": (1, None),
    }
    for title, (per_loop, prune_until) in cases.items():
        contenders = {
            "limit": bare(mlp(), images(), 200, per_loop),
            "garden": gardens(mlp(), images(), 200, per_loop, root, prune_until),
            "ours": ours(mlp(), images(), 200, per_loop, root, prune_until),
        }
        against_both(title, race(contenders, rounds), per=200)


def by_hand(*, averages=False, masks=False):
    """The bare loop with only the passes that the protections need, in the same kernels."""
    model, optimizer, iterator = mlp(), tf_keras.optimizers.legacy.Adam(), iter(images())
    weights = model.trainable_variables
    pairs = [(weight, tf.Variable(weight)) for weight in weights if averages]
    kept = [
        (w, tf.Variable(tf.round(tf.random.uniform(w.shape)))) for w in weights if masks and w.shape.rank > 1
    ]

    def update(gradients):
        optimizer.apply_gradients(zip(gradients, weights, strict=True))
        for weight, mask in kept:
            weight.assign(tf.math.multiply_no_nan(weight, mask))
        for weight, average in pairs:
            tf.raw_ops.ResourceApplyGradientDescent(var=average.handle, alpha=0.01, delta=average - weight)

    @tf.function
    def loop():
        for _ in tf.range(100):
            x, y = next(iterator)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(cross_entropy(y, model(x)))
            gradients = tape.gradient(loss, weights)
            if tf.math.is_finite(tf.add_n([tf.reduce_sum(gradient) for gradient in gradients])):
                update(gradients)

    return timed(loop)


def floor_rows(root, rounds):
    contenders = {
        "limit": bare(mlp(), images(), 100, 100),
        "A finite check written by hand, against the bare loop": by_hand(),
        "The same with an average": by_hand(averages=True),
        "The same with masks too": by_hand(averages=True, masks=True),
    }
    seconds = race(contenders, rounds)
    for title in list(contenders)[1:]:
        row(title, milliseconds(seconds, title, 100), ratio(seconds, title, "limit"))


def sentences():
    return cached(np.random.default_rng(0).integers(1000, size=(1600, 32), dtype="int32"), batch=16)


def guarded_row(root, rounds, title, model, data, steps):
    kinds = {"orbit": orbit.Controller, "ours": sk.GuardedController}
    seconds = pooled_race(
        lambda: {name: gardens(model(), data(), steps, steps, root, cls=cls) for name, cls in kinds.items()},
        rounds,
    )
    row(
        f"A runner's step under `GuardedController`, against Orbit: {title}",
        milliseconds(seconds, "ours", steps),
        ratio(seconds, "ours", "orbit"),
    )


def other_rows(root, rounds):
    model, data = mlp(keras), images()
    model.compile(keras.optimizers.Adam(use_ema=True), loss=cross_entropy, steps_per_execution=100)
    times = []
    note = lambda *_, **__: times.append(tf.timestamp())  # noqa: E731
    watch = keras.callbacks.LambdaCallback(on_train_batch_begin=note, on_epoch_end=note)

    def keras_fit():
        times.clear()
        model.fit(data, steps_per_epoch=200, callbacks=[watch], verbose=0, shuffle=False)
        return float(times[-1] - times[0])

    seconds = race(
        {"fit": keras_fit, "ours": ours(mlp(keras), images(), 200, 100, root, adam=keras.optimizers.Adam)},
        rounds,
    )
    row(
        "Keras 3 step, against `model.fit` with `use_ema=True`",
        milliseconds(seconds, "ours", 200),
        ratio(seconds, "ours", "fit"),
    )

    guarded_row(root, rounds, "MLP", mlp, images, 100)
    guarded_row(root, rounds, "transformer", transformer, sentences, 5)

    tokens = sentences()
    seconds = race(
        {"limit": bare(transformer(), tokens, 5, 5), "ours": ours(transformer(), tokens, 5, 5, root)}, rounds
    )
    row(
        "Transformer step, against the bare loop",
        milliseconds(seconds, "ours", 5),
        ratio(seconds, "ours", "limit"),
    )

    floor_rows(root, rounds)
    set_up_row(root, rounds)


def set_up_row(root, rounds):
    data = images()

    def first_step(make):
        return timed(lambda: make(mlp(), data, 1, 1, root)())

    seconds = race({"garden": first_step(gardens), "ours": first_step(ours)}, min(rounds, 11))
    row(
        "Set-up and first step, against Model Garden's",
        milliseconds(seconds, "ours"),
        ratio(seconds, "ours", "garden"),
    )
