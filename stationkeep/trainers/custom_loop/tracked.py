"""The state of a loop that lives in Python: what `loop.track` was given, and the global random generators."""

import json
import random
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.checkpoints import as_trackable
from stationkeep._compat.global_seeds import read_global_seeds, write_global_seeds
from stationkeep._compat.layers import keras_of, layers_in, seed_variables
from stationkeep._compat.variables import plain
from stationkeep._compat.watching import op_seed_generators
from stationkeep.actions import state
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.objects.graph import LiveGraph, variables_by_path
from stationkeep.checkpoints.registry import PutBack, Saveable
from stationkeep.data import randomness
from stationkeep.optimization.adapters import is_optimizer
from stationkeep.step.step_state import named_by_use

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_Saved = tuple[Any, state.Tensors]


class Tracked(Saveable):
    """Saves that state as it is, and as it was when the epoch began, so that the epoch's first lines can run again.

    Attributes:
        trackables: What the checkpoint itself can hold, by name.
        layers: Those that the loop may freeze and unfreeze.
    """

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self.trackables: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self.layers: list[Any] = []
        self.generators: dict[str, Any] = {}
        self._first_keys: dict[str, set[Any]] = {}
        self._at_epoch_start: _Saved = ({}, {})

    def add(self, name: str, value: Any) -> None:
        if name in self.trackables | self.values | self.generators:
            raise ValueError(f"`loop.track` was given the name `{name}` twice.")
        if is_optimizer(value):
            raise TypeError(
                f"`{name}` is an optimizer. Give it to `CustomLoop`, so that its updates are guarded."
            )
        leaves = tf.nest.flatten(value)
        if isinstance(value, _GENERATORS):
            self.generators[name] = value
        elif keras_of(value, "SeedGenerator"):
            self.add_variables(name, [value.state])
        elif leaves and all(
            as_trackable(leaf) is not None and not keras_of(leaf, "Metric") for leaf in leaves
        ):
            self.trackables[name] = value
            # A checkpoint leaves out a layer's seeds, and the first lines of an epoch may draw from any seed.
            seeds = [seed for layer in layers_in(leaves) for seed in seed_variables(layer)]
            seeds += [leaf.state for leaf in leaves if isinstance(leaf, tf.random.Generator)]
            self.add_variables(f"seeds of {name}", seeds)
        elif isinstance(value, dict | list | np.ndarray) or keras_of(value, "Metric"):
            try:
                state.encode(value, name, {}, lambda same: same)
            except TypeError as error:
                raise TypeError(str(error).replace("an action's `state`", "a tracked dict")) from None
            self.values[name] = value
            self._first_keys[name] = set(value) if isinstance(value, dict) else set()
        elif isinstance(value, tf.__internal__.tracking.Trackable):
            self.trackables[name] = _variables_in(name, value)
        else:
            raise TypeError(
                f"`{name}` cannot be restored in place, since it is a {type(value).__name__}. Keep it in a dict: "
                f'`state = {{"{name}": ...}}`, then `loop.track(state=state)`.'
            )

    def add_variables(self, name: str, variables: list[Any]) -> None:
        """Tracks a few small variables that have no path in the checkpoint."""
        self.values[name] = named_by_use(map(plain, variables))
        self._first_keys[name] = set(self.values[name])

    def _read(self) -> _Saved:
        tensors: state.Tensors = {}
        saved = {
            "values": {name: state.encode(value, name, tensors) for name, value in self.values.items()},
            "generators": dict(zip(self.generators, randomness.read(self.generators.values()), strict=True)),
            "seeds": read_global_seeds(),
            "trainable": [layer.trainable for layer in self.layers],
            "globals": randomness.read([*randomness.GLOBALS, *op_seed_generators()]),
        }
        return saved, tensors

    def _write(self, saved: dict[str, Any], tensors: state.Tensors) -> None:
        write_global_seeds(saved.get("seeds", {}))
        for layer, is_trainable in zip(self.layers, saved.get("trainable", ()), strict=False):
            if layer.trainable != is_trainable:
                layer.trainable = is_trainable
        randomness.write([*randomness.GLOBALS, *op_seed_generators()], saved.get("globals", []))
        for name in self.generators.keys() & saved.get("generators", ()):
            randomness.write([self.generators[name]], [saved["generators"][name]])
        for name in self.values.keys() & saved.get("values", ()):
            live = self.values[name]
            restored = state.decode(saved["values"][name], live, tensors)
            if isinstance(live, dict):  # A key that the script has gained since keeps its value.
                for key in live.keys() - restored.keys() - self._first_keys[name]:
                    del live[key]
                for key, value in restored.items():
                    live[key] = value
            elif isinstance(live, list | np.ndarray):
                live[... if isinstance(live, np.ndarray) else slice(None)] = restored  # type: ignore[index]

    def note_epoch_start(self) -> None:
        self._at_epoch_start = self._read()

    def go_to_epoch_start(self) -> None:
        self._write(*self._at_epoch_start)

    def snapshot(self) -> PutBack:
        now, at_epoch_start = self._read(), self._at_epoch_start

        def put_back() -> None:
            self._write(*now)
            self._at_epoch_start = at_epoch_start

        return put_back

    def save_to(self, extras: Extras) -> None:
        for moment, (saved, tensors) in {"now": self._read(), "epoch": self._at_epoch_start}.items():
            prefix = f"python/{self._worker}/{moment}"
            extras.positions[prefix] = tf.constant(json.dumps(saved))
            extras.positions |= {f"{prefix}/{path}.value": tensor for path, tensor in tensors.items()}

    def restore_from(self, extras: Extras) -> None:
        def saved_at(moment: str) -> _Saved:
            prefix = (
                f"python/{self._worker if f'python/{self._worker}/now' in extras.positions else 0}/{moment}"
            )
            own = {key: tensor for key, tensor in extras.positions.items() if key.startswith(f"{prefix}/")}
            tensors = {key[len(prefix) + 1 :].removesuffix(".value"): tensor for key, tensor in own.items()}
            return json.loads(extras.positions[prefix].numpy()), tensors

        self._write(*saved_at("now"))
        self._at_epoch_start = saved_at("epoch")


def _variables_in(name: str, trackable: Any) -> list[tf.Variable]:
    holder = tf.train.Checkpoint(value=trackable)
    if not LiveGraph(holder).only_variables:
        raise TypeError(
            f"`{name}` holds an iterator or a table, which could not be put back after a replay. Keep its state in "
            "variables. For further data, give `loop.batches` a `tf.data.Dataset.zip` of all of it."
        )
    return list(variables_by_path(holder).values())
