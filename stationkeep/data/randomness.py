"""Saves and restores the states of NumPy's and Python's random generators, as JSON."""

import contextlib
import json
import random
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

GLOBALS = (np.random, random)
States = list[str]


def held_by(owner: Any) -> list[Any]:
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    found = (each for each in vars(owner).values() if isinstance(each, kinds))
    return [each for each in found if not isinstance(each, random.SystemRandom)]


def read(generators: Iterable[Any]) -> States:
    return [json.dumps(_state_of(each), default=lambda array: array.tolist()) for each in generators]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def write(generators: Iterable[Any], states: States) -> None:
    for generator, state in zip(generators, map(json.loads, states), strict=False):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        else:
            generator.set_state(state)


def seed_globals(seed: list[int]) -> None:
    np.random.seed(np.random.SeedSequence(seed).generate_state(2))
    random.seed(repr(seed))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Restores the states of NumPy's and Python's global generators when the block ends."""
    before = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


class GlobalState:
    """Saves and restores the global generators with the run of `model`.

    A call that continues from where the same model stopped leaves the generators alone. Otherwise a script that
    trains in stages would draw the same numbers after every stage.
    """

    # The model that last saved or restored the generators and has not trained since, and their states then.
    _at_rest: ClassVar[tuple[Any, States] | None] = None

    def __init__(self, model: Any) -> None:
        self._model = model

    def save(self) -> States:
        states = read(GLOBALS)
        GlobalState._at_rest = weakref.ref(self._model), states
        return states

    def restore(self, states: States) -> None:
        if not (self._at_rest and self._at_rest[0]() is self._model and self._at_rest[1] == states):
            write(GLOBALS, states)
            GlobalState._at_rest = weakref.ref(self._model), states

    def note_training(self) -> None:
        GlobalState._at_rest = None
