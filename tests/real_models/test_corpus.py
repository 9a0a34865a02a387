"""Real architectures, shrunk: each trains, stops, resumes exactly, rolls back, and loads into a fresh model."""

import shutil
import time

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions
from tests import toy

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.uniform(0, 255, (16, 32, 32, 3)).astype("float32")
TOKENS = RANDOM.integers(1, 50, (16, 8)).astype("int32")
WORDS = ["orbit", "drift", "burn", "thrust", "apogee", "fuel"]


def mobilenet():
    options = {"weights": None, "classes": 3, "classifier_activation": None}
    return tf_keras.applications.MobileNet((32, 32, 3), alpha=0.25, **options), IMAGES


def efficientnet():
    """It has a `Normalization` layer, squeeze-and-excite blocks and stochastic depth."""
    options = {"weights": None, "classes": 3, "classifier_activation": None, "input_shape": (32, 32, 3)}
    block = {"kernel_size": 3, "expand_ratio": 2, "id_skip": True, "se_ratio": 0.25}
    blocks = [
        block | {"repeats": 2, "filters_in": 32, "filters_out": 8, "strides": 1},
        block | {"repeats": 1, "filters_in": 8, "filters_out": 16, "strides": 2},
    ]
    from keras.src.applications.efficientnet import EfficientNet  # The public names fix the size.

    return EfficientNet(1.0, 1.0, 32, blocks_args=blocks, **options), IMAGES


def bert():
    keras_hub = toy.keras_hub()
    backbone = keras_hub.models.BertBackbone(50, 1, 2, 16, 16, max_sequence_length=8)
    inputs = {"token_ids": TOKENS, "segment_ids": TOKENS * 0, "padding_mask": (TOKENS > 5).astype("int32")}
    return keras_hub.models.BertTextClassifier(backbone, num_classes=3, preprocessor=None), inputs


def text(keras):
    """Its vocabularies come in another order at each start, as those made from a `set` do."""
    layers, order = keras.layers, np.random.permutation(WORDS).tolist()
    words = np.array(WORDS, object)
    data = {"text": np.array([" ".join(words[row[: 2 + row[0] % 4] % 6]) for row in TOKENS], object)[:, None]}
    data |= {"tag": words[TOKENS[:, :1] % 6], "size": TOKENS[:, :2].astype("float32")}
    inputs = {
        name: keras.Input(x.shape[1:], dtype=tf.as_dtype(x.dtype).name, name=name) for name, x in data.items()
    }
    tokens = layers.TextVectorization(vocabulary=order, output_sequence_length=6)(inputs["text"])
    (norm := layers.Normalization()).adapt(data["size"] + np.random.rand())
    features = [
        layers.GRU(4)(layers.Embedding(8, 4, mask_zero=True)(tokens)),
        layers.StringLookup(vocabulary=order, output_mode="multi_hot")(inputs["tag"]),
        norm(inputs["size"]),
    ]
    features[1] = layers.Activation("linear")(features[1])
    return keras.Model(inputs, layers.Dense(3)(layers.Dropout(0.1)(layers.Concatenate()(features)))), data


CORPUS = {
    "MobileNet": (tf_keras, mobilenet),
    "EfficientNet": (keras3, efficientnet),
    "BERT": (keras3, bert),
    "text in tf_keras": (tf_keras, lambda: text(tf_keras)),
    "text in Keras 3": (keras3, lambda: text(keras3)),
}


@pytest.mark.parametrize("name", CORPUS)
@pytest.mark.filterwarnings("ignore:The layer .* had another", "error:(A resumed|The saved pos|`train_data`)")
def test_it_resumes_rolls_back_and_loads(name, tmp_path):
    keras, build = CORPUS[name]
    tf_keras.backend.experimental.enable_tf_random_generator()

    def trainer(seed, *added):
        np.random.seed(seed)
        model, x = build()
        data = tf.data.Dataset.from_tensor_slices((x, TOKENS[:, 0] % 3))
        settings = {"steps_per_loop": 2, "checkpoint_interval": 4, "eval_data": None, "actions": added}
        return toy.trainer(
            keras,
            tmp_path / "run",
            model=model,
            train_data=data.shuffle(16, seed=1).repeat().batch(4),
            **settings,
        )

    first = trainer(0, toy.Once(4, lambda run: run.request_stop("to resume")))
    assert first.fit(6).outcome == "stopped"
    halfway = toy.saved_state(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "halfway")
    first.fit(8)
    unbroken = toy.saved_state(tmp_path / "run")
    assert sum(not np.array_equal(halfway[key], unbroken[key]) for key in halfway) > 10

    shutil.rmtree(tmp_path / "run")
    shutil.copytree(tmp_path / "halfway", tmp_path / "run")
    trainer(1, actions.Recovery(), toy.Once(6, toy.poison)).fit(8)
    assert [event["to_step"] for event in toy.events(tmp_path / "run", "rollback")] == [4]
    toy.assert_same_state(tmp_path / "run", unbroken, ignore=["Recovery", "Recovery/0"])

    np.random.seed(2)
    fresh, x = build()
    sk.load_weights(fresh, tmp_path / "run")
    x = tf.nest.map_structure(tf.constant, x)
    np.testing.assert_array_equal(fresh(x), first.model(x))


@pytest.mark.parametrize("name", CORPUS)
@pytest.mark.filterwarnings("ignore:The layer .* had another", "error:(A resumed|The saved pos|`x`)")
def test_the_same_through_fit(name, tmp_path):
    keras, build = CORPUS[name]
    tf_keras.backend.experimental.enable_tf_random_generator()

    def fit(seed, *added):
        np.random.seed(seed)
        model, x = build()
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
        x = tf.nest.map_structure(tf.constant, x)
        settings = {"model_dir": tmp_path / "run", "checkpoint_interval": 3, "actions": added}
        sk.fit(model, x, TOKENS[:, 0] % 3, batch_size=4, epochs=2, verbose=0, **settings)
        return model, x

    def copy(run):
        while (
            not (tmp_path / "run/ckpt-3.index").exists() or (tmp_path / "run/_stationkeep/staging").exists()
        ):
            time.sleep(0.05)
        shutil.copytree(tmp_path / "run", tmp_path / "in mid-epoch")

    unbroken, x = fit(0, toy.Once(5, copy), toy.Once(7, id))  # Both runs end a loop at step 7.
    expected = toy.saved_state(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "in mid-epoch").rename(tmp_path / "run")
    resumed, _ = fit(1, toy.Once(7, toy.poison))
    assert [event["step"] for event in toy.events(tmp_path / "run", "restore")] == [3]
    assert [event["to_step"] for event in toy.events(tmp_path / "run", "rollback")] == [6]
    toy.assert_same_state(tmp_path / "run", expected, ignore=["Recovery", "Recovery/0", "Diagnose"])
    assert resumed.history.history == unbroken.history.history

    np.random.seed(2)
    sk.load_weights(fresh := build()[0], tmp_path / "run")
    np.testing.assert_array_equal(fresh(x), unbroken(x))
