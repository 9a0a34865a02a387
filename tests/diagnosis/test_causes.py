"""Each planted fault gets its cause, its place and its rows, through every way in."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions
from tests import runners, toy
from tests.diagnosis import planted
from tests.diagnosis.planted import FAULTS, batches, in_x, in_y, sequential, squared
from tests.real_models import test_corpus
from tests.trainers.keras_fit import scripts

pytestmark = pytest.mark.filterwarnings("error:`Diagnose`")


def found(directory):
    return [(e["step"], e["cause"], e["where"], e["rows"]) for e in toy.events(directory, "diagnosis")]


def train(keras, directory, model, data, *added, steps=6, loss=squared, optimizer=None, **options):
    added = [
        *added,
        *(
            []
            if any(isinstance(each, actions.Diagnose) for each in added)
            else [actions.Diagnose(save_batches=True)]
        ),
    ]
    trainer = sk.Trainer(
        model, optimizer=optimizer or keras.optimizers.SGD(0.0), loss=loss, train_data=data, model_dir=directory,
        actions=added, **{"progress": False, **options},
    )  # fmt: skip
    trainer.fit(steps)
    return found(directory)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault(keras, name, tmp_path):
    fault = FAULTS[name]
    data, optimizer = batches(fault.change, named=fault.named), keras.optimizers.SGD(fault.rate)
    if fault.rate:  # Only the planted step moves the weights.
        optimizer = keras.optimizers.SGD(
            keras.optimizers.schedules.PiecewiseConstantDecay([1], [0.0, fault.rate])
        )
        with pytest.raises(RuntimeError, match="not finite"):
            train(keras, tmp_path, fault.model(keras), data, optimizer=optimizer)
    else:
        train(keras, tmp_path, fault.model(keras), data, loss=fault.loss, optimizer=optimizer)
    assert found(tmp_path) == [(3, *fault.expected)]


def through_fit(keras, model, data, directory):
    model.compile(keras.optimizers.SGD(0.0), squared)
    sk.fit(model, data, verbose=0, model_dir=directory, actions=[actions.Diagnose(save_batches=True)])


def through_a_runner(keras, model, data, directory):
    class Runner(runners.Classifier):
        def loss_of(self, batch, training):
            return tf.reduce_mean(squared(batch[1], self.model(batch[0], training=training)))

    data = runners.spread(tf.distribute.get_strategy(), data.unbatch().batch(8))
    runner = Runner(keras, model, keras.optimizers.SGD(0.0), data)
    runners.controller(runner, directory, actions=[actions.Diagnose(save_batches=True)]).train(6)


WAYS = {
    "trainer": lambda keras, model, data, directory: train(keras, directory, model, data),
    "fit": through_fit,
    "runner": through_a_runner,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["one of two inputs", "in a nested model", "beside a residual connection"])
def test_through_each_way_on_two_replicas(keras, way, name, tmp_path):
    fault = FAULTS[name]
    with toy.mirrored(["/cpu:0", "/cpu:1"]).scope():
        WAYS[way](keras, fault.model(keras), batches(fault.change, named=fault.named), tmp_path)
    assert found(tmp_path) == [(3, *fault.expected)]
    with np.load(tmp_path / toy.events(tmp_path, "diagnosis")[0]["batch"], allow_pickle=False) as saved:
        x, y = list(batches(fault.change, named=fault.named))[2]
        expected = {f"input_{key}": value for key, value in (x if fault.named else {0: x}).items()}
        np.testing.assert_equal(dict(saved), tf.nest.map_structure(np.asarray, {**expected, "label_1": y}))


@pytest.mark.parametrize(
    "options", [{"jit_compile": True}, {"run_eagerly": True}, {"accumulation_steps": 2}], ids=str
)
def test_under_the_trainers_options(keras, options, tmp_path):
    fault, per_step = FAULTS["a log of zero"], options.get("accumulation_steps", 1)
    data = batches(fault.change, step=3 * per_step, steps=12)
    assert train(keras, tmp_path, fault.model(keras), data, **options) == [
        (3, "activation", "log", [2 + 8 * (per_step - 1)])
    ]


def test_the_replay_draws_the_same_dropout(keras, tmp_path):
    """Dropout makes the zeros, and the rows that get one differ from draw to draw."""
    tf_keras.backend.experimental.enable_tf_random_generator()
    build = sequential(lambda keras: keras.layers.Dropout(0.15, seed=2), planted.logarithm)
    dropped = build(keras).layers[0](tf.ones([8, planted.FEATURES]), training=True)
    rows = np.flatnonzero((dropped.numpy() == 0).any(1)).tolist()
    assert 0 < len(rows) < 8
    assert train(keras, tmp_path, build(keras), batches(), steps=1) == [(1, "activation", "log", rows)]


def test_a_step_that_is_finite_the_second_time_is_transient(keras, tmp_path):
    calls = iter(range(99))

    def flaky(x):
        return x * tf.numpy_function(lambda: np.float32(np.nan if next(calls) == 2 else 1), [], tf.float32)

    model = sequential(lambda keras: planted.op(keras, "flaky", lambda x: tf.reshape(flaky(x), [-1, 4])))(
        keras
    )
    assert train(keras, tmp_path, model, batches()) == [(3, "transient", "worker 0", [])]


def test_an_overflow_that_the_loss_scale_handles_is_no_incident(keras, tmp_path):
    model = sequential(lambda keras: planted.dense(keras, 4, "half", 1.0, dtype="mixed_float16"))(keras)
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.0), initial_scale=2.0**20)
    data = batches(in_x(np.nan, 2), step=12, steps=12)
    assert train(keras, tmp_path, model, data, steps=12, optimizer=optimizer) == [(12, "input", "0", [2])]
    assert toy.events(tmp_path, "skip")[0]["count"] > 2


def two_branches(keras):
    """The first feature reaches only `first`."""
    x = keras.Input((planted.FEATURES,))
    first = planted.dense(keras, 1, "first", 0.3)(planted.op(keras, "a", lambda x: x[:, :1])(x))
    rest = planted.dense(keras, 1, "rest", 0.3)(planted.op(keras, "b", lambda x: x[:, 1:])(x))
    return keras.Model(x, keras.layers.Add()([first, rest]))


def test_a_spike_that_is_skipped(keras, tmp_path):
    data = batches(in_x(300, 2, 5), step=20, steps=24)
    diagnosed = train(keras, tmp_path, two_branches(keras), data, actions.SkipSpikes(window=16), steps=24)
    assert diagnosed == [(20, "spike", "first/kernel", [2, 5])]


@pytest.mark.parametrize("step", [11, 17])
def test_a_rollback_names_the_first_step_that_was_out_of_line(keras, step, tmp_path):
    data, recovery = (
        batches(in_x(300, 4), step=step, steps=40),
        actions.Recovery(loss_upper_bound=10, skip_batches=10),
    )
    settings = {
        "steps": 30,
        "steps_per_loop": 10,
        "checkpoint_interval": 10,
        "optimizer": keras.optimizers.SGD(0.05),
    }
    assert train(keras, tmp_path, two_branches(keras), data, recovery, **settings) == [
        (step, "spike", "first/kernel", [4])
    ]
    assert [(event["step"], event["to_step"]) for event in toy.events(tmp_path, "rollback")] == [(20, 10)]


def test_a_rollback_for_a_slot_that_overflows_and_one_that_does_not_recur(keras, tmp_path):
    data = batches(in_y(1e19, 1), step=7, steps=40).map(lambda x, y: (x * 30, y))
    added = [actions.Recovery(skip_batches=5), toy.Once(15, toy.poison)]
    settings = {
        "steps": 20,
        "steps_per_loop": 5,
        "checkpoint_interval": 5,
        "optimizer": keras.optimizers.Adam(0.0),
    }
    assert train(keras, tmp_path, sequential()(keras), data, *added, **settings) == [
        (7, "update", "out/kernel", [1]),
        (15, "transient", "worker 0", []),
    ]


def test_later_incidents_are_only_counted_and_batches_can_stay_off_the_disk(tmp_path, capsys):
    data, model = batches().map(lambda x, y: (x * np.nan, y)), sequential()(tf_keras)
    for steps in (1, 5):
        train(tf_keras, tmp_path / "a", model, data, actions.Diagnose(2, True), steps=steps, progress=True)
    assert sorted(path.name for path in (tmp_path / "a/incidents").iterdir()) == ["step-1.npz", "step-2.npz"]
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("Step")] == [
        f"Step {step} skipped: rows 0, 1, 2, 3, 4 and 3 more of input '0' are NaN (counted within the batch)"
        for step in (1, 2)
    ]
    assert len(train(tf_keras, tmp_path / "b", model, data, actions.Diagnose())) == 6
    assert not (tmp_path / "b/incidents").exists()


def test_a_failure_of_its_own_is_a_warning(tmp_path):
    def only_in_a_graph(y, prediction):
        assert not tf.executing_eagerly() or not model.built or y.shape[0] != 8 or np.isfinite(y).all(), (
            "not eagerly"
        )
        return squared(y, prediction)

    with pytest.warns(UserWarning, match="`Diagnose` failed, and the run goes on.*not eagerly"):
        model = sequential()(tf_keras)
        assert train(tf_keras, tmp_path, model, batches(in_y(np.nan, 0)), loss=only_in_a_graph) == []
    assert toy.events(tmp_path, "end")[0]["outcome"] == "completed"


def test_text_and_ragged_data_are_saved_without_pickle(tmp_path):
    class Ragged(sk.Trainer):
        def compute_loss(self, batch, training):
            return tf.reduce_mean(self.model(tf.reduce_sum(batch["sizes"], 1)[:, None] * tf.ones([1, 4])))

    batch = {"name": ["é", "<b>"], "sizes": tf.ragged.constant([[1.0], [2.0, np.nan]])}
    data = tf.data.Dataset.from_tensors(batch)
    options = {"model_dir": tmp_path, "actions": [actions.Diagnose(save_batches=True)], "progress": False}
    Ragged(sequential()(tf_keras), optimizer=tf_keras.optimizers.SGD(), train_data=data, **options).fit(1)
    assert found(tmp_path) == [(1, "input", "sizes", [1])]
    with np.load(tmp_path / "incidents/step-1.npz", allow_pickle=False) as saved:
        assert [name.decode() for name in saved["input_name"]] == batch["name"]


@pytest.mark.parametrize("make", [scripts.gan, scripts.vae])
def test_a_models_own_step(keras, make, tmp_path):
    x = scripts.X[:24].copy()
    x[10, 2] = np.nan
    sk.fit(make(keras), x, batch_size=8, verbose=0, shuffle=False, model_dir=tmp_path)
    assert found(tmp_path) == [(2, "input", "0", [2])]


def test_a_transformer_with_a_broken_embedding_row(tmp_path):
    model, x = test_corpus.bert()
    x = {name: part.copy() for name, part in x.items()}
    x["token_ids"] = np.minimum(x["token_ids"], 48)
    x["token_ids"][11, 2] = 49
    table = model.backbone.token_embedding
    table.embeddings.assign(tf.tensor_scatter_nd_update(table.embeddings.value, [[49]], [[3e38, -3e38] * 8]))
    model.compile("sgd", "sparse_categorical_crossentropy", jit_compile=False)
    sk.fit(model, x, np.arange(16) % 3, 8, verbose=0, shuffle=False, model_dir=tmp_path)
    assert found(tmp_path) == [(2, "activation", "embeddings_layer_norm", [3])]


def test_a_real_architecture(tmp_path):
    model = tf_keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=3)
    x = np.random.default_rng(0).uniform(0, 1, (16, 32, 32, 3)).astype("float32")
    x[5, 3, 3, 1], x[10] = np.nan, 3e38
    model.compile("sgd", "sparse_categorical_crossentropy")
    sk.fit(model, x, np.arange(16) % 3, 8, verbose=0, shuffle=False, model_dir=tmp_path)
    first, second = found(tmp_path)
    assert (
        first == (1, "input", "0", [5])
        and second[1::2] == ("activation", [2])
        and second[2].startswith("conv1")
    )
