"""What the Fashion-MNIST benchmarks share: the command line, the trainer, kept results, tables and plots."""

import argparse
import json
import pathlib
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import stationkeep as sk
from examples import fashion_mnist

SEEDS = (0, 1, 2)
Scores = dict[str, Any]


class Benchmark:
    """Each run has a directory, with its result once it has finished. So a benchmark can be stopped and resumed."""

    def __init__(self, name: str, description: str | None) -> None:
        parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.RawTextHelpFormatter
        )
        parser.add_argument("--data", required=True, help="the folder of Fashion-MNIST's four IDX files")
        parser.add_argument(
            "--runs", type=pathlib.Path, default="runs/benchmarks", help="default: %(default)s"
        )
        parser.add_argument("--images", type=pathlib.Path, default="docs/images", help="default: %(default)s")
        arguments = parser.parse_args()
        # Sums then have one order, and the figures repeat.
        tf.config.threading.set_intra_op_parallelism_threads(1)
        try:
            self.data = fashion_mnist.load_data(arguments.data)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        self._runs, self._image = arguments.runs / name, arguments.images / f"{name}.png"

    def directory(self, name: str, seed: int) -> pathlib.Path:
        return self._runs / name / f"seed-{seed}"

    def results(self, name: str, run: Callable[[pathlib.Path, int], Scores]) -> list[Scores]:
        """The result of `run(model_dir, seed)` for each seed."""
        paths = [self.directory(name, seed) / "result.json" for seed in SEEDS]
        for seed, path in zip(SEEDS, paths, strict=True):
            if not path.exists():
                began = time.process_time()
                path.with_suffix(".tmp").write_text(json.dumps(run(path.parent, seed)))
                path.with_suffix(".tmp").replace(path)
                print(f"{name}, seed {seed}: {time.process_time() - began:.0f} CPU seconds", flush=True)
        return [json.loads(path.read_text()) for path in paths]

    def trainer(
        self,
        model_dir: pathlib.Path,
        seed: int,
        build_model: Callable[[int], keras.Model] = fashion_mnist.build_model,
        **arguments: Any,
    ) -> sk.Trainer:
        defaults = {
            "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            "metrics": [keras.metrics.SparseCategoricalAccuracy("accuracy")],
            "train_data": fashion_mnist.train_batches(self.data.train, seed),
            "eval_data": fashion_mnist.eval_batches(self.data.validation),
        }
        model = build_model(seed)
        return sk.Trainer(model, model_dir=model_dir, max_to_keep=3, progress=False, **defaults | arguments)

    def scores(self, model: keras.Model) -> Scores:
        return {
            split: fashion_mnist.accuracy(model, getattr(self.data, split))
            for split in ("validation", "test")
        }

    def plot(self, draw: Callable[[Axes], None], xlabel: str, ylabel: str) -> None:
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
        self._image.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(self._image, dpi=100)


def mean(results: Iterable[Scores], key: str) -> float:
    return statistics.fmean(result[key] for result in results)


def percent(results: list[Scores], key: str) -> str:
    """The mean and the standard deviation over the seeds."""
    return f"{100 * mean(results, key):.2f} ± {100 * statistics.stdev(result[key] for result in results):.2f}"


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
