"""Chooses the driver for a strategy, and refuses options that cannot work under it."""

import tensorflow as tf

from stationkeep.distribute.placement import LogicalDeviceStrategy
from stationkeep.distribute.replicas import Replicas
from stationkeep.distribute.spmd import SPMDStrategy
from stationkeep.distribute.tpu import is_tpu
from stationkeep.step.drivers.in_process import Driver, GraphDriver, MeshDriver, TpuDriver
from stationkeep.step.drivers.parameter_server import CoordinatedDriver


def driver_for(replicas: Replicas, run_eagerly: bool, jit_compile: bool, accumulation_steps: int) -> Driver:
    strategy = replicas.strategy
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return CoordinatedDriver(replicas, run_eagerly, jit_compile, accumulation_steps)
    if isinstance(strategy, SPMDStrategy):
        if run_eagerly:
            raise ValueError(
                "`run_eagerly` cannot be used under SPMDStrategy, whose eager operations reject ordinary "
                "tensors. Debug the step on one device: it sees the same whole tensors there."
            )
        return MeshDriver(replicas)
    if is_tpu(strategy):
        if run_eagerly:
            raise ValueError("A TPU cannot run a step eagerly. Debug the step on the CPU.")
        return TpuDriver(replicas)
    if jit_compile and run_eagerly:
        raise ValueError("`jit_compile` and `run_eagerly` cannot both be true.")
    if jit_compile and isinstance(strategy, LogicalDeviceStrategy):
        raise ValueError(
            "`jit_compile` cannot be used under LogicalDeviceStrategy: XLA compiles for one device. Put each "
            "device's layers in a `tf.function(jit_compile=True)` instead."
        )
    return Driver(replicas) if run_eagerly else GraphDriver(replicas)
