"""Saves and restores layers' vocabularies, adapted statistics and bin boundaries, which the weights depend on."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import preprocessing as compat
from stationkeep._compat.layers import keras_of
from stationkeep.checkpoints.files.bundles import Bundle


def _key(node: int, name: str = "") -> str:
    return f"_layer_constants/{node}/{name}"


class LayerConstants:
    """The constants of the layers among a checkpoint's `objects`, which are given in the order of their nodes."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._holders = [item for item in objects if isinstance(item, tf.Module) or keras_of(item, "Layer")]
        self._layers = {
            node: (item, kind) for node, item in enumerate(objects) if (kind := compat.kind_of(item))
        }
        self._last = self.read()

    def have_changed(self) -> bool:
        """Returns whether any constant has changed since the last call, or since this object was created."""
        last = self._last
        self._last = self.read()
        return not _same(last, self._last)

    def read(self) -> dict[str, tf.Tensor]:
        return {
            _key(node, name): value
            for node, (layer, kind) in self._layers.items()
            for name, value in kind.read(layer).items()
        }

    @contextlib.contextmanager
    def restored(
        self, bundle: Bundle, saved_nodes: Mapping[int, int], warn: Callable[[str], None]
    ) -> Iterator[None]:
        """Restores the constants around a block that restores the variables, so each layer computes as when saved."""
        before = {node: kind.read(layer) for node, (layer, kind) in self._layers.items()}
        saved = {node: _read(bundle, saved_nodes[node]) for node in self._layers if node in saved_nodes}
        for node, constants in saved.items():  # Before the variables, since a layer may refuse.
            layer, kind = self._layers[node]
            if constants and not _same(constants, before[node]):
                kind.write(layer, constants)
        yield
        has_changed = False
        for node, (layer, kind) in self._layers.items():
            if not saved.get(node):  # Another program's checkpoint holds only the variables.
                kind.renew(layer)
            if not _same(kind.read(layer), before[node]):
                has_changed = True
                if before[node]:
                    warn(
                        f"The layer {layer.name!r} had another {kind.what} than in {bundle.prefix}. It now has the "
                        "saved one, which the weights were trained with. A `tf.data` pipeline or a function "
                        "outside the model that has traced this layer keeps the other."
                    )
        if has_changed:
            for holder in self._holders:
                compat.forget_traces(holder)


def _read(bundle: Bundle, node: int) -> compat.Constants:
    keys = [key for key in bundle.shapes if key.startswith(_key(node))]
    return {key.removeprefix(_key(node)): value for key, value in zip(keys, bundle.read(keys), strict=True)}


def _same(first: compat.Constants, second: compat.Constants) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)
