"""Trains a small classifier on scikit-learn's digits, through two accidents that are staged on purpose.

Run it again, or stop it with Ctrl-C and run it again: it resumes. Delete runs/digits to start afresh.
It needs `pip install "stationkeep[examples]"`.
"""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import stationkeep as sk
from stationkeep import actions, optimization

MODEL_DIR = "runs/digits"
NAN_BATCH, DIVERGENCE = 350, 1300


def spoil_one(index, batch):
    images, labels = batch
    is_bad = (index + 1 == NAN_BATCH) & (tf.range(len(labels)) == 17)
    return images * tf.where(is_bad, float("nan"), 1.0)[:, None], labels


class Sabotage(actions.Action):
    """Wrecks the weights, once."""

    when = actions.At(DIVERGENCE)
    rewinds = False  # Its state survives the rollback, so it does not strike again.
    state = {"done": False}

    def __call__(self, output):
        if not self.state["done"]:
            self.state["done"] = True
            kernel = self.run.model.layers[-1].kernel
            kernel.assign(kernel * -20)


keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
x, x_held_out, y, y_held_out = train_test_split((images / 16).astype("float32"), labels, random_state=0)
train = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0).repeat().batch(64)
train = train.enumerate().map(spoil_one)
validation = tf.data.Dataset.from_tensor_slices((x_held_out, y_held_out)).batch(256)

model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(10)]
)
trainer = sk.Trainer(
    model,
    optimizer=optimization.ExponentialMovingAverage(keras.optimizers.Adam(1e-3)),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
    train_data=train,
    eval_data=validation,
    model_dir=MODEL_DIR,
    actions=[
        actions.Recovery(loss_upper_bound=5),
        actions.Diagnose(),
        actions.MagnitudePruning(0.8, begin_step=500, end_step=2500),
        actions.EMACheckpointing(),
        actions.ExportBest("accuracy", mode="max", begin_step=2500),
        Sabotage(),
    ],
)
trainer.add_action(actions.LayerStats(), when=actions.Every(steps=100))
print(
    f"On purpose, batch {NAN_BATCH} has a row of NaN, and the run is made to diverge after step {DIVERGENCE}."
)
result = trainer.fit(steps=4000, eval_interval=500)

skipped = sum(row["skipped_steps"] for row in result.history)
print(
    f"\nThe run {result.outcome} at step {result.step}, with {skipped} skipped step and the divergence undone."
)
print(
    f"Accuracy {result.metrics['accuracy']:.1%} at {result.history[-1]['sparsity']:.0%} sparsity. To see more:"
)
print(f"  stationkeep explain {MODEL_DIR}")
print(f"  stationkeep inspect {MODEL_DIR}")
print(f"  stationkeep report {MODEL_DIR} -o runs/digits.html")
