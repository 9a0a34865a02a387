import shutil

import pytest

from tests.trainers.controller.jobs import Job


@pytest.fixture(scope="package")
def unbroken(tmp_path_factory):
    """A run of 40 steps."""
    Job(directory := tmp_path_factory.mktemp("unbroken")).trained(40)
    return directory


@pytest.fixture(scope="package")
def original(tmp_path_factory):
    Job(directory := tmp_path_factory.mktemp("original")).trained(25)
    return directory


@pytest.fixture
def halfway(original, tmp_path):
    """A copy of a run with the checkpoints 5, 15 and 25."""
    return shutil.copytree(original, tmp_path / "run")
