"""Measures accuracy against sparsity, per layer, under a global threshold and at 2:4.

    python -m benchmarks.pruning --data /usr/share/datasets/fashion-mnist

For each seed, one dense model is trained, and then pruned and fine-tuned in each way. Longer recipes train
from scratch, and the best for each sparsity is chosen on the validation data.
"""

import functools
import pathlib
from typing import Any

import keras
import tensorflow as tf
from matplotlib.axes import Axes

from benchmarks.fashion_runs import Benchmark, Scores, mean, percent, print_table
from examples import fashion_mnist
from stationkeep import actions

DENSE_STEPS, TUNING_STEPS = 2000, 800
SPARSITIES = (0.5, 0.8, 0.9, 0.95)
THRESHOLDS = {"per-layer": False, "global": True}
WEIGHT_DECAY = LABEL_SMOOTHING = 0.1
# For each sparsity, the steps and the peak learning rate of each recipe.
RECIPES = {0.9: [(6000, 3e-3)], 0.95: [(6000, 1e-2), (18000, 5e-3)]}


def cosine(rate: float, steps: int) -> Any:
    return keras.optimizers.schedules.CosineDecay(rate, steps)


def scores(benchmark: Benchmark, model: keras.Model) -> Scores:
    return {**benchmark.scores(model), "sparsity": fashion_mnist.sparsity(model)}


def train_dense(benchmark: Benchmark, model_dir: pathlib.Path, seed: int) -> Scores:
    trainer = benchmark.trainer(model_dir, seed, optimizer=keras.optimizers.Adam(1e-3))
    trainer.fit(DENSE_STEPS)
    return scores(benchmark, trainer.model)


def fine_tune(
    benchmark: Benchmark,
    pruning: dict[str, Any],
    model_dir: pathlib.Path,
    seed: int,
    action: Any = actions.MagnitudePruning,
    rate: float = 2e-3,
) -> Scores:
    schedule = {"begin_step": 0, "end_step": TUNING_STEPS // 2, "frequency": 50}
    trainer = benchmark.trainer(
        model_dir,
        seed,
        optimizer=keras.optimizers.Adam(cosine(rate, TUNING_STEPS)),
        init_checkpoint=benchmark.directory("start", seed),
        actions=[action(**pruning, **schedule)] if pruning else [],
    )
    trainer.fit(TUNING_STEPS)
    return scores(benchmark, trainer.model)


def train_long(
    benchmark: Benchmark,
    sparsity: float,
    steps: int,
    rate: float,
    model_dir: pathlib.Path,
    seed: int,
    action: Any = actions.MagnitudePruning,
) -> Scores:
    smoothed = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=LABEL_SMOOTHING)
    schedule = {"begin_step": steps // 10, "end_step": steps * 6 // 10}
    trainer = benchmark.trainer(
        model_dir,
        seed,
        optimizer=keras.optimizers.AdamW(cosine(rate, steps), weight_decay=WEIGHT_DECAY),
        loss=lambda labels, logits: smoothed.call(tf.one_hot(labels, fashion_mnist.CLASSES), logits),
        actions=[action(sparsity=sparsity, global_threshold=True, **schedule)],
    )
    trainer.fit(steps)
    return scores(benchmark, trainer.model)


def main() -> None:
    benchmark = Benchmark("pruning", __doc__)
    prunings: dict[str, dict[str, Any]] = {"dense": {}, "2-of-4": {"pattern": "2:4"}}
    for sparsity in SPARSITIES:
        for kind, is_global in THRESHOLDS.items():
            prunings[f"{kind}-{sparsity}"] = {"sparsity": sparsity, "global_threshold": is_global}

    recipes, chosen = {}, []
    for sparsity, candidates in RECIPES.items():
        runs = {
            f"long-{sparsity}-{steps}-{rate}": functools.partial(train_long, benchmark, sparsity, steps, rate)
            for steps, rate in candidates
        }
        recipes |= {name: benchmark.results(name, run) for name, run in runs.items()}
        chosen.append(max(runs, key=lambda name: mean(recipes[name], "validation")))
    benchmark.results("start", functools.partial(train_dense, benchmark))
    results = {
        name: benchmark.results(name, functools.partial(fine_tune, benchmark, pruning))
        for name, pruning in prunings.items()
    }
    print_table(
        ["Run", "Sparsity, %", "Validation accuracy, %", "Test accuracy, %"],
        (
            [name, f"{100 * mean(each, 'sparsity'):.1f}", percent(each, "validation"), percent(each, "test")]
            for name, each in (results | recipes).items()
        ),
    )
    for name in chosen:
        print(
            f"\nBest on validation: {name}. Its test accuracies: {[each['test'] for each in recipes[name]]}"
        )

    def draw(axes: Axes) -> None:
        def series(runs: list[list[Scores]], style: str, label: str) -> None:
            tests = [[100 * result["test"] for result in each] for each in runs]
            means = [100 * mean(each, "test") for each in runs]
            ranges = [
                [abs(pick(each) - m) for each, m in zip(tests, means, strict=True)] for pick in (min, max)
            ]
            sparsities = [100 * mean(each, "sparsity") for each in runs]
            axes.errorbar(sparsities, means, ranges, fmt=style, capsize=3, label=label)

        for kind in THRESHOLDS:
            series([results[f"{kind}-{sparsity}"] for sparsity in SPARSITIES], "o-", kind.capitalize())
        series([results["2-of-4"]], "s", "2:4")
        series([recipes[name] for name in chosen], "D", "Longer recipes")
        axes.axhline(100 * mean(results["dense"], "test"), c="gray", ls=":", label="Dense")

    benchmark.plot(draw, "Sparsity, %", "Test accuracy, % (mean and range)")


if __name__ == "__main__":
    main()
