import dataclasses
import pathlib
import shutil

import pytest

from tests import toy
from tests.faults.children import protected
from tests.faults.harness import known, pair, way  # noqa: F401


@dataclasses.dataclass
class Runs:
    """An unbroken run of 40 steps, its directory as it was at step 20, and a trainer to resume such copies.

    Tracing takes longer than training here, so one trainer resumes them all. It starts from other weights,
    and later from step 40, so whatever a restore misses shows.
    """

    version: str
    keras: object
    unbroken: dict
    halfway: pathlib.Path
    directory: pathlib.Path
    trainer: object

    def copy(self, source=None):
        shutil.rmtree(self.directory, ignore_errors=True)
        return shutil.copytree(source or self.halfway, self.directory)

    def finish(self):
        result = self.trainer.fit(40, eval_interval=10)
        toy.assert_same_state(self.directory, self.unbroken)
        return result


@pytest.fixture(scope="session", params=toy.KERAS)
def runs(request, tmp_path_factory):
    keras, root = toy.KERAS[request.param], tmp_path_factory.mktemp("runs")
    protected(keras, root / "unbroken").fit(40, eval_interval=10)
    with pytest.warns(UserWarning, match="`MagnitudePruning` ends at step 25"):
        protected(keras, root / "halfway").fit(20, eval_interval=10)
    trainer = protected(keras, root / "resumed", seed=7)
    return Runs(
        request.param, keras, toy.saved_state(root / "unbroken"), root / "halfway", root / "resumed", trainer
    )
