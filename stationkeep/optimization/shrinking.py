"""Turns a model with pruned channels into a smaller one."""

import warnings
from typing import Any

from stationkeep.optimization.channels.comparison import differing_outputs
from stationkeep.optimization.channels.rebuilding import rebuild
from stationkeep.optimization.channels.removal import Removal
from stationkeep.optimization.channels.tracing import describe_unknown, trace


def shrink(model: Any) -> Any:
    """Returns a new, ordinary Keras model without the pruned channels, which gives the same outputs at inference.

    It reads only the graph and the weights, so it works on an export that was loaded into a fresh model. Prune with
    `MagnitudePruning(..., pattern="structured")`. A layer that it does not understand keeps its channels, and one
    warning lists such layers. The result is not compiled, and `model` stays as it is.

    ```python
    small = optimization.shrink(model)
    small.save("small.keras")
    ```

    Args:
        model: A Sequential or functional model of either Keras, which may contain nested models.

    Raises:
        ValueError: If the model is subclassed, has a layer that cannot be copied from its config, or
            would give other outputs.
    """
    graph = trace([model], "`shrink`")
    removal = Removal(graph)
    small = rebuild(model, removal)
    notes = [describe_unknown(graph)] if graph.unknown else []
    if differing := differing_outputs(model, small):
        raise ValueError(
            f"The shrunk model would compute something else: its outputs at {differing} differ on a random input. "
            f"Check that each layer of your own returns all of its arguments from `get_config`. {' '.join(notes)}"
        )
    if differing is None:
        notes.append(
            "The model refused a random input, so the outputs were not compared. Do so on real data."
        )
    if count := removal.zeros_that_stay():
        notes.append(
            f"Channels whose kernel is zero had to stay ({count}): they are outputs, are joined to others that are "
            'in use, or emit a constant that no bias can take over. Prune with `pattern="structured"`.'
        )
    if notes:
        warnings.warn(" ".join(notes), stacklevel=2)
    return small
