"""Reads and writes the tables and constants of preprocessing layers, which no checkpoint holds.

The public setters validate and reshape their input, and leave the old constants in functions that are traced
already. So the constants are put back through the layers' private methods.
"""

import os
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import keras_of

Constants = dict[str, tf.Tensor]


class _Kind:
    # Messages call the constants by this name.
    what: str
    # This attribute of the layer holds the constants that its constructor was given, or None if it is to `adapt`.
    _argument: str

    def is_given(self, layer: Any) -> bool:
        return getattr(layer, self._argument, None) is not None

    def read(self, layer: Any) -> Constants:
        """Returns the layer's constants, or an empty dict if it has none yet."""
        raise NotImplementedError

    def write(self, layer: Any, constants: Constants) -> None:
        raise NotImplementedError

    def renew(self, layer: Any) -> None:
        """Derives the constants from the layer's variables, as `adapt` does at its end."""
        if keras_of(layer, "Layer") == "tf_keras":
            layer.finalize_state()


class _Lookup(_Kind):
    what = "vocabulary"
    _argument = "input_vocabulary"

    def read(self, layer: Any) -> Constants:
        if not layer.lookup_table.size():
            return {}
        tokens, indices = layer.lookup_table.export()
        if layer.invert:
            tokens, indices = indices, tokens
        constants = {
            "tokens": tf.gather(tokens, np.argsort(indices)),
            "first_index": tf.constant(layer._token_start_index(), tf.int64),
        }
        idf = getattr(layer, "idf_weights_const", None)
        return constants if idf is None else constants | {"idf_weights": idf}

    def write(self, layer: Any, constants: Constants) -> None:
        first = int(constants["first_index"])
        if first != layer._token_start_index():
            raise ValueError(
                f"The layer {layer.name!r} was saved with a vocabulary that starts at index {first}, and this one "
                f"starts at {layer._token_start_index()}. Give it the same `mask_token` and `num_oov_indices`."
            )
        layer.lookup_table = layer._lookup_table_from_tokens(constants["tokens"])
        layer._record_vocabulary_size()
        if "idf_weights" in constants:
            layer.idf_weights_const = constants["idf_weights"]
        if layer.input_vocabulary is not None:  # A Keras file takes these from the config.
            is_weighted = "idf_weights" in constants
            words = layer.get_vocabulary(include_special_tokens=is_weighted)
            layer.input_vocabulary = words
            if is_weighted:
                layer.input_idf_weights = constants["idf_weights"].numpy()[: len(words)].tolist()


class _Normalization(_Kind):
    what = "mean and variance"
    _argument = "input_mean"

    def read(self, layer: Any) -> Constants:
        if not layer.built:
            return {}
        if layer.input_mean is None and np.all(layer.variance == 1) and not np.any(layer.mean):
            return {}  # The layer has not been adapted yet.
        return {"mean": layer.mean, "variance": layer.variance}

    def write(self, layer: Any, constants: Constants) -> None:
        for name, value in constants.items():
            setattr(layer, name, tf.cast(value, layer.compute_dtype))
            if layer.input_mean is not None:
                given = np.broadcast_to(value, layer._broadcast_shape)
                setattr(layer, f"input_{name}", given.reshape([given.shape[a] for a in layer._keep_axis]))

    def renew(self, layer: Any) -> None:
        layer.finalize_state()


class _Discretization(_Kind):
    what = "bin boundaries"
    _argument = "input_bin_boundaries"

    def read(self, layer: Any) -> Constants:
        boundaries = [] if layer.bin_boundaries is None else list(layer.bin_boundaries)
        return {"boundaries": tf.constant(boundaries, tf.float64)} if boundaries else {}

    def write(self, layer: Any, constants: Constants) -> None:
        layer.bin_boundaries = constants["boundaries"].numpy().tolist()
        if getattr(layer, "input_bin_boundaries", None) is not None:
            layer.input_bin_boundaries = list(layer.bin_boundaries)

    def renew(self, layer: Any) -> None:
        if keras_of(layer, "Layer") == "tf_keras" and np.size(getattr(layer, "summary", ())):
            layer.finalize_state()


_KINDS = {"IndexLookup": _Lookup(), "Normalization": _Normalization(), "Discretization": _Discretization()}


def is_lookup_code(filename: str) -> bool:
    """Returns whether a file is the source of Keras's lookup layers.

    Keras 3's `TextVectorization` runs that code outside the lookup layer's name scope.
    """
    return filename.replace(os.sep, "/").endswith("layers/preprocessing/index_lookup.py")


def kind_of(layer: Any) -> _Kind | None:
    return next((kind for base, kind in _KINDS.items() if keras_of(layer, base)), None)


def forget_traces(holder: Any) -> None:
    """Makes a layer's or model's compiled functions trace again, since they hold the old constants."""
    for name in ("predict_function", "test_function", "train_function"):
        if keras_of(holder, "Model") and getattr(holder, name, None) is not None:
            setattr(holder, name, None)
    for members in (vars(holder), *map(vars, type(holder).__mro__)):
        for function in members.values():
            if isinstance(function, tf.__internal__.function.Function):
                function._descriptor_cache.get(holder, function)._function_cache.clear()
