"""The storage rows of the fault table in a bucket. Each run is compared with an unbroken one on a local disk."""

import concurrent.futures
import dataclasses
import gc
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import warnings

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.storage import buckets, lease, uploads
from stationkeep.storage.errors import Unreachable
from tests import toy
from tests.faults import children as processes
from tests.faults import ways
from tests.faults.harness import state_in
from tests.faults.test_damage import DAMAGE
from tests.reporting.logs import inspected
from tests.reporting.test_summaries import classic_curves, plugin_curves
from tests.storage.buckets import children, server
from tests.storage.buckets.network import ANSWER_LOST, REFUSED, SILENT
from tests.trainers.controller import jobs

pytestmark = pytest.mark.filterwarnings("ignore:`MagnitudePruning` ends")

TIMED = {"steps_per_second": 0, "input_wait": 0}


class AtBoundaries(sk.Action):
    changes_training = False

    def __init__(self):
        self.do = {}

    def __call__(self, output):
        self.do.pop(self.run.step, lambda run: None)(self.run)


@dataclasses.dataclass
class Runs:
    """An unbroken run on a disk, a bucket's objects at step 20, and one trainer to resume copies of those."""

    root: pathlib.Path
    url: str
    trainer: object
    faults: AtBoundaries

    def reset(self, harm=lambda folder: None, source="halfway"):
        for key in server.keys(self.url):
            server.delete(f"{self.url}/{key}")
        harm(copy := shutil.copytree(self.root / source, self.root / uuid.uuid4().hex))
        server.upload(copy, self.url)

    def copy(self, url=None):
        return server.download(url or self.url, self.root / uuid.uuid4().hex)

    def finish(self, **faults):
        self.faults.do = {int(name.removeprefix("at")): do for name, do in faults.items()}
        result = self.trainer.fit(40, eval_interval=10)
        assert not self.faults.do
        self.assert_equal(self.url)
        assert [row["step"] for row in result.history] == list(range(5, 41, 5))

    def assert_equal(self, url):
        toy.assert_same_state(self.copy(url), self.root / "unbroken", ignore=["Recovery"])
        np.testing.assert_equal(exported(url), exported(self.root / "unbroken"))

    def events(self, kind):
        copy = self.copy()
        files = [copy / "events.jsonl", *sorted(copy.glob("events.jsonl.parts/*"))]
        logged = [json.loads(line) for path in files for line in path.read_text().splitlines()]
        return [event for event in logged if event["kind"] == kind]


def exported(run):
    model, found = toy.model(tf_keras, seed=9), []
    for load in (
        lambda: sk.load_weights(model, run, "best"),
        lambda: sk.load_weights(model, f"{run}/ema_checkpoints"),
        lambda: sk.load_posthoc_average(model, run, 0.1),
    ):
        found.append((load(), model.get_weights()))
    return found


@pytest.fixture(scope="module")
def runs(_network, tmp_path_factory):
    root, url = tmp_path_factory.mktemp("runs"), f"s3://{server.new_bucket()}/my run \N{SNOWMAN}"
    children.protected(root / "unbroken").fit(40, eval_interval=10)
    children.protected(root / "disk").fit(20, eval_interval=10)
    children.protected(url).fit(20, eval_interval=10)
    server.download(url, root / "halfway")
    trainer = children.protected(url, seed=7)
    trainer.add_action(faults := AtBoundaries())
    return Runs(root, url, trainer, faults)


def scratch_folders():
    gc.collect()
    return set(pathlib.Path(tempfile.gettempdir()).glob("stationkeep-scratch-*"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_resume_ends_equal_with_no_rename_and_with_the_ledger_after_the_files(runs, network):
    runs.reset()
    before = scratch_folders()
    runs.finish()
    written = [each.target.partition("\N{SNOWMAN}/")[2] for each in network.requests if each.method == "PUT"]
    files = [name for name in written if "ckpt-30" in name and name.startswith(("ckpt", "_stationkeep"))]
    assert len(files) == len(set(files)) == 6 and files[-1] == "ckpt-30.index"
    after = [name for name in written[written.index("ckpt-30.index") + 1 :] if "lease" not in name]
    assert after[0] == "_stationkeep/ledger.json"
    assert not [each for each in network.requests if "x-amz-copy-source" in each.headers]
    assert not [
        name for name in written if any(word in name for word in ("staging", "shelf", "tmp", "draft"))
    ]
    copy = runs.copy()
    assert sorted(path.stem for path in copy.glob("*.index")) == ["ckpt-30", "ckpt-40"]
    for folder in ("train", "validation"):
        ours, theirs = (classic_curves(run / folder) for run in (copy, runs.root / "unbroken"))
        assert ours | TIMED == theirs | TIMED
    everything = b"".join(path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert server.KEY.encode() not in everything and server.SECRET.encode() not in everything
    assert len(scratch_folders() - before) <= 1  # The trainer keeps the checkpoint that it has restored.


@pytest.mark.parametrize("damage", ["truncated data", "flipped slot", "no data"])
def test_damage_falls_back_to_the_checkpoint_before(runs, damage):
    runs.reset(DAMAGE[damage])
    with pytest.warns(
        UserWarning, match=f"Passing over the damaged checkpoint {runs.url}/ckpt-20: "
    ) as caught:
        runs.finish()
    assert runs.events("restore")[-1]["path"] == f"{runs.url}/ckpt-10"
    assert not any("scratch" in str(each.message) for each in caught)


def test_with_no_readable_checkpoint_nothing_starts_and_nothing_is_deleted(runs):
    runs.reset(lambda folder: [path.unlink() for path in folder.glob("ckpt-*.index")])
    before = server.keys(runs.url)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="No readable checkpoint is left"):
        runs.finish()
    assert server.keys(runs.url) == before


@pytest.mark.parametrize("name", ["checkpoint", "_stationkeep/ledger.json"])
def test_checkpoints_are_found_without_the_files_that_list_them(runs, name):
    runs.reset(lambda folder: (folder / name).unlink())
    runs.finish()
    assert runs.events("restore")[-1]["step"] == 20


def test_a_run_as_a_disk_or_an_earlier_release_holds_it_resumes_even_from_mid_rename(runs):
    def interrupt(folder):
        (staging := folder / "_stationkeep/staging").mkdir()
        (folder / "ckpt-20.index").rename(staging / "ckpt-20.index")
        ledger = folder / "_stationkeep/ledger.json"
        ledger.write_text(json.dumps(json.loads(ledger.read_text()) | {"publishing": "ckpt-20"}))

    runs.reset(interrupt, source="disk")
    runs.finish()
    assert runs.events("restore")[-1]["step"] == 20


@pytest.mark.parametrize("url", ["gs"], indirect=True)
def test_a_stored_run_opens_at_a_gs_url_and_a_new_one_trains_there(runs, url, capsys):
    stored = pathlib.Path(__file__).parents[2] / "fixtures/format1/tf_keras"
    server.upload(stored, f"{url}-old")
    for marker in ("", "best/", "_stationkeep/", "_stationkeep/leases/"):
        server.put(f"{url}-old/{marker}", b"")
    found, expected = inspected(capsys, f"{url}-old", "--verify"), inspected(capsys, stored, "--verify")
    assert json.dumps(found).replace(f"{url}-old", str(stored)) == json.dumps(expected)
    server.upload(runs.root / "disk", url)
    children.protected(url, seed=7).fit(40, eval_interval=10)
    runs.assert_equal(url)


def test_a_rollback_revives_the_export_that_was_superseded(runs):
    runs.reset()

    def go_back(run):
        run.request_rollback("test", min_steps_back=15)
        runs.faults.do[25] = lambda _: seen.append(sk.load_weights(toy.model(tf_keras), runs.url, "best"))

    seen = []
    runs.finish(at35=go_back)
    assert seen == [20] and runs.events("rollback")[-1]["to_step"] == 20


def test_a_second_writer_is_refused_and_a_reader_is_not(runs):
    runs.reset()
    with CheckpointDirectory(runs.url).lock():
        with pytest.raises(RuntimeError, match="Another run is writing"):
            runs.finish()
        assert sk.load_weights(toy.model(tf_keras), runs.url) == 20
    runs.finish()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_writer_that_was_replaced_publishes_nothing_more(runs):
    def replace(run):
        run._parts.checkpointer.saver.report_writes(wait=True)
        other = json.dumps({"holder": "another", "renewed": time.time()}).encode()
        server.put(f"{runs.url}/_stationkeep/leases/current", other)
        before.update(jobs.contents(runs.copy()).items())

    runs.reset()
    before = {}
    with pytest.raises(lease.LeaseLost):
        runs.finish(at25=replace)
    assert sorted(jobs.contents(runs.copy()).values()) == sorted(before.values())


@pytest.mark.parametrize("fate", [REFUSED, SILENT])
def test_an_outage_delays_saves_and_exports_and_not_training(runs, network, fate, monkeypatch):
    def mend(run):
        run.request_checkpoint()
        held.extend(key for key in server.keys(runs.url) if "-30" in key)
        network.mend()

    # If training waited for a request or for its retries, it would never get to the step that ends the outage.
    monkeypatch.setattr(buckets, "RETRY_SECONDS", 1e6)
    runs.reset()
    held = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watchdog = threading.Timer(60, lambda: (held.append("waited"), network.mend()))
        watchdog.start()
        runs.finish(at25=lambda run: (network.fail(fate), run.request_checkpoint()), at40=mend)
        watchdog.cancel()
    assert held == []
    assert any("could not be reached before the next save" in str(each.message) for each in caught)
    assert [event["step"] for event in runs.events("save")][-2:] == [30, 40]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_outage_that_does_not_end_raises_at_the_last_save_and_the_same_call_goes_on(
    runs, network, monkeypatch
):
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 1.0)
    runs.reset()
    with pytest.raises(OSError, match="step 40 could not be saved in .*could not be reached in 1 s"):
        runs.finish(at25=lambda run: network.fail(REFUSED))
    with pytest.raises(Unreachable):  # It is not taken for an empty directory.
        runs.finish()
    network.mend()
    runs.finish()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["_stationkeep/ledger.json", "best/_stationkeep/ledger.json"])
def test_a_commit_whose_answer_is_lost_for_longer_than_the_retries_is_made_once(runs, network, name):
    def lose(request):
        if request.method == "PUT" and request.target.endswith("\N{SNOWMAN}/" + index):
            uploaded.append(time.monotonic())
        is_commit = uploaded and request.method == "PUT" and request.target.endswith("\N{SNOWMAN}/" + name)
        return ANSWER_LOST if is_commit and time.monotonic() - uploaded[0] < 2.8 else None

    runs.reset()
    uploaded, index = [], name.replace("_stationkeep/ledger.json", "ckpt-40.index")
    network.fault = lose
    runs.finish()
    assert len(uploaded) == 1 and not [key for key in server.keys(runs.url) if "-040" in key]


def test_a_save_that_is_refused_costs_one_checkpoint_and_leaves_no_litter(runs, network):
    runs.reset()
    full = (507, b"<Error><Code>XMinioStorageFull</Code></Error>")
    is_hit = lambda each: each.method == "PUT" and each.target.endswith("\N{SNOWMAN}/ckpt-30.index")  # noqa: E731
    network.fault = lambda request: full if is_hit(request) else None
    with pytest.warns(UserWarning, match="ckpt-30 could not be saved: .*507 XMinioStorageFull"):
        runs.finish()
    assert not [key for key in server.keys(runs.url) if "ckpt-30" in key and not key.startswith("best")]


def test_a_step_that_is_saved_again_never_overwrites_its_checkpoint(url):
    job = jobs.Job(url, manager={"checkpoint_interval": None}).trained(5)
    for expected in ("ckpt-7", "ckpt-07", "ckpt-7"):
        assert job.manager.save(7) == f"{url}/{expected}"
        assert [key for key in server.keys(url) if key.startswith("ckpt") and "7.index" in key] == [
            f"{expected}.index"
        ]


def test_kills_in_mid_upload_and_before_the_commit_end_equal_and_leave_no_litter(url, network, tmp_path):
    def killed_at(is_fatal):
        def kill(request):
            if is_fatal(request):
                os.kill(child.pid, signal.SIGKILL)
                return REFUSED

        network.fault = kill
        child = processes.start(children.train_ballasted, url)
        assert processes.exit_code(child) == -signal.SIGKILL
        network.mend()
        assert CheckpointDirectory(url).listed[-1].name == "ckpt-10"

    def is_commit(request):
        has_index = any(each.target.endswith("/run/ckpt-20.index") for each in network.requests)
        return has_index and request.method == "PUT" and request.target.endswith("ledger.json")

    before = scratch_folders()
    killed_at(lambda request: "/ckpt-20.data" in request.target and "partNumber=2" in request.target)
    abandoned = scratch_folders() - before
    killed_at(is_commit)
    assert "ckpt-20.index" in server.keys(url)
    abandoned |= scratch_folders() - before
    network.reset()
    children.ballasted(url).fit(30)
    assert sum(each.method == "GET" and "/run/ckpt-10.data" in each.target for each in network.requests) == 1
    children.ballasted(tmp_path / "unbroken").fit(30)
    toy.assert_same_state(copy := server.download(url, tmp_path / "copy"), tmp_path / "unbroken")
    bundles_in = lambda run: {p.relative_to(run) for p in run.rglob("*") if "ckpt" in p.name}  # noqa: E731
    assert {path.name.partition(".data")[0] for path in bundles_in(copy)} == {
        path.name.partition(".data")[0] for path in bundles_in(tmp_path / "unbroken")
    }
    assert abandoned and not abandoned & scratch_folders()


def test_a_signal_saves_and_in_an_outage_ends_the_process_at_the_deadline(runs, url, network, tmp_path):
    is_due, may_go_on = processes.PROCESSES.Event(), processes.PROCESSES.Event()
    child = processes.start(children.terminated, f"{url}-out", tmp_path / "stderr", is_due, may_go_on)
    assert is_due.wait(120)
    network.fail(SILENT)
    may_go_on.set()
    assert processes.exit_code(child) == -signal.SIGTERM  # The patience without a signal is far longer.
    assert "could not be reached within 4 s of the signal" in (tmp_path / "stderr").read_text()
    network.mend()
    assert processes.exit_code(processes.start(children.terminated, url, tmp_path / "log")) == -signal.SIGTERM
    runs.reset(lambda folder: (shutil.rmtree(folder), server.download(url, folder)))
    runs.finish()
    assert runs.events("restore")[-1]["step"] == 23


def test_more_than_a_thousand_objects_of_the_users_hide_nothing_and_are_left_alone(
    runs, url, network, capsys
):
    server.upload(runs.root / "halfway", url)
    own = [f"{url}/a-{number:04d}.txt" for number in range(1050)]  # They fill the first page of a listing.
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda each: server.put(each, b"mine"), own))
    assert len(inspected(capsys, url)["checkpoints"]) == 2 and len(network.requests) < 200
    children.protected(url, seed=7).fit(40, eval_interval=10)
    assert any("continuation-token" in each.target for each in network.requests)
    assert sum(key.startswith("a-") for key in server.keys(url)) == len(own)
    np.testing.assert_equal(exported(url), exported(runs.root / "unbroken"))


def test_forks_go_into_a_bucket_between_buckets_and_out_again(runs, url, tmp_path):
    assert sk.fork(runs.root / "unbroken", url, 30) == 30
    runs.reset(lambda folder: shutil.rmtree(folder))
    assert sk.fork(url, runs.url) == 30
    runs.finish()
    assert sk.fork(runs.url, tmp_path / "back") == 40
    toy.assert_same_state(tmp_path / "back", runs.root / "unbroken", ignore=["Recovery"])
    with pytest.raises(FileExistsError):
        sk.fork(runs.url, url)


def test_a_model_is_exported_from_a_bucket_into_one_and_replaces_only_an_export(runs, url, tmp_path):
    runs.reset()
    for which in (10, None):  # The second replaces the first.
        for name in ("model.keras", "served"):
            sk.export(toy.model(tf_keras, seed=4), runs.url, f"{url}/{name}", which=which)
    sk.load_weights(best := toy.model(tf_keras), runs.root / "disk", "best")
    x, copy = toy.arrays()[0], server.download(url, tmp_path)
    assert sorted(os.listdir(copy)) == ["model.keras", "served"]
    np.testing.assert_array_equal(tf_keras.models.load_model(copy / "model.keras")(x), best(x))
    served = tf.saved_model.load(copy / "served")
    np.testing.assert_allclose(served.serve(x), best(x), atol=1e-6)

    for taken, path in [("mine.keras", "mine.keras"), ("served/notes/a.txt", "served"), ("file", "file")]:
        server.put(f"{url}/{taken}", b"The user's own.")
        with pytest.raises(FileExistsError):
            sk.export(best, runs.url, f"{url}/{path}")
        assert server.get(f"{url}/{taken}") == b"The user's own."


def test_a_run_keeps_the_id_that_it_was_given_before_it_began(url, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(3) as workers:
        [given] = set(workers.map(sk.run_id, [url] * 3))
    toy.trainer(tf_keras, url).fit(5)
    assert sk.run_id(url) == sk.run_id(server.download(url, tmp_path)) == given


def test_the_commands_read_a_bucket_without_tensorflow(runs, tmp_path):
    runs.reset()
    script = (
        "import sys; from stationkeep.cli import main; url, page = sys.argv[1:]\n"
        "assert [main(each) for each in (['inspect', url], ['explain', url], ['report', url, '-o', page])] == [0] * 3\n"
        "assert 'tensorflow' not in sys.modules"
    )
    page = f"{runs.url}/report.html"
    ended = subprocess.run([sys.executable, "-c", script, runs.url, page], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "completed" in ended.stdout and "best/ckpt-20" in ended.stdout
    assert b"validation_loss" in server.get(page)


def test_init_checkpoint_takes_a_run_a_checkpoint_and_a_keras_file(runs, url, tmp_path):
    runs.reset()
    sk.load_weights(expected := toy.model(tf_keras), runs.root / "disk")
    expected.save_weights(tmp_path / "start.weights.h5")
    server.upload(tmp_path, url)
    for source in (runs.url, f"{runs.url}/ckpt-20", f"{url}/start.weights.h5"):
        trainer = toy.trainer(tf_keras, seed=5, init_checkpoint=source, optimizer=tf_keras.optimizers.SGD())
        trainer.evaluate(1)
        np.testing.assert_equal(trainer.model.get_weights(), expected.get_weights())


def test_a_restart_sets_everything_aside(runs, url, capsys):
    server.upload(runs.root / "halfway", url)
    server.put(f"{url}/events.jsonl.parts/00000001.jsonl", b'{"time":1,"step":20,"kind":"mine"}\n')
    before = {key for key in server.keys(url) if "leases" not in key}
    toy.trainer(tf_keras, url, optimizer=tf_keras.optimizers.SGD(), on_change="restart").fit(5)
    assert set(server.keys(f"{url}/set_aside/1")) == before
    assert sk.load_weights(toy.model(tf_keras), f"{url}/set_aside/1", "best") == 20
    assert inspected(capsys, url)["step"] == 5 and not server.keys(f"{url}/events.jsonl.parts")


@pytest.mark.parametrize(
    "script",
    [ways.Script("fit", "keras3"), ways.Script("runner", "tf_keras"), ways.Script("loop", "keras3")],
    ids=lambda each: each.way,
)
def test_the_other_ways_in_resume_and_keep_their_incidents(script, url, tmp_path):
    script = dataclasses.replace(script, bad=(12,), actions=(*script.actions, "diagnose"))
    unbroken = ways.run(script, tmp_path / "unbroken")
    assert ways.run(dataclasses.replace(script, steps=20), url).error is None
    ending = ways.run(dataclasses.replace(script, seed=7), url)
    assert (ending.error, ending.warnings, ending.losses[-1]) == (None, [], unbroken.losses[-1])
    copy = server.download(url, tmp_path / "copy")
    toy.assert_same_state(state_in(copy), state_in(tmp_path / "unbroken"), ignore=["Recovery"])
    assert np.isnan(np.load(copy / "incidents/step-13.npz")["input_0"]).any()


def test_the_weights_that_a_callback_restores_are_kept(url):
    model, (x, y) = toy.model(tf_keras), toy.arrays()
    model.compile(tf_keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    stopping = tf_keras.callbacks.EarlyStopping("loss", min_delta=1e6, patience=1, restore_best_weights=True)
    sk.fit(model, x, y, epochs=5, callbacks=[stopping], model_dir=url, verbose=0)
    sk.load_weights(best := toy.model(tf_keras, seed=4), url, "best")
    sk.load_weights(last := toy.model(tf_keras, seed=4), url)
    np.testing.assert_equal(best.get_weights(), model.get_weights())
    assert (last.get_weights()[0] != model.get_weights()[0]).any()


def test_a_controller_resumes_and_writes_its_summaries(url, tmp_path):
    for steps in (10, 20):
        jobs.Job(url, summary_dir=f"{url}/train", summary_interval=5).trained(steps)
    jobs.Job(tmp_path / "unbroken", summary_dir=tmp_path / "unbroken/train", summary_interval=5).trained(20)
    jobs.assert_equal_runs(copy := server.download(url, tmp_path / "copy"), tmp_path / "unbroken")
    ours, theirs = (plugin_curves(run / "train") for run in (copy, tmp_path / "unbroken"))
    assert len(ours) > 1 and ours | TIMED == theirs | TIMED
