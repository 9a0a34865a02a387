"""A long average of a network with BatchNorm begins where its pruning ends."""

import numpy as np
import pytest

from stationkeep import actions, optimization
from tests import toy


@pytest.mark.parametrize(("has_batch_norm", "first"), [(True, 21), (False, 1)])
def test_swa_is_the_mean_of_the_weights_since_then(keras, has_batch_norm, first):
    swa = optimization.ExponentialMovingAverage(
        keras.optimizers.Adam(0.05), average_decay=optimization.DecayProfile.uniform()
    )
    pruning, biases = actions.MagnitudePruning(0.5, begin_step=5, end_step=20, frequency=5), []
    trainer = toy.trainer(keras, optimizer=swa, actions=[pruning], stateful=has_batch_norm, steps_per_loop=1)
    trainer.add_action(lambda output: biases.append(trainer.model.layers[-1].bias.numpy()))
    trainer.fit(40)
    with swa.averaged_weights():
        np.testing.assert_allclose(
            trainer.model.layers[-1].bias.numpy(), np.mean(biases[first - 1 :], 0), atol=1e-6
        )
