"""What importing does, and what gets shipped."""

import pathlib
import shutil
import subprocess
import sys
import tarfile
import zipfile

ROOT = pathlib.Path(__file__).parent.parent


def test_importing_is_lazy_and_changes_no_global_state():
    program = """
import logging, os, signal, sys, warnings

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, logging.root.level, logging.root.handlers[:], warnings.filters[:]

before = state()
import stationkeep as sk
from stationkeep import actions, distribute, optimization
assert "tensorflow" not in sys.modules and state() == before

import keras, tensorflow, tf_keras
before = state()
for module in (sk, actions, distribute, optimization, sk.utils):
    for name in module.__all__:
        getattr(module, name)
assert state() == before
distribute.use_cpu_devices(2)  # It raises if anything has started TensorFlow.
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_wheel_built_from_the_sdist_holds_the_whole_package(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT / "stationkeep", source / "stationkeep", ignore=shutil.ignore_patterns("__pycache__")
    )
    expected = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    [wheel], [sdist] = (list(source.glob(f"dist/*{suffix}")) for suffix in (".whl", ".tar.gz"))
    with zipfile.ZipFile(wheel) as built, tarfile.open(sdist) as packed:
        assert {name for name in built.namelist() if name.startswith("stationkeep/")} == expected
        assert any(name.endswith("/LICENSE") for name in packed.getnames())
    assert {"stationkeep/py.typed", "stationkeep/__init__.pyi"} <= expected
