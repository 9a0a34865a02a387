"""Compares a dense run's LiteRT export with those of pruned runs, which get the sparse format.

python -m benchmarks.sparse_litert --data /usr/share/datasets/fashion-mnist
"""

import keras
import tensorflow as tf

import stationkeep as sk
from benchmarks.fashion_runs import Benchmark
from examples import export_litert, fashion_mnist
from stationkeep import actions

STEPS, PRUNED_BY = 6000, 3600
PRUNINGS = [(0.8, "1x4"), (0.9, "1x4"), (0.95, "1x4"), (0.95, None)]


def main() -> None:
    benchmark = Benchmark("sparse_litert", __doc__)
    smoothed = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)

    def exported(name: str, *pruning: sk.Action) -> sk.ExportReport:
        model_dir = benchmark.directory(name, seed=0)
        trainer = benchmark.trainer(
            model_dir,
            0,
            optimizer=keras.optimizers.AdamW(
                keras.optimizers.schedules.CosineDecay(0.01, STEPS), weight_decay=0.1
            ),
            loss=lambda labels, logits: smoothed.call(tf.one_hot(labels, fashion_mnist.CLASSES), logits),
            actions=[*pruning, actions.ExportBest("accuracy", mode="max", begin_step=PRUNED_BY)],
        )
        trainer.fit(steps=STEPS, eval_interval=600)
        return sk.export(trainer.model, model_dir, model_dir / "model.tflite")

    reports = {"dense": exported("dense")}
    for sparsity, pattern in PRUNINGS:
        name = f"{pattern or 'single'}-{sparsity}"
        steps = {"begin_step": STEPS // 10, "end_step": PRUNED_BY}
        reports[name] = exported(
            name, actions.MagnitudePruning(sparsity, pattern=pattern, global_threshold=True, **steps)
        )
    export_litert.print_comparison(reports, benchmark.data.test)


if __name__ == "__main__":
    main()
