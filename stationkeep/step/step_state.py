"""The variables that a forward pass changes: statistics, seeds and metrics."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat import checkpoints, layers
from stationkeep._compat.variables import copies, plain
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.objects.graph import read, variables_by_path
from stationkeep.checkpoints.registry import Saveable
from stationkeep.distribute.replicas import Replicas

_FOUND = "found/"


def statistics_in(root: Any) -> dict[str, tf.Variable]:
    """Returns by path the variables that no optimizer is meant to change, which a frozen layer's weights are not."""
    found = layers.layers_in(checkpoints.reachable(root).values())
    learned = {id(plain(weight)) for layer in found for weight in layers.learned_weights(layer)}
    variables = {path: plain(variable) for path, variable in variables_by_path(root).items()}
    return {path: v for path, v in variables.items() if id(v) not in learned and not v.trainable}


def seeds_in(root: Any) -> dict[str, tf.Variable]:
    paths = {id(item): (path, item) for path, item in checkpoints.reachable(root).items()}
    found = layers.layers_in(item for _, item in paths.values())
    return {
        f"{paths[id(layer)][0] if id(layer) in paths else rank}/{index}": plain(seed)
        for rank, layer in enumerate(found)
        for index, seed in enumerate(layers.seed_variables(layer))
    }


def named_by_use(variables: Iterable[tf.Variable]) -> dict[str, tf.Variable]:
    """Names variables that have no path, in the same way in every process that traces the same step."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for variable in variables:
        kind = f"{_FOUND}{variable.dtype.name}{variable.shape}"
        named[f"{kind}/{counts[kind]}"] = variable
        counts[kind] += 1
    return named


class ExtraVariables(Saveable):
    """Saves beside a checkpoint the variables that it leaves out, and each replica's own copy of a variable.

    A checkpoint holds only the mean of such copies, from which a resumed run would differ in its last bits.
    """

    def __init__(
        self,
        extra: dict[str, tf.Variable],
        in_checkpoint: dict[str, tf.Variable],
        replicas: Replicas,
        warn: Callable[[str], None],
    ) -> None:
        self._warn = warn
        self._extra = {f"loose/{name}": variable for name, variable in extra.items()}
        self._initial = {name: read(variable) for name, variable in self._extra.items()}
        self._copies = {
            f"{replica} of {replicas.count}/{name}": copy
            for name, variable in (extra | in_checkpoint).items()
            # Keras 3 declares its statistics mirrored, and yet they differ.
            if replicas.count > 1 and isinstance(variable, tf.distribute.DistributedValues)
            for replica, copy in zip(replicas.ids, copies(variable), strict=True)
        }

    def save_to(self, extras: Extras) -> None:
        extras.tensors |= {name: read(variable) for name, variable in self._extra.items()}
        extras.positions |= {name: read(copy) for name, copy in self._copies.items()}

    def restore_from(self, extras: Extras) -> None:
        for name, variable in self._extra.items():
            saved = extras.tensors.get(name)
            if saved is None and name.startswith("loose/left_out/"):
                continue  # A manager's `init_fn` may have loaded it.
            variable.assign(saved if _fits(saved, variable) else self._initial[name])
            if saved is None and "loose/tally" in extras.tensors and name.startswith(f"loose/{_FOUND}"):
                self._warn(
                    f"The step changes the variable {variable.name.partition(':')[0]!r}, and the checkpoint holds "
                    "nothing for it. It starts afresh, and is saved from now on."
                )
        for name, copy in self._copies.items():
            if _fits(saved := extras.positions.get(name), copy):
                copy.assign(saved)


def _fits(saved: tf.Tensor | None, variable: tf.Variable) -> bool:
    return (
        saved is not None and saved.dtype == variable.dtype and variable.shape.is_compatible_with(saved.shape)
    )
