"""Counts how often one step updates each BatchNorm layer, which the averages of its statistics need to know."""

import tensorflow as tf

from stationkeep._compat.variable_use import writers_of
from stationkeep._compat.variables import copies, plain
from stationkeep.optimization.batch_statistics import batch_norms_in, note_passes_per_step
from stationkeep.step.discovery import TracedStep


def note_forward_passes(traced: TracedStep) -> None:
    """Notes the count on each layer. It is above 1 with accumulation, and for a shared layer or a GAN's critic."""
    setup, function = traced.setup, traced.dry_runs.function
    captured = {id(outer): inner for outer, inner in function.graph.captures} if function else {}
    for norm in batch_norms_in([*tf.nest.flatten(setup.model), *traced.step.attributes().values()]):
        handle = captured.get(id(copies(plain(norm.moving_variance))[0].handle))
        writes = 0 if handle is None else len(list(writers_of(handle)))
        note_passes_per_step(norm, max(writes, 1) * setup.accumulation_steps)
