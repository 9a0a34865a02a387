"""A run that lives under a scheduler. It exits with 75 whenever it wants to be started again.

examples/slurm_job.sh runs it, and requeues itself on that code.
"""

import argparse
import os
import signal
import sys

import keras
from sklearn.datasets import load_digits

import stationkeep as sk
from stationkeep import actions

AGAIN = 75

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model-dir", default="runs/long")
parser.add_argument("--epochs", type=int, default=1000)
arguments = parser.parse_args()

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(10)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])

added = [actions.Watchdog(seconds=1800, exit_code=AGAIN)]
if "SLURM_JOB_END_TIME" in os.environ:
    added.append(actions.TimeLimit())
history = sk.fit(
    model, images / 16, labels, epochs=arguments.epochs, validation_split=0.1, verbose=2,
    model_dir=arguments.model_dir, actions=added, signals=[signal.SIGUSR1, signal.SIGTERM, signal.SIGINT],
)  # fmt: skip
sys.exit(AGAIN if history.result.outcome == "paused" else 0)
