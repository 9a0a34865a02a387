"""Checks that the installed TensorFlow and Keras still have the private names that are read with a default.

Only some objects have these names, so a failed read cannot tell a renamed attribute from an absent one.
"""

import functools
import importlib
import types
from collections.abc import Iterator
from typing import Any

_OPS = "python.data.ops"
# Each row has a module, a class or function in it ("" for the whole module), and the names that its code must use.
PROBED = {
    "keras": [
        ("src.backend.tensorflow.trainer", "", "_distribute_strategy"),
        ("src.backend.common.masking", "set_keras_mask", "_keras_mask"),
        ("src.models.sequential", "Sequential", "_functional"),
        ("src.ops.function", "Function", "_operations"),
        ("src.backend.common.variables", "Variable", "_value"),
        ("src.utils.python_utils", "default", "_is_default"),
        ("src.optimizers.base_optimizer", "BaseOptimizer", "_model_variables_moving_average"),
        ("src.optimizers.base_optimizer", "BaseOptimizer", "_exclude_from_weight_decay"),
        ("src.optimizers.base_optimizer", "BaseOptimizer", "_exclude_from_weight_decay_pattern"),
    ],
    "tf_keras": [
        ("src.backend", "RandomGenerator", "_generator _seed"),
        ("src.engine.base_layer", "", "_random_generator _keras_mask"),
        ("src.engine.training", "Model", "_distribution_strategy"),
        ("src.mixed_precision.autocast_variable", "AutoCastVariable", "_variable"),
        ("src.utils.generic_utils", "default", "_is_default"),
        ("src.optimizers.optimizer", "", "_built _index_dict _model_variables_moving_average"),
        ("src.optimizers.optimizer", "", "_exclude_from_weight_decay _exclude_from_weight_decay_names"),
    ],
    "tensorflow": [
        (f"{_OPS}.dataset_ops", "DatasetV1Adapter", "_dataset"),
        (f"{_OPS}.shuffle_op", "", "_seed2 _reshuffle_each_iteration"),
        (f"{_OPS}.random_op", "", "_rerandomize"),
        (f"{_OPS}.map_op", "", "_deterministic"),
        (f"{_OPS}.readers", "", "_filenames _impl"),
        (f"{_OPS}.from_tensor_slices_op", "", "_tensors"),
        ("python.distribute.input_lib", "", "_dataset_fn _cloned_datasets _original_dataset"),
        ("python.distribute.values", "", "_distribute_strategy _distributed_container _value_specs"),
        ("python.checkpoint.checkpoint_management", "", "_step_counter _last_checkpoint_step"),
        ("python.ops.resource_variable_ops", "", "_handle _handle_data"),
        ("python.eager.context", "Context", "_rng"),
    ],
}


def _names_in(item: Any, module: str, depth: int = 2) -> Iterator[str]:
    """Yields the attribute names and strings in the code of a function, or of what a class or module defines."""
    if isinstance(item, types.CodeType):
        yield from item.co_names
        for constant in item.co_consts:
            if isinstance(constant, str):
                yield constant
            else:
                yield from _names_in(constant, module, 0)
    elif isinstance(item, types.FunctionType):
        yield from _names_in(item.__code__, module)
        yield from _names_in(vars(item).get("__wrapped__"), module, 0)
    elif depth and (type(item) is types.ModuleType or (isinstance(item, type) and item.__module__ == module)):
        for member in list(vars(item).values()):
            if not isinstance(member, types.ModuleType):
                yield from _names_in(member, module, depth - 1)


@functools.cache
def require_private_names(package: str) -> None:
    """Raises a `RuntimeError` if the package has dropped a name in `PROBED`.

    Without this check, whatever depends on the name would be skipped silently.
    """
    for module, owner, names in PROBED[package]:
        path = f"{package}.{module}"
        try:
            found = importlib.import_module(path)
        except ImportError:
            found = None
        if owner:
            found = getattr(found, owner, None)
        missing = set(names.split()).difference(_names_in(found, path))
        if missing:
            version = importlib.import_module(package).__version__
            raise RuntimeError(
                f"stationkeep needs the private name `{min(missing)}` in {path}, which {package} {version} does not "
                "have. Install a version that stationkeep's requirements allow, or upgrade stationkeep."
            )
