"""A researcher's script, with nothing seeded. Its arguments are a data folder, a directory for runs, and the epochs."""

import pathlib
import sys
import time

import keras as keras3
import numpy as np
import tensorflow as tf
import tf_keras

import stationkeep as sk

DATA, RUNS, EPOCHS = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), int(sys.argv[3])
WEIGHTS = {"absolute": 0.3, "squared": 0.7, "soft": 0.1}
WORDS = {"north", "south", "east", "west", "up", "down"}


def loss(y, logits):
    error = tf.one_hot(tf.reshape(tf.cast(y, tf.int32), [-1]), 2) - logits
    terms = {"absolute": tf.abs, "squared": tf.square, "soft": tf.nn.softplus}
    return sum(WEIGHTS[name] * terms[name](error) for name in set(WEIGHTS))


def schedule(epoch, rate):
    return rate * 0.5 if epoch in {1, 2, 9} else rate


def images(keras):
    layers, flip = keras.layers, keras.layers.RandomFlip()
    data = keras.utils.image_dataset_from_directory(DATA, image_size=(32, 32), batch_size=4)
    base = keras.applications.MobileNet(
        (32, 32, 3), alpha=0.25, weights=None, include_top=False, pooling="avg"
    )
    base.trainable = False
    model = keras.Sequential([layers.RandomRotation(0.1), base, layers.Dropout(0.2), layers.Dense(2)])
    return model, data.map(lambda x, y: (tf.image.random_brightness(flip(x), 0.1), y))


def texts(keras):
    layers, tokens = keras.layers, keras.Input((3,), dtype="string")
    x = layers.Embedding(7, 8)(layers.StringLookup(vocabulary=list(WORDS))(tokens))
    x = layers.GRU(4)(layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x))
    rows = np.resize(sorted(WORDS), (8, 3)), np.arange(8) % 2
    return keras.Model(tokens, layers.Dense(2)(x)), tf.data.Dataset.from_tensor_slices(rows).shuffle(8).batch(
        4
    )


for keras in (keras3, tf_keras):
    for build in (images, texts):
        model, data = build(keras)
        model.compile(keras.optimizers.Adam(), loss)
        callbacks = [
            keras.callbacks.LearningRateScheduler(schedule),
            keras.callbacks.EarlyStopping("loss", patience=9),
            keras.callbacks.CSVLogger(str(RUNS / f"{time.time()}.csv")),
        ]
        directory = RUNS / f"{keras.__name__}-{build.__name__}"
        history = sk.fit(model, data, epochs=EPOCHS, callbacks=callbacks, verbose=0, model_dir=directory)
        print("epochs", history.epoch)
