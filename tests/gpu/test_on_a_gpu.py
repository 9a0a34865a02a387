"""What `make test-gpu` runs. Without a GPU, one case runs on the CPU, so that these tests keep up with the code."""

import dataclasses
import os

import pytest
import tensorflow as tf

from tests import toy
from tests.faults.children import exit_code, start
from tests.gpu import runs
from tests.gpu.runs import Case

HAS_GPU = bool(tf.config.list_physical_devices("GPU"))
needs_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")
# Each network meets each precision and both Keras versions. XLA cannot take in cuDNN's LSTM.
CASES = [
    Case(network, list(toy.KERAS)[(row + column) % 2], policy, network != "lstm" and (row + column) % 3 != 0)
    for row, network in enumerate(("convolution", "attention", "lstm", "embedding"))
    for column, policy in enumerate(POLICIES)
]
NOISE = "enable_op_determinism"


def train(case, directory, epochs=4):
    assert exit_code(start(runs.train, case, directory, epochs)) == 0


def said_of_noise(directory):
    return sum(NOISE in event["message"] for event in toy.events(directory, "warning"))


@pytest.mark.parametrize("case", CASES if HAS_GPU or os.environ.get("EVERY_CASE") else CASES[:1], ids=str)
def test_a_skip_a_rollback_and_a_resume_with_op_determinism(case, tmp_path):
    train(case, unbroken := tmp_path / "unbroken")
    train(case, resumed := tmp_path / "resumed", epochs=2)
    train(case, resumed)
    toy.assert_same_state(resumed, unbroken)
    assert [event["to_step"] for event in toy.events(unbroken, "rollback")] == [20]
    found = toy.events(unbroken, "diagnosis")[0]
    assert (found["step"], found["cause"], said_of_noise(resumed)) == (14, "input", 0)


@needs_a_gpu
@pytest.mark.parametrize("case", CASES[1::4], ids=str)
def test_noise_causes_no_refusal_no_further_rollback_and_no_blame(case, tmp_path):
    case = dataclasses.replace(case, is_deterministic=False)
    train(case, tmp_path, epochs=2)
    saved = toy.saved_state(tmp_path)
    train(case, tmp_path, epochs=2)
    toy.assert_same_state(tmp_path, saved)
    said = said_of_noise(tmp_path)
    train(case, tmp_path)
    assert said_of_noise(tmp_path) == said + 1 and len(toy.events(tmp_path, "rollback")) == 1
    assert "transient" not in [event["cause"] for event in toy.events(tmp_path, "diagnosis")]


@needs_a_gpu
@pytest.mark.parametrize("case", [CASES[1], CASES[6]], ids=str)
def test_a_run_moves_to_the_cpu_and_back(case, tmp_path):
    for epochs in (2, 3, 4):
        train(dataclasses.replace(case, hides_the_gpu=epochs == 3), tmp_path, epochs)
    assert [event["step"] for event in toy.events(tmp_path, "restore")] == [20, 30]


@needs_a_gpu
def test_running_out_of_memory_leaves_the_last_checkpoint_whole(tmp_path):
    assert exit_code(start(runs.run_out_of_memory, tmp_path)) == 0
