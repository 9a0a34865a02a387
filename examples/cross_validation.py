"""Scores a small network on five folds of Fashion-MNIST. Each fold is an experiment, and has a directory.

    python -m examples.cross_validation --data /usr/share/datasets/fashion-mnist --kill-in-fold 3
    python -m examples.cross_validation --data /usr/share/datasets/fashion-mnist

The first command is killed in the third fold. The second finds two folds finished, resumes the third, and prints
the scores of a run that was never killed.
"""

import argparse
import os
import pathlib
import signal

import keras
import numpy as np
from sklearn.model_selection import KFold

import stationkeep as sk
from examples import fashion_mnist

FOLDS, EPOCHS = 5, 3


class Kill(keras.callbacks.Callback):
    """Ends the process ahead of the last epoch's save, as a scheduler might."""

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        if epoch == EPOCHS - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def cross_validate(split: fashion_mnist.Split, runs: pathlib.Path, kill_in_fold: int | None) -> list[float]:
    x, y, scores = split.images.astype("float32") / 255, split.labels, []
    # An unseeded split would give other data at each start, which is refused.
    for fold, (train, held_out) in enumerate(KFold(FOLDS, shuffle=True, random_state=0).split(x), 1):
        model = fashion_mnist.build_model(seed=fold)
        model.compile(
            "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
        )
        sk.fit(
            model, x[train], y[train], batch_size=fashion_mnist.BATCH, epochs=EPOCHS, verbose=0,
            callbacks=[Kill()] if fold == kill_in_fold else [], model_dir=runs / f"fold-{fold}",
        )  # fmt: skip
        scores.append(model.evaluate(x[held_out], y[held_out], batch_size=1000, verbose=0)[1])
        print(f"Fold {fold}: accuracy {scores[-1]:.2%}", flush=True)
    return scores


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, help="the folder of the four IDX files")
    parser.add_argument(
        "--runs", type=pathlib.Path, default="runs/cross_validation", help="default: %(default)s"
    )
    parser.add_argument("--kill-in-fold", type=int, choices=range(1, FOLDS + 1))
    arguments = parser.parse_args(argv)
    try:
        data = fashion_mnist.load_data(arguments.data)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    scores = cross_validate(data.train, arguments.runs, arguments.kill_in_fold)
    print(f"Mean accuracy {np.mean(scores):.2%}, standard deviation {np.std(scores):.2%}")


if __name__ == "__main__":
    main()
