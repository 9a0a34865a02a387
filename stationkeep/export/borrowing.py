"""Borrows the caller's model for an export, and gives it back as it was.

A copy would need a config, which a model that goes into a SavedModel or a LiteRT file need not have.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from stationkeep._compat import layers as compat
from stationkeep._compat.borrowing import attributes_kept
from stationkeep._compat.preprocessing import forget_traces
from stationkeep.checkpoints.objects import provenance
from stationkeep.checkpoints.objects.graph import LiveGraph
from stationkeep.data.randomness import undisturbed
from stationkeep.optimization.adapters import is_optimizer
from stationkeep.optimization.variables import Undo


@contextlib.contextmanager
def borrowed(model: Any, scratch: str) -> Iterator[None]:
    """Takes the optimizer off the model, and afterwards undoes whatever loading and calling the model has changed.

    Args:
        scratch: A local directory for temporary files.
    """
    layers = compat.layers_in([model])
    with contextlib.ExitStack() as stack:
        stack.enter_context(undisturbed())  # New layers draw their seeds from Python's generator.
        stack.callback(compat.set_legacy_seeds, compat.legacy_seeds(layers))
        stale = stack.enter_context(contextlib.ExitStack())
        for layer in layers:
            stack.enter_context(attributes_kept(layer, _holds_optimizers))
            if compat.keras_of(layer, "Model"):
                vars(layer)["get_compile_config"] = lambda: None
        graph = LiveGraph(tf.train.Checkpoint(model=model))
        saved = [value.variable for value in graph.values.values() if value.variable is not None]
        undo = Undo([*saved, *(seed for layer in layers for seed in compat.seed_variables(layer))])
        stack.enter_context(provenance.kept(undo.variables))
        stack.callback(undo.restore, undo.read())
        if tables := {
            f"{n}": graph.objects[n] for n, value in graph.values.items() if value.variable is None
        }:
            checkpoint = tf.train.Checkpoint(**tables)
            stack.callback(checkpoint.read, checkpoint.write(os.path.join(scratch, "tables")))
        try:
            yield
        finally:
            # A function that was traced meanwhile holds the run's constants.
            if graph.constants.have_changed():
                for layer in layers:
                    stale.callback(forget_traces, layer)


def _holds_optimizers(value: Any) -> bool:
    value = list(value.values()) if isinstance(value, Mapping) else value
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(map(is_optimizer, items))
