import collections
import gc
import os
import zlib

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras as keras3
import pytest
import tensorflow as tf
import tf_keras

pytest.register_assert_rewrite("tests.toy", "tests.faults.harness")

from stationkeep._compat.keras_fit import global_seed  # noqa: E402

# Four real CPU devices for the strategies. This must precede TensorFlow's first operation.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)

# Tracing makes millions of objects, and collecting after every few hundred slows it by a fifth.
gc.freeze()
gc.set_threshold(100_000, 20, 20)


@pytest.fixture(autouse=True)
def no_global_seed_is_left():
    """It would change the order of a later test's seeded shuffle here, and not in that test's other processes."""
    yield
    if global_seed() is not None:
        tf.random.set_seed(None)


@pytest.fixture(params=[tf_keras, keras3], ids=["tf_keras", "keras3"])
def keras(request):
    """Each Keras version in turn."""
    return request.param


# The files whose tables take longest. `make test` runs every other case of each test there, and `make test-all` all.
HALVED = {
    *(f"faults/test_{name}.py" for name in ("table", "long_runs")),
    *(f"trainers/keras_fit/test_{name}.py" for name in ("resume", "as_model_fit", "callbacks")),
    "trainers/test_same_as_fit.py",
    "trainers/guarded_controller/test_runners.py",
    "accelerators/test_tpu.py",
    "actions/test_pruning_structured.py",
    "data/test_ways_in.py",
    "experiment/test_each_way.py",
    "storage/test_outages.py",
}


def pytest_addoption(parser):
    parser.addoption("--halved", action="store_true", help="run half of the cases in the longest tables")


def pytest_collection_modifyitems(config, items):
    """Takes the cases as the squares of one colour on a chessboard, which one differing from test to test."""
    if not config.getoption("--halved"):
        return
    numbers, kept, first = collections.defaultdict(dict), [], {}
    for item in items:
        test, chosen = item.nodeid.partition("[")[0], getattr(item, "callspec", None)
        if chosen and test.partition("::")[0].removeprefix("tests/") in HALVED:
            places = ((numbers[test, name], id(value)) for name, value in chosen.params.items())
            square = sum(known.setdefault(value, len(known)) for known, value in places)
            first.setdefault(test, item)
            if (square + zlib.crc32(test.encode())) % 2:
                continue
            first[test] = None
        kept.append(item)
    kept = {*kept, *filter(None, first.values())}  # No test is left without a case.
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
