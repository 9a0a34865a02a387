"""Chooses what a step may leave out, and makes up for it before anything else can tell."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat.host_use import Notice, noticing
from stationkeep._compat.variables import copies, is_undistributed, plain
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.objects.graph import read
from stationkeep.checkpoints.registry import Saveable
from stationkeep.step.calls import Call, Shortcuts
from stationkeep.step.hook_effects import HookEffects
from stationkeep.step.setup import Setup
from stationkeep.step.untouched.frozen import FrozenAverages
from stationkeep.step.untouched.tables import Table, is_table


class Untouched(Saveable):
    """Skips the work on frozen weights and on unused rows. Between training calls, every variable is up to date.

    Args:
        function: The step's concrete function, or None if it runs eagerly.
        state: What a forward pass changes.
    """

    def __init__(self, setup: Setup, calls: list[Call], function: Any, state: list[tf.Variable]) -> None:
        changed = set(map(id, [*state, *(plain(variable) for call in calls for variable in call.variables)]))
        pairs = [pair for adapter in setup.adapters.values() for pair in adapter.averages.pairs()]
        self._may_be_frozen = [
            (weight, average)
            for weight, average in pairs
            if setup.driver.can_snapshot and id(weight) not in changed and _is_beside(weight, average)
        ]
        self._may_be_tables = _tables(setup, calls, function, state, pairs)
        self.variables = [variable for table in self._may_be_tables for variable in table.variables]
        self.tables = [table.weight for table in self._may_be_tables]
        self._tables: list[Table] = []
        self._frozen = FrozenAverages([])
        self._notices: contextlib.ExitStack | None = None
        self._is_at_work = False

    def choose(self, effects: HookEffects) -> None:
        """Chooses the shortcuts, leaving out whatever the actions' hooks work on."""
        self._open_tables()
        self._tables = [
            table
            for table in self._may_be_tables
            if not (
                effects.writes(table.weight) or any(effects.uses(each.average) for each in table.averages)
            )
        ]
        self._frozen = FrozenAverages([p for p in self._may_be_frozen if not any(map(effects.writes, p))])
        self._notice()

    def shortcuts(self) -> Shortcuts:
        """Returns the shortcuts for the step that is traced next."""
        with self._at_work():
            settled = self._frozen.settled()
        blends: dict[int, Callable[[tf.Tensor], None]] = dict.fromkeys(settled, _nothing)
        blends |= {id(each.average): each.advance for table in self._tables for each in table.averages}
        return Shortcuts(blends, {id(table.weight): table.changing for table in self._tables})

    def still_hold(self, shortcuts: Shortcuts) -> bool:
        """Returns whether the averages that `shortcuts` passes over still equal their weights."""
        passed_over = {key for key, blend in shortcuts.blends.items() if blend is _nothing}
        with self._at_work():
            return passed_over <= self._frozen.settled()

    def finite_flags(self) -> dict[int, tf.Variable]:
        """Returns, by the id of each table, a variable that tells whether it is finite."""
        return {id(table.weight): table.is_finite for table in self._tables}

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Lets the tables' averages lag during a training call, until something uses them."""
        self._frozen.note_use()
        try:
            with contextlib.ExitStack() as self._notices:
                self._notice()
                yield
        finally:
            self._notices = None
            self._open_tables()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Closes the tables for a call of the inner loop."""
        try:
            with self._at_work():
                for table in self._tables:
                    table.close()
                yield
        finally:
            if self._notices is None:
                self._frozen.note_use()
                self._open_tables()

    def _notice(self) -> None:
        if self._notices is None:
            return
        notices = [
            Notice(
                functools.partial(self._on_use, table.open),
                [a.average for a in table.averages],
                [table.weight],
            )
            for table in self._tables
        ]
        if frozen := self._frozen.variables:
            notices.append(Notice(functools.partial(self._on_use, self._frozen.note_use), (), frozen))
        self._notices.close()
        self._notices.enter_context(noticing(notices))

    def _on_use(self, call: Callable[[], None]) -> None:
        if not self._is_at_work:
            with self._at_work():
                call()

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        outer, self._is_at_work = self._is_at_work, True
        try:
            yield
        finally:
            self._is_at_work = outer

    def _open_tables(self) -> None:
        with self._at_work():
            for table in self._tables:
                table.open()

    def _saved(self) -> dict[str, tf.Variable]:
        return {
            f"tables/{index}/{position}/{name}": variable
            for index, table in enumerate(self._may_be_tables)
            for position, average in enumerate(table.averages)
            for name, variable in average.state.items()
        }

    def save_to(self, extras: Extras) -> None:
        """Saves the tables' own state, since a run that went on from the ordinary averages would round otherwise."""
        extras.tensors |= {name: read(variable) for name, variable in self._saved().items()}

    def restore_from(self, extras: Extras) -> None:
        """Restores the tables' state. Being open, they will follow the checkpoint's averages where these differ."""
        for name, variable in self._saved().items():
            saved = extras.tensors.get(name)
            fits = saved is not None and (saved.shape, saved.dtype) == (variable.shape, variable.dtype)
            variable.assign(saved if fits else tf.zeros(variable.shape, variable.dtype), read_value=False)


def _nothing(rate: tf.Tensor) -> None:
    return None


def _is_beside(weight: tf.Variable, average: tf.Variable) -> bool:
    own, parts = copies(weight), copies(average)
    return [each.device for each in own] == [each.device for each in parts] and all(
        map(is_undistributed, own)
    )


def _tables(
    setup: Setup,
    calls: list[Call],
    function: Any,
    state: list[tf.Variable],
    pairs: list[tuple[tf.Variable, tf.Variable]],
) -> list[Table]:
    # Otherwise the gradients are dense, or an update may have to be undone.
    is_sparse = setup.is_on_one_device and not setup.compiles_whole_step and setup.accumulation_steps == 1
    if not (is_sparse and len(calls) == 1 and function):
        return []
    [call] = calls
    tables = []
    excluded = {*map(id, function.captured_inputs)}
    for variable in call.variables:
        weight = plain(variable)
        if is_table(variable, function, call.adapter, setup.replicas.strategy):
            averages = [average for own, average in pairs if own is weight]
            is_apart = all(_is_beside(weight, each) and id(each.handle) not in excluded for each in averages)
            if is_apart and not any(weight is each for each in state):
                tables.append(Table(weight, averages))
    return tables
