"""Counts how often one step updates each BatchNorm layer, which the averages of its statistics need to know."""

import tensorflow as tf

from stationkeep._compat.variable_use import writers_of
from stationkeep._compat.variables import copies, plain
from stationkeep.optimization.batch_statistics import batch_norms_in, note_passes_per_step
from stationkeep.step.discovery import TracedStep


def note_forward_passes(traced: TracedStep) -> None:
    """Notes the count on each layer. It is above 1 with accumulation, and for a shared layer or a GAN's critic."""
    setup = traced.setup
    graphs = [trace.function.graph for phase, trace in traced.dry_runs.traces.items() if phase != "eval"]
    captures = [{id(outer): inner for outer, inner in graph.captures} for graph in graphs]
    for norm in batch_norms_in([*tf.nest.flatten(setup.model), *traced.step.attributes().values()]):
        key = id(copies(plain(norm.moving_variance))[0].handle)
        writes = sum(len(list(writers_of(captured[key]))) for captured in captures if key in captured)
        note_passes_per_step(norm, max(writes, 1) * setup.accumulation_steps)
