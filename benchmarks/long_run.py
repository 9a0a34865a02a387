"""Time and memory per loop over 10,000 loops, with evaluations, saves and exports. Both should stay flat."""

import pathlib
import statistics
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions, optimization

LOOPS, WINDOW = 10_000, 1000


def resident_megabytes():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def main():
    x = np.random.default_rng(0).normal(size=(256, 16)).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, x[:, :1]))
    times, memory = np.zeros(LOOPS), []
    loops = iter(range(LOOPS))

    def note_time(output):
        times[next(loops)] = time.perf_counter()

    with tempfile.TemporaryDirectory() as directory:
        trainer = sk.Trainer(
            keras.Sequential([keras.Input((16,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)]),
            optimizer=optimization.ExponentialMovingAverage(keras.optimizers.Adam()),
            loss="mse",
            train_data=data.shuffle(256, seed=0).repeat().batch(16),
            eval_data=data.batch(256),
            model_dir=directory,
            steps_per_loop=2,
            checkpoint_interval=200,
            actions=[actions.Recovery(spike_threshold=1e6), actions.EMACheckpointing(), note_time],
            progress=False,
        )
        trainer.add_action(
            lambda _: memory.append(resident_megabytes()), when=actions.Every(steps=2 * WINDOW)
        )
        trainer.fit(2 * LOOPS, eval_interval=200)
    windows = [np.diff(window) * 1e3 for window in times.reshape(-1, WINDOW)]
    print("| Loops | Median ms a loop | Mean ms a loop | Resident MB |\n|---|---|---|---|")
    for index, (window, megabytes) in enumerate(zip(windows, memory, strict=True)):
        print(
            f"| {(index + 1) * WINDOW} | {statistics.median(window):.2f} | {window.mean():.2f} | {megabytes:.1f} |"
        )
    ratio = statistics.median(windows[-1]) / statistics.median(windows[0])
    print(f"Last against first 1,000 loops: {ratio:.2f}x the time, {memory[-1] / memory[0]:.3f}x the memory.")


if __name__ == "__main__":
    main()
