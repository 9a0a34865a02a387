"""Scores averages of a convolutional network with the live, their own and recalibrated BatchNorm statistics.

python -m benchmarks.batch_norm --data /usr/share/datasets/fashion-mnist
"""

import functools
import pathlib
import statistics
import time
import types

import keras
import tensorflow as tf

import stationkeep as sk
from benchmarks.fashion_runs import Benchmark, Scores, percent, print_table
from examples import fashion_mnist
from stationkeep import actions, optimization

STEPS, SNAPSHOTS, RECALIBRATION_BATCHES = 1000, 20, 50
RATES = (0.001, 0.01)
LABELS = {"ema": "EMA 0.99", "swa": "SWA of the whole run", "posthoc": "Post-hoc, sigma_rel 0.15"}
ROUNDS, STEPS_PER_ROUND = 40, 10


def build_model(seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    layers = [keras.Input([28 * 28]), keras.layers.Reshape([28, 28, 1])]
    for filters in (16, 32, 32):
        convolution = keras.layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False)
        layers += [convolution, keras.layers.BatchNormalization(), keras.layers.ReLU()]
    return keras.Sequential([*layers, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)])


def run(benchmark: Benchmark, rate: float, model_dir: pathlib.Path, seed: int) -> Scores:
    optimizer = optimization.ExponentialMovingAverage(
        keras.optimizers.Adam(rate), average_decay={"ema": 0.99, "swa": optimization.DecayProfile.uniform()}
    )
    snapshots = actions.PostHocSnapshots(every_steps=STEPS // SNAPSHOTS)
    trainer = benchmark.trainer(model_dir, seed, build_model, optimizer=optimizer, actions=[snapshots])
    trainer.fit(STEPS)
    model, data = trainer.model, benchmark.data
    moving = [(variable, variable.numpy()) for variable in model.non_trainable_weights]

    def scores() -> Scores:
        found = {"own": fashion_mnist.accuracy(model, data.test)}
        batches = fashion_mnist.train_batches(data.train, seed)
        with optimization.recalibrated_batch_norm(model, batches, steps=RECALIBRATION_BATCHES):
            found["recalibrated"] = fashion_mnist.accuracy(model, data.test)
        for variable, value in moving:
            variable.assign(value)
        return found | {"live": fashion_mnist.accuracy(model, data.test)}

    results = {}
    for name in optimizer.average_names:
        with optimizer.averaged_weights(name):
            results[name] = scores()
    sk.load_posthoc_average(model, model_dir, 0.15)
    return results | {"posthoc": scores()}


def cost_of_a_step(benchmark: Benchmark) -> float:
    """A step's time with an average's statistics, over its time without them. The two take turns."""
    images, labels = next(iter(fashion_mnist.train_batches(benchmark.data.train, 0)))

    def stepper(has_statistics: bool) -> tf.types.experimental.PolymorphicFunction:
        model, optimizer = build_model(0), optimization.ExponentialMovingAverage(keras.optimizers.Adam())
        weights = model.trainable_weights
        optimizer.shadow_copy(model if has_statistics else types.SimpleNamespace(trainable_weights=weights))

        @tf.function
        def step() -> None:
            with tf.GradientTape() as tape:
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images, training=True))
            optimizer.apply(tape.gradient(loss, weights), weights)

        return step

    def seconds(step: tf.types.experimental.PolymorphicFunction) -> float:
        began = time.perf_counter()
        for _ in range(STEPS_PER_ROUND):
            step()
        return time.perf_counter() - began

    with_them, without = stepper(True), stepper(False)
    return statistics.median(seconds(with_them) / seconds(without) for _ in range(ROUNDS))


def main() -> None:
    benchmark, rows = Benchmark("batch_norm", __doc__), []
    for rate in RATES:
        results = benchmark.results(f"adam-{rate}", functools.partial(run, benchmark, rate))
        for name, label in LABELS.items():
            each = [result[name] for result in results]
            gap = max(abs(scores["own"] - scores["recalibrated"]) for scores in each)
            cells = [percent(each, kind) for kind in ("live", "own", "recalibrated")]
            rows.append([str(rate), label, *cells, f"{100 * gap:.2f}"])
    print_table(["Rate", "Average", "Live statistics", "Its own", "Recalibrated", "Largest gap"], rows)
    print(f"\nWith the statistics, a step takes {cost_of_a_step(benchmark):.3f}x the time.")


if __name__ == "__main__":
    main()
