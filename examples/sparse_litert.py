"""Takes a pruned run's best export to LiteRT's sparse format, and compares it with a dense run's.

    pip install ai-edge-litert
    python -m examples.sparse_litert --data /usr/share/datasets/fashion-mnist

It trains the model of fashion_mnist.py twice, dense and pruned. Run the same command again and it resumes.
"""

import argparse
import contextlib
import io
import pathlib
import statistics
import time

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import stationkeep as sk
from examples import fashion_mnist
from stationkeep import actions

STEPS, PRUNED_BY = 6000, 3600
BATCHES, ROUNDS, CALLS_PER_ROUND = (1, 32), 30, 200


def best_export(data: fashion_mnist.Data, model_dir: pathlib.Path, pruning: list[sk.Action]) -> keras.Model:
    smoothed = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    sk.Trainer(
        fashion_mnist.build_model(),
        optimizer=keras.optimizers.AdamW(
            keras.optimizers.schedules.CosineDecay(0.01, STEPS), weight_decay=0.1
        ),
        loss=lambda labels, logits: smoothed.call(tf.one_hot(labels, fashion_mnist.CLASSES), logits),
        metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
        train_data=fashion_mnist.train_batches(data.train, seed=0),
        eval_data=fashion_mnist.eval_batches(data.validation),
        model_dir=model_dir,
        actions=[*pruning, actions.ExportBest("accuracy", mode="max", begin_step=PRUNED_BY)],
    ).fit(steps=STEPS, eval_interval=600)
    model = fashion_mnist.build_model()
    sk.load_weights(model, model_dir, which="best")
    return model


def convert(model: keras.Model, *, is_sparse: bool) -> bytes:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if is_sparse:
        converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    with contextlib.redirect_stdout(io.StringIO()):  # Keras lists every tensor that it exports.
        return converter.convert()


def loaded(content: bytes, images: np.ndarray) -> Interpreter:
    """An interpreter on one thread, with `images` as its input."""
    interpreter = Interpreter(model_content=content, num_threads=1)
    index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(index, images.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(index, images.astype(np.float32) / 255)
    return interpreter


def logits(content: bytes, images: np.ndarray) -> np.ndarray:
    interpreter = loaded(content, images)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def latencies(files: dict[str, bytes], images: np.ndarray) -> dict[str, float]:
    """The median seconds of a call. The models take turns, so that a busy moment slows them alike."""
    interpreters = {name: loaded(content, images) for name, content in files.items()}
    seconds: dict[str, list[float]] = {name: [] for name in files}
    for _ in range(ROUNDS):
        for name, interpreter in interpreters.items():
            began = time.perf_counter()
            for _ in range(CALLS_PER_ROUND):
                interpreter.invoke()
            seconds[name].append((time.perf_counter() - began) / CALLS_PER_ROUND)
    return {name: statistics.median(each) for name, each in seconds.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, help="the folder of the four IDX files")
    parser.add_argument("--sparsity", type=float, default=0.95, help="default: %(default)s")
    parser.add_argument("--pattern", choices=["1x4", "single"], default="1x4", help="default: %(default)s")
    parser.add_argument(
        "--runs", type=pathlib.Path, default="runs/sparse_litert", help="default: %(default)s"
    )
    arguments = parser.parse_args(argv)
    try:
        data = fashion_mnist.load_data(arguments.data)
        pruning = actions.MagnitudePruning(
            arguments.sparsity,
            pattern=None if arguments.pattern == "single" else arguments.pattern,
            global_threshold=True,
            begin_step=STEPS // 10,
            end_step=PRUNED_BY,
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    files = {}
    for name, added in {"dense": [], f"{arguments.pattern}-{arguments.sparsity}": [pruning]}.items():
        files[name] = convert(best_export(data, arguments.runs / name, added), is_sparse=bool(added))
        (arguments.runs / f"{name}.tflite").write_bytes(files[name])

    timings = [latencies(files, data.test.images[:batch]) for batch in BATCHES]
    print(f"\n{'':12}{'Test accuracy':>14}{'File':>12}" + "".join(f"{f'Batch of {n}':>20}" for n in BATCHES))
    for name, content in files.items():
        accuracy = np.mean(logits(content, data.test.images).argmax(axis=-1) == data.test.labels)
        cells = [f"{each[name] * 1e6:.1f} us, {each[name] / each['dense']:.2f}x" for each in timings]
        print(
            f"{name:12}{accuracy:14.2%}{len(content) / 1000:9.1f} kB"
            + "".join(f"{cell:>20}" for cell in cells)
        )


if __name__ == "__main__":
    main()
