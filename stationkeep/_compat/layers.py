"""Reads the state that layers and losses keep private, in both Keras versions.

The public lists of weights mix in those of inner layers and change when a layer is frozen. Nothing public
lists all inner layers, a layer's random generators or a tensor's mask.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf


def keras_of(value: Any, base: str) -> str | None:
    """Returns "keras" or "tf_keras" if `value` is an instance of that package's class named `base`, or else None."""
    for cls in type(value).__mro__:
        package = cls.__module__.partition(".")[0]
        if cls.__name__ == base and package in ("tf_keras", "keras"):
            return package
    return None


def layers_in(objects: Iterable[Any]) -> list[Any]:
    """Returns the layers among `objects` and all the layers inside them, each once."""
    roots = [item for item in objects if keras_of(item, "Layer") and not keras_of(item, "Metric")]
    return list({id(layer): layer for root in roots for layer in root._flatten_layers()}.values())


def learned_weights(layer: Any) -> list[Any]:
    """Returns a layer's own weights that are meant for an optimizer, even if the layer is frozen now."""
    is_keras3 = keras_of(layer, "Layer") == "keras"
    return list(layer._trainable_variables if is_keras3 else layer._trainable_weights)


def seed_variables(layer: Any) -> list[Any]:
    """Returns the state of a layer's own random generators, which a TensorFlow checkpoint leaves out."""
    if keras_of(layer, "Layer") == "keras":
        return [generator.state for generator in layer._seed_generators]
    generator = getattr(getattr(layer, "_random_generator", None), "_generator", None)
    return [] if generator is None else [generator.state]


def legacy_seeds(layers: Iterable[Any]) -> list[tuple[Any, int]]:
    """Returns tf_keras's generators that have no variable, each with the seed for the next op that is traced."""
    generators: Iterable[Any] = (getattr(layer, "_random_generator", None) for layer in layers)
    return [(each, each._seed) for each in generators if isinstance(getattr(each, "_seed", None), int)]


def set_legacy_seeds(seeds: list[tuple[Any, int]]) -> None:
    for generator, seed in seeds:
        generator._seed = seed


def mask_of(prediction: Any) -> tf.Tensor | None:
    """Returns the padding mask that a layer such as `Embedding(mask_zero=True)` has put on a tensor, or None."""
    return getattr(prediction, "_keras_mask", None)


def is_built_in(item: Any) -> bool:
    """Returns whether an object's class is one of Keras's own."""
    return type(item).__module__.partition(".")[0] in ("keras", "tf_keras")


@contextlib.contextmanager
def noting_calls(item: Any, method: str, note: Callable[[], None]) -> Iterator[None]:
    original = getattr(item, method)

    def noted(*args: Any, **kwargs: Any) -> Any:
        note()
        return original(*args, **kwargs)

    with replaced(item, **{method: noted}):
        yield


@contextlib.contextmanager
def replaced(item: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes of one object for the length of the block, without Keras's attribute tracking."""
    own = {name: value for name, value in vars(item).items() if name in attributes}
    vars(item).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(item).pop(name, None)
        vars(item).update(own)


def per_replica_loss(loss: Any) -> Callable[..., tf.Tensor]:
    """Makes a Keras loss reduce over one replica's rows as it would without a strategy."""
    if keras_of(loss, "Loss") == "tf_keras":
        permitted = copy.copy(loss)
        permitted._allow_sum_over_batch_size = True
        return permitted
    if loss.reduction in ("sum", "none", None):
        return loss
    # Keras 3 divides every mean by the number of replicas.
    return lambda *args: loss(*args) * tf.distribute.get_strategy().num_replicas_in_sync


def strategy_of_model(model: Any) -> tf.distribute.Strategy:
    """Returns the strategy that a model, or a dict of models, was built under, or else the current strategy."""
    for part in tf.nest.flatten(model):
        is_bare_module = isinstance(part, tf.Module) and not keras_of(part, "Layer")
        holders = part.variables[:1] if is_bare_module else [part]
        for holder in holders:
            for name in ("_distribution_strategy", "_distribute_strategy"):
                strategy = getattr(holder, name, None)
                if isinstance(strategy, tf.distribute.Strategy):
                    return strategy
    return tf.distribute.get_strategy()


def own_weights(layer: Any) -> list[Any]:
    """Returns a layer's weights, without the weights of the layers inside it."""
    is_keras3 = keras_of(layer, "Layer") == "keras"
    others = layer._non_trainable_variables if is_keras3 else layer._non_trainable_weights
    return [*learned_weights(layer), *others]
