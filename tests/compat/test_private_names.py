"""The private TensorFlow and Keras names behind checkpoints, layers, data and tracing."""

import numpy as np
import pytest
import tensorflow as tf

from stationkeep._compat import checkpoints, data, layers, stages, variables
from stationkeep._compat.tracing import direct_call, is_plain_graph, with_autograph
from tests import toy


def test_a_position_is_saved_loaded_and_restarted_in_place():
    dataset = tf.data.Dataset.range(9)
    iterator = iter(dataset)
    draw = tf.function(lambda: next(iterator))
    draw()
    position = data.save_position(iterator)
    drawn = [draw(), draw()]
    data.load_position(iterator, position)
    drawn.append(draw())
    data.restart(iterator, dataset)
    assert [int(value) for value in (*drawn, draw())] == [1, 2, 1, 0]


def test_a_shuffles_count_of_passes_is_read_and_set():
    shuffled = tf.data.Dataset.range(9).shuffle(9, seed=1)
    orders = [list(shuffled.as_numpy_iterator()) for _ in range(3)]
    assert stages.passes_seen_by(stages.probe(shuffled)) == 4
    stages.set_passes(shuffled, 1)
    assert list(shuffled.as_numpy_iterator()) == orders[1] != orders[2]


@pytest.mark.parametrize(
    "add",
    [
        lambda d: d.map(abs, 2).map(lambda x: x + 1).filter(lambda x: x > 1).take_while(lambda x: x < 8),
        lambda d: d.flat_map(tf.data.Dataset.range).interleave(tf.data.Dataset.range, 2, 1, 2).shard(2, 1),
        lambda d: d.interleave(tf.data.Dataset.range, 2).cache().repeat(2).skip(1).take(9).ignore_errors(),
        lambda d: d.batch(2).padded_batch(2).unbatch().batch(2, True, 2).prefetch(1),
        lambda d: tf.data.Dataset.zip(d, d.concatenate(d)).apply(tf.data.experimental.assert_cardinality(9)),
        lambda d: tf.data.Dataset.sample_from_datasets([d, d.shuffle(3, seed=1)], seed=1),
    ],
)
def test_a_copy_of_each_kind_of_stage_gives_what_it_does_over_other_rows(add):
    def over(stage):
        inputs = stages.inputs_of(stage)
        if data.stage_name(stage) == "Range":
            return tf.data.Dataset.range(1, 10)
        return stages.copied(stage, list(map(over, inputs))) if stages.can_copy(stage) else stage

    copy, expected = over(add(tf.data.Dataset.range(9))), add(tf.data.Dataset.range(1, 10))
    np.testing.assert_equal(list(copy.as_numpy_iterator()), list(expected.as_numpy_iterator()))


def test_the_stages_of_a_pipeline():
    tf.random.set_seed(None)
    dataset = tf.data.Dataset.range(9).shuffle(4).shuffle(5, seed=1).map(abs, 2, deterministic=False)
    assert [
        (data.stage_name(stage), data.stage_size(stage), data.is_unseeded(stage), data.is_unordered(stage))
        for stage in data.stages(dataset)
    ] == [
        ("ParallelMap", None, False, True),
        ("Shuffle", 5, False, False),
        ("Shuffle", 4, True, False),
        ("Range", 9, False, False),
    ]
    filtered = dataset.repeat().filter(lambda i: True)
    assert [data.is_endless(each) for each in (dataset, filtered, filtered.take(3))] == [False, True, False]


def test_a_layers_learned_weights_and_seeds(keras):
    model = toy.model(keras)
    model.trainable = False
    found = layers.layers_in([model])
    assert sum(len(layers.learned_weights(layer)) for layer in found) == 6
    [seed] = [seed for layer in found for seed in layers.seed_variables(layer)]
    before = seed.numpy()
    model.layers[2](tf.ones([1, 8]), training=True)
    assert not np.array_equal(seed.numpy(), before)


def test_a_loss_is_the_replicas_own_mean_and_a_model_knows_its_strategy(keras):
    strategy = toy.mirrored(["/cpu:0", "/cpu:1"])
    with strategy.scope():
        model = toy.model(keras, stateful=False)
    assert layers.strategy_of_model({"any": model}) is strategy
    loss = layers.per_replica_loss(keras.losses.MeanAbsoluteError())
    values = strategy.run(lambda: loss(tf.zeros([2, 1]), tf.constant([[1.0], [5.0]])))
    assert [float(value) for value in strategy.experimental_local_results(values)] == [3, 3]


def test_a_checkpoint_is_described_as_tensorflow_writes_it(keras, tmp_path):
    checkpoint = tf.train.Checkpoint(model=toy.model(keras))
    graph, objects, values = checkpoints.describe(checkpoint)
    written = dict(tf.train.list_variables(checkpoint.write(str(tmp_path / "ckpt"))))
    assert values.keys() | {checkpoints.GRAPH_KEY} == written.keys()
    assert len(graph.nodes) == len(objects)
    assert {key: next(checkpoints.read_slices(value))[1].shape for key, value in values.items()} == {
        key: written[key] for key in values
    }


def test_a_managers_settings(tmp_path):
    step = tf.Variable(7)
    manager = tf.train.CheckpointManager(
        tf.train.Checkpoint(step=step), tmp_path, 2, 3, "mine", step, 5, print
    )
    fields = checkpoints.ManagerFields(manager)
    assert (fields.name, fields.max_to_keep, fields.keep_every_n_hours, fields.init_fn) == (
        "mine",
        2,
        3,
        print,
    )
    assert fields.step_counter is step
    fields.last_saved_step = 6
    assert manager.save() is None


def test_a_variable_can_be_made_outside_the_current_strategy():
    strategy = toy.mirrored(["/cpu:0", "/cpu:1"])
    with strategy.scope():
        assert len(strategy.experimental_local_results(variables.host_variable(False))) == 1


def sign(x):
    if x > 0:
        return 1
    return -1


def test_autograph_is_switched_on_for_one_function():
    assert int(tf.function(lambda x: with_autograph(sign)(x), autograph=False)(tf.constant(-2))) == -1


def test_a_direct_call_runs_the_function_and_still_names_the_line_that_failed():
    total = tf.Variable(0.0)

    def add(x):
        return total.assign_add(tf.debugging.check_numerics(x, "checked"))

    call = direct_call(tf.function(add).get_concrete_function(tf.TensorSpec([])))
    assert [float(*call(tf.constant(2.0))) for _ in range(2)] == [2, 4]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r'test_private_names.py", line \d+, in add'):
        call(tf.constant(np.nan))


def test_a_direct_call_looks_up_what_is_captured_at_call_time():
    values = [1.0]

    def add(x):
        graph = tf.compat.v1.get_default_graph()
        return x + graph.capture_call_time_value(lambda: tf.constant(values[-1]), tf.TensorSpec([]))

    call = direct_call(tf.function(add).get_concrete_function(tf.TensorSpec([])))
    values.append(5.0)
    assert float(*call(tf.constant(2.0))) == 7


def test_a_plain_graph_is_neither_eager_nor_compiled():
    seen = [is_plain_graph()]
    for jit_compile in (False, True):
        tf.function(lambda: seen.append(is_plain_graph()), jit_compile=jit_compile).get_concrete_function()
    assert seen == [False, True, False]
