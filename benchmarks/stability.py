"""Trains through bursts of bad batches with no protection, with skipping, with ZClip and with rollback.

    python -m benchmarks.stability --data /usr/share/datasets/fashion-mnist

A bad batch has wrong labels and 100 times the weight. It is finite: a NaN would be skipped in every run.
"""

import functools
import json
import pathlib
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from matplotlib.axes import Axes

from benchmarks.fashion_runs import Benchmark, Scores, percent, print_table
from examples import fashion_mnist
from stationkeep import actions

STEPS, EVAL_INTERVAL = 1200, 50
BURST_STARTS, BURST_LENGTH, BAD_WEIGHT = (320, 620, 920), 3, 100.0
CLEAN = "No bad batches"
PROTECTIONS: dict[str, Callable[[], list[actions.Action]]] = {
    CLEAN: list,
    "No protection": list,
    "SkipSpikes": lambda: [actions.SkipSpikes()],
    "ZClip": lambda: [actions.ZClip()],
    # Each burst takes two trials, because the first rollback replays it.
    "Recovery": lambda: [actions.Recovery(loss_upper_bound=5.0, max_trials=2 * len(BURST_STARTS))],
}


def spoiled(index: tf.Tensor, batch: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, ...]:
    images, labels = batch
    since = index - tf.constant(BURST_STARTS, tf.int64)
    is_bad = tf.reduce_any((since >= 0) & (since < BURST_LENGTH))
    weights = tf.fill(tf.shape(labels), tf.where(is_bad, BAD_WEIGHT, 1.0))
    return images, tf.where(is_bad, (labels + 1) % fashion_mnist.CLASSES, labels), weights


def main() -> None:
    benchmark = Benchmark("stability", __doc__)

    def run(name: str, model_dir: pathlib.Path, seed: int) -> Scores:
        data = fashion_mnist.train_batches(benchmark.data.train, seed)
        trainer = benchmark.trainer(
            model_dir,
            seed,
            optimizer=keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-3, STEPS)),
            train_data=data if name == CLEAN else data.enumerate().map(spoiled),
            actions=PROTECTIONS[name](),
            steps_per_loop=EVAL_INTERVAL,
            checkpoint_interval=EVAL_INTERVAL,
        )
        trainer.fit(STEPS, eval_interval=EVAL_INTERVAL)
        events = [json.loads(line) for line in (model_dir / "events.jsonl").read_text().splitlines()]
        loops = [event["metrics"] for event in events if event["kind"] == "train"]
        curve = {event["step"]: event["metrics"]["accuracy"] for event in events if event["kind"] == "eval"}
        return {
            **benchmark.scores(trainer.model),
            "curve": sorted(curve.items()),
            "skipped": sum(loop["skipped_steps"] for loop in loops),
            "clipped": sum(loop.get("clipped_updates", 0) for loop in loops),
            "repeated": sum(
                event["step"] - event["to_step"] for event in events if event["kind"] == "rollback"
            ),
        }

    results = {
        name: benchmark.results(name.lower().replace(" ", "-"), functools.partial(run, name))
        for name in PROTECTIONS
    }
    counts = ("skipped", "clipped", "repeated")
    print_table(
        ["Run", "Test accuracy, %", *(f"Steps {count}" for count in counts)],
        (
            [name, percent(each, "test"), *(", ".join(str(one[count]) for one in each) for count in counts)]
            for name, each in results.items()
        ),
    )

    def draw(axes: Axes) -> None:
        for name, each in results.items():
            steps, accuracies = np.mean([result["curve"] for result in each], axis=0).T
            axes.plot(steps, 100 * accuracies, "k:" if name == CLEAN else "-", label=name)
        for start in BURST_STARTS:
            axes.axvline(start, c="lightgray", lw=1, zorder=0)

    benchmark.plot(draw, "Step (grey lines mark the bad batches)", "Validation accuracy, %")


if __name__ == "__main__":
    main()
