"""Every name that Orbit exports exists here, and takes the same arguments."""

import inspect

import orbit
import pytest
from official.common import distribute_utils
from official.core import actions as garden_actions
from official.modeling import optimization as garden_optimization

import stationkeep as sk

MODULES = {"orbit": (orbit, sk), "actions": (orbit.actions, sk.actions), "utils": (orbit.utils, sk.utils)}
EXPORTS = {
    f"{prefix}.{name}": (theirs, ours, name)
    for prefix, (theirs, ours) in MODULES.items()
    for name in vars(theirs)
    if not name.startswith("_")
}
# Helpers inside Orbit's modules that no package of it exports.
INTERNAL = {"StepTimer", "safe_normpath"}
GARDEN = {
    name: (theirs, ours, name)
    for theirs, ours, names in [
        (garden_actions, sk.actions, "EMACheckpointing RecoveryCondition RecoveryAction PruningAction"),
        (garden_optimization, sk.optimization, "ExponentialMovingAverage"),
        (distribute_utils, sk.distribute, "get_distribution_strategy configure_cluster get_strategy_scope"),
    ]
    for name in names.split()
}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def assert_same(theirs, ours):
    if inspect.ismodule(theirs):
        for name, item in vars(theirs).items():
            if (
                getattr(item, "__module__", None) == theirs.__name__
                and name[0] != "_"
                and name not in INTERNAL
            ):
                assert_same(item, getattr(ours, name))
    elif inspect.isclass(theirs):
        assert theirs.__dict__.get("__abstractmethods__") == ours.__dict__.get("__abstractmethods__")
        for base in (base for base in theirs.__mro__ if base.__module__.startswith("orbit")):
            for name, member in vars(base).items():
                if isinstance(member, property) and not name.startswith("_"):
                    assert (member.fset is None) == (getattr(ours, name).fset is None), name
                elif inspect.isfunction(member) and (name in ("__init__", "__call__") or name[0] != "_"):
                    assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name)), name
    elif inspect.isfunction(theirs):
        assert parameters(ours) == parameters(theirs), theirs.__name__


@pytest.mark.parametrize("export", EXPORTS)
def test_orbits_names_have_orbits_signatures(export):
    theirs, ours, name = EXPORTS[export]
    assert_same(getattr(theirs, name), getattr(ours, name))


@pytest.mark.parametrize("export", GARDEN)
def test_model_gardens_names_take_its_arguments(export):
    """Ours may add keywords, and may give a default to what theirs requires."""
    *modules, name = GARDEN[export]
    items = [getattr(module, name) for module in modules]
    theirs, ours = (parameters(item.__init__ if inspect.isclass(item) else item) for item in items)
    names, empty = {name for name, _, _ in theirs}, inspect.Parameter.empty
    added = [p for p in ours if p[0] not in names]
    assert all(kind == inspect.Parameter.KEYWORD_ONLY and default is not empty for _, kind, default in added)
    for their, our in zip(theirs, [p for p in ours if p not in added], strict=True):
        assert our == their or (our[:2] == their[:2] and their[2] is empty)
