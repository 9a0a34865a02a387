"""Applies the updates of Keras 3's and tf_keras's optimizers in fewer passes, with the same arithmetic.

These optimizers spell an update out in single operations, and on a CPU each is a pass through memory. Where
an increment ends in a form that one of TensorFlow's in-place kernels computes, that kernel takes its place.
The only private name is an operation's `_id`, which gives the order of creation without a search of the
graph.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import replaced
from stationkeep._compat.tracing import is_plain_graph
from stationkeep._compat.variables import is_undistributed, plain


def _are_on_one_cpu(variables: list[Any]) -> bool:
    devices = {variable.device if is_undistributed(variable) else "" for variable in map(plain, variables)}
    return is_plain_graph() and len(devices) == 1 and ":CPU:" in devices.pop()


@contextlib.contextmanager
def quicker_variables(variables: list[Any]) -> Iterator[None]:
    """Routes the variables' own `assign_add` and `assign_sub`, which tf_keras calls, to the in-place kernels."""

    def increment(variable: Any, sign: int, own: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return own(value, *args, **kwargs)
        _subtracting(sign, lambda _, same: own(same))(variable, value)
        return variable

    with contextlib.ExitStack() as stack:
        if _are_on_one_cpu(variables):
            for variable in map(plain, variables):
                add = functools.partial(increment, variable, -1, variable.assign_add)
                subtract = functools.partial(increment, variable, 1, variable.assign_sub)
                stack.enter_context(replaced(variable, assign_add=add, assign_sub=subtract))
        yield


def quicker_methods(optimizer: Any, base: type, variables: list[Any]) -> dict[str, Callable[..., None]]:
    """Returns replacements for a Keras 3 optimizer's `assign_add` and `assign_sub` that use in-place kernels.

    A method that the optimizer overrides is left out, and so are both unless all variables are on one CPU.
    """
    if not _are_on_one_cpu([*optimizer.variables, *variables]):
        return {}
    return {
        name: _subtracting(sign, getattr(optimizer, name))
        for name, sign in (("assign_add", -1), ("assign_sub", 1))
        if getattr(getattr(optimizer, name), "__func__", None) is getattr(base, name)
    }


def _subtracting(sign: int, otherwise: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def subtract(variable: Any, value: Any) -> None:
        target = plain(variable)
        is_wide = target.dtype in (tf.float32, tf.float64)
        if not (is_wide and tf.is_symbolic_tensor(value) and _fits(value, target)):
            otherwise(variable, value)
        elif product := _with_scalar(value, "Mul"):
            delta, factor = product
            alpha = factor if sign > 0 else tf.raw_ops.Neg(x=factor)
            tf.raw_ops.ResourceApplyGradientDescent(var=target.handle, alpha=alpha, delta=delta)
        elif quotient := _over_root(value):
            numerator, squares, epsilon = quotient
            tf.raw_ops.ResourceApplyAdagradV2(
                var=target.handle,
                accum=squares,
                lr=tf.constant(sign, target.dtype),
                epsilon=epsilon,
                grad=numerator,
                update_slots=False,
            )
        else:
            otherwise(variable, value)

    return subtract


def _fits(tensor: tf.Tensor, like: Any) -> bool:
    return tensor.dtype == like.dtype and tensor.shape.is_fully_defined() and tensor.shape == like.shape


def _with_scalar(value: tf.Tensor, operation: str) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Returns the tensor and the scalar if `value` is `operation` on such a pair, in either order, or else None."""
    if value.op.type != operation:
        return None
    first, second = value.op.inputs
    if second.shape.rank == 0:
        return first, second
    return (second, first) if first.shape.rank == 0 else None


def _over_root(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor] | None:
    """Returns `x`, the handle of `v` and `epsilon` if `value` is `x / (sqrt(v) + epsilon)`, or else None."""
    if value.op.type != "RealDiv":
        return None
    numerator, denominator = value.op.inputs
    terms = _with_scalar(denominator, "AddV2")
    if terms is None:
        return None
    root, epsilon = terms
    if root.op.type != "Sqrt" or not (_fits(root, value) and _fits(numerator, value)):
        return None
    read = root.op.inputs[0].op
    # The kernel reads the variable anew, so nothing may have changed it since.
    if read.type != "ReadVariableOp" or max(read.inputs[0].consumers(), key=lambda op: op._id) is not read:
        return None
    return numerator, read.inputs[0], epsilon
