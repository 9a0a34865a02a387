"""Counts the examples and Model Garden experiments, all healthy, that the default `Recovery` disturbs."""

import argparse
import functools
import os
import pathlib
import subprocess
import sys
import tempfile

import stationkeep as sk
from tests import toy
from tests.interop.test_experiments import EXPERIMENTS, Experiment

DATA = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
# Each ends with the option for its directory. The quickstart diverges on purpose, and fine_tune.py needs a download.
EXAMPLES = {
    "fashion_mnist": ["--data", DATA, "--model-dir"],
    "cross_validation": ["--data", DATA, "--runs"],
    "long_run": ["--epochs", "100", "--model-dir"],
    "multi_worker": ["--model-dir"],
}
GARDEN_STEPS = 200


def run_example(name: str, directory: pathlib.Path) -> None:
    command = [sys.executable, f"examples/{name}.py", *EXAMPLES[name], str(directory)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env={**os.environ, "PYTHONPATH": "."})


def run_experiment(name: str, directory: pathlib.Path) -> None:
    experiment = Experiment(name, directory)
    experiment.loop |= {"steps_per_loop": 10, "summary_interval": 10, "checkpoint_interval": 50}
    guarded = functools.partial(sk.GuardedController, actions=[sk.actions.Recovery()])
    experiment.run("run", GARDEN_STEPS, guarded)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    disturbed = total = 0
    for name in (*EXAMPLES, *EXPERIMENTS):
        with tempfile.TemporaryDirectory() as temporary:
            directory = pathlib.Path(temporary)
            (run_example if name in EXAMPLES else run_experiment)(name, directory)
            runs = [log.parent for log in directory.rglob("events.jsonl")]
            rolled_back = sum(bool(toy.events(run, "rollback")) for run in runs)
        print(f"{name:32} rolled back {rolled_back} of {len(runs)}", flush=True)
        disturbed += rolled_back
        total += len(runs)
    print(f"healthy runs disturbed: {disturbed} of {total}")


if __name__ == "__main__":
    main()
