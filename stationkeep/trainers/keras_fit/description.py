"""Describes the arguments of `fit` that decide what it computes, under their own names."""

import os
from collections.abc import Iterable
from typing import Any

from stationkeep._compat.layers import keras_of
from stationkeep.checkpoints.description import ARRAYS, Setting
from stationkeep.data.sources.array_source import ArraySource
from stationkeep.session.experiment import data
from stationkeep.session.experiment.part import Part
from stationkeep.step.setup import Setup
from stationkeep.storage import paths

_HELD_OUT = "validation_data"


class FitArguments:
    """Describes the arguments of one call of `fit`. Construct it before the first batch is read.

    Python data is inspected only if `is_kept`, since a run that is not stored needs no description.
    """

    def __init__(self, given: dict[str, Any], seed: int | None, *, is_kept: bool) -> None:
        self._given, self._seed = given, seed
        self._python_data = Part()
        if is_kept:
            for name in ("x", _HELD_OUT):
                self._python_data |= data.of_python_data(name, given[name])

    def part(self, setup: Setup) -> Part:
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
        if self._seed is not None:
            values["seed"] = self._seed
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
        return part | self._python_data


def _with_integer_keys(class_weight: Any) -> dict[int, float]:
    return {int(label): float(weight) for label, weight in class_weight.items()}


def files_written_by(callbacks: Iterable[Any]) -> list[str]:
    """Returns the paths that Keras's own callbacks write to, in which `{...}` stands for a number."""
    attributes = {"CSVLogger": "filename", "ModelCheckpoint": "filepath"}
    found = (
        getattr(each, name) for each in callbacks for kind, name in attributes.items() if keras_of(each, kind)
    )
    return [paths.normalize(path) for path in found if isinstance(path, str | os.PathLike)]
