import contextlib
import inspect
import types

import numpy as np
import pytest
import tensorflow as tf

from stationkeep.optimization import ExponentialMovingAverage, PowerDecay
from tests.optimization.families import (
    KERAS3,
    LEGACY,
    TF_KERAS,
    X,
    Y,
    assert_close,
    assert_same,
    averages,
    each_family,
    mirrored,
    push,
    values,
)


def trained(family=LEGACY, **options):
    model = family.model()
    ema = ExponentialMovingAverage(family.optimizers.SGD(0.1), **options)
    ema.shadow_copy(model)
    for _ in range(2):
        push(ema, model.trainable_weights)
    return model, ema


def dynamic_average(path, limit=0.99):
    mean = path[0]
    for n, weights in enumerate(path[1:], 1):
        decay = min(limit, (1 + n) / (10 + n))
        mean = [decay * old + (1 - decay) * new for old, new in zip(mean, weights, strict=True)]
    return mean


@each_family
@pytest.mark.parametrize("replicas", [1, 2])
def test_fit_trains_as_the_inner_optimizer_and_averages_as_numpy(family, replicas):
    reference, bare = family.model(), family.optimizers.SGD(0.1, momentum=0.9)
    path = [values(reference.weights)]
    for _ in range(3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((reference(X) - Y) ** 2)
        bare.apply_gradients(zip(tape.gradient(loss, reference.weights), reference.weights, strict=True))
        path.append(values(reference.weights))
    with mirrored().scope() if replicas == 2 else contextlib.nullcontext():
        model = family.model()
        ema = ExponentialMovingAverage(family.optimizers.SGD(0.1, momentum=0.9))
        model.compile(ema, "mse")
    model.fit(tf.data.Dataset.from_tensors((X, Y)).repeat(3), verbose=0)  # No `shadow_copy`.
    assert model.optimizer is ema and isinstance(ema, ExponentialMovingAverage)
    assert_close(values(model.weights), path[-1])
    assert_close(averages(ema, model), dynamic_average(path))


@pytest.mark.parametrize("family", [LEGACY, TF_KERAS])
@pytest.mark.parametrize("order", ["ema", "ema(scale)", "scale(ema)"])
def test_minimize(family, order):
    variable = tf.Variable(1.0)
    optimizer = family.nest(order, family.optimizers.SGD(0.25), average_decay=0.5, dynamic_decay=False)
    optimizer.minimize(lambda: variable**2, [variable])
    assert variable.numpy() == 0.5
    (optimizer.inner_optimizer if order == "scale(ema)" else optimizer).assign_average_vars([variable])
    assert variable.numpy() == 0.75


@each_family
def test_attributes_are_the_inner_optimizers(family):
    inner = family.optimizers.SGD(0.5)
    ema = ExponentialMovingAverage(inner, name="mine", clipnorm=None, clipvalue=None, global_clipnorm=None)
    ema.learning_rate, ema.clipvalue = 0.25, 2.0
    variable = family.variable([0.0])
    push(ema, [variable], 10.0)
    assert variable.numpy() == -0.5 and inner.learning_rate.numpy() == ema.learning_rate.numpy() == 0.25
    assert ema.iterations is inner.iterations and ema.name == "mine"


@each_family
@pytest.mark.parametrize(("order", "replicas"), [("ema(scale)", 2), ("scale(ema)", 1)])
def test_an_infinite_gradient_moves_neither_weights_nor_average(family, order, replicas):
    strategy = mirrored() if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        variable = family.variable([1.0])
        optimizer = family.nest(order, family.optimizers.SGD(1.0), average_decay=0.5, dynamic_decay=False)
    ema = optimizer.inner_optimizer if order == "scale(ema)" else optimizer
    ema.shadow_copy(types.SimpleNamespace(trainable_weights=[variable]))

    def replica_step(gradient):
        scaled = optimizer.scale_loss(gradient) if family is KERAS3 else gradient
        push(optimizer, [variable], scaled / replicas)

    step = tf.function(lambda gradient: strategy.run(replica_step, (gradient,)))
    seen = []
    for gradient in [1.0, np.inf, 1.0, 1.0]:  # The scale grows at the last.
        step(tf.constant(gradient))
        seen.append((variable.numpy()[0], ema.get_slot(variable, "average").numpy()[0]))
    assert seen == [(0, 0.5), (0, 0.5), (-1, -0.25), (-2, -1.125)]


@each_family
def test_compile_adds_no_second_loss_scale(family):
    family.keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = family.model()
    finally:
        family.keras.mixed_precision.set_global_policy("float32")
    ema = family.nest("ema(scale)", family.optimizers.SGD(0.1))
    ema.shadow_copy(model)
    model.compile(ema, "mse")
    start = values(model.weights)
    model.train_on_batch(X, Y)
    error = (X @ start[0] + start[1] - Y) / 8
    end = [start[0] - 0.1 * X.T @ error, start[1] - 0.1 * error.sum(0)]
    assert model.optimizer is ema
    assert_close(averages(ema, model), dynamic_average([start, end]), 1e-3)


def test_keras_3_accumulation_makes_one_average_update_per_update():
    variable = KERAS3.variable([0.0])
    ema = ExponentialMovingAverage(KERAS3.optimizers.SGD(1.0, gradient_accumulation_steps=2))
    ema.build([variable])
    for _ in range(4):
        ema.apply([tf.ones([1])])
    assert_close([ema.get_slot(variable, "average")], dynamic_average([[0.0], [-1.0], [-2.0]]))


@each_family
def test_integers_seeds_and_masks_are_never_blended(family):
    class Counting(family.keras.layers.Layer):
        def build(self, shape):
            self.calls = self.add_weight(
                name="calls", shape=(), dtype="int64", initializer="zeros", trainable=False
            )
            self.kept = self.add_weight(name="mask", shape=(), initializer="ones", trainable=False)

        def call(self, x):
            self.calls.assign_add(1)
            self.kept.assign(0.0)
            return x

    layers = family.keras.layers
    frozen, norm, counting = layers.Dense(2, trainable=False), layers.BatchNormalization(), Counting()
    model = family.model(norm, frozen, layers.Dropout(0.5, seed=1), counting)
    ema = ExponentialMovingAverage(family.optimizers.SGD(0.1), trainable_weights_only=False)
    ema.shadow_copy(types.SimpleNamespace(weights=model.variables))  # Keras 3's seeds are among these.
    path = [values(norm.weights)]
    for _ in range(3):
        model(X, training=True)
        push(ema, model.trainable_weights)
        path.append(values(norm.weights))
    blended = {id(variable) for variable in [*norm.weights, *model.trainable_weights]}
    others = [variable for variable in model.variables if id(variable) not in blended]
    live = values(others)
    with ema.averaged_weights():
        assert_same(values(others), live)
        assert_close(values(norm.weights), dynamic_average(path))


@each_family
def test_a_bfloat16_weight_has_a_float32_average(family):
    variable = family.variable([1.0], "bfloat16")
    ema = ExponentialMovingAverage(family.optimizers.SGD(0.0), average_decay=0.999, dynamic_decay=False)
    ema.shadow_copy(types.SimpleNamespace(trainable_weights=[variable]))
    variable.assign([2.0])

    @tf.function
    def train():
        for _ in tf.range(1000):
            push(ema, [variable])

    train()
    state = [variable, ema.get_slot(variable, "average")]
    before = values(state)
    assert before[1] == pytest.approx(2 - 0.999**1000, abs=1e-5)
    for _ in range(2):
        ema.swap_weights()
        assert [float(value[0]) for value in values(state)] == [1.6328125, 2.0]
        ema.swap_weights()
        assert_same(values(state), before)


@pytest.mark.parametrize("family", [TF_KERAS, KERAS3])
@pytest.mark.parametrize("on_host", [False, True])
def test_swaps_are_exact_on_every_replica_in_and_out_of_scope(family, on_host):
    strategy = mirrored()
    with strategy.scope():
        model = family.model(family.keras.layers.BatchNormalization(momentum=0.5))
        ema = ExponentialMovingAverage(family.optimizers.SGD(0.1), False, on_host=on_host)
    ema.shadow_copy(model)

    def step(x):
        model(x, training=True)
        push(ema, model.trainable_weights)

    halves = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(X[context.replica_id_in_sync_group :: 2])
    )
    start = values(model.weights)
    tf.function(lambda: strategy.run(step, (halves,)))()
    mean = dynamic_average([start, values(model.weights)])
    slots = [ema.get_slot(weight, "average") for weight in model.weights]
    assert isinstance(slots[0], tf.distribute.DistributedValues) != on_host

    def local(variables):
        plains = (v.value if isinstance(v, KERAS3.keras.Variable) else v for v in variables)
        return values(part for v in plains for part in strategy.experimental_local_results(v))

    before = local([*model.weights, *slots])
    for scope in (contextlib.nullcontext(), strategy.scope()):
        with scope:
            ema.swap_weights()
            assert_close(local(model.weights), [value for value in mean for _ in range(2)])
            ema.swap_weights()
            with ema.averaged_weights():
                assert_close(local(model.weights), [value for value in mean for _ in range(2)])
        assert_same(local([*model.weights, *slots]), before)


def test_a_nan_stays_on_its_own_side_of_a_swap():
    model, ema = trained()
    model.weights[1].assign([np.nan, np.inf])
    live, mean = values(model.weights), averages(ema, model)
    ema.swap_weights()
    assert_same(values(model.weights), mean)
    ema.swap_weights()
    assert_same(values(model.weights), live)
    assert np.isfinite(mean[1]).all()


def test_named_averages_nest_and_unwind():
    model, ema = trained(average_decay={"slow": 0.9, "fast": 0.5}, dynamic_decay=False)
    live = values(model.weights)

    def lag():
        return round(float(model.weights[1][0] - live[1][0]), 5)

    slow, fast = 0.171, 0.075  # Two steps of 0.1 leave the average 0.1 (d + d^2) behind.
    assert ema.average_names == ("slow", "fast")
    with pytest.raises(ZeroDivisionError), ema.averaged_weights():
        assert lag() == slow
        with ema.averaged_weights("fast"):
            with ema.averaged_weights():
                assert lag() == fast
            assert lag() == fast
        assert lag() == slow
        with pytest.raises(RuntimeError, match="inside `averaged_weights"):
            ema.swap_weights()
        with pytest.raises(RuntimeError, match="would be lost"):
            push(ema, model.weights)
        raise ZeroDivisionError
    assert_same(values(model.weights), live)

    ema.swap_weights("fast")
    for name, expected in [(None, fast), ("slow", slow)]:
        with ema.averaged_weights(name):
            assert lag() == expected
        assert lag() == fast
    with pytest.raises(RuntimeError, match="Swap 'fast' back"):
        ema.swap_weights("slow")
    ema.swap_weights()
    assert_same(values(model.weights), live)
    ema.assign_average_vars(model.weights, "fast")
    assert lag() == fast


def test_a_second_shadow_copy_keeps_the_averages_and_adds_new_ones():
    model, ema = trained()
    mean, extra = averages(ema, model), tf.Variable(3.0)
    ema.shadow_copy(model)
    ema.shadow_copy(types.SimpleNamespace(trainable_weights=[extra, *model.weights]))
    assert_same(averages(ema, model), mean)
    assert ema.get_slot(extra, "average").numpy() == 3


@each_family
def test_asking_for_averages_too_early_names_shadow_copy(family):
    model = family.model()
    ema = ExponentialMovingAverage(family.optimizers.SGD(), trainable_weights_only=False)
    for ask in (
        ema.swap_weights,
        ema.averaged_weights().__enter__,
        lambda: ema.assign_average_vars(model.weights),
        lambda: push(ema, model.weights),
    ):
        with pytest.raises(ValueError, match="shadow_copy"):
            ask()
    assert not ema.has_shadow_copy and ema.iterations.numpy() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"average_decay": 1.5}, "average_decay.*1.5"),
        ({"average_decay": float("nan")}, "average_decay.*nan"),
        ({"average_decay": {"a": -1}}, r"average_decay\['a'\].*-1"),
        ({"average_decay": {}}, "at least one"),
        ({"average_decay": {"../a": 0.5}}, "'../a'"),
        ({"average_decay": {"live": PowerDecay(0.1)}}, "not 'live'"),
        ({"start_step": -1}, "start_step.*-1"),
        ({"update_every": 0}, "update_every.*0"),
        ({"clipnorm": 1.0}, "inner optimizer"),
        ({"decay": 0.9}, "'decay'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ExponentialMovingAverage(LEGACY.optimizers.SGD(), **options)


def test_misuse():
    model, ema = trained()
    for error, message, call in [
        (TypeError, "'adam'", lambda: ExponentialMovingAverage("adam")),
        (ValueError, "already", lambda: ExponentialMovingAverage(ema)),
        (ValueError, "one Keras", lambda: ema.shadow_copy(KERAS3.model())),
        (ValueError, "Build the model", lambda: ema.shadow_copy(LEGACY.keras.layers.Dense(1))),
        (ValueError, "'average'.*'slow'", lambda: ema.swap_weights("slow")),
        (ValueError, "None of `var_list`", lambda: ema.assign_average_vars(LEGACY.model().weights)),
        (RuntimeError, "outside `tf.function`", tf.function(ema.swap_weights, autograph=False)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_same(values(model.weights), values(trained()[0].weights))


def test_its_signature_has_the_real_arguments():
    parameters = list(inspect.signature(ExponentialMovingAverage).parameters)
    assert parameters[:3] == ["optimizer", "trainable_weights_only", "average_decay"]
