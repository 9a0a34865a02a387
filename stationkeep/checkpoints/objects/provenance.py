"""Records on each variable the value that a run or a load left in it, to detect later training."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import copies, is_variable, plain
from stationkeep.checkpoints.description import Setting
from stationkeep.checkpoints.files.digests import digest
from stationkeep.checkpoints.objects.graph import read

_RECORDS = "_stationkeep_left"


@dataclasses.dataclass(frozen=True)
class Left:
    """A record of the value that a run or a load from one directory has left in a variable.

    Attributes:
        known: The digests of other values that are safe to overwrite: the call's initial value, and its averages.
        setting: How the variable was described before the call changed it, if it does not train.
        asked: The value behind that description, where it may still be needed.
        is_loaded: Whether the value came from `load_weights` rather than from a run.
    """

    digest: Hashable
    known: frozenset[Hashable] = frozenset()
    setting: Setting | None = None
    asked: tf.Tensor | None = None
    is_loaded: bool = False


def value_of(variable: tf.Variable) -> tf.Tensor:
    """Returns the value of this process's first copy of a variable, without involving other workers."""
    return read(copies(variable)[0])


def records_of(variable: tf.Variable) -> dict[str, Left]:
    """Returns a variable's records by directory, with the latest last."""
    return vars(variable).setdefault(_RECORDS, {})


def note(variable: tf.Variable, directory: str, left: Left) -> None:
    records = records_of(variable)
    records.pop(directory, None)
    records[directory] = left


@contextlib.contextmanager
def kept(variables: list[tf.Variable]) -> Iterator[None]:
    """Puts the variables' records back after the block, for a load that is undone afterwards."""
    before = [dict(records_of(variable)) for variable in variables]
    try:
        yield
    finally:
        for variable, records in zip(variables, before, strict=True):
            vars(variable)[_RECORDS] = records


def note_loaded(model: Any, directory: str) -> None:
    """Records that the model's weights were just loaded from `directory`, and drops their earlier records."""
    parts: Iterable[Any] = tf.nest.flatten(model)
    listed = (each for part in parts for each in getattr(part, "variables", ()))
    for variable in map(plain, filter(is_variable, listed)):  # tf_keras lists its vocabularies too.
        records_of(variable).clear()
        note(variable, directory, Left(digest(value_of(variable)), is_loaded=True))
