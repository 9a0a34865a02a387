"""Describes the arguments of `fit` that decide what it computes, under their own names."""

import os
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import keras_of
from stationkeep.checkpoints.description import ARRAYS, Setting
from stationkeep.data.sources.array_source import ArraySource
from stationkeep.session.experiment import data
from stationkeep.session.experiment.hooks import is_another_librarys
from stationkeep.session.experiment.part import Part
from stationkeep.step.setup import Setup
from stationkeep.storage import paths

_HELD_OUT = "validation_data"


class FitArguments:
    """Describes the arguments of one call of `fit`. Construct it before the first batch is read.

    Python data is inspected only if `is_kept`, since a run that is not stored needs no description.

    Args:
        before_hooks: Has described the script's own arguments. A hook on `Model.fit` may since have read a batch,
            wrapped a generator or added callbacks, and none of that is an edit of the script.
    """

    def __init__(
        self, given: dict[str, Any], before_hooks: "FitArguments | None" = None, *, is_kept: bool
    ) -> None:
        self._given = given
        self._own_callbacks: list[Any] = (
            before_hooks._own_callbacks if before_hooks else callbacks_in(given["callbacks"])
        )
        self._python_data: dict[str, Part] = dict(before_hooks._python_data) if before_hooks else {}
        for name in ("x", _HELD_OUT) if is_kept else ():
            if not self._python_data.get(name, Part()).values:
                self._python_data[name] = data.of_python_data(name, given[name])

    def compared_among(self, callbacks: list[Any]) -> list[Any]:
        """Leaves out the callbacks that a library's hook has added, whose settings may be new at each start."""
        own = set(map(id, self._own_callbacks))
        return [each for each in callbacks if id(each) in own or not is_another_librarys(each)]

    def part(self, setup: Setup, seed: int | None) -> Part:
        given = self._given
        is_split = bool(given["validation_split"]) and given[_HELD_OUT] is None
        counts = {
            name: None if given[name] == -1 else given[name]
            for name in ("steps_per_epoch", "validation_steps")
        }
        values = {
            **counts,
            "class_weight": given["class_weight"] and _with_integer_keys(given["class_weight"]),
            "validation_split": given["validation_split"] if is_split else 0.0,
        }
        # A list of epochs is left out, because it grows with the number of epochs.
        if isinstance(given["validation_freq"], int):
            values["validation_freq"] = given["validation_freq"]
        if seed is not None:
            values["seed"] = seed
        part = Part({_HELD_OUT: Setting("None")} if setup.eval_stream is None else {})
        part |= data.of_streams([setup.train_stream], is_cut_by_steps=counts["steps_per_epoch"] is not None)
        part |= data.of_streams([setup.eval_stream], is_cut_by_steps=counts["validation_steps"] is not None)
        source = setup.required_train_stream().source
        if source.can_seek:
            values["shuffle"] = given["shuffle"]
        if isinstance(source, ArraySource):
            values["batch_size"] = source.batch_size
            has_own_weights = given["sample_weight"] is not None
            names = ["x", "y", "sample_weight" if has_own_weights else None]
            part |= data.of_arrays(names, source, any_order=given["shuffle"] is True)
            if not has_own_weights:
                part.settings["sample_weight"] = Setting("None")
            part.on_request[ARRAYS] = lambda: data.all_arrays_as_one(source)
        if setup.eval_stream and isinstance(held_out := setup.eval_stream.source, ArraySource):
            whole = "the rows of validation_split" if is_split else _HELD_OUT
            names = [f"{whole}/{name}" for name in ("inputs", "targets", "weights")]
            part |= data.of_arrays(list(names), held_out, any_order=counts["validation_steps"] is None)
            part.settings[_HELD_OUT] = Setting("arrays")
        for name, value in values.items():
            part |= Part.of(name, value)
        for python_data in self._python_data.values():
            part |= python_data
        return part


def _with_integer_keys(class_weight: Any) -> dict[int, float]:
    return {int(label): float(weight) for label, weight in class_weight.items()}


def callbacks_in(given: Any) -> list[Any]:
    """Returns the `callbacks` argument of `fit` as a flat list."""
    return list(given.callbacks) if keras_of(given, "CallbackList") else tf.nest.flatten(given or [])


def files_written_by(callbacks: Iterable[Any]) -> list[str]:
    """Returns the paths that Keras's own callbacks write to, in which `{...}` stands for a number."""
    attributes = {"CSVLogger": "filename", "ModelCheckpoint": "filepath"}
    found = (
        getattr(each, name) for each in callbacks for kind, name in attributes.items() if keras_of(each, kind)
    )
    return [paths.normalize(path) for path in found if isinstance(path, str | os.PathLike)]
