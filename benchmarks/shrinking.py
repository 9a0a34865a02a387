"""Measures what a residual network gains and loses when half of its channels are pruned and removed.

    python -m benchmarks.shrinking --data /usr/share/datasets/fashion-mnist

For each seed, a dense network and a pruned one start from the same weights and see the same batches.
"""

import functools
import pathlib

import keras
import tensorflow as tf

import stationkeep as sk
from benchmarks.fashion_runs import SEEDS, Benchmark, Scores, percent, print_table
from benchmarks.speed.rounds import milliseconds, race, ratio, timed
from examples import fashion_mnist
from stationkeep import actions, optimization

WIDTHS, STEPS, SPARSITY = (64, 128), 1500, 0.5
BATCHES, ROUNDS = (1, 8, 128), 40


def build_network(seed: int) -> keras.Model:
    """A stem and two residual blocks, the second with a stride and a projection."""
    keras.utils.set_random_seed(seed)
    layers = keras.layers

    def convolve(x: keras.KerasTensor, width: int, size: int, stride: int) -> keras.KerasTensor:
        x = layers.Conv2D(width, size, stride, padding="same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    pixels = keras.Input([28 * 28])
    x = layers.ReLU()(convolve(layers.Reshape((28, 28, 1))(pixels), WIDTHS[0], 3, 2))
    for stride, width in enumerate(WIDTHS, start=1):
        shortcut = x if stride == 1 else convolve(x, width, 1, stride)
        x = convolve(layers.ReLU()(convolve(x, width, 3, stride)), width, 3, 1)
        x = layers.ReLU()(layers.Add()([x, shortcut]))
    x = layers.Flatten()(layers.AveragePooling2D(3, 2)(x))
    return keras.Model(pixels, layers.Dense(fashion_mnist.CLASSES)(x))


def train_twins(benchmark: Benchmark, model_dir: pathlib.Path, seed: int) -> Scores:
    pruning = actions.MagnitudePruning(
        SPARSITY, pattern="structured", begin_step=STEPS // 10, end_step=STEPS // 2, frequency=50
    )
    for name, added in {"dense": [], "shrunk": [pruning]}.items():
        optimizer = keras.optimizers.AdamW(
            keras.optimizers.schedules.CosineDecay(3e-3, STEPS), weight_decay=0.1
        )
        benchmark.trainer(model_dir / name, seed, build_network, optimizer=optimizer, actions=added).fit(
            STEPS
        )
    return {name: benchmark.scores(model) for name, model in load_twins(model_dir).items()}


def load_twins(model_dir: pathlib.Path) -> dict[str, keras.Model]:
    models = {name: build_network(0) for name in ("dense", "shrunk")}
    for name, model in models.items():
        sk.load_weights(model, model_dir / name)
    return {**models, "shrunk": optimization.shrink(models["shrunk"])}


def main() -> None:
    benchmark = Benchmark("shrinking", __doc__)
    results = benchmark.results("twins", functools.partial(train_twins, benchmark))
    models = load_twins(benchmark.directory("twins", SEEDS[0]))
    print_table(
        ["Network", "Parameters", "Validation accuracy, %", "Test accuracy, %"],
        (
            [
                name,
                f"{model.count_params():,}",
                *(percent([each[name] for each in results], split) for split in ("validation", "test")),
            ]
            for name, model in models.items()
        ),
    )
    rows = []
    for batch in BATCHES:
        images = tf.random.uniform([batch, 28 * 28])
        calls = {name: functools.partial(tf.function(model), images) for name, model in models.items()}
        seconds = race({name: timed(call) for name, call in calls.items()}, ROUNDS)
        rows.append(
            [str(batch), *(milliseconds(seconds, name) for name in models), ratio(seconds, "shrunk", "dense")]
        )
    print_table(["Batch", "Dense", "Shrunk", "Ratio (quartiles)"], rows)


if __name__ == "__main__":
    main()
