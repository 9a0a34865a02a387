"""Model Garden's own ResNet and BERT experiments, shrunk: each resumes, rolls back and loads, as under Orbit."""

import shutil

import numpy as np
import official.nlp.configs.finetuning_experiments
import official.vision.configs.image_classification
import official.vision.tasks.image_classification  # noqa: F401
import orbit
import pytest
import tensorflow as tf
import tf_keras
from official.core import exp_factory, task_factory, train_lib

import stationkeep as sk
from tests import toy


def resnet(directory):
    path, random = str(directory / "images.tfrecord"), np.random.default_rng(0)
    with tf.io.TFRecordWriter(path) as writer:
        for label in range(8):
            features = (example := tf.train.Example()).features.feature
            image = tf.io.encode_jpeg(random.integers(0, 255, (32, 32, 3), "uint8"))
            features["image/encoded"].bytes_list.value.append(image.numpy())
            features["image/class/label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
    data = {
        "input_path": path,
        "global_batch_size": 8,
        "dtype": "float32",
        "shuffle_buffer_size": 8,
        "seed": 1,
    }
    data |= {"aug_rand_hflip": False, "aug_crop": False}
    backbone = {"resnet": {"model_id": 10, "depth_multiplier": 0.125}}
    return {
        "model": {"num_classes": 10, "input_size": [32, 32, 3], "backbone": backbone},
        "train_data": data,
    }, {}


def bert(directory):
    encoder = {"vocab_size": 50, "hidden_size": 8, "num_layers": 1, "num_attention_heads": 2}
    encoder |= {"intermediate_size": 8}
    task = {"model": {"encoder": {"bert": encoder}, "num_classes": 2}}
    task["train_data"] = {"input_path": "dummy", "seq_length": 8, "global_batch_size": 4}
    rates = {
        "learning_rate": {"polynomial": {"decay_steps": 100}},
        "warmup": {"polynomial": {"warmup_steps": 2}},
    }
    return task, {"optimizer_config": rates}


def without_dropout(model):
    """Model Garden's draws from random ops whose state no checkpoint holds."""
    for layer in model.submodules:
        if isinstance(layer, tf_keras.layers.Dropout):
            layer.rate = 0.0
    return model


EXPERIMENTS = {"resnet_imagenet": resnet, "bert/sentence_prediction": bert}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_it_resumes_rolls_back_and_loads(name, tmp_path):
    task_settings, loop = EXPERIMENTS[name](tmp_path)
    loop |= {"steps_per_loop": 2, "summary_interval": 2, "checkpoint_interval": 2}
    loop |= {"preemption_on_demand_checkpoint": False}
    batches = []

    def run(directory, steps, controller, seed, actions=None):
        tf_keras.backend.clear_session()
        tf_keras.utils.set_random_seed(seed)
        params = exp_factory.get_exp_config(name)
        params.override({"task": task_settings, "trainer": loop | {"train_steps": steps}})
        task, strategy = task_factory.get_task(params.task), tf.distribute.MirroredStrategy(["CPU:0"])
        build = task.build_model
        task.build_model = lambda: without_dropout(build())
        # One batch throughout, since a runner starts its data again when it resumes.
        batches[:] = batches or [next(iter(task.build_inputs(params.task.train_data)))]
        task.build_inputs = lambda *_, **__: tf.data.Dataset.from_tensors(batches[0]).repeat()
        path = str(tmp_path / directory)
        model, _ = train_lib.run_experiment(
            strategy, task, "train", params, path, train_actions=actions, controller_cls=controller
        )
        return task, model

    _, expected = run("unbroken", 8, orbit.Controller, seed=7)
    _, halfway = run("ours", 4, sk.Controller, seed=7)
    assert not np.array_equal(halfway.get_weights()[-1], expected.get_weights()[-1])
    shutil.copytree(tmp_path / "ours", tmp_path / "handed back")
    back = toy.Once(6, lambda run: (toy.poison(run), run.request_rollback("test")))
    task, resumed = run("ours", 8, sk.Controller, seed=8, actions=[back])
    assert back.run.rollbacks == [4]
    np.testing.assert_equal(resumed.get_weights(), expected.get_weights())
    np.testing.assert_equal(
        run("handed back", 8, orbit.Controller, seed=9)[1].get_weights(), expected.get_weights()
    )

    sk.load_weights(fresh := task.build_model(), tmp_path / "ours")
    x = batches[0][0] if isinstance(batches[0], tuple) else batches[0]
    np.testing.assert_array_equal(fresh(x), expected(x))
