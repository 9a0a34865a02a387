"""Which weights an export gets, what it checks, what it refuses, and what it leaves alone."""

import os
import random
import shutil

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from stationkeep.optimization import ExponentialMovingAverage, PowerDecay
from tests import toy

Interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
X, Y = toy.arrays(20, seed=1)  # The toy trainer's evaluation data.


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with two averages, whose best export is the worst evaluation, and so not the last."""
    directory = tmp_path_factory.mktemp("run")
    optimizer = ExponentialMovingAverage(
        keras3.optimizers.Adam(0.01), average_decay={"slow": 0.9, "fast": 0.5}
    )
    added = [
        actions.ExportBest("validation_loss", "max"),
        actions.EvaluateAverages(),
        actions.PostHocSnapshots(5),
    ]
    toy.trainer(keras3, directory, optimizer=optimizer, actions=added).fit(40, eval_interval=10)
    return directory


def loss_of(model):
    return float(np.mean(tf.nn.sparse_softmax_cross_entropy_with_logits(Y, model(X))))


def loss_in(path):
    return loss_of(keras3.models.load_model(path))


def saved(model, directory):
    """Makes a directory that `load_weights` reads, without training."""
    tf.train.CheckpointManager(tf.train.Checkpoint(model=model), directory / "run", 1).save(1)
    return directory / "run"


def in_litert(path, x):
    runner = Interpreter(model_path=str(path)).get_signature_runner()
    return next(iter(runner(**dict.fromkeys(runner.get_input_details(), x)).values()))


@pytest.mark.parametrize(
    ("arguments", "step", "weights", "metric"),
    [
        ({}, 10, "slow", "validation_loss"),
        ({"which": "latest"}, 40, "slow", "validation_loss"),
        ({"which": 20, "averaged": "fast"}, 20, "fast", "validation_loss/fast"),
        ({"averaged": False}, 40, "live", "validation_loss/live"),
    ],
)
def test_the_file_scores_what_the_log_says(run, tmp_path, capsys, arguments, step, weights, metric):
    report = sk.export(toy.model(keras3, seed=9), run, tmp_path / "m.keras", **arguments)
    [logged] = (event["metrics"][metric] for event in toy.events(run, "eval") if event["step"] == step)
    assert (report.step, report.weights, report.score["validation_loss"]) == (
        step,
        weights,
        pytest.approx(logged),
    )
    assert loss_in(tmp_path / "m.keras") == pytest.approx(logged, rel=1e-5)
    assert (report.size, report.parameters) == (
        os.path.getsize(report.path),
        toy.model(keras3).count_params(),
    )
    printed = capsys.readouterr().out
    assert (
        f"step {step}, " in printed
        and f"validation_loss {logged:.4g}" in printed
        and "random input" in printed
    )


def test_the_directory_or_the_path_of_a_best_export(run, tmp_path):
    for source in (run / "best", run / "best/ckpt-10"):
        report = sk.export(toy.model(keras3), source, tmp_path / "m.keras")
        assert loss_in(report.path) == pytest.approx(report.score["validation_loss"], rel=1e-5)


def test_a_post_hoc_average(run, tmp_path):
    model = toy.model(keras3)
    sweep = sk.sweep_posthoc_average(model, run, loss_of, metric="loss", mode="min", sigma_rels=(0.07, 0.15))
    report = sk.export(model, run, tmp_path / "m.keras", averaged=sweep)
    assert loss_in(report.path) == pytest.approx(report.score["loss"], rel=1e-5)
    report = sk.export(model, run, tmp_path / "m.keras", averaged=PowerDecay(0.08), which=30)
    sk.load_posthoc_average(model, run, 0.08, step=30)
    assert (report.step, loss_in(report.path)) == (30, pytest.approx(loss_of(model), rel=1e-5))


def test_weights_that_early_stopping_restores_have_their_own_step_and_scores(keras, tmp_path):
    model = toy.model(keras)
    model.compile(
        keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True), metrics=["acc"]
    )
    worst = keras.callbacks.EarlyStopping(mode="max", patience=2, restore_best_weights=True)
    given = {"epochs": 9, "validation_data": toy.arrays(), "callbacks": [worst], "verbose": 0}
    history = sk.fit(model, *toy.arrays(), **given, model_dir=tmp_path / "run").history
    report = sk.export(toy.model(keras), tmp_path / "run", tmp_path / "m.keras")
    assert (report.step, len(history["loss"])) == (3, 3)
    assert report.score == {"validation_loss": history["val_loss"][0], "acc": history["val_acc"][0]}


def test_fit_scores_the_live_weights_of_use_ema_and_a_callback_may_restore_others(tmp_path):
    def fit(name, optimizer, *callbacks):
        model = toy.model(keras3)
        model.compile(optimizer, keras3.losses.SparseCategoricalCrossentropy(from_logits=True))
        given = {"epochs": 3, "validation_data": (X, Y), "callbacks": list(callbacks), "verbose": 0}
        history = sk.fit(
            model, *toy.arrays(), **given, model_dir=tmp_path / name, default_actions=False
        ).history
        return sk.export(model, tmp_path / name, tmp_path / "m.keras"), history["val_loss"]

    report, losses = fit("ema", keras3.optimizers.Adam(0.01, use_ema=True))
    assert (report.weights, loss_in(report.path)) == ("live", pytest.approx(losses[-1], rel=1e-5))
    worst = keras3.callbacks.EarlyStopping(mode="max", patience=5, restore_best_weights=True)
    report, losses = fit("restored", ExponentialMovingAverage(keras3.optimizers.Adam(0.01)), worst)
    assert (report.weights, report.step) == ("restored by a callback", 3)
    assert report.score == {"validation_loss": losses[0]}
    assert loss_in(report.path) == pytest.approx(losses[0], rel=1e-5) and losses[0] > losses[-1]


def test_a_run_and_a_target_behind_urls(run, tmp_path):
    home = f"ram://{tmp_path.name}"
    for file in filter(os.path.isfile, run.rglob("*")):
        tf.io.gfile.makedirs(os.path.dirname(target := f"{home}/run/{file.relative_to(run)}"))
        with tf.io.gfile.GFile(target, "wb") as copy:
            copy.write(file.read_bytes())
    for which in ("latest", None):  # The second replaces the first.
        for name in ("m.keras", "served"):
            report = sk.export(toy.model(keras3), f"{home}/run", f"{home}/{name}", which=which)
    tf.io.gfile.copy(f"{home}/m.keras", str(tmp_path / "m.keras"))
    served = tf.saved_model.load(f"{home}/served")
    assert [loss_in(tmp_path / "m.keras"), loss_of(served.serve)] == [
        pytest.approx(report.score["validation_loss"], rel=1e-5)
    ] * 2


def test_the_callers_model_trains_on_as_if_nothing_had_happened(keras, tmp_path):
    def build(words):
        lookup = keras.layers.StringLookup()
        lookup.adapt(words)
        first = keras.initializers.GlorotUniform(1)
        layers = [
            keras.layers.Embedding(5, 3, first),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.3, seed=1),
        ]
        model = keras.Sequential(
            [keras.Input([], dtype="string"), lookup, *layers, keras.layers.Dense(1, None, True, first)]
        )
        model.compile(keras.optimizers.Adam(0.1), "mse")
        return model

    toy.model(keras)  # It gives tf_keras's dropout a state.
    x, y = tf.constant(["a", "b", "c", "c"]), tf.range(4.0)
    sk.fit(
        build(["c", "c", "a"]), x, y, epochs=3, verbose=0, model_dir=tmp_path / "run", default_actions=False
    )
    model, twin = build(["b", "b", "a"]), build(["b", "b", "a"])
    optimizer, before = model.optimizer, random.getstate()
    for name in ("m.keras", "served"):
        with pytest.warns(UserWarning, match="another vocabulary"):
            sk.export(model, tmp_path / "run", tmp_path / name)
    assert random.getstate() == before and model.optimizer is optimizer
    assert model.layers[0].get_vocabulary() == twin.layers[0].get_vocabulary()
    states = []
    for each in (model, twin):
        each.train_on_batch(x, y)
        reader = tf.train.load_checkpoint(tf.train.Checkpoint(model=each).write(str(tmp_path / "after")))
        keys = [key for key in reader.get_variable_to_shape_map() if "OBJECT_GRAPH" not in key]
        states.append({key: reader.get_tensor(key) for key in keys})
    np.testing.assert_equal(*states)


def test_shrunk_and_quantized(keras, tmp_path):
    layers = [keras.layers.Dense(512), keras.layers.BatchNormalization(), keras.layers.ReLU()]
    model = keras.Sequential([keras.Input([64]), *layers, keras.layers.Dense(4)])
    x = np.random.default_rng(0).normal(size=(600, 64)).astype("float32")
    model.compile(ExponentialMovingAverage(keras.optimizers.Adam()), "mse")
    pruning = actions.MagnitudePruning(0.5, pattern="structured", begin_step=2, end_step=4)
    sk.fit(
        model, x, x[:, :4], verbose=0, model_dir=tmp_path / "run", actions=[pruning], default_actions=False
    )
    reports = {
        kind: sk.export(
            model, tmp_path / "run", tmp_path / f"{kind}.tflite", shrink=True, quantize=kind, data=x[:500]
        )
        for kind in (None, "float16", "int8")
    }
    assert reports[None].parameters == 64 * 256 + 5 * 256 + 256 * 4 + 4 and reports[None].sparsity == 0
    assert (
        reports["int8"].size < 0.4 * reports[None].size and reports["float16"].size < 0.6 * reports[None].size
    )
    for report in reports.values():
        found, own = in_litert(report.path, x[:500]), model(x[:500]).numpy()
        assert report.difference == pytest.approx(np.abs(found - own).max(), abs=1e-5) and report.rows == 500
        assert report.agreement == np.mean(found.argmax(1) == own.argmax(1)) > 0.9
    assert reports[None].difference < 1e-4 < reports["int8"].difference


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_model_of_mostly_zeros_gets_the_sparse_format(tmp_path, quantize):
    model = keras3.Sequential([keras3.Input([256]), keras3.layers.Dense(256)])
    kernel, bias = model.get_weights()
    generator = np.random.default_rng(0)
    model.set_weights([kernel * np.repeat(generator.random((64, 256)) < 0.05, 4, axis=0), bias])
    x = generator.normal(size=(64, 256)).astype("float32")
    report = sk.export(model, saved(model, tmp_path), tmp_path / "m.tflite", quantize=quantize, data=x)
    assert report.sparsity == pytest.approx(0.95, abs=0.01) and report.size < 0.1 * kernel.nbytes
    np.testing.assert_allclose(in_litert(report.path, x), model(x), atol=0.03 if quantize else 1e-5)


def test_a_recurrent_model_gives_the_same_outputs_at_every_call(keras, tmp_path):
    model = keras.Sequential([keras.Input([5, 2]), keras.layers.LSTM(4)])
    report = sk.export(model, saved(model, tmp_path), tmp_path / "m.tflite")
    runner, x = Interpreter(model_path=report.path).get_signature_runner(), np.ones([1, 5, 2], "float32")
    for _ in range(2):
        [found] = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
        np.testing.assert_allclose(found, model(x), atol=1e-5)
    assert "one row at a time" in report.notes[0]


def test_a_subclassed_model_with_two_inputs_and_a_random_output(keras, tmp_path):
    class Sampler(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.table = keras.layers.Embedding(5, 2)

        def call(self, inputs):
            mean = self.table(inputs[0]) * inputs[1]
            return mean, mean + tf.random.normal(tf.shape(mean))

    model, x = Sampler(), [np.arange(5, dtype="int32"), np.ones([5, 2], "float32")]
    model(list(map(tf.constant, x)))
    report = sk.export(model, saved(model, tmp_path), tmp_path / "served", data=x)
    served = tf.saved_model.load(report.path)
    np.testing.assert_array_equal(served.serve([a[:3] for a in x])[0], model.table.get_weights()[0][:3])
    assert report.notes == ["Output 1 is random at inference, so it was not compared."]


def test_what_a_format_cannot_hold_is_named_and_an_earlier_export_stays(keras, tmp_path):
    class Scale(keras.layers.Layer):
        def __init__(self, factor=1.0, **kwargs):
            super().__init__(**kwargs)
            self.factor = factor

        def call(self, x):
            return x * self.factor

        def get_config(self):  # It forgets the factor.
            return {"name": self.name}

    class NoDefault(Scale):
        def __init__(self, factor, **kwargs):
            super().__init__(factor, **kwargs)

    class InPython(keras.layers.Layer):
        def call(self, x):
            return tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape)

    def export(name, *layers, dtype="float32"):
        model = keras.Sequential([keras.Input([1], dtype=dtype), *layers, keras.layers.Dense(2)])
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return sk.export(model, saved(model, tmp_path), tmp_path / "out" / name)

    assert "custom_objects`: Scale." in export("m.keras", Scale()).notes[0]
    earlier = (tmp_path / "out/m.keras").read_bytes()
    words = keras.layers.TextVectorization(vocabulary=["a"], output_mode="count", name="words")
    for name, layer, message in [
        ("m.keras", Scale(3.0), "output 0 differs by up to"),
        ("m.keras", NoDefault(3.0, name="odd"), r"cannot hold the layer 'odd' \(NoDefault\)"),
        ("served", InPython(name="odd"), r"cannot hold the layer 'odd' \(InPython\).*PyFunc"),
        ("m.tflite", words, r"'words' \(TextVectorization\).*StringLower"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(name, layer, dtype="string" if layer is words else "float32")
    assert os.listdir(tmp_path / "out") == ["m.keras"] and (tmp_path / "out/m.keras").read_bytes() == earlier


def test_only_an_earlier_export_is_replaced(run, tmp_path):
    model = toy.model(keras3)
    model.save(tmp_path / "own.keras")
    tf.saved_model.save(tf.Module(), str(tmp_path / "own"))
    (tmp_path / "empty.tflite").touch()
    (tmp_path / "folder.keras").mkdir()
    (tmp_path / "file").write_text("notes")
    sk.export(model, run, tmp_path / "added")
    (tmp_path / "added/assets.extra/warmup").write_text("requests")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    for name in ("own.keras", "own", "empty.tflite", "folder.keras", "file", "added", run):
        with pytest.raises(FileExistsError, match="left as it is"):
            sk.export(model, run, tmp_path / name)
    assert contents() == before


@pytest.mark.parametrize("name", ["m.tflite", "served"])
def test_a_failed_write_leaves_the_earlier_export_and_no_litter(run, tmp_path, monkeypatch, name):
    def loss():
        if name == "served":
            served = tf.saved_model.load(str(tmp_path / name))
            return loss_of(served.serve)
        return loss_of(lambda x: in_litert(tmp_path / name, x))

    def failing(source, target, replace=os.replace):
        if target == str(tmp_path / name) and not failures:
            failures.append(source)
            raise PermissionError(13, "denied")
        replace(source, target)

    model, failures = toy.model(keras3), []
    first = sk.export(model, run, tmp_path / name)
    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(PermissionError):
        sk.export(model, run, tmp_path / name, which="latest")
    assert os.listdir(tmp_path) == [name] and loss() == pytest.approx(
        first.score["validation_loss"], rel=1e-4
    )
    second = sk.export(model, run, tmp_path / name, which="latest")
    assert os.listdir(tmp_path) == [name] and loss() == pytest.approx(
        second.score["validation_loss"], rel=1e-4
    )


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "must end in", {"path": "m.h5"}),
        (ValueError, "must end in", {"path": "m.KERAS"}),
        (ValueError, 'ends in ".tflite"', {"quantize": "int8"}),
        (ValueError, "'int8', 'float16'", {"path": "m.tflite", "quantize": True}),
        (ValueError, "needs `data`", {"path": "m.tflite", "quantize": "int8"}),
        (ValueError, "does not fit the model", {"data": X[:, :2]}),
        (ValueError, "no batch", {"data": X[:0]}),
        (TypeError, "`data` must be", {"data": 3}),
        (TypeError, "PowerDecay", {"averaged": 0.1}),
        (ValueError, "no average named", {"averaged": "other"}),
        (ValueError, "ends at a step", {"averaged": PowerDecay(0.1), "which": "best"}),
        (FileNotFoundError, "no checkpoint of step 7", {"which": 7}),
        (FileNotFoundError, "no directory", {"model_dir": "absent"}),
        (TypeError, "Keras model", {"model": tf.Module()}),
    ],
)
def test_bad_input(run, tmp_path, monkeypatch, error, message, changes):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        sk.export(**{"model": toy.model(keras3), "model_dir": run, "path": "m.keras"} | changes)
    assert not os.listdir(tmp_path)
