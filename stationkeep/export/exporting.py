"""`export`: from a run's directory to a file that needs nothing of this package."""

import os
import tempfile
from typing import Any

import numpy as np

from stationkeep import _checks
from stationkeep._compat.layers import keras_of, layers_in, own_weights
from stationkeep._compat.variables import is_variable
from stationkeep.checkpoints.weights import require_built
from stationkeep.export import choosing, keras_file, litert, saved_model
from stationkeep.export.borrowing import borrowed
from stationkeep.export.checking import compare
from stationkeep.export.destination import Destination
from stationkeep.export.report import ExportReport
from stationkeep.export.samples import samples_for
from stationkeep.optimization import shrinking
from stationkeep.optimization.variables import distinct
from stationkeep.storage import paths

_FORMATS = {".keras": "keras", ".tflite": "litert"}
# Any other name is a folder's, which may have a dot too, as in "model-1.2".
_OTHER_FORMATS = (".ckpt", ".h5", ".hdf5", ".lite", ".litert", ".onnx", ".pb", ".pt", ".safetensors", ".zip")
# With fewer zeros than this, the indices of the sparse format cost about what it saves.
_SPARSE_ABOVE = 0.6


def export(
    model: Any,
    model_dir: paths.PathLike,
    path: paths.PathLike,
    *,
    which: choosing.Which = None,
    averaged: choosing.Averaged = None,
    shrink: bool = False,
    quantize: str | None = None,
    data: Any = None,
) -> ExportReport:
    """Writes the weights that a run has scored as a Keras file, a LiteRT file or a SavedModel, and prints a report.

    It loads the result again, and compares its outputs with the model's. The result holds no optimizer, and loads
    without this package. It takes no lock, so the run may be live.

    ```python
    report = sk.export(model, "runs/mlp", "model.keras")
    sk.export(model, "runs/mlp", "model.tflite", quantize="int8", data=validation)
    ```

    Args:
        model: A built Keras model, with the layers of the one that was trained. It is left as it was.
        model_dir: The run's directory, or anything else that `load_weights` takes.
        path: Ends in ".keras" or ".tflite", or names a folder for a SavedModel. Only an earlier export is replaced.
        which: As in `load_weights`. By default "best" if the run has best weights and `averaged` is left out, and
            otherwise "latest".
        averaged: As in `load_weights`. By default the weights that the run's evaluations score. A `PowerDecay`, or
            the result of `sweep_posthoc_average`, chooses a post-hoc average.
        shrink: Leaves out the channels that were pruned, as `optimization.shrink` does.
        quantize: For LiteRT, "int8" or "float16". Inputs and outputs keep their types.
        data: Inputs to check on, in any form that `fit` takes. About 512 rows are used, and by default a random
            input. "int8" needs it, and measures the ranges of the activations on it.

    Raises:
        ValueError: If the format cannot hold a layer or an op, or the outputs differ. Nothing is written then.
        FileExistsError: If `path` holds something else than an earlier export of that kind.
    """
    kind = _format_of(path)
    _check_arguments(model, kind, shrink, quantize, data)
    choosing.check_choice(which, averaged)
    destination = Destination(path, is_folder=kind == "saved_model")
    with tempfile.TemporaryDirectory(prefix="stationkeep-export-") as scratch:
        local = os.path.join(scratch, "model.keras" if kind == "keras" else "model")
        with borrowed(model, scratch):
            loaded = choosing.load(model, model_dir, which, averaged)
            samples = samples_for(model, data)
            _reset_recurrent_state(model)
            shipped = shrinking.shrink(model) if shrink else model
            parameters, sparsity = _counted(shipped)
            if kind == "keras":
                written = keras_file.write(shipped, local)
            elif kind == "saved_model":
                written = saved_model.write(shipped, local, samples)
            else:
                written = litert.write(shipped, local, samples, quantize, is_sparse=sparsity > _SPARSE_ABOVE)
            comparison = compare(model, written, samples, is_quantized=quantize is not None)
        size = destination.publish(local)
    report = ExportReport(
        path=destination.path,
        format=kind,
        quantize=quantize,
        step=loaded.step,
        weights=loaded.weights,
        score=loaded.score,
        size=size,
        parameters=parameters,
        sparsity=sparsity,
        difference=comparison.difference,
        agreement=comparison.agreement,
        rows=0 if data is None else samples.rows,
        notes=[*written.notes, *comparison.notes],
    )
    print(report)
    return report


def _format_of(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"`path` must be the path of the file or folder to write. Received: {path!r}")
    suffix = os.path.splitext(paths.normalize(path))[1]
    if suffix not in _FORMATS and suffix.lower() in (*_FORMATS, *_OTHER_FORMATS):
        raise ValueError(
            f'`path` must end in ".keras" or ".tflite", or name a folder for a SavedModel. Received: {path!r}'
        )
    return _FORMATS.get(suffix, "saved_model")


def _check_arguments(model: Any, kind: str, shrink: Any, quantize: Any, data: Any) -> None:
    if not keras_of(model, "Model"):
        raise TypeError(f"`model` must be a Keras model. Received: {model!r}")
    require_built(model)
    _checks.one_of("shrink", shrink, (False, True))
    _checks.one_of("quantize", quantize, (None, *litert.QUANTIZATIONS))
    if quantize and kind != "litert":
        raise ValueError(f'`quantize` needs a `path` that ends in ".tflite". Received: quantize={quantize!r}')
    if quantize == "int8" and data is None:
        raise ValueError(
            '`quantize="int8"` needs `data`: some hundred typical inputs, to measure the activations on.'
        )
    if kind == "litert":
        litert.interpreter_class()


def _reset_recurrent_state(model: Any) -> None:
    """Clears what stateful layers remember of the last batch that they have seen."""
    for layer in layers_in([model]):
        if keras_of(layer, "RNN") and layer.stateful:
            layer.reset_states()


def _counted(model: Any) -> tuple[int, float]:
    """Returns the number of a model's parameters, and the share of zeros among those with two or more axes."""
    layers = layers_in([model])
    weights = distinct(filter(is_variable, (weight for layer in layers for weight in own_weights(layer))))
    sizes = [(weight.shape.num_elements(), weight) for weight in weights]
    matrices = [
        (size, size - np.count_nonzero(weight.numpy())) for size, weight in sizes if weight.shape.rank > 1
    ]
    total, zeros = np.sum([(0, 0), *matrices], axis=0)
    return sum(size for size, _ in sizes), float(zeros / max(total, 1))
