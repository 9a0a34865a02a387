"""A loaded or resumed model computes with the saved vocabularies, statistics and bin boundaries."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from tests import toy

NUMBERS = (np.random.default_rng(0).normal(size=(32, 2)) * 5 + 40).astype("float32")
WORDS = np.array(["red", "green", "blue", "red"] * 8, object)[:, None]


def adapted(layer, data):
    layer.adapt(tf.constant(data))
    return layer


# The input; the layer that is trained with; and another that the weights are loaded beside.
CASES = {
    "not adapted": (NUMBERS, lambda k: adapted(k.Normalization(), NUMBERS), lambda k: k.Normalization()),
    "other statistics": (
        NUMBERS,
        lambda k: k.Normalization(mean=40.0, variance=25.0),
        lambda k: k.Normalization(mean=0.0, variance=1.0),
    ),
    "other bins": (
        NUMBERS,
        lambda k: adapted(k.Discretization(num_bins=4), NUMBERS),
        lambda k: adapted(k.Discretization(num_bins=4), NUMBERS + 9),
    ),
    "another order": (
        WORDS,
        lambda k: k.StringLookup(vocabulary=["red", "green", "blue"]),
        lambda k: k.StringLookup(vocabulary=["blue", "red", "green"]),
    ),
    "no vocabulary": (
        WORDS,
        lambda k: adapted(k.TextVectorization(output_sequence_length=1), WORDS),
        lambda k: k.TextVectorization(output_sequence_length=1),
    ),
    "other weights of words": (
        WORDS,
        lambda k: adapted(k.TextVectorization(output_mode="tf_idf"), WORDS),
        lambda k: adapted(k.TextVectorization(output_mode="tf_idf"), WORDS[[0, 1, 1, 2, 2, 2]]),
    ),
}


def network(keras, x, layer):
    inputs = keras.Input(x.shape[1:], dtype=tf.as_dtype(x.dtype).name)
    values = layer(inputs)
    if "int" in str(values.dtype):
        values = keras.layers.Flatten()(keras.layers.Embedding(8, 2)(values))
    return keras.Model(inputs, keras.layers.Dense(1)(values))


def trainer(keras, model, x, directory, **arguments):
    data = tf.data.Dataset.from_tensor_slices((x, np.arange(32, dtype="float32")[:, None] % 4)).batch(8)
    settings = {"loss": "mse", "metrics": (), "train_data": data.repeat(), "eval_data": data}
    return toy.trainer(
        keras, directory, model=model, optimizer=keras.optimizers.Adam(), **settings, **arguments
    )


@pytest.mark.parametrize("case", CASES)
def test_it_predicts_and_trains_as_the_saved_model(keras, case, tmp_path):
    x, own, other = CASES[case]
    model, inputs = network(keras, x, own(keras.layers)), tf.constant(x)
    first = trainer(keras, model, x, tmp_path, actions=[actions.ExportBest("validation_loss", "min")])
    first.fit(10)

    fresh = network(keras, x, other(keras.layers))
    if case != "no vocabulary":
        assert not np.allclose(fresh.predict(inputs, verbose=0), model(inputs))  # It is traced now.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sk.load_weights(fresh, tmp_path, which="best")
    named = [
        each
        for each in caught
        if f"The layer {fresh.layers[1].name!r}" in str(each.message) or "string_lookup" in str(each.message)
    ]
    assert len(named) == (0 if case.startswith("no") else 1)
    np.testing.assert_allclose(fresh.predict(inputs, verbose=0), model(inputs), rtol=1e-5, atol=1e-6)

    options = (
        {"on_change": "apply"} if case == "other statistics" else {}
    )  # They are arguments, so it is an edit.
    resumed = trainer(
        keras, network(keras, x, other(keras.layers)), x, tmp_path, checkpoint_interval=None, **options
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The layer")
        resumed.fit(20)
    for path in tmp_path.glob("ckpt-20.*"):
        path.unlink()
    with pytest.warns(UserWarning, match="Passing over"):
        first.fit(20)
    np.testing.assert_array_equal(resumed.model(inputs), model(inputs))


@pytest.mark.parametrize("case", ["other statistics", "another order"])
@pytest.mark.filterwarnings("ignore:The layer")
def test_and_so_does_a_keras_file_of_it(keras, case, tmp_path):
    x, own, other = CASES[case]
    trainer(keras, model := network(keras, x, own(keras.layers)), x, tmp_path).fit(5)
    sk.load_weights(fresh := network(keras, x, other(keras.layers)), tmp_path)
    fresh.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(tf.constant(x)), model(tf.constant(x)))


def test_traces_from_before_the_load_are_dropped(keras, tmp_path):
    class Plain(keras.Model):
        def __init__(self, norm):
            super().__init__()
            self.norm, self.dense = norm, keras.layers.Dense(1)

        def call(self, x, training=False):
            return self.dense(self.norm(x))

    class Compiled(Plain):  # Keras 3 cannot train it.
        call = tf.function(Plain.call)

    expected = trainer(keras, Plain(adapted(keras.layers.Normalization(), NUMBERS)), NUMBERS, tmp_path).fit(5)
    (norm := keras.layers.Normalization()).build((None, 2))
    reader = trainer(keras, Compiled(norm), NUMBERS, None)
    assert reader.evaluate() != expected.metrics
    sk.load_weights(reader.model, tmp_path)
    assert reader.evaluate() == expected.metrics


def test_a_vocabulary_that_cannot_be_put_back_names_its_layer(keras, tmp_path):
    def lookup(**options):
        return network(keras, WORDS, keras.layers.StringLookup(vocabulary=["red"], name="colours", **options))

    trainer(keras, lookup(), WORDS, tmp_path).fit(5)
    with pytest.raises(ValueError, match="'colours' was saved with a vocabulary that starts at index 1"):
        sk.load_weights(lookup(num_oov_indices=2), tmp_path)


@pytest.mark.parametrize("is_built", [False, True])
def test_a_table_is_loaded_and_the_optimizer_is_not(keras, is_built, tmp_path):
    def compiled(rate):
        model = network(keras, WORDS, adapted(keras.layers.StringLookup(), WORDS))
        model.seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
        model.compile(keras.optimizers.Adam(rate), "mse")
        return model

    x, y = tf.constant(WORDS), tf.range(32.0)
    (trained := compiled(0.1)).seen.insert(["red"], tf.constant([7], tf.int64))
    sk.fit(trained, x, y, batch_size=8, model_dir=tmp_path, verbose=0)
    tuned, twin = compiled(1e-4), compiled(1e-4)
    if is_built:
        tuned.optimizer.build(tuned.trainable_variables)
    sk.load_weights(tuned, tmp_path)
    twin.set_weights(trained.get_weights())
    assert tuned.seen.lookup(tf.constant("red")) == 7
    for model in (tuned, twin):
        model.fit(x, y, verbose=0, shuffle=False)
    np.testing.assert_equal(tuned.get_weights(), twin.get_weights())
