"""A dry run of a step, which builds its variables and shows what it does, and changes nothing."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep.trainers.feed import Feed
from stationkeep.trainers.side_effects import Undo

# Unlike their "Stateless" twins, these keep their state in the kernel, where no checkpoint reaches.
_STATEFUL_RANDOM = re.compile(
    r"Random[A-Z]\w+|(Parameterized)?TruncatedNormal|Multinomial|\w+CandidateSampler"
)


def traced(step: Callable[[Any, Any], Any], feed: Feed) -> set[str]:
    """Traces `step(batch, share)` on every replica. Returns the stateful random ops that it uses."""
    replicas = feed.replicas

    def on_replicas(batch: Any) -> None:
        replicas.run(step, replicas.split(batch), ())

    signature = [feed.dataset.element_spec]
    graph = tf.function(on_replicas, signature, autograph=False).get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return {node.op for node in nodes if _STATEFUL_RANDOM.fullmatch(node.op)}


def executed(step: Callable[[Any, Any], Any], feed: Feed, state: list[tf.Variable]) -> None:
    """Runs a step that cannot be traced on the first batch, and puts `state` and any new variables back."""
    with _undone(state):
        feed.replicas.run(step, feed.replicas.split(feed.first_batch()), ())


@contextlib.contextmanager
def _undone(state: list[tf.Variable]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:

        def watched(variable: tf.Variable) -> tf.Variable:
            undo = Undo([variable])
            stack.callback(undo.restore, undo.read())
            return variable

        for variable in state:
            watched(variable)
        with tf.variable_creator_scope(lambda create, **arguments: watched(create(**arguments))):
            yield
