"""The functions of a hand-written training loop, as TensorFlow's guides have them."""

import tensorflow as tf

from tests import toy


def cross_entropy(y, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)


def train_step_of(model, optimizer, compile=tf.function):
    """Under a strategy, it takes a distributed batch and calls `strategy.run`."""
    strategy = tf.distribute.get_strategy()

    def descend(x, y):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(cross_entropy(y, model(x, training=True)))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    def train_step(x, y):
        return strategy.reduce("SUM", strategy.run(descend, (x, y)), axis=None)

    return compile(train_step if tf.distribute.has_strategy() else descend)


def validation_loss(model):
    x, y = toy.arrays(20, seed=1)
    return float(tf.reduce_mean(cross_entropy(y, model(x, training=False))))
