"""The same script is not refused in another process, from another folder, with its data and its runs moved."""

import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import tensorflow as tf

JOB = pathlib.Path(__file__).with_name("job.py")


def write_images(folder):
    random = np.random.default_rng(0)
    for index in range(8):
        image = tf.io.encode_png(random.integers(0, 255, (32, 32, 3), "uint8"))
        tf.io.write_file(str(folder / ("cat", "dog")[index % 2] / f"{index}.png"), image)


def run(home, epochs, hash_seed):
    command = [sys.executable, home / "job.py", home / "data", home / "runs", str(epochs)]
    ended = subprocess.run(
        command, env=os.environ | {"PYTHONHASHSEED": hash_seed}, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr[-2000:]
    return [line for line in ended.stdout.splitlines() if line.startswith("epochs")]


def test_real_architectures_with_nothing_seeded(tmp_path):
    write_images((first := tmp_path / "first") / "data")
    (first / "runs").mkdir()
    shutil.copy(JOB, first)
    assert run(first, 1, "1") == ["epochs [0]"] * 4
    second = shutil.move(first, tmp_path / "second")
    commented = JOB.read_text().replace(
        "def loss(y, logits):\n", 'def loss(y, logits):\n    """A sum."""\n    # New.\n'
    )
    (second / "job.py").write_text(commented)
    assert run(second, 2, "2") == ["epochs [0, 1]"] * 4
