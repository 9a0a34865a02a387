"""`jit_compile` on one device. tests/faults/test_table.py runs the fault table under it."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep._compat import graphs
from tests import toy
from tests.accelerators import steps


def trained(keras, way, added, **options):
    """The model, and the shapes of what the loop writes outside XLA."""
    model = steps.network(keras, drops=False)  # XLA has random numbers of its own.
    optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.SGD(0.1, momentum=0.9))
    with steps.noting_loops() as loops:
        steps.WAYS[way](keras, model, optimizer, steps.data(bad=2), added, 4, **options)
    assert int(optimizer.iterations.numpy()) == 3
    outside = steps.operations(loops[0].graph, enters=lambda op: not graphs.asks_for_xla(op.node_def))
    return model, steps.written_in(outside)


@pytest.mark.parametrize("way", steps.WAYS)
def test_the_whole_step_is_compiled_and_computes_the_same(keras, way):
    plain, written = trained(keras, way, steps.protections())
    compiled, written_outside = trained(keras, way, steps.protections(), jit_compile=True)
    kernels = {tuple(weight.shape) for weight in plain.trainable_weights if len(weight.shape) > 1}
    assert kernels <= written and not kernels & written_outside
    for ours, theirs in zip(compiled.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("way", ["trainer", "fit"])
def test_a_hook_that_xla_cannot_compile_is_named_and_still_runs(way):
    class Notes(sk.Action):
        def __call__(self, output): ...

        def after_update(self, step):
            tf.numpy_function(seen.append, [step], [])

    seen = []
    with pytest.warns(UserWarning, match="cannot take in the whole step.*PyFunc"):
        trained(toy.KERAS["keras3"], way, [Notes()], jit_compile=True)
    assert seen == [1, 2, 4]
