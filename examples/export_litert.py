"""Trains a convolutional network with an average and structured pruning, and ships it as a small int8 LiteRT file.

    pip install ai-edge-litert
    python -m examples.export_litert --data /usr/share/datasets/fashion-mnist

It trains a dense twin too, and runs both files in LiteRT's interpreter. Run the same command again and it resumes.
"""

import argparse
import pathlib
import statistics
import time

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import stationkeep as sk
from examples import fashion_mnist
from stationkeep import actions, optimization

STEPS, PRUNED_BY = 3000, 1200
BATCHES, ROUNDS, CALLS_PER_ROUND = (1, 32), 30, 50


def build_model(seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    layers = keras.layers

    def block(layer: keras.Layer) -> list[keras.Layer]:
        return [layer, layers.BatchNormalization(), layers.ReLU()]

    return keras.Sequential(
        [
            keras.Input([28 * 28], name="pixels"),
            layers.Reshape([28, 28, 1]),
            *block(layers.Conv2D(32, 3, strides=2, padding="same", use_bias=False)),
            *block(layers.Conv2D(64, 3, strides=2, padding="same", use_bias=False)),
            layers.Flatten(),
            *block(layers.Dense(128, use_bias=False)),
            layers.Dense(fashion_mnist.CLASSES),
        ]
    )


def train(
    data: fashion_mnist.Data, model_dir: pathlib.Path, seed: int, pruning: list[sk.Action]
) -> keras.Model:
    model = build_model(seed)
    sk.Trainer(
        model,
        optimizer=optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.003), average_decay=0.995),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
        train_data=fashion_mnist.train_batches(data.train, seed),
        eval_data=fashion_mnist.eval_batches(data.validation),
        model_dir=model_dir,
        actions=[*pruning, actions.ExportBest("accuracy", mode="max", begin_step=PRUNED_BY)],
    ).fit(steps=STEPS, eval_interval=500)
    return model


def loaded(path: str, images: np.ndarray) -> Interpreter:
    """An interpreter on one thread, with `images` as its input."""
    interpreter = Interpreter(model_path=path, num_threads=1)
    index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(index, images.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(index, images.astype(np.float32) / 255)
    return interpreter


def accuracy(path: str, split: fashion_mnist.Split) -> float:
    interpreter = loaded(path, split.images)
    interpreter.invoke()
    logits = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    return float(np.mean(logits.argmax(axis=-1) == split.labels))


def latencies(reports: dict[str, sk.ExportReport], images: np.ndarray) -> dict[str, float]:
    """The median seconds of a call. The files take turns, so that a busy moment slows them alike."""
    interpreters = {name: loaded(report.path, images) for name, report in reports.items()}
    seconds: dict[str, list[float]] = {name: [] for name in reports}
    for _ in range(ROUNDS):
        for name, interpreter in interpreters.items():
            began = time.perf_counter()
            for _ in range(CALLS_PER_ROUND):
                interpreter.invoke()
            seconds[name].append((time.perf_counter() - began) / CALLS_PER_ROUND)
    return {name: statistics.median(each) for name, each in seconds.items()}


def print_comparison(reports: dict[str, sk.ExportReport], test: fashion_mnist.Split) -> None:
    """Each file's accuracy, and its size and latency against those of the first."""
    first = next(iter(reports))
    timings = [latencies(reports, test.images[:batch]) for batch in BATCHES]
    print(f"\n{'':16}{'Test accuracy':>14}{'File':>22}" + "".join(f"{f'Batch of {n}':>22}" for n in BATCHES))
    for name, report in reports.items():
        cells = [f"{report.size / 1000:.0f} kB, {report.size / reports[first].size:.3f}x"]
        cells += [f"{each[name] * 1e6:.1f} us, {each[name] / each[first]:.2f}x" for each in timings]
        print(f"{name:16}{accuracy(report.path, test):14.2%}" + "".join(f"{cell:>22}" for cell in cells))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, help="the folder of the four IDX files")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--runs", type=pathlib.Path, default="runs/export_litert", help="default: %(default)s"
    )
    arguments = parser.parse_args(argv)
    try:
        data = fashion_mnist.load_data(arguments.data)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    runs, seed = arguments.runs / f"seed-{arguments.seed}", arguments.seed
    pruning = actions.MagnitudePruning(0.5, pattern="structured", begin_step=STEPS // 10, end_step=PRUNED_BY)
    dense, pruned = train(data, runs / "dense", seed, []), train(data, runs / "pruned", seed, [pruning])
    sample = data.train.images[:500] / 255
    reports = {
        "dense": sk.export(dense, runs / "dense", runs / "dense.tflite", data=sample),
        "shrunk": sk.export(pruned, runs / "pruned", runs / "shrunk.tflite", shrink=True, data=sample),
        "shrunk, int8": sk.export(
            pruned, runs / "pruned", runs / "int8.tflite", shrink=True, quantize="int8", data=sample
        ),
    }
    print_comparison(reports, data.test)


if __name__ == "__main__":
    main()
