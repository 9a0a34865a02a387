"""Prints the tables of docs/reference/performance.md. Run it with `make bench`, while nothing else runs."""

import argparse
import os
import platform
import tempfile

import tensorflow as tf

from benchmarks.speed import comparing, data, diagnosis, fit, large, loop, scaling, steps, weights
from benchmarks.speed.rounds import table

PARTS = {
    "steps": steps,
    "fit": fit,
    "loop": loop,
    "comparing": comparing,
    "data": data,
    "diagnosis": diagnosis,
    "weights": weights,
    "large": large,
    "scaling": scaling,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=31)
    arguments = parser.parse_args()

    print(f"TensorFlow {tf.__version__}, {len(os.sched_getaffinity(0))} {platform.machine()} cores")
    tables = {
        "main_rows": (
            "Measure",
            "Ours",
            "Against Model Garden",
            "Against the limit",
            "Model Garden against the limit",
        ),
        "other_rows": ("Measure", "Ours", "Ratio or size"),
    }
    with tempfile.TemporaryDirectory() as root:
        for rows, titles in tables.items():
            table(*titles)
            for part in arguments.only:
                if hasattr(PARTS[part], rows):
                    getattr(PARTS[part], rows)(root, arguments.rounds)


if __name__ == "__main__":
    main()
