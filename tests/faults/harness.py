"""Runs a `Script` here or on two workers, and compares the result with an unbroken run's."""

import dataclasses
import functools
import os
import shutil

import pytest

from tests import toy
from tests.clusters.launcher import Cluster
from tests.faults import children, ways


def named(scripts):
    ids = [f"{s.way}-{s.version}-{'xla' if s.jit_compile else s.workers}" for s in scripts]
    return pytest.mark.parametrize("way", scripts, ids=ids, indirect=True)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs"), worker=2) as cluster:
        yield cluster


def state_in(directory, step=None):
    state = toy.saved_state(directory, step)
    return {key: value for key, value in state.items() if not key.startswith("save_counter")}


def model_and_optimizer_in(directory, step=None):
    return {
        key: value
        for key, value in state_in(directory, step).items()
        if key.startswith(("model", "optimizer"))
    }


class Way:
    def __init__(self, script, root, cluster):
        self.script, self.root, self.cluster = script, root, cluster

    def attempt(self, directory, **changes):
        """Each worker's ending, the chief's first."""
        script = dataclasses.replace(self.script, **changes)
        return (
            self.cluster.run(ways.run, script, directory) if self.cluster else [ways.run(script, directory)]
        )

    def run(self, directory, **changes):
        """The chief's ending. All workers have to agree."""
        endings = self.attempt(directory, **changes)
        assert [(each.error, each.outcome, each.step) for each in endings] == [
            (None, endings[0].outcome, endings[0].step)
        ] * len(endings)
        return endings[0]

    def fails(self, directory, text, **changes):
        endings = self.attempt(directory, **changes)
        assert all(text in str(each.error) for each in endings), [each.error for each in endings]
        return endings[0]

    def exit_codes(self, directory, **changes):
        """Of the processes that ended."""
        script = dataclasses.replace(self.script, **changes)
        if not self.cluster:
            return [children.exit_code(children.start(ways.run, script, directory))]
        results = self.cluster.attempt(ways.run, script, directory)
        self.cluster.restart()
        return [int(result.message) for result in results if getattr(result, "kind", None) == "exit"]

    @functools.cached_property
    def unbroken(self):
        ending = self.run(self.root / "unbroken")
        assert (ending.outcome, ending.step, ending.warnings) == ("completed", 40, [])
        return ending

    @functools.cached_property
    def _halfway(self):
        self.run(self.root / "halfway", steps=20)
        return self.root / "halfway"

    def halfway(self, directory):
        return shutil.copytree(self._halfway, directory, dirs_exist_ok=True)

    def assert_equal(self, directory):
        assert self.unbroken
        toy.assert_same_state(state_in(directory), state_in(self.root / "unbroken"), ignore=["Recovery"])

    def finish(self, directory, **changes):
        """From other weights, so that whatever a restore misses shows."""
        ending = self.run(directory, **{"seed": 7, **changes})
        self.assert_equal(os.path.expanduser(directory))
        assert ending.losses[-1] == self.unbroken.losses[-1]
        return ending


@pytest.fixture(scope="module")
def known():
    return {}


@pytest.fixture
def way(request, known, tmp_path_factory):
    if (script := request.param) not in known:
        cluster = request.getfixturevalue("pair") if script.workers > 1 else None
        known[script] = Way(script, tmp_path_factory.mktemp("way"), cluster)
    return known[script]
