"""Counts the ruins that the default `Recovery` catches, and the healthy runs that it disturbs."""

import argparse
import pathlib
import re
import tempfile
import warnings

import keras
import tf_keras

from tests import toy
from tests.faults import panel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--only", default="", help="a pattern for the runs' names")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for title, cases in (
        ("healthy runs disturbed", panel.HEALTHY),
        ("ruins caught", panel.CURABLE + panel.HOPELESS),
    ):
        total = runs = 0
        for case in (case for case in cases if re.search(arguments.only, case.__name__)):
            rolled_back = raised = 0
            for seed in range(arguments.seeds):
                with tempfile.TemporaryDirectory() as directory:
                    _, ending = panel.run(case, (keras, tf_keras)[seed % 2], seed, directory)
                    rolled_back += bool(toy.events(pathlib.Path(directory), "rollback"))
                    raised += isinstance(ending, RuntimeError)
            print(
                f"{case.__name__:32} rolled back {rolled_back}, raised {raised}, of {arguments.seeds}",
                flush=True,
            )
            total, runs = total + rolled_back, runs + arguments.seeds
        print(f"{title}: {total} of {runs}\n")


if __name__ == "__main__":
    main()
