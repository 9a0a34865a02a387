"""A run that lives under a scheduler. It knows nothing of restarts, or of the scheduler's signal.

examples/slurm_job.sh starts it through `stationkeep run`.
"""

import argparse
import os

import keras
from sklearn.datasets import load_digits

import stationkeep as sk
from stationkeep import actions

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model-dir", default="runs/long")
parser.add_argument("--epochs", type=int, default=1000)
arguments = parser.parse_args()

# Each task of a job array is a run of its own, with its own seed.
task = os.environ.get("SLURM_ARRAY_TASK_ID")
model_dir = os.path.join(arguments.model_dir, task) if task else arguments.model_dir
keras.utils.set_random_seed(int(task or 0))

images, labels = load_digits(return_X_y=True)
model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(10)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])

added = [actions.Watchdog(seconds=1800)]
if "SLURM_JOB_END_TIME" in os.environ:
    added.append(actions.TimeLimit())
sk.fit(
    model, images / 16, labels, epochs=arguments.epochs, validation_split=0.1, verbose=2,
    model_dir=model_dir, actions=added,
)  # fmt: skip
