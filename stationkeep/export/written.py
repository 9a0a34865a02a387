"""What the writer of each format returns, and what it raises."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from stationkeep._compat.layers import layers_in

_LONGEST_CAUSE = 400


@dataclasses.dataclass(frozen=True)
class Written:
    """An export that has been written and loaded again.

    Attributes:
        run: Returns the loaded export's outputs for a batch.
        notes: Sentences for whoever is going to load it.
    """

    run: Callable[[Any], Any]
    notes: list[str] = dataclasses.field(default_factory=list)


def cannot_hold(kind: str, what: str, cause: str) -> ValueError:
    return ValueError(f"{kind} cannot hold {what}, so nothing was written. {cause}")


def named(layers: list[Any]) -> str:
    """Names some layers with their classes, or "this model" if there are none."""
    names = ", ".join(f"{layer.name!r} ({type(layer).__name__})" for layer in layers)
    return f"the layer{'s' * (len(layers) > 1)} {names}" if layers else "this model"


def layers_of_ops(model: Any, op_names: list[str]) -> list[Any]:
    """Returns the innermost layer in each name such as "sequential/dense_1/MatMul", each layer once."""
    layers = {layer.name: layer for layer in layers_in([model])[1:]}
    found: dict[str, Any] = {}
    for op_name in op_names:
        # TensorFlow numbers a scope that is entered again.
        names = [name for scope in op_name.split("/")[:-1] for name in (re.sub(r"_\d+$", "", scope), scope)]
        found |= {name: layers[name] for name in [name for name in names if name in layers][-1:]}
    return list(found.values())


def cause_of(error: BaseException) -> str:
    """Returns the start of an error's message on one line, without the colours that Keras adds."""
    text = " ".join(re.sub(r"\x1b\[\d*m", "", str(error)).split())
    return f"{type(error).__name__}: {text[:_LONGEST_CAUSE]}{'...' * (len(text) > _LONGEST_CAUSE)}"
