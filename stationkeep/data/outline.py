"""Checks that a saved position fits an input pipeline, by the pipeline's stages and the files that it names."""

import os
import re
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep.storage import paths

# Beyond this many, only the start that the paths share is recorded.
_PATHS_RECORDED = 1000
# The settings of a dataset that decide which rows it has, and not how it transforms them.
_OF_THE_ROWS = re.compile(r"/(stages|split|data|path \d|python \d|range)")
_ONLY_FOR_SPEED = ("Prefetch", "Options")
Outline = dict[str, Any]


def outline(dataset: tf.data.Dataset) -> Outline:
    """Returns the stages and element specs, which must not change or TensorFlow misreads a saved position."""
    return {
        "stages": [[compat.stage_name(stage), compat.stage_size(stage)] for stage in compat.stages(dataset)],
        "elements": [
            f"{leaf.dtype.name} {leaf.shape}" for leaf in tf.nest.flatten(dataset.element_spec) if leaf
        ],
    }


def paths_read(dataset: tf.data.Dataset) -> list[str]:
    """Returns the paths of the files, folders and patterns in a pipeline, which a saved position may hold."""
    stages = [
        (stage, *compat.strings_in_functions(stage)) for stage in compat.stages_with_file_lists(dataset)
    ]
    reads_files = any(compat.reads_files(stage, ops) for stage, ops, _ in stages)
    tensors = (
        tensor for stage, _, constants in stages for tensor in (*compat.source_tensors(stage), *constants)
    )
    return [path for tensor in tensors for path in _paths_in(tensor, reads_files)]


def _paths_in(tensor: tf.Tensor, reads_files: bool) -> list[str]:
    if tensor.dtype != tf.string or not tensor.shape.num_elements():
        return []
    flat = tf.reshape(tensor, [-1])
    first = os.fsdecode(flat[0].numpy())
    is_url = not paths.is_local(first) and not first.startswith("http")
    is_folder = "/" in first.rstrip("/") and (os.path.isdir(first) or os.path.isdir(os.path.dirname(first)))
    if not (os.path.isfile(first) or (reads_files and (is_url or is_folder))):
        return []
    names = [os.fsdecode(name) for name in flat.numpy()]
    return names if len(names) <= _PATHS_RECORDED else [os.path.commonprefix(names)]  # noqa: RUF071


def paths_saved_in(about: dict[str, Any]) -> list[str]:
    by_stage = (
        start for stage in about.get("details", ()) for each in stage["files"] for start in each["starts"]
    )
    return about.get("paths", list(by_stage))


def moves(before: list[str], present: list[str]) -> dict[str, str]:
    """Returns a mapping from the old to the new path, or path prefix, for each one that has moved."""
    pairs = zip(before, present, strict=True) if len(before) == len(present) else ()
    return {old: new for old, new in pairs if old != new}


def edits_of(name: str, changed: Collection[str]) -> list[str]:
    """Returns the `changed` settings that belong to the data called `name`, without that prefix."""
    matches = (re.fullmatch(rf"(worker \d+/)?{re.escape(name)}(/.*)?", each) for each in changed)
    return [match[2] or "" for match in matches if match]


def has_other_rows(edits: list[str]) -> bool:
    """Returns whether the edits change which rows the data has, so that a saved position is meaningless."""
    return any(not setting or _OF_THE_ROWS.search(setting) for setting in edits)


def obstacle(saved: Outline, present: Outline, *, ignoring_speed: bool = False) -> str | None:
    """Returns why a position that was saved in one pipeline cannot be used in the other, or None."""

    def shown(stages: list[Any]) -> str:
        if ignoring_speed:
            stages = [
                (name.removeprefix("Parallel"), size) for name, size in stages if name not in _ONLY_FOR_SPEED
            ]
        return ", ".join(
            name if size is None or size < 0 else f"{name}({size})" for name, size in stages[::-1]
        )

    if shown(saved["stages"]) != shown(present["stages"]):
        return f"its stages are {shown(present['stages'])}, not {shown(saved['stages'])}"
    if saved["elements"] != present["elements"]:
        return f"its batches are {', '.join(present['elements'])}, not {', '.join(saved['elements'])}"
    return "its number of replicas has changed" if saved["replicas"] != present["replicas"] else None
