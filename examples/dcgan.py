"""Trains a DCGAN on scikit-learn's handwritten digits, in a loop of its own, with an average of the generator.

    python examples/dcgan.py

Kill it at any time and run the same command again: it ends with the same weights.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import stationkeep as sk

NOISE, BATCH = 32, 64


def make_generator() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((NOISE,)),
            keras.layers.Dense(2 * 2 * 64, use_bias=False),
            keras.layers.Reshape((2, 2, 64)),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Conv2DTranspose(32, 4, strides=2, padding="same", use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Conv2DTranspose(1, 4, strides=2, padding="same", activation="tanh"),
        ]
    )


def make_discriminator() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(32, 4, strides=2, padding="same"),
            keras.layers.LeakyReLU(0.2),
            keras.layers.Dropout(0.2),
            keras.layers.Conv2D(64, 4, strides=2, padding="same"),
            keras.layers.LeakyReLU(0.2),
            keras.layers.Flatten(),
            keras.layers.Dense(1),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model-dir", default="runs/dcgan")
    parser.add_argument("--epochs", type=int, default=60)
    arguments = parser.parse_args()

    keras.utils.set_random_seed(0)
    images = (load_digits().images[..., None] / 8 - 1).astype("float32")
    dataset = (
        tf.data.Dataset.from_tensor_slices(images).shuffle(len(images)).batch(BATCH, drop_remainder=True)
    )
    models = {"generator": make_generator(), "discriminator": make_discriminator()}
    optimizers = {name: keras.optimizers.Adam(1e-3, beta_1=0.5) for name in models}
    optimizers["generator"] = sk.optimization.ExponentialMovingAverage(
        optimizers["generator"], average_decay=0.99
    )
    generator, discriminator = models.values()
    # A checkpoint can hold a generator's state, and not that of `tf.random.normal`.
    noise = tf.random.Generator.from_seed(0)
    samples = tf.random.stateless_normal([500, NOISE], seed=[1, 2])

    def descend(name: str, loss: tf.Tensor, tape: tf.GradientTape) -> tf.Tensor:
        weights = models[name].trainable_variables
        optimizers[name].apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    @tf.function
    def discriminator_step(real: tf.Tensor) -> tf.Tensor:
        fake = generator(noise.normal([BATCH, NOISE]), training=True)
        with tf.GradientTape() as tape:
            on_real, on_fake = (discriminator(each, training=True) for each in (real, fake))
            loss = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
        return descend("discriminator", loss, tape)

    @tf.function
    def generator_step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            fake = generator(noise.normal([BATCH, NOISE]), training=True)
            loss = tf.reduce_mean(tf.nn.softplus(-discriminator(fake, training=True)))
        return descend("generator", loss, tape)

    def distance_to_a_digit() -> float:
        """Returns the mean distance from a generated image to the nearest real one."""
        fake, real = generator(samples).numpy().reshape(-1, 1, 64), images.reshape(1, -1, 64)
        return float(np.mean([np.linalg.norm(each - real, axis=-1).min() for each in fake]))

    with sk.CustomLoop(models, optimizers, model_dir=arguments.model_dir) as loop:
        discriminator_step, generator_step = loop.guard(discriminator_step), loop.guard(generator_step)
        for _ in loop.epochs(arguments.epochs):
            for real in loop.batches(dataset):
                discriminator_step(real)
                generator_step()
            loop.report(distance=distance_to_a_digit)  # A function is called with the averages in the model.

    with optimizers["generator"].averaged_weights():
        shades = ((generator(samples[:8]).numpy()[..., 0] + 1) * 2.49).astype(int)
    for row in np.hstack(list(shades)):
        print("".join(" .:o#"[shade] * 2 for shade in row))


if __name__ == "__main__":
    main()
