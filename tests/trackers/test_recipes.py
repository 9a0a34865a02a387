"""The scripts of docs/guides/trackers.md, with the real trackers and tuners, stopped and resumed.

This process imports none of those libraries. They run with all reporting off, and with no network where a namespace
can be made.
"""

import ast
import contextlib
import json
import os
import pathlib
import re
import shutil
import signal
import sqlite3
import subprocess
import sys

import pytest

import stationkeep as sk
from stationkeep.reporting.history import read_history
from stationkeep.storage.storage import DEFAULT_STORAGE
from tests import toy

ROOT = pathlib.Path(__file__).parents[2]
SCRIPTS = dict(
    re.findall(
        r'(?ms)^```python title="(\w+\.py)"\n(.*?)^```$',
        (ROOT / "docs/guides/trackers.md").read_text("utf-8"),
    )
)
OFFLINE = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    # To list a model's requirements, MLflow would import TensorFlow in another process.
    "MLFLOW_REQUIREMENTS_INFERENCE_TIMEOUT": "0",
}
EPOCHS, STEPS_PER_EPOCH = 5, 6


def without_network():
    command = ["unshare", "--map-root-user", "--net"]
    works = shutil.which("unshare") and not subprocess.run([*command, "true"], capture_output=True).returncode
    return command if works else []


@contextlib.contextmanager
def launcher(home, **environment):
    """Yields a function that runs a script in a directory, checks its exit code, and returns its last line."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW", "WANDB", "DATABRICKS"))}
    own = {"HOME": str(home), "PYTHONPATH": str(ROOT), **OFFLINE, **environment}
    command = [*without_network(), sys.executable, str(pathlib.Path(__file__).with_name("launcher.py"))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(directory, *command, send=None, expected=0):
        job = {"directory": str(directory), "command": command, "signal": send}
        print(json.dumps(job), file=process.stdin, flush=True)
        assert int(process.stdout.readline()) == expected, (directory / "err").read_text()[-4000:]
        return (directory / "out").read_text().rstrip().rpartition("\n")[2]

    with subprocess.Popen(command, env=inherited | own, **pipes) as process:
        yield run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with launcher(tmp_path_factory.mktemp("home")) as function:
        yield function


def project(directory):
    directory.mkdir(exist_ok=True)
    for name, text in SCRIPTS.items():
        (directory / name).write_text(text)
    return directory


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def query(directory, statement):
    with contextlib.closing(sqlite3.connect(directory / "mlflow.db")) as database:
        return database.execute(statement).fetchall()


def validation_losses(model_dir):
    rows = read_history(str(model_dir / "events.jsonl"), DEFAULT_STORAGE)
    return [row["validation_loss"] for row in rows if "validation_loss" in row]


def assert_mlflow_has_each_epoch_once(directory, epochs=EPOCHS):
    assert query(directory, "SELECT status FROM runs") == [("FINISHED",)]
    assert query(directory, "SELECT value FROM tags WHERE key = 'stationkeep'") == [
        (sk.run_id(directory / "runs/a"),)
    ]
    rows = query(directory, "SELECT step, value FROM metrics WHERE key = 'val_loss' ORDER BY step")
    assert rows == list(enumerate(validation_losses(directory / "runs/a"))) and len(rows) == epochs


def stop_twice_and_finish(run, directory, script):
    run(directory, script, send=("on_epoch_end", 2, signal.SIGTERM), expected=143)
    run(directory, script, send=("on_epoch_begin", 2, signal.SIGTERM), expected=143)
    run(directory, script)
    assert [event["step"] // STEPS_PER_EPOCH for event in toy.events(directory / "runs/a", "restore")] == [
        2,
        3,
    ]


def test_autolog_records_each_epoch_once_in_one_run_with_its_model(run, tmp_path):
    stop_twice_and_finish(run, project(tmp_path), "with_mlflow.py")
    assert_mlflow_has_each_epoch_once(tmp_path)
    assert query(tmp_path, "SELECT value FROM params WHERE key = 'epochs'") == [("5",)]
    [logged] = tmp_path.glob("mlruns/**/MLmodel")
    assert "tensor-spec" in logged.read_text() and list(logged.parent.rglob("*.keras"))


def test_autolog_hooks_tf_keras_too(tmp_path):
    edit(project(tmp_path) / "problem.py", "import keras,", "import tf_keras as keras,")
    edit(tmp_path / "with_mlflow.py", "autolog()", "autolog(log_models=False)")
    with launcher(tmp_path, TF_USE_LEGACY_KERAS="1") as run:
        run(tmp_path, "with_mlflow.py", send=("on_epoch_begin", 3, signal.SIGTERM), expected=143)
        run(tmp_path, "with_mlflow.py")
    assert_mlflow_has_each_epoch_once(tmp_path)


def test_a_generator_that_autolog_has_read_from_is_the_same_experiment(run, tmp_path):
    """The first batch, which the hook's own generator holds, is another one at each start."""
    script = project(tmp_path) / "with_mlflow.py"
    with (tmp_path / "problem.py").open("a") as problem:
        problem.write(
            "def batches():\n    while True:\n        yield x + np.random.default_rng().random(), y\n"
        )
    edit(script, "build, x, y", "batches, build, x, y")
    edit(script, "tensorflow.autolog()", "keras.autolog(log_models=False)")
    edit(script, "(), x, y,", "(), batches(), steps_per_epoch=6,")
    edit(script, "validation_split=0.25", "validation_data=(x, y)")
    run(tmp_path, script.name, send=("on_epoch_begin", 3, signal.SIGTERM), expected=143)
    run(tmp_path, script.name)
    assert_mlflow_has_each_epoch_once(tmp_path)


def test_mlflows_callback_follows_a_run_that_is_lengthened(run, tmp_path):
    script = project(tmp_path) / "with_mlflow.py"
    edit(script, "mlflow.tensorflow.autolog()", "")
    edit(script, "epochs=5", "epochs=2, callbacks=[mlflow.keras.MlflowCallback()]")
    run(tmp_path, script.name)
    edit(script, "epochs=2", "epochs=4")
    run(tmp_path, script.name)
    assert_mlflow_has_each_epoch_once(tmp_path, 4)


# A `.wandb` file is a LevelDB log of records, after a header of 7 bytes. These are too short to span its blocks.
READ_WANDB = """
import json, pathlib, struct
from wandb.proto.wandb_internal_pb2 import Record

starts = []
for path in sorted(pathlib.Path("wandb").glob("offline-run-*/*.wandb")):
    content, records = path.read_bytes()[7:], []
    while content:
        size, kind = struct.unpack("<HB", content[4:7])
        assert kind == 1
        records.append(Record.FromString(content[7 : 7 + size]))
        content = content[7 + size :]
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
    starts.append((next(r.run.run_id for r in records if r.run.run_id), list(filter(None, rows))))
print(json.dumps(starts))
"""


def wandb_starts(run, directory):
    """The id and the logged rows of each start."""
    (directory / "read.py").write_text(READ_WANDB)
    return json.loads(run(directory, "read.py"))


def test_wandb_gets_each_epoch_once_under_one_id(run, tmp_path):
    stop_twice_and_finish(run, project(tmp_path), "with_wandb.py")
    starts = wandb_starts(run, tmp_path)
    assert [name for name, _ in starts] == [sk.run_id(tmp_path / "runs/a")] * 3
    logged = [(row["epoch/epoch"], row["epoch/val_loss"]) for _, rows in starts for row in rows]
    assert logged == list(enumerate(validation_losses(tmp_path / "runs/a"))) and len(logged) == EPOCHS


def test_an_action_tracks_a_restart_as_another_run(run, tmp_path):
    for rate in ("0.01", "0.02"):
        run(project(tmp_path), "with_an_action.py", rate)
    runs = [tmp_path / "runs/a/set_aside/1", tmp_path / "runs/a"]
    logged = {name: [row["validation_loss"] for row in rows] for name, rows in wandb_starts(run, tmp_path)}
    assert logged == {sk.run_id(each): validation_losses(each) for each in runs} and len(logged) == 2


def assert_a_killed_search_ends_as_an_unbroken_one(run, tmp_path, script, directories):
    unbroken = ast.literal_eval(run(project(tmp_path / "unbroken"), script))
    killed = project(tmp_path / "killed")
    # In the fourth epoch of the first trial, and then well into the second trial.
    run(killed, script, send=("on_epoch_end", 4, signal.SIGKILL), expected=-signal.SIGKILL)
    run(killed, script, send=("on_epoch_end", 6, signal.SIGKILL), expected=-signal.SIGKILL)
    assert ast.literal_eval(run(killed, script)) == unbroken
    assert len({score for _, score in unbroken}) == 3
    restores = [[e["step"] for e in toy.events(each, "restore")] for each in sorted(killed.glob(directories))]
    assert list(map(len, restores)) == [1, 1, 0]
    assert all(0 < steps[0] < EPOCHS * STEPS_PER_EPOCH for steps in restores[:2])


def test_keras_tuner_resumes_a_killed_trial(run, tmp_path):
    assert_a_killed_search_ends_as_an_unbroken_one(
        run, tmp_path, "with_keras_tuner.py", "runs/search/*/run-0"
    )


def test_optuna_resumes_a_killed_trial(run, tmp_path):
    assert_a_killed_search_ends_as_an_unbroken_one(run, tmp_path, "with_optuna.py", "runs/search/*")
