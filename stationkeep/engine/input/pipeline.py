"""What an input pipeline reads and how, so that a resume can tell moved data from other data."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep.storage import paths
from stationkeep.storage.errors import Unreachable
from stationkeep.storage.storage import Storage

_FILES_SAMPLED, _BYTES_SAMPLED = 32, 4096
# Beyond this many, only the start that the paths share is recorded.
_PATHS_RECORDED = 1000
_ELEMENTS_COMPARED = 16
Description = dict[str, Any]


@dataclasses.dataclass
class Changes:
    """How a pipeline differs from the one that a position was saved from."""

    # Why the position means nothing in this one, if so.
    obstacle: str | None = None
    # Changes that the position outlasts.
    edits: list[str] = dataclasses.field(default_factory=list)
    # The new start of each path that has moved, by the old.
    moves: dict[str, str] = dataclasses.field(default_factory=dict)


def outline(dataset: tf.data.Dataset, *, with_caches: bool) -> Description:
    """What TensorFlow needs to be the same, or it misreads a position."""
    found: Description = {
        "stages": [[compat.stage_name(stage), compat.stage_size(stage)] for stage in compat.stages(dataset)],
        "elements": [
            f"{leaf.dtype.name} {leaf.shape}" for leaf in tf.nest.flatten(dataset.element_spec) if leaf
        ],
    }
    # A position brings a cache's contents back, which would hide changed data for the rest of the run.
    if with_caches and (cached := compat.cached_inputs(dataset)):
        found["cached"] = [_digest_of_start(source) for source in cached]
    return found


def _digest_of_start(dataset: tf.data.Dataset) -> str:
    digest = hashlib.sha256()
    for element in dataset.take(_ELEMENTS_COMPARED):
        for leaf in filter(tf.is_tensor, tf.nest.flatten(element, expand_composites=True)):
            digest.update(tf.io.serialize_tensor(leaf).numpy())
    return digest.hexdigest()


def details(dataset: tf.data.Dataset, storage: Storage) -> list[Description]:
    """For each stage: its settings, and digests of its files, its arrays and its functions."""
    stages = [(stage, *compat.functions_of(stage)) for stage in compat.stages_with_file_lists(dataset)]
    reads_files = any(compat.reads_files(stage, ops) for stage, ops, _ in stages)
    described = []
    for stage, ops, constants in stages:
        files: list[Description] = []
        digests = {}
        for part, tensors in (("data", compat.source_tensors(stage)), ("function", constants)):
            found = [_files(tensor, storage, reads_files) for tensor in tensors]
            files += filter(None, found)
            digests[part] = [_digest(tensor) for tensor, own in zip(tensors, found, strict=True) if not own]
        described.append(
            {
                "name": compat.stage_name(stage),
                "settings": compat.stage_settings(stage),
                "files": files,
                "data": _hashed(digests["data"]),
                "function": _hashed([*sorted(ops), *digests["function"]]),
            }
        )
    return described


def _hashed(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]


def digest_of(tensors: Iterable[tf.Tensor]) -> str:
    return _hashed(map(_digest, tensors))


def _digest(tensor: tf.Tensor) -> object:
    if tensor.dtype in (tf.variant, tf.resource) or not tensor.shape.num_elements():
        return tensor.shape.as_list()
    return tensor.shape.as_list(), tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy().tobytes()


def _files(tensor: tf.Tensor, storage: Storage, reads_files: bool) -> Description | None:
    """None unless the tensor holds paths: of files, or of the directory or pattern that they are made from."""
    if tensor.dtype != tf.string or not tensor.shape.num_elements():
        return None
    flat = tf.reshape(tensor, [-1])
    first = os.fsdecode(flat[0].numpy())
    is_url = not paths.is_local(first) and not first.startswith("http")
    is_folder = "/" in first.rstrip("/") and os.path.isdir(
        first if os.path.isdir(first) else os.path.dirname(first)
    )
    if not (os.path.isfile(first) or (reads_files and (is_url or is_folder))):
        return None
    names = [os.fsdecode(name) for name in flat.numpy()]
    starts = names if len(names) <= _PATHS_RECORDED else [os.path.commonprefix(names)]  # noqa: RUF071
    sample = names[:: -(-len(names) // _FILES_SAMPLED)]
    contents = [_ends_of(name, storage) for name in sample]
    return {
        "starts": starts,
        "rest": _hashed([len(names)] if starts is names else (name[len(starts[0]) :] for name in names)),
        "content": _hashed(contents),
        # A directory may gain other files, so this counts only when it has moved.
        "listing": None if any(contents) else _listing(first, storage),
    }


def _ends_of(path: str, storage: Storage) -> tuple[int, bytes, bytes] | None:
    try:
        size = storage.size(path)
        ends = (
            storage.read(path, start, min(size, _BYTES_SAMPLED))
            for start in (0, max(0, size - _BYTES_SAMPLED))
        )
        return (size, *ends) if size else None  # type: ignore[return-value]
    except Unreachable:
        raise
    except (OSError, ValueError):
        return None


def _listing(path: str, storage: Storage) -> str | None:
    try:
        folder = path if storage.names_in(path) else os.path.dirname(path)
        names = storage.names_in(folder)[:_FILES_SAMPLED]
        return _hashed((name, _ends_of(os.path.join(folder, name), storage)) for name in names)
    except Unreachable:
        raise
    except (OSError, ValueError):
        return None


def compare(saved: Description, present: Description) -> Changes:
    """Each has an `outline`, and `details` unless the first release saved it."""
    changes = Changes(_outline_obstacle(saved["outline"], present["outline"]))
    if changes.obstacle or len(saved.get("details", ())) != len(present["details"]):
        return changes
    for old, new in zip(saved["details"], present["details"], strict=True):
        stage = f"its {new['name']} stage"
        if old["data"] != new["data"] or len(old["files"]) != len(new["files"]):
            return Changes(f"{stage} holds other data")
        for old_files, new_files in zip(old["files"], new["files"], strict=True):
            has_moved = old_files["starts"] != new_files["starts"]
            if any(old_files[key] != new_files[key] for key in ("rest", "content", *["listing"][:has_moved])):
                where = f", not {old_files['starts'][0]}" if has_moved else ""
                return Changes(f"it reads other files ({new_files['starts'][0]}{where})")
            if has_moved:
                changes.moves |= zip(old_files["starts"], new_files["starts"], strict=True)
        if old["function"] != new["function"]:
            changes.edits.append(f"{stage} has another function")
        for name, value in new["settings"].items():
            if (before := old["settings"].get(name, value)) != value:
                changes.edits.append(f"{stage} has {name} {value}, not {before}")
    return changes


def _outline_obstacle(saved: Description, present: Description) -> str | None:
    def shown(stages: list[Any]) -> str:
        return ", ".join(
            name if size is None or size < 0 else f"{name}({size})" for name, size in stages[::-1]
        )

    if saved["stages"] != present["stages"]:
        return f"its stages are {shown(present['stages'])}, not {shown(saved['stages'])}"
    if saved["elements"] != present["elements"]:
        return f"its batches are {', '.join(present['elements'])}, not {', '.join(saved['elements'])}"
    if saved["replicas"] != present["replicas"]:
        return "its number of replicas has changed"
    return "the data before its cache has changed" if saved.get("cached") != present.get("cached") else None
