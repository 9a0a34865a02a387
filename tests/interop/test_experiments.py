"""Model Garden's own ResNet, BERT and segmentation experiments, shrunk, under both controllers and under Orbit."""

import functools
import shutil

import numpy as np
import official.nlp.configs.finetuning_experiments
import official.vision.configs.image_classification
import official.vision.configs.semantic_segmentation
import official.vision.tasks.image_classification
import official.vision.tasks.semantic_segmentation  # noqa: F401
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
    data |= {"aug_rand_hflip": False, "aug_crop": False, "deterministic": True}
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


def segmentation(directory):
    path, random = str(directory / "masks.tfrecord"), np.random.default_rng(0)
    with tf.io.TFRecordWriter(path) as writer:
        for _ in range(8):
            features = (example := tf.train.Example()).features.feature
            image, mask = (
                random.integers(0, top, (32, 32, depth), "uint8") for top, depth in ((255, 3), (3, 1))
            )
            features["image/encoded"].bytes_list.value.append(tf.io.encode_png(image).numpy())
            features["image/segmentation/class/encoded"].bytes_list.value.append(
                tf.io.encode_png(mask).numpy()
            )
            for side in ("height", "width"):
                features[f"image/{side}"].int64_list.value.append(32)
            writer.write(example.SerializeToString())
    data = {
        "input_path": path,
        "global_batch_size": 4,
        "dtype": "float32",
        "shuffle_buffer_size": 8,
        "seed": 1,
    }
    data |= {"output_size": [32, 32], "aug_rand_hflip": False, "aug_scale_min": 1.0, "aug_scale_max": 1.0}
    model = {
        "num_classes": 3,
        "input_size": [32, 32, 3],
        "backbone": {"resnet": {"model_id": 10, "depth_multiplier": 0.125}},
        "decoder": {"fpn": {"num_filters": 8}},
        "head": {"num_convs": 1, "num_filters": 8},
    }
    return {"model": model, "train_data": data | {"deterministic": True}, "init_checkpoint": None}, {}


EXPERIMENTS = {
    "resnet_imagenet": resnet,
    "bert/sentence_prediction": bert,
    "seg_resnetfpn_pascal": segmentation,
}


class Experiment:
    def __init__(self, name, root):
        self.name, self.root, (self.task_settings, self.loop) = name, root, EXPERIMENTS[name](root)
        self.loop |= {"steps_per_loop": 2, "summary_interval": 2, "checkpoint_interval": 2}
        self.loop |= {"preemption_on_demand_checkpoint": False}

    def run(
        self,
        directory,
        steps,
        controller,
        *,
        seed=7,
        data=None,
        actions=(),
        devices=1,
        mode="train",
        **settings,
    ):
        """Returns the model. `data` changes the task's dataset, and `outputs` gets those of the loops."""
        tf_keras.backend.clear_session()
        tf_keras.utils.set_random_seed(seed)
        params = exp_factory.get_exp_config(self.name)
        params.override({"task": self.task_settings, "trainer": self.loop | {"train_steps": steps}})
        params.override(settings)
        strategy = toy.mirrored([f"CPU:{index}" for index in range(devices)])
        with strategy.scope():
            self.task = task = task_factory.get_task(params.task)
        inputs, self.outputs = task.build_inputs, []
        task.build_inputs = lambda own, input_context=None: (data or (lambda same: same))(
            inputs(own, input_context)
        )
        note = lambda output: self.outputs.append({k: np.asarray(v).tolist() for k, v in output.items()})  # noqa: E731
        return train_lib.run_experiment(
            strategy, task, mode, params, str(self.root / directory), controller_cls=controller,
            train_actions=[*actions, note], eval_actions=[note],
        )[0]  # fmt: skip


@pytest.fixture(params=EXPERIMENTS)
def experiment(request, tmp_path):
    tf_keras.backend.experimental.enable_tf_random_generator()
    return Experiment(request.param, tmp_path)


def assert_same(first, second):
    np.testing.assert_equal(first.get_weights(), second.get_weights())
    assert all(np.isfinite(weight).all() for weight in first.get_weights())


def with_a_nan(data):
    """In the first floating-point part of batch 3."""

    def spoil(index, batch):
        parts = tf.nest.flatten(batch)
        first = next(place for place, part in enumerate(parts) if part.dtype.is_floating)
        parts[first] *= tf.where(index == 3, np.nan, 1.0)
        return tf.nest.pack_sequence_as(batch, parts)

    return data.enumerate().map(spoil)


def without_it(data):
    return data.enumerate().filter(lambda index, _: index != 3).map(lambda _, batch: batch)


@pytest.mark.parametrize("name", list(EXPERIMENTS)[:2])
def test_a_plain_controller_resumes_rolls_back_and_loads(name, tmp_path):
    """With one batch and no dropout, since it saves neither the position nor the seeds."""
    experiment, batches = Experiment(name, tmp_path), []

    def one_batch(data):
        batches[:] = batches or [next(iter(data))]
        return tf.data.Dataset.from_tensors(batches[0]).repeat()

    def run(*arguments, **named):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tf_keras.layers.Dropout, "call", lambda self, x, training=None: x)
            return experiment.run(*arguments, data=one_batch, **named)

    expected, halfway = run("unbroken", 8, orbit.Controller), run("ours", 4, sk.Controller)
    assert not np.array_equal(halfway.get_weights()[-1], expected.get_weights()[-1])
    shutil.copytree(tmp_path / "ours", tmp_path / "handed back")
    back = toy.Once(6, lambda run: (toy.poison(run), run.request_rollback("test")))
    assert_same(run("ours", 8, sk.Controller, seed=8, actions=[back]), expected)
    assert back.run.rollbacks == [4]
    assert_same(run("handed back", 8, orbit.Controller, seed=9), expected)
    sk.load_weights(fresh := experiment.task.build_model(), tmp_path / "ours")
    x = batches[0][0] if isinstance(batches[0], tuple) else batches[0]
    np.testing.assert_array_equal(fresh(x), expected(x))


def test_guarded_it_equals_orbit_and_resumes_exactly(experiment):
    expected, outputs = experiment.run("orbit", 8, orbit.Controller), experiment.outputs
    experiment.run("ours", 4, sk.GuardedController)
    assert experiment.outputs == outputs[:2]
    back = toy.Once(6, lambda run: (toy.poison(run), run.request_rollback("test")))
    assert_same(experiment.run("ours", 8, sk.GuardedController, actions=[back]), expected)
    assert not toy.events(experiment.root / "ours", "changed")
    assert experiment.outputs == [outputs[2], *outputs[2:]]


def test_a_nan_batch_is_as_if_it_had_never_come(experiment):
    if experiment.name.startswith("bert"):  # Only a regression has a label that can be NaN.
        experiment.task_settings["model"]["num_classes"] = 1
    expected = experiment.run("orbit", 7, orbit.Controller, data=without_it)
    diagnosing = functools.partial(sk.GuardedController, actions=[sk.actions.Diagnose()])
    assert_same(experiment.run("ours", 8, diagnosing, data=with_a_nan), expected)
    [found] = toy.events(experiment.root / "ours", "diagnosis")
    wrong = ("label", "label_ids", [0]) if experiment.name.startswith("bert") else ("input", "0", [0, 1])
    assert (found["step"], found["cause"], found["where"], found["rows"][:2]) == (4, *wrong)
    assert [output.get("skipped_steps") for output in experiment.outputs] == [None, 1, None, None]


def test_it_is_pruned_with_no_change_to_the_task(experiment):
    added = [sk.actions.MagnitudePruning(0.5, begin_step=0, end_step=4, frequency=2), sk.actions.SkipSpikes()]
    guarded = functools.partial(sk.GuardedController, actions=[sk.actions.Recovery(), *added])
    model = experiment.run("ours", 6, guarded)
    assert not toy.events(experiment.root / "ours", "rollback")
    kernels = [weight.numpy() for weight in model.trainable_weights if "kernel" in weight.name]
    assert kernels and all(np.sum(kernel == 0) == kernel.size // 2 for kernel in kernels)


@pytest.mark.parametrize("devices", [1, 3])
def test_stateful_dropout_and_a_clip_on_each_replica_equal_orbits(tmp_path, devices):
    tf_keras.backend.experimental.disable_tf_random_generator()
    experiment = Experiment("bert/sentence_prediction", tmp_path)
    experiment.task_settings["train_data"]["global_batch_size"] = 6
    expected, outputs = experiment.run("orbit", 4, orbit.Controller, devices=devices), experiment.outputs
    with pytest.warns(UserWarning, match="random ops whose state cannot be saved"):
        assert_same(experiment.run("ours", 4, sk.GuardedController, devices=devices), expected)
    assert experiment.outputs == outputs


def test_augmentation_that_cannot_be_saved_is_named_once(tmp_path):
    experiment = Experiment("resnet_imagenet", tmp_path)
    experiment.task_settings["train_data"]["aug_rand_hflip"] = True
    with pytest.warns(
        UserWarning, match="`train_dataset` draws from the stateful op RandomUniform"
    ) as caught:
        experiment.run("ours", 4, sk.GuardedController)
    assert sum("train_dataset" in str(each.message) for each in caught) == 1
