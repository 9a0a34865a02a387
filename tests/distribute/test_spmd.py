import os
import re

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from stationkeep import distribute
from stationkeep._compat.mesh import values as mesh_values

dtensor = tf.experimental.dtensor
VALUES = np.arange(16, dtype="float32").reshape(4, 4)
both_modes = pytest.mark.parametrize("mode", [lambda fn: fn, tf.function], ids=["eager", "graph"])


def make(layouts=None):
    return distribute.SPMDStrategy({"batch": 2, "model": 2}, layouts)


def blocks(value):
    """What each of the four devices really holds."""
    value = value.read_value() if isinstance(value, tf.Variable) else value
    return [part.numpy().tolist() for part in dtensor.unpack(value)]


def columns(array):
    return [half.tolist() for half in np.hsplit(array, 2)] * 2


@pytest.fixture
def split():
    strategy = make({".*kernel.*": [None, "model"]})
    with strategy.scope():
        return strategy, tf.Variable(VALUES, name="kernel")


def test_the_first_matching_pattern_splits_a_variable_and_its_companions():
    mesh = dtensor.create_mesh({"batch": 2, "model": 2}, devices=[f"CPU:{i}" for i in range(4)])
    strategy = distribute.SPMDStrategy(mesh, {"head/kernel": ["batch", "model"], "kernel": [None, "model"]})
    with strategy.scope():
        body, other = tf.Variable(VALUES, name="kernel"), tf.Variable(VALUES)
        with tf.name_scope("head"):
            head = tf.Variable(VALUES, name="kernel")
        with strategy.extended.colocate_vars_with(body):
            slot, count = tf.Variable(-VALUES, name="head/kernel"), tf.Variable([1, 2], name="kernel")
    assert blocks(head) == [part.tolist() for rows in np.vsplit(VALUES, 2) for part in np.hsplit(rows, 2)]
    assert (blocks(body), blocks(slot)) == (columns(VALUES), columns(-VALUES))
    assert (blocks(other), blocks(count)) == ([VALUES.tolist()] * 4, [[1, 2]] * 4)
    assert dtensor.fetch_layout(body).sharding_specs == ["unsharded", "model"]
    np.testing.assert_array_equal(head.numpy(), VALUES)


def test_layouts_that_do_not_fit_or_match_warn():
    strategy = make({"odd": ["batch", "model"], "flat": [None, "model"], "kernal": ["model"]})
    with strategy.scope():
        with pytest.warns(UserWarning, match="2 devices of 'model' do not divide 3"):
            odd = tf.Variable(tf.zeros([2, 3]), name="odd")
        with pytest.warns(UserWarning, match="it has rank 2"):
            flat = tf.Variable(tf.zeros([4]), name="flat")
    assert (np.shape(blocks(odd)), np.shape(blocks(flat))) == ((4, 1, 3), (4, 4))
    with pytest.warns(UserWarning, match="'kernal'] is unused") as caught:
        strategy.run(lambda: None)
        strategy.run(lambda: None)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("mesh", "layouts", "message"),
    [
        ([2, 2], None, "must be a dtensor.Mesh or a dict"),
        ({"batch": 0}, None, "`mesh['batch']` must be an integer"),
        ({"a,b": 2}, None, "must have a name"),
        ({"batch": 4, "model": 2}, None, "needs 8 devices"),
        ({"batch": 2}, ["kernel"], "`layouts` must be a dict"),
        ({"batch": 2}, {"*kernel": [None]}, "regular expression"),
        ({"batch": 2}, {"kernel": "batch"}, "must be a list"),
        ({"batch": 2}, {"kernel": ["model"]}, "Received: 'model'"),
        ({"batch": 2}, {"kernel": ["batch", "batch"]}, "twice"),
    ],
)
def test_bad_arguments(mesh, layouts, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        distribute.SPMDStrategy(mesh, layouts)


def test_a_strategy_built_too_late_to_avoid_stale_reads_warns(split, monkeypatch):
    monkeypatch.delenv("DTENSOR_ENABLE_COMBINE_ALL_REDUCES_OPTIMIZATION")
    with pytest.warns(UserWarning, match="stale variables"):
        make()
    assert os.environ["DTENSOR_ENABLE_COMBINE_ALL_REDUCES_OPTIMIZATION"] == "0"


def test_a_random_initializer_gives_one_value_everywhere():
    with make().scope():
        variable = tf.Variable(lambda: tf.random.normal([3]))
    assert blocks(variable) == [variable.numpy().tolist()] * 4
    assert len(set(variable.numpy())) == 3


def test_a_split_variable_is_ordinary_to_eager_code(split):
    _, kernel = split
    np.testing.assert_array_equal(kernel.assign(2 * VALUES), 2 * VALUES)
    np.testing.assert_array_equal(kernel.assign_add(tf.constant(VALUES)).numpy(), 3 * VALUES)
    np.testing.assert_array_equal(kernel.assign_sub(VALUES.tolist()), 2 * VALUES)
    np.testing.assert_array_equal(kernel.read_value().numpy(), 2 * VALUES)
    assert blocks(kernel) == columns(2 * VALUES)
    with tf.GradientTape() as tape:
        total = tf.add(kernel, VALUES) * VALUES
    np.testing.assert_array_equal(total, 3 * VALUES**2)
    np.testing.assert_array_equal(tape.gradient(total, kernel), VALUES)
    with pytest.raises(ValueError, match=r"has shape \(4, 4\). Received shape \(3,\)"):
        kernel.assign([1, 2, 3])


@both_modes
def test_a_step_reads_and_updates_a_split_variable(split, mode):
    strategy, kernel = split

    def step(x):
        before = kernel.read_value()
        kernel.assign(x @ kernel)
        kernel.assign_sub(x)
        return {"before": before, "after": kernel.assign_add(3 * x), "nothing": None}

    @mode
    def run(x):
        return strategy.run(step, (x,))

    result = run(strategy.replicate(VALUES) if mode is tf.function else tf.constant(VALUES))
    np.testing.assert_array_equal(result["before"].numpy(), VALUES)
    np.testing.assert_array_equal(result["after"].numpy(), VALUES @ VALUES + 2 * VALUES)
    assert blocks(kernel) == columns(VALUES @ VALUES + 2 * VALUES)


def test_a_function_may_capture_ordinary_tensors_or_have_no_inputs():
    strategy, table = make(), tf.range(200.0)

    @tf.function
    def total():
        return strategy.run(tf.function(lambda: tf.reduce_sum(table)))

    assert total().numpy() == 19900


@both_modes
def test_summaries_and_outside_compilation_see_whole_values(mode, tmp_path):
    strategy, writer = make(), tf.summary.create_file_writer(str(tmp_path))

    def on_host(x):
        tf.summary.scalar("total", tf.reduce_sum(x), step=7)
        return tf.transpose(x)

    def step(x):
        return x + distribute.outside_compilation(on_host, x)

    @mode
    def run(x):
        with writer.as_default():
            return strategy.run(step, (x,))

    np.testing.assert_array_equal(run(strategy._put_batch(VALUES)), VALUES + VALUES.T)
    writer.close()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    points = [
        (event.step, tf.make_ndarray(value.tensor)) for event in events for value in event.summary.value
    ]
    assert points == [(7, 120)]


def test_splitting_a_tensor():
    strategy = make()
    split = strategy.experimental_split_to_logical_devices
    assert blocks(split(VALUES[:3], [1, 2])) == columns(VALUES[:3])
    assert dtensor.fetch_layout(split(VALUES, [1, 2])).sharding_specs == ["batch", "model"]
    joined = strategy.experimental_replicate_to_logical_devices(split(VALUES[:3], [1, 2]))
    assert blocks(joined) == [VALUES[:3].tolist()] * 4

    @tf.function
    def step(x):
        return split(x, [1, 2]) @ x

    np.testing.assert_array_equal(strategy.run(step, (VALUES,)), VALUES @ VALUES)
    for partitions, message in [
        ([2], "for each axis"),
        ([1, 3], "3 equal parts"),
        ([1, 4], "axis of size 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            split(VALUES, partitions)
    with pytest.raises(ValueError, match="Cannot assign a tensor to logical device 0"):
        strategy.experimental_assign_to_logical_device(VALUES, 0)


def test_a_batch_is_split_if_it_divides_and_otherwise_replicated():
    strategy = distribute.SPMDStrategy({"batch": 2})  # Half of the devices.
    batch = strategy._put_batch({"even": tf.range(4), "odd": tf.range(3), "scalar": 1.5, "absent": None})
    assert [blocks(batch[key]) for key in ("even", "odd", "scalar")] == [
        [[0, 1], [2, 3]],
        [[0, 1, 2]] * 2,
        [1.5] * 2,
    ]
    assert batch["absent"] is None
    assert strategy.reduce("sum", batch["even"], 0).numpy() == 6
    assert strategy.gather(batch["even"], 0).numpy().tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="RaggedTensor"):
        strategy._put_batch(tf.ragged.constant([[1], []]))


def test_an_iterator_gives_a_function_every_row_in_every_epoch():
    strategy, shapes = make(), []
    dataset = strategy.distribute_datasets_from_function(lambda _: tf.data.Dataset.range(11).batch(4))

    @tf.function
    def step(iterator):
        batch = next(iterator)
        shapes.append(batch.shape)
        return strategy.run(tf.identity, (batch,))

    for _ in range(2):
        iterator = iter(dataset)
        assert np.concatenate([step(iterator) for _ in range(3)]).tolist() == list(range(11))
        with pytest.raises(tf.errors.OutOfRangeError):
            step(iterator)
    assert shapes == [[4], [3]]


def test_a_function_cannot_reuse_a_batch():
    iterator = iter(make().experimental_distribute_dataset(tf.data.Dataset.range(99).batch(2)))
    inner = tf.function(lambda it: next(it))

    def in_a_loop(it):
        for _ in tf.range(2):
            next(it)

    def twice(it):
        return next(it), next(it)

    def through_a_function(it):
        return inner(it), inner(it)

    def captured(_):
        return next(iterator)

    for step in (in_a_loop, twice, through_a_function, captured):
        with pytest.raises(ValueError, match="one batch a call"):
            tf.function(step)(iterator)


@both_modes
@pytest.mark.parametrize(
    ("kind", "cure"),
    [("Dropout", "enable_tf_random_generator()"), ("BatchNormalization", "`fused=False`")],
)
def test_a_layer_that_cannot_run_names_the_cure(mode, kind, cure):
    tf_keras.backend.experimental.disable_tf_random_generator()  # Other tests' models leave it on.
    strategy = make()
    with strategy.scope():
        layer = tf_keras.layers.Dropout(0.5) if kind == "Dropout" else tf_keras.layers.BatchNormalization()

    @mode
    def run(x):
        return strategy.run(layer, (x,), {"training": True})

    with pytest.raises(ValueError, match=re.escape(cure)):
        run(strategy._put_batch(VALUES.reshape(2, 2, 2, 2)))
    assert mesh_values.running_on_host() and dtensor.get_default_mesh() is None


def test_what_a_mesh_would_get_wrong_is_refused(split):
    strategy, kernel = split
    outsider = tf.Variable(0.0, name="outsider")
    with strategy.scope():
        legacy = tf_keras.optimizers.legacy.Adam()

    @tf.function(autograph=False)
    def run(step):
        return strategy.run(step)

    for step, message in [
        (lambda: tf.py_function(print, [kernel], []), "cannot print or call Python"),
        (lambda: outsider.assign_add(1.0), "'outsider:0', which was not created in the strategy's scope"),
        (lambda: legacy.apply_gradients([(kernel * 1, kernel)]), "legacy optimizer cannot update 'kernel:0'"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(step)
    np.testing.assert_array_equal(run(lambda: kernel + outsider), VALUES)
