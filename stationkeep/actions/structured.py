"""Finds the channel groups that `pattern="structured"` prunes, and warns of channels that have to stay."""

import tensorflow as tf

from stationkeep._compat.variables import plain
from stationkeep.actions.prunable import Prunable, weights_of
from stationkeep.actions.run import Run
from stationkeep.optimization.channels.groups import ChannelGroups
from stationkeep.optimization.channels.tracing import describe_unknown, trace

_PATTERN = 'The pattern "structured"'


def channel_groups(run: Run, chosen: list[Prunable]) -> tuple[ChannelGroups, list[Prunable]]:
    """Returns the channel groups of the `chosen` kernels, and every variable that needs a mask to zero them."""
    graph = trace(tf.nest.flatten(run.model), _PATTERN, as_if_silenced=True)
    groups = ChannelGroups(graph, {id(plain(item.variable)) for item in chosen})
    known = {id(plain(item.variable)): item for item in weights_of(run.model)}
    notes = [describe_unknown(graph)] if graph.unknown else []
    if left_out := [item.name for key, item in known.items() if key in groups.left_out]:
        notes.append(
            f"Some channels stay because they are joined to those of {', '.join(left_out)}, which are frozen or not "
            "among `variables`."
        )
    if not groups.size:
        problem = f"{_PATTERN} finds no channel to prune. Those that are the model's inputs or outputs have to stay."
        raise ValueError(" ".join([problem, *notes]))
    if notes:
        run.warn(" ".join(notes))
    return groups, [item for key, item in known.items() if key in groups.silenced]
