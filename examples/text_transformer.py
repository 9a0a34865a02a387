"""Trains a small Transformer to continue text, byte by byte, in a loop of its own, with an average and pruning.

    python examples/text_transformer.py

By default it reads the language reference that comes with Python. Kill it at any time and run the same command again:
it ends with the same weights.
"""

import argparse
import pathlib
from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf

import stationkeep as sk

LENGTH, WIDTH, BATCH = 48, 64, 32


class Positions(keras.layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.offsets = self.add_weight(shape=(LENGTH, WIDTH), initializer="uniform")

    def call(self, embedded: tf.Tensor) -> tf.Tensor:
        return embedded + self.offsets


def make_model() -> keras.Model:
    layers, tokens = keras.layers, keras.Input((LENGTH,), dtype="int32")
    hidden = Positions()(layers.Embedding(256, WIDTH)(tokens))
    for _ in range(2):
        normal = layers.LayerNormalization()(hidden)
        hidden += layers.MultiHeadAttention(4, WIDTH // 4)(normal, normal, use_causal_mask=True)
        wide = layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(hidden))
        hidden += layers.Dropout(0.1)(layers.Dense(WIDTH)(wide))
    return keras.Model(tokens, layers.Dense(256)(layers.LayerNormalization()(hidden)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=pathlib.Path, help="a file to learn from")
    parser.add_argument("--model-dir", default="runs/text_transformer")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_bytes() if arguments.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) < (least := 3 * BATCH * (LENGTH + 1)):
        parser.error(f"The text has {len(text)} bytes, and needs at least {least}.")

    keras.utils.set_random_seed(0)
    lines = np.frombuffer(text, np.uint8)[: len(text) - len(text) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
    lines = np.random.permutation(lines).astype("int32")
    held_out, lines = lines[: 2 * BATCH], lines[2 * BATCH :]
    dataset = tf.data.Dataset.from_tensor_slices(lines).shuffle(len(lines)).repeat().batch(BATCH, True)
    model = make_model()
    optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.AdamW(3e-3), average_decay=0.98)

    def loss_of(batch: tf.Tensor, training: bool) -> tf.Tensor:
        logits = model(batch[:, :-1], training=training)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[:, 1:], logits))

    @tf.function
    def train_step(batch: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_of(batch, training=True)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    tenth = max(1, arguments.steps // 10)
    actions = [
        sk.actions.MagnitudePruning(0.5, begin_step=2 * tenth, end_step=6 * tenth, frequency=tenth),
        sk.actions.ExportBest("val_loss", "min", begin_step=6 * tenth),
    ]
    with sk.CustomLoop(
        model, optimizer, model_dir=arguments.model_dir, actions=actions, checkpoint_interval=tenth
    ) as loop:
        train_step = loop.guard(train_step)
        for batch in loop.steps(arguments.steps, dataset):
            train_step(batch)
            if loop.step % tenth == 0:
                loop.report(val_loss=lambda: loss_of(held_out, training=False))

    if loop.result.outcome == "completed":
        sk.load_weights(model, arguments.model_dir, which="best")
        written = held_out[0, :LENGTH].tolist()
        for _ in range(60):
            written.append(int(np.argmax(model.predict_on_batch(np.array([written[-LENGTH:]]))[0, -1])))
        print(repr(bytes(written).decode(errors="replace")))


if __name__ == "__main__":
    main()
