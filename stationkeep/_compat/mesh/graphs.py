"""Prepares a traced step to run on a mesh, or says why it cannot run there.

While a function is being traced, only private names tell which variables it uses and writes.
"""

import contextlib
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

from stationkeep._compat.mesh import values as mesh_values
from stationkeep._compat.mesh.variable import MeshVariable

_RANDOM = (
    "A mesh has no stateful random operations. For tf_keras layers such as Dropout, call "
    "`tf_keras.backend.experimental.enable_tf_random_generator()` before building the model. In your own "
    "code, use a `tf.random.Generator` made in the strategy's scope, or `tf.random.stateless_*`."
)
_HOST = "A compiled step on a mesh cannot print or call Python. Return the value from the step instead."
_FUSED = (
    "In tf_keras, give BatchNormalization `fused=False`, and LayerNormalization an `epsilon` of 1e-5 or less."
)
_REMEDIES = {
    **dict.fromkeys(
        ["RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "RandomShuffle"],
        _RANDOM,
    ),
    **dict.fromkeys(["EagerPyFunc", "PyFunc", "PyFuncStateless", "PrintV2"], _HOST),
    "FusedBatchNormV3": _FUSED,
}


def bind_to_mesh(graph: tf.Graph, anchor: MeshVariable) -> None:
    """Checks a function that is being traced, and puts the ordinary tensors that it captured on the mesh."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    node = next((node for body in bodies for node in body if node.op in _REMEDIES), None)
    if node is not None:
        raise ValueError(f"SPMDStrategy cannot run {node.op} ({node.name}). {_REMEDIES[node.op]}")

    for variable in graph._watched_variables:
        if not isinstance(variable, MeshVariable) and _writes_from_outside(graph, variable.handle):
            raise ValueError(
                f"The step updates {variable.name!r}, which was not created in the strategy's scope. "
                "Every device of the mesh would repeat that update."
            )

    # TensorFlow sends a function to the mesh only if one of its inputs is there.
    graph.capture(anchor.handle)
    while graph.outer_graph.building_function:
        graph = graph.outer_graph
    captures = graph.function_captures.by_val_external
    for key, tensor in list(captures.items()):
        if tensor.dtype.is_numpy_compatible and not mesh_values.is_on_mesh(tensor):
            with tf.init_scope():
                captures[key] = mesh_values.replicated(tensor, anchor.layout.mesh)
            captures[key]._original = tensor  # The key is its id, which must not be reused.


def _writes_from_outside(graph: tf.Graph, handle: tf.Tensor) -> bool:
    if tf.is_symbolic_tensor(handle) or mesh_values.is_on_mesh(handle):
        return False
    inside = graph.capture(handle)
    return any(inside in get_read_write_resource_inputs(op)[1] for op in inside.consumers())


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    """Gives an eager step the same advice as a traced one."""
    try:
        yield
    except (tf.errors.UnknownError, tf.errors.UnimplementedError) as error:
        for op, remedy in _REMEDIES.items():
            if f"[Op:{op}]" in error.message and remedy is not _HOST:
                raise ValueError(f"SPMDStrategy cannot run {op}. {remedy}") from error
        raise
