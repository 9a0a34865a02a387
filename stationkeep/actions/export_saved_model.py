"""Exports numbered SavedModels, and keeps the newest few."""

import os
import pathlib
import re
import string
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep import _checks
from stationkeep.storage import paths
from stationkeep.storage.scratch import Scratch
from stationkeep.storage.storage import DEFAULT_STORAGE


class ExportFileManager:
    """Names exports `{base_name}-{id}`, and deletes those with the lowest ids.

    Args:
        base_name: The path that every export's name starts with.
        max_to_keep: How many exports `clean_up` leaves. 0 or less keeps them all.
        next_id_fn: Returns the next id, such as the global step. By default ids count up from the highest
            that exists.
        subdirectory: Exports go to `{base_name}-{id}/{subdirectory}`, and only that part is ever deleted.

    ```pycon
    >>> os.path.basename(ExportFileManager("exports/model", next_id_fn=lambda: 500).next_name())
    'model-500'
    ```
    """

    def __init__(
        self,
        base_name: paths.PathLike,
        max_to_keep: int = 5,
        next_id_fn: Callable[[], int] | None = None,
        subdirectory: str | None = None,
    ) -> None:
        # Object stores take a doubled slash literally.
        self._base_name = re.sub(r"(?<=[^:/])//+", "/", paths.normalize(base_name))
        self._max_to_keep = _checks.integer("max_to_keep", max(max_to_keep, 0), minimum=0)
        if not (next_id_fn is None or callable(next_id_fn)):
            raise TypeError(f"`next_id_fn` must be a function that returns an id. Received: {next_id_fn!r}")
        self._next_id_fn = next_id_fn or self._count_up
        self._last_id = -1
        self._suffix = f"/{os.path.normpath(subdirectory).strip('/')}" if subdirectory else ""
        if self._suffix.split("/")[1:2] in (["."], [".."]):
            raise ValueError(f"`subdirectory` must lie inside an export. Received: {subdirectory!r}")

    @property
    def managed_files(self) -> list[str]:
        """Returns the paths of the exports that exist, from the lowest id to the highest."""
        return [path for path in map(self._path, self._existing_ids()) if DEFAULT_STORAGE.exists(path)]

    def next_name(self) -> str:
        """Returns the path for a new export."""
        export_id = str(np.asarray(self._next_id_fn()))
        if not export_id.isdecimal():
            warnings.warn(
                f"`next_id_fn` returned {export_id!r}. That is not a whole number of at least 0, so this "
                "export will never be cleaned up.",
                stacklevel=2,
            )
        return self._path(export_id)

    def clean_up(self) -> None:
        """Deletes all but the `max_to_keep` exports with the highest ids."""
        if self._max_to_keep:
            for path in self.managed_files[: -self._max_to_keep]:
                DEFAULT_STORAGE.remove_tree(path)

    def _path(self, export_id: str) -> str:
        return f"{self._base_name}-{export_id}{self._suffix}"

    def _existing_ids(self) -> list[str]:
        directory, stem = os.path.split(f"{self._base_name}-")
        endings = [
            name.removeprefix(stem) for name in DEFAULT_STORAGE.names_in(directory) if name.startswith(stem)
        ]
        return sorted(filter(str.isdecimal, endings), key=int)

    def _count_up(self) -> int:
        self._last_id = max([self._last_id, *map(int, self._existing_ids())]) + 1
        return self._last_id


class ExportSavedModel:
    """Exports `model` as a SavedModel at each call, then has `file_manager` delete the old ones.

    A local export gets its name only once it is whole, so a failed one never displaces a good one.
    `signatures` and `options` are those of `tf.saved_model.save`. With several workers, give each a
    `base_name` of its own.

    ```pycon
    >>> manager = ExportFileManager("exports/model", max_to_keep=1)
    >>> ExportSavedModel(tf.Module(), manager, signatures={})({})
    >>> tf.saved_model.contains_saved_model(manager.managed_files[-1])
    True
    ```
    """

    def __init__(
        self,
        model: tf.Module,
        file_manager: ExportFileManager,
        signatures: Any,
        options: tf.saved_model.SaveOptions | None = None,
    ) -> None:
        if not all(hasattr(file_manager, method) for method in ("next_name", "clean_up")):
            raise TypeError(f"`file_manager` must be an `ExportFileManager`. Received: {file_manager!r}")
        self.model = model
        self.file_manager = file_manager
        self.signatures = signatures
        self.options = options

    def __call__(self, _: Any) -> None:
        target = os.fspath(self.file_manager.next_name())
        if paths.is_local(target):
            self._save_then_rename(target)
        else:
            self._save_then_upload(target)
        self.file_manager.clean_up()

    def _save(self, directory: str) -> None:
        tf.saved_model.save(self.model, directory, self.signatures, self.options)

    def _save_then_upload(self, target: str) -> None:
        # The graph is removed first and uploaded last, so that a part of an export cannot be loaded.
        graph = tf.saved_model.SAVED_MODEL_FILENAME_PB
        with Scratch() as draft:
            self._save(draft)
            DEFAULT_STORAGE.remove(os.path.join(target, graph))
            files = [path.relative_to(draft) for path in pathlib.Path(draft).rglob("*") if path.is_file()]
            for file in sorted(map(str, files), key=lambda file: file == graph):
                DEFAULT_STORAGE.make_directory(os.path.dirname(os.path.join(target, file)))
                DEFAULT_STORAGE.copy(os.path.join(draft, file), os.path.join(target, file))

    def _save_then_rename(self, target: str) -> None:
        parent, name = os.path.split(paths.normalize(target))
        # The draft's name has no id in it, so that the next export removes what a killed export left.
        draft = paths.draft_of(os.path.join(parent, name.rstrip(string.digits)))
        DEFAULT_STORAGE.remove_tree(draft)
        try:
            self._save(draft)
            _publish(draft, os.path.join(parent, name))
        finally:
            DEFAULT_STORAGE.remove_tree(draft)


def _publish(draft: str, target: str) -> None:
    if not DEFAULT_STORAGE.exists(target):
        DEFAULT_STORAGE.move(draft, target)
        return
    # The id was used before, and other files in its directory must stay. The graph is removed first and moved in
    # last, so that a mixture of two exports cannot be loaded.
    graph = tf.saved_model.SAVED_MODEL_FILENAME_PB
    DEFAULT_STORAGE.remove_tree(os.path.join(target, graph))
    for name in sorted(DEFAULT_STORAGE.names_in(draft), key=lambda name: name == graph):
        DEFAULT_STORAGE.remove_tree(os.path.join(target, name))
        DEFAULT_STORAGE.move(os.path.join(draft, name), os.path.join(target, name))
