"""Compares the live weights, an EMA, SWA and the best post-hoc average, all from one run for each seed.

python -m benchmarks.averaging --data /usr/share/datasets/fashion-mnist
"""

import pathlib

import keras
import numpy as np
from matplotlib.axes import Axes

import stationkeep as sk
from benchmarks.fashion_runs import Benchmark, Scores, mean, percent, print_table
from examples import fashion_mnist
from stationkeep import actions, optimization

STEPS, SNAPSHOTS, RECALIBRATION_BATCHES = 4000, 20, 50
SIGMA_RELS = (0.03, 0.05, 0.075, 0.10, 0.125, 0.15, 0.20)
LABELS = {
    "as trained": "Live weights, statistics as trained",
    "live": "Live weights",
    "ema": "EMA 0.99",
    "swa": "SWA of the second half",
    "posthoc": "Best post-hoc profile",
}


def main() -> None:
    benchmark = Benchmark("averaging", __doc__)

    def run(model_dir: pathlib.Path, seed: int) -> Scores:
        optimizer = optimization.ExponentialMovingAverage(
            keras.optimizers.Adam(1e-3),
            average_decay={"ema": 0.99, "swa": optimization.DecayProfile.uniform()},
            start_step=STEPS // 2,
        )
        snapshots = actions.PostHocSnapshots(every_steps=STEPS // SNAPSHOTS)
        trainer = benchmark.trainer(model_dir, seed, optimizer=optimizer, actions=[snapshots])
        trainer.fit(STEPS)
        model = trainer.model
        batches = list(fashion_mnist.train_batches(benchmark.data.train, seed).take(RECALIBRATION_BATCHES))

        def validation_accuracy(model: keras.Model) -> float:
            with optimization.recalibrated_batch_norm(model, batches):
                return fashion_mnist.accuracy(model, benchmark.data.validation)

        scores = {"as trained": benchmark.scores(model)}
        for name in ("live", *optimizer.average_names):
            with optimizer.averaged_weights(name), optimization.recalibrated_batch_norm(model, batches):
                scores[name] = benchmark.scores(model)
        sweep = sk.sweep_posthoc_average(
            model, model_dir, validation_accuracy, metric="accuracy", mode="max", sigma_rels=SIGMA_RELS
        )
        sk.load_posthoc_average(model, model_dir, sweep.best_sigma_rel)
        with optimization.recalibrated_batch_norm(model, batches):
            scores["posthoc"] = benchmark.scores(model)
        return {**scores, "best": sweep.best_sigma_rel, "sweep": [each["value"] for each in sweep.results]}

    results = benchmark.results("constant-rate", run)
    by_name = {name: [result[name] for result in results] for name in LABELS}
    print_table(
        ["Weights", "Validation accuracy, %", "Test accuracy, %"],
        (
            [LABELS[name], percent(each, "validation"), percent(each, "test")]
            for name, each in by_name.items()
        ),
    )
    print(f"\nThe best sigma_rel of each seed: {[result['best'] for result in results]}")

    def draw(axes: Axes) -> None:
        sweeps = 100 * np.array([result["sweep"] for result in results])
        axes.plot(SIGMA_RELS, sweeps.mean(0), "o-", label="Post-hoc (mean and range of the seeds)")
        axes.fill_between(SIGMA_RELS, sweeps.min(0), sweeps.max(0), alpha=0.15)
        for name, color, style in (("ema", "C1", "--"), ("swa", "C2", "-."), ("live", "gray", ":")):
            axes.axhline(100 * mean(by_name[name], "validation"), c=color, ls=style, label=LABELS[name])

    benchmark.plot(draw, "sigma_rel", "Validation accuracy, %")


if __name__ == "__main__":
    main()
