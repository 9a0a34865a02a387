"""A dry run of a step, which builds its variables and shows what it does, and changes nothing."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import variable_use
from stationkeep._compat.variables import copies
from stationkeep.optimization.variables import distinct
from stationkeep.trainers.feed import Feed

# Unlike their "Stateless" twins, these keep their state in the kernel, where no checkpoint reaches.
_STATEFUL_RANDOM = re.compile(
    r"Random[A-Z]\w+|(Parameterized)?TruncatedNormal|Multinomial|\w+CandidateSampler"
)


@dataclasses.dataclass(frozen=True)
class Effects:
    # In the order of their first use.
    written: list[tf.Variable]
    random_ops: set[str]


def traced(step: Callable[[Any, Any], Any], feed: Feed) -> Effects:
    """Traces `step(batch, share)` on every replica."""
    replicas = feed.replicas

    def on_replicas(batch: Any) -> None:
        replicas.run(step, replicas.split(batch), ())

    with variable_use.noting_use() as used:
        function = tf.function(
            on_replicas, [feed.dataset.element_spec], autograph=False
        ).get_concrete_function()
    used = {id(copy.handle): v for v in function.graph.variables for copy in copies(v)} | used
    written = (
        used[id(handle)] if id(handle) in used else variable_use.variable_of(handle)
        for handle in variable_use.written_handles(function)
    )
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for nested in graph.library.function for node in nested.node_def)]
    return Effects(
        distinct(variable_use.whole(variable) for variable in written if variable is not None),
        {node.op for node in nodes if _STATEFUL_RANDOM.fullmatch(node.op)},
    )


def executed(step: Callable[[Any, Any], Any], feed: Feed) -> Effects:
    """Runs a step that cannot be traced on the first batch, and puts back what it has changed."""
    before: list[tuple[tf.Variable, tf.Tensor]] = []

    def remember(variable: tf.Variable) -> None:
        if variable_use.has_value(variable):
            with tf.init_scope():
                before.append((variable, variable.read_value()))

    shards, written = feed.replicas.split(feed.first_batch()), []
    try:
        with variable_use.noting_use(remember):
            feed.replicas.run(step, shards, ())
    finally:
        for variable, value in before:
            if not _same_bits(variable.read_value(), value):
                variable.assign(value)
                written.append(variable_use.whole(variable))
    return Effects(distinct(written), set())


def _same_bits(first: tf.Tensor, second: tf.Tensor) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype in (tf.float16, tf.float32, tf.float64))
