import numpy as np
import pytest
import tensorflow as tf

from stationkeep.distribute.spmd import SPMDStrategy
from stationkeep.optimization import DecayProfile
from stationkeep.optimization.averages import Averages
from tests.optimization.families import assert_close, assert_same, mirrored, values


@pytest.mark.parametrize(("replicas", "on_host"), [(1, False), (2, False), (2, True)])
def test_large_weights_are_averaged_apart_and_spare_earlier_reads(replicas, on_host):
    starts = np.random.default_rng(0).normal(size=(3, 1200, 1200)).astype("float32")
    strategy = mirrored() if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        weights = [tf.Variable(start) for start in starts]
    averages = Averages(weights, DecayProfile(0.5), on_host=on_host, update_every=2)
    averages.reset()  # Now each average shares its weight's buffer.
    earlier = [average.read_value() for average in averages.values]

    @tf.function
    def train():
        for step in tf.range(1, 5):
            weights[0].assign_add(tf.ones([1200, 1200]))
            weights[1].assign_sub(tf.ones([1200, 1200]))
            averages.update(step)

    with strategy.scope():
        train()
    moved = 0.25 * 0.75 * 2 + 0.75 * 4
    for replica in range(1 if on_host else replicas):
        seen = values(strategy.experimental_local_results(average)[replica] for average in averages.values)
        assert_close(seen[:2], [starts[0] + moved, starts[1] - moved])
        assert_same(seen[2:], starts[2:])
    assert_same(values(earlier), starts)
    graph = str(train.get_concrete_function().graph.as_graph_def())
    assert "_XlaMustCompile" in graph


def test_wide_types_keep_their_type():
    weights = [tf.Variable(1.0, dtype=tf.float64), tf.Variable(1j, dtype=tf.complex64), tf.Variable(1)]
    averages = Averages(weights, DecayProfile(0.9))
    for weight in weights:
        weight.assign(weight * 2)
    averages.update(1)
    assert [average.dtype for average in averages.values] == [tf.float64, tf.complex64]
    assert averages.values[0].numpy() == pytest.approx(1.1, abs=1e-15)
    assert averages.values[1].numpy() == pytest.approx(1.1j)


def test_statistics_are_averaged_as_reduced_and_totals_are_left_out():
    def on_read(aggregation):
        return tf.Variable(0.0, synchronization=tf.VariableSynchronization.ON_READ, aggregation=aggregation)

    with mirrored().scope():
        mean, total = on_read(tf.VariableAggregation.MEAN), on_read(tf.VariableAggregation.SUM)
        averages = Averages([mean, total], DecayProfile(0.5))
        mean.values[1].assign(8.0)
        averages.update(1)
    assert values(averages.of(mean).values) == [2, 2] and averages.of(total) is None


def test_an_average_on_a_mesh_is_split_like_its_weight():
    strategy = SPMDStrategy({"batch": 2, "model": 2}, layouts={"kernel$": [None, "model"]})
    with strategy.scope():
        weight = tf.Variable(tf.ones([256, 256]), name="kernel")
    averages = Averages([weight], DecayProfile(0.75))
    weight.assign(tf.fill([256, 256], 5.0))
    tf.function(lambda: averages.update(1))()
    averages.swap()
    assert averages.of(weight).layout == weight.layout and "model" in weight.layout.sharding_specs
    for variable, expected in ((weight, 2), (averages.of(weight), 5)):
        shards = tf.experimental.dtensor.unpack(variable.read_value())
        assert np.array_equal(values(shards), np.full([4, 256, 128], expected))
    with pytest.raises(ValueError, match="on_host"):
        Averages([weight], DecayProfile(0.75), on_host=True)
