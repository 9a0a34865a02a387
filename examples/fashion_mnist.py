"""Trains a small network on Fashion-MNIST, prunes it to 80% sparsity, and scores its best export.

    python examples/fashion_mnist.py --data /usr/share/datasets/fashion-mnist

`--data` is a folder of the four IDX files, gzipped or not; Debian's dataset-fashion-mnist has them. Run the
same command again and it resumes. Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf.
"""

import argparse
import gzip
import math
import pathlib
import zlib
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions, optimization

IMAGE_SHAPE, CLASSES = (28, 28), 10
VALIDATION_IMAGES, BATCH, STEPS = 5000, 128, 4000


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class Data(NamedTuple):
    train: Split
    validation: Split
    test: Split


def read_idx(folder: pathlib.Path, name: str, item_shape: tuple[int, ...]) -> np.ndarray:
    """An IDX file of bytes, in which each item has `item_shape`."""
    path = next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)
    if path is None:
        raise FileNotFoundError(f"{folder} has neither {name} nor {name}.gz.")
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}.") from error
    axes = 1 + len(item_shape)
    header = 4 + 4 * axes
    if len(content) < header or content[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"{path} does not begin with the header of an IDX file of {axes}-dimensional bytes.")
    shape = tuple(np.frombuffer(content, ">u4", axes, offset=4).tolist())
    if shape[1:] != item_shape:
        raise ValueError(f"{path} holds items of shape {shape[1:]}, not {item_shape}.")
    if len(content) != (size := header + math.prod(shape)):
        raise ValueError(f"{path} is truncated or damaged: it has {len(content):,} bytes, not {size:,}.")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def read_split(folder: pathlib.Path, prefix: str, at_least: int) -> Split:
    images = read_idx(folder, f"{prefix}-images-idx3-ubyte", IMAGE_SHAPE)
    labels = read_idx(folder, f"{prefix}-labels-idx1-ubyte", ())
    if not len(images) == len(labels) >= at_least:
        raise ValueError(
            f"The {prefix} files in {folder} hold {len(images):,} images and {len(labels):,} labels. They need "
            f"the same number of each, and at least {at_least:,}."
        )
    if labels.max() >= CLASSES:
        raise ValueError(f"The {prefix} labels in {folder} go up to {labels.max()}, not {CLASSES - 1}.")
    return Split(images.reshape(len(images), -1), labels.astype(np.int32))


def load_data(folder: str | pathlib.Path) -> Data:
    """The last 5,000 training images are held out for validation."""
    folder = pathlib.Path(folder).expanduser()
    images, labels = read_split(folder, "train", at_least=VALIDATION_IMAGES + BATCH)
    return Data(
        Split(images[:-VALIDATION_IMAGES], labels[:-VALIDATION_IMAGES]),
        Split(images[-VALIDATION_IMAGES:], labels[-VALIDATION_IMAGES:]),
        read_split(folder, "t10k", at_least=1),
    )


def _scaled(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.cast(images, tf.float32) / 255, labels


def train_batches(split: Split, seed: int) -> tf.data.Dataset:
    """Endless. Each epoch permutes the indices, which is cheaper than a shuffle buffer of the images."""
    images, labels = map(tf.constant, split)

    def order(epoch: tf.Tensor) -> tf.Tensor:
        return tf.random.experimental.stateless_shuffle(tf.range(len(split.labels)), seed=[seed, epoch])

    indices = tf.data.Dataset.counter().map(order).unbatch().batch(BATCH)
    return indices.map(lambda rows: _scaled(tf.gather(images, rows), tf.gather(labels, rows)))


def eval_batches(split: Split) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(tuple(split)).batch(1000).map(_scaled)


def build_model(seed: int = 0) -> keras.Model:
    keras.utils.set_random_seed(seed)
    layers = [keras.Input([math.prod(IMAGE_SHAPE)])]
    for units in (256, 128):
        layers += [keras.layers.Dense(units), keras.layers.BatchNormalization(), keras.layers.ReLU()]
    return keras.Sequential([*layers, keras.layers.Dense(CLASSES, name="logits")])


def accuracy(model: keras.Model, split: Split) -> float:
    predicted = [np.argmax(model(images, training=False), axis=-1) for images, _ in eval_batches(split)]
    return float(np.mean(np.concatenate(predicted) == split.labels))


def sparsity(model: keras.Model) -> float:
    """The share of zeros in the kernels."""
    kernels = [weight.ravel() for weight in model.get_weights() if weight.ndim > 1]
    return float(np.mean(np.concatenate(kernels) == 0))


def train(data: Data, model_dir: str | pathlib.Path, seed: int) -> None:
    trainer = sk.Trainer(
        build_model(seed),
        optimizer=optimization.ExponentialMovingAverage(keras.optimizers.Adam(1e-3), average_decay=0.99),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
        train_data=train_batches(data.train, seed),
        eval_data=eval_batches(data.validation),
        model_dir=model_dir,
        actions=[
            actions.Recovery(),
            actions.MagnitudePruning(0.8, begin_step=500, end_step=2500),
            actions.EMACheckpointing(),
            actions.ExportBest("accuracy", mode="max", begin_step=2500),
        ],
    )
    trainer.fit(steps=STEPS, eval_interval=500)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, help="the folder of the four IDX files")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model-dir", help="default: runs/fashion_mnist/seed-SEED")
    arguments = parser.parse_args(argv)
    if not 0 <= arguments.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}, not {arguments.seed}.")
    model_dir = arguments.model_dir or f"runs/fashion_mnist/seed-{arguments.seed}"
    try:
        data = load_data(arguments.data)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    train(data, model_dir, arguments.seed)
    model = build_model()
    step = sk.load_weights(model, model_dir, which="best")
    score = accuracy(model, data.test)
    print(f"Best export: step {step}, test accuracy {score:.2%}, sparsity {sparsity(model):.2%}")


if __name__ == "__main__":
    main()
