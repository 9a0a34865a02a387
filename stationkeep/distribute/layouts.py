"""Meshes, and the rules that say how a variable or a batch is split over one."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep.distribute import devices

dtensor = tf.experimental.dtensor
BATCH_AXIS = "batch"


def as_mesh(mesh: Any) -> Any:
    """Returns `mesh` as a `dtensor.Mesh`.

    A dict of axis sizes becomes a mesh over the first GPUs, or over the first CPU devices if there is no GPU.
    """
    if isinstance(mesh, dtensor.Mesh):
        if mesh.num_local_devices() != mesh.size:
            raise ValueError(f"`mesh` must lie within this process. Received: {mesh.to_string()}")
        return mesh
    if not isinstance(mesh, Mapping) or not mesh:
        raise ValueError(
            f'`mesh` must be a dtensor.Mesh or a dict such as {{"batch": 2, "model": 2}}. Received: {mesh!r}'
        )
    for axis in mesh:
        if not (isinstance(axis, str) and axis.isidentifier()) or axis in (dtensor.UNSHARDED, dtensor.MATCH):
            raise ValueError(f'An axis of `mesh` must have a name such as "model". Received: {axis!r}')
    sizes = {axis: _checks.integer(f"mesh[{axis!r}]", size, minimum=1) for axis, size in mesh.items()}
    needed = math.prod(sizes.values())
    present = devices.gpu_devices() or devices.device_names("CPU")
    if needed > len(present):
        raise ValueError(
            f"The mesh {sizes} needs {needed} devices, but TensorFlow has {len(present)}. "
            "`use_cpu_devices(n)` makes more CPU devices."
        )
    return dtensor.create_mesh(list(sizes.items()), devices=present[:needed])


class LayoutRules:
    """Regular expressions over variables' paths, each with the mesh axes that its variables are split along."""

    def __init__(self, mesh: Any, layouts: Mapping[str, Sequence[str | None]]) -> None:
        if not isinstance(layouts, Mapping):
            raise ValueError(
                f'`layouts` must be a dict such as {{"kernel": [None, "model"]}}. Received: {layouts!r}'
            )
        self._mesh = mesh
        self._rules = {_compiled(text): _axes(text, axes, mesh) for text, axes in layouts.items()}
        self._unused = list(self._rules)
        self._paths: list[str] = []

    def choose(self, path: str, shape: tf.TensorShape) -> Any:
        """Returns the layout of the first pattern found in `path`, replicated where it does not fit `shape`.

        A variable that matches no pattern is replicated.
        """
        self._paths.append(path)
        replicated = dtensor.Layout.replicated(self._mesh, shape.rank)
        pattern = next((pattern for pattern in self._rules if pattern.search(path)), None)
        if pattern is None:
            return replicated
        self._unused = [other for other in self._unused if other is not pattern]
        axes = list(self._rules[pattern])
        subject = f"layouts[{pattern.pattern!r}] does not fit {path!r}, of shape {shape}"
        if len(axes) != shape.rank:
            warnings.warn(f"{subject}: it has rank {len(axes)}. The variable is replicated.", stacklevel=2)
            return replicated
        for position, (size, axis) in enumerate(zip(shape, axes, strict=True)):
            if axis is not None and size % self._mesh.dim_size(axis):
                warnings.warn(
                    f"{subject}: the {self._mesh.dim_size(axis)} devices of {axis!r} do not divide {size}. "
                    "That axis is replicated.",
                    stacklevel=2,
                )
                axes[position] = None
        return _layout(self._mesh, axes)

    def warn_of_unused(self) -> None:
        """Warns once of each pattern that has been the first match of no variable."""
        while self._paths and self._unused:
            warnings.warn(
                f"layouts[{self._unused.pop(0).pattern!r}] is unused: it is the first match of no variable. "
                f"Paths look like {', '.join(map(repr, self._paths[:4]))}.",
                stacklevel=3,
            )


def batch_layout(mesh: Any, shape: tf.TensorShape) -> Any:
    """Returns a layout that splits the rows over the batch axis if they divide evenly, else a replicated one.

    No row is ever dropped or padded.
    """
    return partition_layout(mesh, shape, [1] * shape.rank)


def partition_layout(mesh: Any, shape: tf.TensorShape, partitions: Sequence[int]) -> Any:
    """Returns a layout that splits each dimension along a mesh axis of the size that `partitions` gives.

    Where `partitions` leaves the rows whole, they stay on the batch axis.
    """
    if not isinstance(partitions, list | tuple) or len(partitions) != shape.rank:
        raise ValueError(
            f"`partition_dimensions` must have a number for each axis of shape {shape}. "
            f"Received: {partitions!r}"
        )
    free = sorted(mesh.dim_names, key=lambda axis: axis == BATCH_AXIS)
    axes: list[str | None] = [None] * shape.rank
    for position in reversed(range(shape.rank)):  # Rows choose last, so that the batch axis is left to them.
        parts = _checks.integer(f"partition_dimensions[{position}]", partitions[position], minimum=1)
        if parts == 1:
            continue
        if (shape[position] or 0) % parts:
            raise ValueError(f"Axis {position} of shape {shape} cannot be split into {parts} equal parts.")
        axis = next((axis for axis in free if mesh.dim_size(axis) == parts), None)
        if axis is None:
            sizes = {axis: mesh.dim_size(axis) for axis in mesh.dim_names}
            raise ValueError(f"The mesh {sizes} has no axis of size {parts} left for {list(partitions)}.")
        free.remove(axis)
        axes[position] = axis
    rows = shape[0] if axes and axes[0] is None else None
    if rows and BATCH_AXIS in free and rows % mesh.dim_size(BATCH_AXIS) == 0:
        axes[0] = BATCH_AXIS
    return _layout(mesh, axes)


def _layout(mesh: Any, axes: Sequence[str | None]) -> Any:
    return dtensor.Layout([axis or dtensor.UNSHARDED for axis in axes], mesh)


def _compiled(pattern: Any) -> re.Pattern:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"A key of `layouts` must be a regular expression ({error}). Received: {pattern!r}"
        ) from None


def _axes(pattern: str, axes: Any, mesh: Any) -> list[str | None]:
    field = f"layouts[{pattern!r}]"
    if not isinstance(axes, list | tuple):
        raise ValueError(f'`{field}` must be a list such as [None, "model"]. Received: {axes!r}')
    names = [None if axis == dtensor.UNSHARDED else axis for axis in axes]
    for name in names:
        _checks.one_of(f"{field}'s axis", name, [None, *mesh.dim_names])
        if name is not None and names.count(name) > 1:
            raise ValueError(f"`{field}` uses the axis {name!r} twice. Received: {axes!r}")
    return names
