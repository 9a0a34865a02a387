"""Compiles the parts of a guarded step with XLA, on one device."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep.distribute.replicas import Shards


class Compiler:
    """Compiles for the variables' `device`. XLA compiles for where it is called, and has to find them there."""

    def __init__(self, device: str) -> None:
        self._device = device

    def call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = tf.function(function, jit_compile=True, autograph=False)

        def on_device(*args: Any) -> Any:
            with tf.device(self._device):
                return compiled(*args)

        return on_device

    def on_batch(self, use: Callable[[Shards], Any]) -> Callable[[Shards], Any]:
        run = self.call(lambda *parts: use(Shards(*parts)))

        def after_the_draw(shards: Shards) -> Any:
            with tf.control_dependencies(shards.drawn):
                return run(shards.batches, shards.rows, shards.total_rows)

        return after_the_draw
