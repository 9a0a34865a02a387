import collections
import gc
import os
import signal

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

# A shell starts a job in the background with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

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


@pytest.fixture(autouse=True, scope="module")
def earlier_graphs_are_left_alone():
    """A full collection would take minutes to free the functions that hundreds of tests have traced."""
    yield
    gc.collect(1)
    gc.freeze()


# The tests in these files and folders take a fraction of a second each.
QUICK = (
    "actions/test_early_stopping",
    "actions/test_ema_checkpointing",
    "actions/test_export_best",
    "actions/test_orbit_actions",
    "actions/test_pruning_masks",
    "actions/test_update_rules",
    "checkpoints/test_init_checkpoint",
    "checkpoints/test_registry",
    "compat/test_model_graphs",
    "compat/test_private_names",
    "distribute/test_cluster_config",
    "distribute/test_placement",
    "distribute/test_pmap",
    "distribute/test_spmd.py",
    "distribute/test_tpu_wiring",
    "optimization/test_adapters",
    "optimization/test_averages",
    "optimization/test_batch_norm",
    "optimization/test_decay",
    "optimization/test_in_place",
    "optimization/test_shrink_layers",
    "reporting/",
    "session/",
    "test_troubleshooting",
    "trainers/controller/test_faults",
    "trainers/controller/test_loops",
    "trainers/controller/test_manager",
    "trainers/controller/test_standard_runners",
    "trainers/trainer/test_bad_input",
)
# These have a case for each page or action, and a sample would leave some without a test.
NEVER_SAMPLED = ("test_docs", "actions/test_contract", "faults/test_stored_runs", "supervisor/")
CASES_PER_SAMPLE = 4


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the quick tests")
    parser.addoption("--sample", action="store_true", help="run one in four cases of each slow test")


def is_in(item, files):
    return item.nodeid.removeprefix("tests/").startswith(files)


def sample_of(cases, uses):
    """Prefers the cases whose parameters the file's tests have used least. `uses` counts those."""

    def parameters(case):
        return [(name, id(value)) for name, value in case.callspec.params.items()]

    for _ in range(max(1, round(len(cases) / CASES_PER_SAMPLE))):
        chosen = min(cases, key=lambda case: sum(uses[each] for each in parameters(case)))
        cases.remove(chosen)
        uses.update(parameters(chosen))
        yield chosen


def pytest_collection_modifyitems(config, items):
    kept = {item for item in items if is_in(item, QUICK) or not config.getoption("--quick")}
    if config.getoption("--sample"):
        tables, uses = collections.defaultdict(list), collections.defaultdict(collections.Counter)
        for item in items:
            if item in kept and hasattr(item, "callspec") and not is_in(item, QUICK + NEVER_SAMPLED):
                tables[item.path, item.originalname].append(item)
                kept.remove(item)
        for (path, _), cases in tables.items():
            kept.update(sample_of(cases, uses[path]))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
