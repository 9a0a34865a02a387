import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from stationkeep._compat.variables import plain
from stationkeep.optimization.adapters import adapt, is_optimizer
from tests.optimization.families import (
    KERAS3,
    LEGACY,
    TF_KERAS,
    assert_close,
    each_family,
    each_nesting,
    mirrored,
    push,
    values,
)


def test_plain_finds_the_tensorflow_variable(keras):
    with mirrored().scope():
        layer = keras.layers.Dense(2, dtype="mixed_float16")
        layer.build((None, 3))
    variable = plain(layer.kernel)
    assert type(variable).__name__ == "MirroredVariable" and variable.dtype == tf.float32
    assert plain(variable) is variable and plain("text") == "text"


def test_what_is_not_an_optimizer_is_refused():
    assert is_optimizer(LEGACY.optimizers.SGD()) and not is_optimizer("adam")
    with pytest.raises(TypeError, match="'adam'"):
        adapt("adam")


def _setup(family, order):
    keras = family.keras
    dense = keras.layers.Dense(2, kernel_constraint=keras.constraints.MaxNorm(0.5))
    table = keras.layers.Embedding(4, 2)
    dense.build((None, 2))
    table.build((None,))
    variables = [*dense.weights, *table.weights]
    for variable in variables:
        variable.assign(np.linspace(-1, 1, np.prod(variable.shape), dtype="float32").reshape(variable.shape))
    decay = {} if family is LEGACY else {"weight_decay": 0.1}
    # SGD shows a gradient that was summed twice, which Adam would hide.
    optimizer = family.optimizers.SGD(0.1, momentum=0.9, clipvalue=1.5, **decay)
    return variables, family.nest(order, optimizer, average_decay=0.5, dynamic_decay=False)


def _gradients():
    sparse = tf.IndexedSlices(
        tf.constant([[1.0, 0.5], [-1.0, 3.0]]), tf.constant([3, 1]), tf.constant([4, 2])
    )
    return [tf.constant([[1.0, -2.0], [0.5, 0.1]]), tf.constant([0.3, -0.3]), sparse]


@each_family
@pytest.mark.parametrize(("order", "replicas"), [("ema(scale)", 1), ("scale(ema)", 2)])
def test_a_guarded_loop_equals_the_bare_optimizer(family, order, replicas):
    expected, bare = _setup(family, "")
    mean = values(expected)
    for _ in range(3):
        bare.apply_gradients(zip(_gradients(), expected, strict=True))
        mean = [(old + new) / 2 for old, new in zip(mean, values(expected), strict=True)]

    strategy = mirrored() if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        variables, optimizer = _setup(family, order)
        adapter = adapt(optimizer)
        adapter.build(variables)
        adapter.ema.shadow_copy(type("Weights", (), {"trainable_weights": variables}))

    def update():
        strategy.run(lambda: adapter.apply(zip(_gradients(), variables, strict=True)))
        adapter.averages.update()

    @tf.function
    def loop():
        for step in tf.range(4):
            tf.cond(step != 2, update, lambda: None)
            adapter.loss_scale.update(step != 2)

    with strategy.scope():
        loop()
    assert adapter.iterations.numpy() == 3
    assert adapter.loss_scale.scale_loss(tf.constant(1.0)) == 8.0  # Doubled once, and halved once.
    for replica in range(replicas):
        local = strategy.experimental_local_results
        assert_close(values(local(plain(v))[replica] for v in variables), values(expected))
        assert_close(values(local(adapter.averages.of(plain(v))[0])[replica] for v in variables), mean)
    adapter.averages.reset()
    assert_close(values(adapter.averages.of(v)[0] for v in variables), values(expected))


@each_family
@each_nesting
def test_variables_are_what_a_checkpoint_holds(family, order, tmp_path):
    model = family.model()
    adapter = adapt(family.nest(order, family.optimizers.Adam()))
    adapter.build(model.trainable_weights)
    adapter.ema.shadow_copy(model)
    before = adapter.variables()
    adapter.build(model.trainable_weights)
    assert [*map(id, adapter.variables())] == [*map(id, before)]
    for mark, variable in enumerate(before):
        variable.assign(tf.fill(variable.shape, tf.cast(100 + mark, variable.dtype)))
    path = tf.train.Checkpoint(model=model, optimizer=adapter.optimizer).write(str(tmp_path / "c"))
    keys = [key for key, _ in tf.train.list_variables(path) if key.endswith("VARIABLE_VALUE")]
    marks = sorted(np.max(tf.train.load_variable(path, key)) for key in keys)
    assert marks[len(model.weights) :] == list(range(100, 100 + len(before)))


@each_family
def test_slots_are_paired_with_their_owners(family):
    variables = [family.variable([0.0]), family.variable([0.0])]
    optimizer = family.nest("ema", family.optimizers.SGD(1.0, momentum=0.5), average_decay=0)
    optimizer.apply_gradients(zip([tf.constant([1.0]), tf.constant([2.0])], variables, strict=True))
    pairs = adapt(optimizer).slot_owners(variables)
    # After one such step, a momentum and an average both equal their weight.
    assert sorted((s.numpy()[0], o.numpy()[0]) for s, o in pairs) == [(-2, -2), (-2, -2), (-1, -1), (-1, -1)]
    adapt(optimizer).build(variables)
    assert [id(owner) for _, owner in adapt(optimizer).slot_owners()] == [id(owner) for _, owner in pairs]


@each_family
def test_a_schedule_is_scaled_without_a_trace(family):
    optimizer = family.optimizers.SGD(family.keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5))
    variable, factor, adapter = family.variable([0.0]), tf.Variable(1.0), adapt(optimizer)
    adapter.build([variable])
    config, saved = optimizer.get_config(), len(tf.train.TrackableView(optimizer).descendants())
    adapter.learning_rate.scale_schedule(tf.Variable(7.0))
    adapt(optimizer).learning_rate.scale_schedule(factor)
    step = tf.function(lambda: adapter.apply([(tf.ones([1]), variable)]))
    step()
    factor.assign(0.1)
    assert adapter.learning_rate.value().numpy() == pytest.approx(0.05)
    step()
    assert variable.numpy() == pytest.approx(-1.05)
    assert adapter.learning_rate.variable is None and optimizer.get_config() == config
    assert len(tf.train.TrackableView(optimizer).descendants()) == saved


@pytest.mark.parametrize("family", [LEGACY, KERAS3])
def test_a_callable_rate_is_scaled(family):
    optimizer, variable = family.optimizers.SGD(lambda: 0.5), family.variable([0.0])
    adapt(optimizer).learning_rate.scale_schedule(tf.Variable(0.5))
    push(optimizer, [variable])
    assert variable.numpy() == -0.25 and adapt(optimizer).learning_rate.value() == 0.25


@each_family
def test_a_constant_rate_is_a_variable_and_no_scale_changes_nothing(family):
    adapter, variable = adapt(family.optimizers.SGD(1.0)), family.variable([0.0])
    adapter.build([variable])
    adapter.learning_rate.variable.assign(0.25)
    adapter.apply(
        [(adapter.loss_scale.unscale_gradients([adapter.loss_scale.scale_loss(tf.ones([1]))])[0], variable)]
    )
    adapter.loss_scale.update(False)
    adapter.averages.update()
    assert variable.numpy() == -0.25 and adapter.learning_rate.value() == 0.25
    assert adapter.keras is family.keras and adapter.ema is None and not adapter.loss_scale.is_used
    assert adapter.averages.of(variable) == [] and adapter.expects_scaled_gradients == (family is KERAS3)
    with pytest.raises(ValueError, match="not a schedule"):
        adapter.learning_rate.scale_schedule(tf.Variable(1.0))


@each_family
def test_the_loss_scale_moves_as_keras_moves_it(family):
    theirs, ours = (family.nest("scale", family.optimizers.SGD()) for _ in range(2))
    variable = family.variable([0.0])
    adapt(ours).build([variable])
    for finite in [True, False, True, True, True, True, False, False, True]:
        push(theirs, [variable], 1.0 if finite else np.inf)
        adapt(ours).loss_scale.update(tf.constant(finite))
        scaled = (theirs.scale_loss if family is KERAS3 else theirs.get_scaled_loss)(tf.constant(1.0))
        assert adapt(ours).loss_scale.scale_loss(tf.constant(1.0)) == scaled


@pytest.mark.parametrize("family", [TF_KERAS, KERAS3])
def test_a_fixed_loss_scale_is_undone_once(family):
    if family is KERAS3:
        optimizer = family.optimizers.SGD(1.0, loss_scale_factor=4.0)
    else:
        optimizer = tf_keras.mixed_precision.LossScaleOptimizer(family.optimizers.SGD(1.0), False, 4.0)
    adapter, variable = adapt(optimizer), family.variable([0.0, 0.0])
    adapter.build([variable])
    scaled = tf.IndexedSlices(adapter.loss_scale.scale_loss(tf.ones([1])), tf.constant([1]), tf.constant([2]))
    gradient, absent = adapter.loss_scale.unscale_gradients([scaled, None])
    adapter.apply([(gradient, variable)])
    adapter.loss_scale.update(False)
    assert scaled.values == 4 and absent is None and variable.numpy().tolist() == [0, -1]


@pytest.mark.parametrize("family", [TF_KERAS, KERAS3])
def test_an_optimizer_from_outside_the_scope_is_refused(family):
    with mirrored().scope():
        variable = family.variable([0.0])
    with pytest.raises(ValueError, match=r"strategy\.scope"):
        adapt(family.optimizers.SGD()).build([variable])
