"""What the model brings to a call: its computation, its frozen weights, and what it has learnt elsewhere."""

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import toy
from tests.experiment.scripts import X, Y, assert_same_weights, causes, mlp, refusal

IN_ORDER = {"batch_size": 8, "shuffle": False, "verbose": 0}


def fit(model, directory, epochs=1, x=X, **options):
    return sk.fit(model, x, Y, epochs=epochs, model_dir=directory, **IN_ORDER, **options)


def compiled(keras, *layers, loss=None, inputs=(toy.FEATURES,), **options):
    model = keras.Sequential([keras.Input(inputs), *layers, keras.layers.Dense(toy.CLASSES)])
    model.compile("sgd", loss or keras.losses.SparseCategoricalCrossentropy(True), **options)
    return model


def test_wiring_gradients_branches_and_metrics_are_part_of_the_step(keras, tmp_path):
    def model(swaps=False, reversal=0.5, in_branch=2.0, table=1.0, metrics=(), limit=3):
        @tf.custom_gradient
        def reversing(x):
            return x, lambda dy: -reversal * dy

        class Body(keras.layers.Layer):
            def __init__(self):
                super().__init__()
                self.a, self.b, self.table = (
                    keras.layers.Dense(6),
                    keras.layers.Dense(6),
                    np.full((50, 6), table, "f"),
                )

            def build(self, shape):
                self.a.build(shape), self.b.build(shape)

            def call(self, x):
                x = reversing(self.a(self.b(x)) if swaps else self.b(self.a(x))) + tf.reduce_mean(
                    self.table, 0
                )
                return tf.cond(tf.reduce_sum(x) > 0, lambda: x * in_branch, lambda: x)

        constrained = keras.layers.Dense(4, kernel_constraint=keras.constraints.MaxNorm(limit))
        return compiled(keras, Body(), constrained, metrics=list(metrics))

    fit(model(), tmp_path)
    edits = {
        "swaps": True,
        "reversal": 1.0,
        "in_branch": 3.0,
        "table": 2.0,
        "metrics": ["accuracy"],
        "limit": 2,
    }
    for name, value in edits.items():
        assert causes(refusal(tmp_path, lambda: fit(model(**{name: value}), tmp_path)))  # noqa: B023
    assert fit(model(), tmp_path, 2).epoch == [0, 1]


def test_the_order_of_a_sum_is_no_edit(keras, tmp_path):
    def model(names):
        terms = {"a": lambda d: tf.abs(d) * 0.3, "b": lambda d: tf.square(d) * 0.7, "c": tf.nn.softplus}
        return compiled(keras, loss=lambda y, p: sum(terms[name](p - 1) for name in names))

    for epochs, names in enumerate(("abc", "cab", "bca"), 1):
        assert len(fit(model(names), tmp_path, epochs).epoch) == epochs
    assert refusal(tmp_path, lambda: fit(model("ab"), tmp_path))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_layer_that_is_frozen_as_it_was_drawn_is_an_edit(keras, tmp_path):
    def model():
        layers = keras.layers

        class Features(layers.Layer):
            def build(self, shape):
                self.drawn = self.add_weight(
                    name="w", shape=(4, 8), initializer="random_normal", trainable=False
                )
                self.attention, self.online, self.target = (
                    layers.MultiHeadAttention(2, 4),
                    layers.Dense(8),
                    layers.Dense(8),
                )
                self.attention.trainable = self.target.trainable = False

            def call(self, x):
                x = self.attention(x, x) @ self.drawn
                return self.online(x) + self.target(x)

        frozen = [
            layers.Reshape((6, 1)),
            layers.Conv1D(4, 2),
            layers.SeparableConv1D(4, 2),
            layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
            layers.GRU(4, return_sequences=True, dropout=0.1),
            layers.BatchNormalization(),
        ]
        for layer in frozen:
            layer.trainable = False
        built = compiled(keras, *frozen, features := Features(), layers.Dropout(0.1), layers.Flatten())
        built(X[:1])
        features.target.set_weights(features.online.get_weights())
        return built

    tf.random.set_seed(None)
    first = model()
    for epochs, each in enumerate((first, first, model(), model()), 1):
        assert len(fit(each, tmp_path, epochs).epoch) == epochs


def test_frozen_weights_from_a_matrix_a_seed_a_teacher_or_a_variable(tmp_path):
    def model(matrix=1, seed=1, teacher=1, weight=0.5):
        keras3.utils.set_random_seed(seed)
        values = np.random.default_rng(matrix).normal(size=(6, 6))
        given = keras3.layers.Dense(
            6, kernel_initializer=keras3.initializers.Constant(values), trainable=False
        )
        other, beta = toy.model(keras3, seed=teacher, stateful=False), tf.Variable(weight, trainable=False)
        drawn = keras3.layers.Dense(6, trainable=False)
        return compiled(keras3, given, drawn, loss=lambda y, p: beta * tf.square(p - other(X[:8])))

    try:
        fit(model(), tmp_path)
        for edit in ({"matrix": 2}, {"seed": 2}, {"teacher": 2}, {"weight": 0.25}):
            assert "weights that do not train" in refusal(tmp_path, lambda: fit(model(**edit), tmp_path))  # noqa: B023
        assert fit(model(), tmp_path, 2).epoch == [0, 1]
    finally:
        tf.random.set_seed(None)


def test_frozen_weights_from_an_init_checkpoint(keras, tmp_path):
    def fit_from(name, steps):
        (model := toy.model(keras, stateful=False, seed=steps)).layers[0].trainable = False
        start = tmp_path / f"{name}.weights.h5"
        return toy.trainer(keras, tmp_path / "run", model=model, init_checkpoint=start).fit(steps)

    for name, seed in (("a", 1), ("copy", 1), ("b", 2)):
        toy.model(keras, stateful=False, seed=seed).save_weights(str(tmp_path / f"{name}.weights.h5"))
    assert [fit_from(name, steps).step for name, steps in (("a", 5), ("copy", 10), ("gone", 15))] == [
        5,
        10,
        15,
    ]
    assert "weights that do not train" in refusal(tmp_path / "run", lambda: fit_from("b", 20))


@pytest.mark.filterwarnings("ignore:The layer")
def test_statistics_that_are_given_count_and_adapted_ones_are_restored(keras, tmp_path):
    def adapted(rows):
        (layer := keras.layers.Normalization()).adapt(rows)
        return compiled(keras, layer)

    fit(adapted(X[:20]), tmp_path / "adapted")
    assert fit(adapted(X[20:]), tmp_path / "adapted", 2).epoch == [0, 1]
    fit(compiled(keras, keras.layers.Normalization(mean=1.0, variance=2.0)), run := tmp_path / "given")
    edited = compiled(keras, keras.layers.Normalization(mean=3.0, variance=2.0))
    assert "given mean" in refusal(run, lambda: fit(edited, run))


def test_a_cell_that_is_run_again_goes_on_unless_the_model_has_learnt_since(keras, tmp_path):
    optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.01))
    model, halving = (
        mlp(keras, optimizer),
        lambda: [keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)],
    )
    fit(model, tmp_path, 1, callbacks=halving())
    sk.load_weights(model, tmp_path, averaged=True)
    fit(model, tmp_path, 2, callbacks=halving())
    model.fit(X, Y, **IN_ORDER)
    learnt = model.get_weights()
    assert "trained further" in refusal(tmp_path, lambda: fit(model, tmp_path, 2, callbacks=halving()))
    np.testing.assert_equal(model.get_weights(), learnt)
    sk.load_weights(model, tmp_path)
    assert fit(model, tmp_path, 3, callbacks=halving()).epoch == [0, 1, 2]


def test_a_model_from_a_file_is_refused_only_if_it_is_ahead(tmp_path):
    halving = lambda: [keras3.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)]  # noqa: E731
    fit(model := mlp(keras3), run := tmp_path / "run", callbacks=halving())
    model.save(tmp_path / "model.keras")
    ahead, level = (keras3.models.load_model(tmp_path / "model.keras") for _ in range(2))
    ahead.fit(X, Y, **IN_ORDER)
    assert "trained further" in refusal(run, lambda: fit(ahead, run, callbacks=halving()))
    for epochs in (2, 3):
        assert len(fit(level, run, epochs, callbacks=halving()).epoch) == epochs


def test_a_warm_up_ahead_of_the_call_is_no_further_training(keras, tmp_path):
    for epochs in (1, 1, 2):
        (model := mlp(keras)).fit(X, Y, epochs=3, verbose=0)
        assert len(fit(model, tmp_path, epochs).epoch) == epochs


def test_an_evaluation_hides_no_edit_and_overwrites_no_model(tmp_path):
    (first := toy.trainer(keras3, tmp_path, optimizer=keras3.optimizers.Adam(0.01))).fit(5)
    (edited := toy.trainer(keras3, tmp_path, optimizer=keras3.optimizers.Adam(0.02))).evaluate()
    assert "was 0.01, and is now 0.02" in refusal(tmp_path, lambda: edited.fit(10))
    first.model.trainable_weights[-1].assign_add([1.0, 2.0, 3.0])
    again = toy.trainer(keras3, tmp_path, model=first.model, optimizer=keras3.optimizers.Adam(0.01))
    assert "trained further" in refusal(tmp_path, again.evaluate)


def test_a_loss_scale_is_no_edit_once_it_is_built(keras, tmp_path):
    wrapper = (
        keras.optimizers.LossScaleOptimizer if keras is keras3 else keras.mixed_precision.LossScaleOptimizer
    )
    model = mlp(keras, wrapper(keras.optimizers.SGD(0.01)))
    for epochs, each in enumerate((model, model, mlp(keras, wrapper(keras.optimizers.SGD(0.01)))), 1):
        assert len(fit(each, tmp_path, epochs).epoch) == epochs


def two_phases(keras, first, second, crash_at=None, epochs=2):
    """Nothing is seeded but what a comparison with an unbroken run needs."""
    model = toy.model(keras)
    loss, added = keras.losses.SparseCategoricalCrossentropy(True), []
    for phase, directory in enumerate((first, second)):
        model.layers[0].trainable = bool(phase)
        model.compile(keras.optimizers.Adam(0.01 / 10**phase), loss)
        added = [toy.Once(crash_at[1], toy.crash)] if crash_at and crash_at[0] == phase else []
        history = fit(model, directory, epochs + 2 * phase, initial_epoch=epochs * phase, actions=added)
    return model, history


def test_two_phases_in_one_directory_are_shown_the_form_with_two(keras, tmp_path):
    with pytest.raises(toy.Crash):
        two_phases(keras, tmp_path, tmp_path, crash_at=(0, 9))
    for _ in range(2):
        with pytest.raises(
            ValueError, match=r'(?s)a directory for each.*initial_epoch=5.*"runs/a/fine_tuned"'
        ):
            two_phases(keras, tmp_path, tmp_path)
    assert [event["step"] for event in toy.events(tmp_path, "save")] == [6, 12]


def test_two_phases_in_two_directories_outlast_a_kill_in_either(keras, tmp_path):
    unbroken, history = two_phases(keras, tmp_path / "a", tmp_path / "b")
    directories = tmp_path / "frozen", tmp_path / "fine_tuned"
    for phase in (0, 1):
        with pytest.raises(toy.Crash):
            two_phases(keras, *directories, crash_at=(phase, 9))
    for _ in range(2):
        resumed, again = two_phases(keras, *directories)
        assert_same_weights(resumed, unbroken)
        assert (again.epoch, again.history) == ([2, 3], history.history)
    with pytest.raises(ValueError, match="the weights that the run starts from has changed"):
        two_phases(keras, *directories, epochs=3)


def test_a_run_that_is_asked_for_fewer_epochs_than_it_has_begun_ends_that_one(tmp_path):
    with pytest.raises(toy.Crash):
        fit(mlp(keras3), tmp_path / "run", 5, checkpoint_interval=4, actions=[toy.Once(17, toy.crash)])
    history = fit(model := mlp(keras3), tmp_path / "run", 1)
    assert history.history == fit(unbroken := mlp(keras3), tmp_path / "unbroken", 3).history
    assert_same_weights(model, unbroken)


def test_tables_are_compared_and_read_at_the_first_try(keras, tmp_path, monkeypatch):
    """TensorFlow prints each read that fails as an error, even if that is caught."""
    export, tried, read = tf.raw_ops.LookupTableExportV2, [], []

    def counted(**arguments):
        tried.append(arguments)
        read.append(export(**arguments))
        return read[-1]

    monkeypatch.setattr(tf.raw_ops, "LookupTableExportV2", counted)

    def model(number=1, word="a"):
        def table(key):
            return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(tf.stack([key]), [2.0]), 0.0)

        class Looked(keras.layers.Layer):
            def call(self, x):
                return x + numbers.lookup(tf.cast(x, tf.int64)) + words.lookup(tf.as_string(x))

        numbers, words = table(tf.constant(number, tf.int64)), table(word)
        return compiled(keras, Looked(), metrics=["accuracy"])

    fit(model(), tmp_path)
    fit(model(), tmp_path, 2)
    for edit in ({"number": 2}, {"word": "b"}):
        with pytest.raises(ValueError, match="another experiment"):
            fit(model(**edit), tmp_path, 3)
    assert len(tried) == len(read) > 0
