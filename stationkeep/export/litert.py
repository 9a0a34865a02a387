"""Writes a LiteRT file with TensorFlow's converter, and runs it in LiteRT's own interpreter."""

import importlib
import pathlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from stationkeep._compat.layers import keras_of, layers_in
from stationkeep.export import saved_model
from stationkeep.export.samples import Samples, rows_in
from stationkeep.export.written import Written, cannot_hold, cause_of, layers_of_ops, named

QUANTIZATIONS = ("int8", "float16")
_KIND = "A LiteRT file"


def interpreter_class() -> Any:
    try:
        return importlib.import_module("ai_edge_litert.interpreter").Interpreter
    except ImportError as error:
        raise ImportError(
            "A .tflite export is checked in LiteRT's interpreter. Install it with `pip install ai-edge-litert`."
        ) from error


def write(model: Any, path: str, samples: Samples, quantize: str | None, *, is_sparse: bool) -> Written:
    """Converts the model, by way of a SavedModel beside `path`."""
    specs, notes = samples.specs, []
    if (
        any(keras_of(layer, "RNN") for layer in layers_in([model]))
        and tf.nest.flatten(specs)[0].shape[0] is None
    ):
        specs = tf.nest.map_structure(
            lambda spec: tf.TensorSpec([1, *spec.shape[1:]], spec.dtype, spec.name), specs
        )
        notes.append("It takes one row at a time, since LiteRT's recurrent layers need a fixed batch size.")
    folder = f"{path}.saved_model"
    saved_model.save(model, folder, specs, _KIND)
    _keep_lstms_unfused(folder)
    converter = tf.lite.TFLiteConverter.from_saved_model(folder, signature_keys=["serving_default"])
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantize else []
    if is_sparse:
        converter.optimizations.append(tf.lite.Optimize.EXPERIMENTAL_SPARSITY)
        notes.append("Its zeros are left out, in LiteRT's sparse format.")
    if quantize == "float16":
        converter.target_spec.supported_types = [tf.float16]
    elif quantize == "int8":
        converter.representative_dataset = lambda: (
            feed for x in samples.batches for feed in _feeds(x, specs)
        )
    try:
        with warnings.catch_warnings():  # The converter warns of an interpreter that it uses itself.
            warnings.filterwarnings("ignore", r"(?s).*tf\.lite\.Interpreter is deprecated")
            content = converter.convert()
        runner = interpreter_class()(model_content=content).get_signature_runner()
    except Exception as error:  # The converter's own error class is private.
        raise _refusal(model, error) from error
    pathlib.Path(path).write_bytes(content)

    def run(batch: Any) -> list[np.ndarray]:
        results = [runner(**feed) for feed in _feeds(batch, specs)]
        names = sorted(results[0], key=_place_among_outputs)
        return [
            results[0][name] if len(results) == 1 else np.concatenate([r[name] for r in results])
            for name in names
        ]

    return Written(run, notes)


def _place_among_outputs(name: str) -> tuple[int, str]:
    """Orders a signature's outputs as `tf.nest` does: those of a list by their number, and a dict's by their key."""
    numbered = re.fullmatch(r"output_(\d+)", name)
    return int(numbered[1]) if numbered else 0, name


def _feeds(batch: Any, specs: Any) -> Iterator[dict[str, np.ndarray]]:
    """Yields a batch as the interpreter takes it, in as many parts as a fixed batch size needs."""
    inputs = tf.nest.flatten(specs)
    arrays = [tensor.numpy() for tensor in tf.nest.flatten(batch)]
    arrays = [array.astype(bytes) if array.dtype == object else array for array in arrays]
    size = inputs[0].shape[0] or rows_in(batch)
    for start in range(0, rows_in(batch), size):
        yield {spec.name: array[start : start + size] for spec, array in zip(inputs, arrays, strict=True)}


def _keep_lstms_unfused(folder: str) -> None:
    """Removes the hint by which the converter would fuse tf_keras's LSTM.

    The fused op keeps its state from one call to the next, so every call but the first would give other outputs.
    """
    file = pathlib.Path(folder, "saved_model.pb")
    saved = SavedModel.FromString(file.read_bytes())
    for function in saved.meta_graphs[0].graph_def.library.function:
        for hint in ("api_implements", "api_preferred_device"):
            function.attr.pop(hint, None)
    file.write_bytes(saved.SerializeToString())


def _refusal(model: Any, error: Exception) -> ValueError:
    """Returns an error that names the ops which the converter has refused, and their layers."""
    located = [each for each in getattr(error, "errors", ()) if each.location.call]
    ops = sorted({each.operator.name.removeprefix("tf.") for each in located})
    cause = (
        f"LiteRT lacks the ops {', '.join(ops)}, or the form in which they are used."
        if ops
        else cause_of(error)
    )
    layers = layers_of_ops(model, [call.name for each in located for call in each.location.call])
    if any(keras_of(layer, "TextVectorization") for layer in layers):
        cause += " Split the text before the model, and give the tokens to a `StringLookup`."
    if any("float16" in str(layer.compute_dtype) for layer in layers):
        cause += " Build the model for the export without mixed precision: it has the same weights."
    return cannot_hold(_KIND, named(layers), cause)
