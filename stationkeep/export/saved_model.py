"""Writes a SavedModel with one endpoint, `serve`, through Keras's `ExportArchive`."""

import contextlib
import importlib
import io
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from stationkeep._compat.graphs import nodes_of
from stationkeep._compat.layers import keras_of
from stationkeep.export.samples import Samples
from stationkeep.export.written import Written, cannot_hold, cause_of, layers_of_ops, named

# These call back into the process that traced them. TensorFlow saves them without a word.
_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


def write(model: Any, path: str, samples: Samples) -> Written:
    save(model, path, samples.specs, "A SavedModel")
    loaded = tf.saved_model.load(path)
    return Written(lambda batch: loaded.serve(batch))  # The function alone would not keep its variables.


def save(model: Any, path: str, specs: Any, kind: str) -> None:
    """Writes the model's forward pass. `kind` is the format that errors speak of."""

    def serve(inputs: Any) -> Any:
        outputs = model(inputs, training=False)
        # A signature has one level of outputs.
        parts = (
            outputs.values()
            if isinstance(outputs, Mapping)
            else outputs
            if tf.nest.is_nested(outputs)
            else ()
        )
        return tf.nest.flatten(outputs) if any(map(tf.nest.is_nested, parts)) else outputs

    endpoint = tf.function(serve, input_signature=[specs])
    try:
        in_python = [node for node in nodes_of(endpoint.get_concrete_function()) if node.op in _PYTHON_OPS]
        if not in_python:
            archive = importlib.import_module(str(keras_of(model, "Model"))).export.ExportArchive()
            archive.track(model)
            archive.add_endpoint("serve", endpoint)
            with contextlib.redirect_stdout(io.StringIO()):  # Keras lists every tensor that it exports.
                archive.write_out(path)
    except (TypeError, ValueError, AssertionError, AttributeError, NotImplementedError) as error:
        raise cannot_hold(
            kind, "this model", f"It could not be traced and saved. {cause_of(error)}"
        ) from error
    if in_python:
        raise cannot_hold(
            kind,
            named(layers_of_ops(model, [node.name for node in in_python])),
            f"The op {in_python[0].op} runs Python code. Write it with TensorFlow's ops, or export a .keras file.",
        )
