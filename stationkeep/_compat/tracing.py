"""Controls how a `tf.function` is traced and called.

Nothing public turns AutoGraph on for one callee, tells whether a trace is for XLA, reports each operation, or
calls a concrete function without checking its arguments.
"""

import contextlib
import functools
import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import InterpolateRuntimeError
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts a user's callable, and what it calls, inside a graph that is traced without AutoGraph."""
    if tf.executing_eagerly():
        return function
    converted = tf.__internal__.autograph.tf_convert(_call, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
    return functools.partial(converted, function)


@contextlib.contextmanager
def functions_inlined() -> Iterator[None]:
    """Makes every `tf.function` that is called in the block run its Python code in the caller's graph, or eagerly."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def traced(function: Callable[..., Any], *signature: Any) -> Any:
    """Traces `function` without AutoGraph, and returns the concrete function.

    Tracing makes many objects and frees few, so the garbage collector is paused meanwhile.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return tf.function(function, autograph=False).get_concrete_function(*signature)
    finally:
        if was_enabled:
            gc.enable()


def is_tracing() -> bool:
    """Returns whether any thread is tracing a `tf.function`."""
    stacks = (traceback.walk_stack(frame) for frame in sys._current_frames().values())
    return any(frame.f_code.co_name == "func_graph_from_py_func" for stack in stacks for frame, _ in stack)


def is_traced_for_xla() -> bool:
    return not tf.executing_eagerly() and GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def is_plain_graph() -> bool:
    """Returns whether operations go into a graph that runs them one by one, and not through XLA."""
    return not (tf.executing_eagerly() or is_traced_for_xla())


def direct_call(function: Any) -> Callable[..., list[tf.Tensor]]:
    """Returns a faster callable for a concrete function, which takes its tensors and returns a flat list of them.

    The callable skips the checks that take 0.2 ms a call, and has no gradient.
    """
    inner, outputs = function.inference_fn, len(function.outputs)
    name, is_fixed = inner.name, not any(map(callable, function._captured_inputs))
    captured = function.captured_inputs if is_fixed else None  # Others are looked up at each call.

    def call(*arguments: tf.Tensor) -> list[tf.Tensor]:
        with InterpolateRuntimeError(inner):
            inputs = [*arguments, *(function.captured_inputs if captured is None else captured)]
            return context.context().call_function(name, inputs, outputs) or []

    return call


def options_of(function: Any) -> dict[str, Any]:
    """Returns the arguments that a `tf.function` was made with, as far as they decide how it is traced."""
    return {
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }


@contextlib.contextmanager
def noting_shapes() -> Iterator[list[list[int | None]]]:
    """Yields a list that collects the shape of each non-scalar that this thread computes or traces in the block."""
    shapes: list[list[int | None]] = []

    def note(op_type: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        shapes.extend(output.shape.as_list() for output in outputs or () if output.shape.rank)

    op_callbacks.add_op_callback(note)
    try:
        yield shapes
    finally:
        op_callbacks.remove_op_callback(note)
