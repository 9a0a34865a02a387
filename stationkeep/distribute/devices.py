"""Lists devices, and splits the CPU into several logical devices."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from stationkeep import _checks


def use_cpu_devices(n: int) -> list[str]:
    """Splits the CPU into `n` devices and returns their names. Call it before TensorFlow's first operation.

    ```pycon
    >>> strategy = tf.distribute.MirroredStrategy(use_cpu_devices(4))
    ```
    """
    n = _checks.integer("n", n, minimum=1)
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * n)
    except RuntimeError:
        present = len(device_names("CPU"))
        if present != n:
            raise RuntimeError(
                f"Cannot split the CPU into {n} devices: TensorFlow has already started with {present}. "
                "Call `use_cpu_devices` before creating any tensor, model, dataset or strategy."
            ) from None
    return [f"/device:CPU:{index}" for index in range(n)]


def gpu_devices() -> list[str]:
    """Returns the names of the GPUs, or an empty list if there are none."""
    return device_names("GPU")


def tpu_devices() -> list[str]:
    """Returns the names of the TPU cores, or an empty list if there are none."""
    return device_names("TPU")


def device_names(kind: str) -> list[str]:
    return [device.name for device in tf.config.list_logical_devices(kind)]


def count_gpus() -> int:
    """Counts the GPUs without initializing TensorFlow, which a multi-worker strategy has to do itself."""
    return sum(
        len(tf.config.get_logical_device_configuration(gpu) or [gpu])
        for gpu in tf.config.get_visible_devices("GPU")
    )


def existing_devices(argument: str, devices: Iterable[Any]) -> list[str]:
    """Returns the names of `devices`, given as strings or `LogicalDevice`s, and raises if one does not exist.

    TensorFlow would silently run an absent device's work on the CPU.
    """
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise ValueError(f"`{argument}` must be a list of devices. Received: {devices!r}")
    present = [device.name for device in tf.config.list_logical_devices()]
    names: list[str] = []
    for device in devices:
        name = _short_name(getattr(device, "name", device))
        if name is None or name not in present:
            raise ValueError(
                f"`{argument}` names {device!r}, but the devices are {', '.join(present)}. "
                "`use_cpu_devices(n)` makes more CPU devices."
            )
        if name in names:
            raise ValueError(f"`{argument}` names {device!r} twice.")
        names.append(name)
    if not names:
        raise ValueError(f"`{argument}` must name at least one device. Received: {devices!r}")
    return names


def _short_name(name: Any) -> str | None:
    """Returns a device's name as `list_logical_devices` spells it, or None if the name is not valid."""
    try:
        spec = tf.DeviceSpec.from_string(name)
    except (ValueError, AttributeError, TypeError):
        return None
    if spec.job in (None, "localhost"):
        spec = spec.replace(job=None, replica=None, task=None)
    return spec.to_string()
