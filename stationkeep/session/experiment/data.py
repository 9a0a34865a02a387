"""Describes the training and validation data of a run, whatever its kind."""

import hashlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import keras_of
from stationkeep.checkpoints.description import Setting
from stationkeep.data.sources.array_source import ArraySource, InPlace
from stationkeep.data.sources.dataset_source import DatasetSource
from stationkeep.data.stream import paths_in
from stationkeep.session.experiment import datasets
from stationkeep.session.experiment.digests import arrays
from stationkeep.session.experiment.digests.values import Values
from stationkeep.session.experiment.part import Part


def of_python_data(name: str, data: Any) -> Part:
    """Describes a `Sequence`, a generator or the like, and returns an empty part for other data.

    Call it before the first batch is read.
    """
    is_stream = (
        isinstance(data, Iterable) and not hasattr(data, "__getitem__") and not hasattr(data, "element_spec")
    )
    if not (is_stream or keras_of(data, "Sequence") or keras_of(data, "PyDataset")):
        return Part()
    return of_object(name, data)


def of_object(name: str, data: Any) -> Part:
    """Describes any Python object that gives batches, such as a list of them."""
    values = Values(name, data, in_data=True, of_dataset=datasets.settings_of)
    return Part(values.settings, values=[values])


def of_streams(streams: Iterable[Any], *, is_cut_by_steps: bool) -> Part:
    """Describes the datasets that the streams read, and skips streams of Python data or of arrays."""
    part = Part()
    for stream in filter(None, streams):
        if isinstance(stream.source, DatasetSource):
            part |= of_dataset(
                stream.name, stream.source.pipeline, is_cut_by_steps, is_per_replica=stream.is_from_function
            )
    return part


def of_dataset(name: str, dataset: tf.data.Dataset, is_cut_by_steps: bool, *, is_per_replica: bool) -> Part:
    """Describes a dataset. `is_per_replica` says that a function sized and sharded it for the current replicas."""
    pipeline = datasets.Pipeline(name, dataset, is_cut_by_steps=is_cut_by_steps)
    conditions = ["replicas"] if is_per_replica else []
    settings = {key: each.depending_on(*conditions) for key, each in pipeline.settings.items()}
    return Part(settings, pipeline.environment, pipeline.values, pipeline.variables)


def of_arrays(names: list[str | None], source: ArraySource, *, any_order: bool) -> Part:
    """Describes the inputs, targets and weights of `fit` under `names`, and skips those whose name is None."""
    parts = source.arrays if isinstance(source.arrays, tuple) else (source.arrays,)
    columns = {
        name + "".join(f"[{key!r}]" for key in path): leaf
        for name, part in zip(names, parts, strict=False)
        for path, leaf in zip(paths_in(part), tf.nest.flatten(part), strict=True)
        if name and leaf is not None
    }
    kinds = {
        name: Setting("arrays" if any(key.startswith(name) for key in columns) else "None")
        for name in names
        if name
    }
    return Part(kinds | arrays.of_columns(columns, any_order=any_order, reads_files=False))


def all_arrays_as_one(source: ArraySource) -> Setting:
    """Returns one digest of all the arrays, in the form that runs without a description have stored."""
    parts = (part for part in tf.nest.flatten(source.arrays, expand_composites=True) if part is not None)
    parts = (tf.constant(part[:]) if isinstance(part, InPlace) else part for part in parts)
    digests = [
        (part.shape.as_list(), tf.fingerprint(tf.reshape(part, [1, -1])).numpy().tobytes())
        if part.shape.num_elements()
        else part.shape.as_list()
        for part in parts
    ]
    return Setting(f"{source.rows} rows", (hashlib.sha256(repr(digests).encode()).hexdigest()[:16],))
