"""Damaged files, failed writes, moved directories and kills between any two file operations."""

import contextlib
import os
import pathlib
import resource
import shutil

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep.checkpoints.files import bundles
from tests import toy
from tests.faults.children import protected

DATA = "ckpt-20.data-00000-of-00001"


def contents(directory):
    """The lock file is left out: it holds nothing."""
    found = (path for path in sorted(directory.rglob("*")) if path.is_file() and path.name != "lock")
    return {path.relative_to(directory): path.read_bytes() for path in found}


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def flip_in_a_slot(directory):
    reader = tf.train.load_checkpoint(str(directory / "ckpt-20"))
    shapes = reader.get_variable_to_shape_map()
    key = max(key for key in shapes if "ema_base_optimizer/_variables" in key and len(shapes[key]) == 2)
    flip(directory / DATA, (directory / DATA).read_bytes().index(reader.get_tensor(key).tobytes()))


DAMAGE = {
    "truncated data": lambda directory: truncate(directory / DATA),
    "truncated index": lambda directory: truncate(directory / "ckpt-20.index"),
    "flipped byte": lambda directory: flip(directory / DATA, 30),
    "flipped slot": flip_in_a_slot,
    "no index": lambda directory: (directory / "ckpt-20.index").unlink(),
    "no data": lambda directory: (directory / DATA).unlink(),
    "action state": lambda directory: truncate(directory / f"_stationkeep/extras/state.{DATA}"),
    "data position": lambda directory: flip(directory / f"_stationkeep/extras/input.{DATA}", 99),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_falls_back_to_the_checkpoint_before(runs, damage):
    DAMAGE[damage](runs.copy())
    with pytest.warns(UserWarning, match="Passing over the damaged checkpoint .*ckpt-20: "):
        result = runs.finish()
    assert toy.events(runs.directory, "restore")[-1]["path"].endswith("ckpt-10")
    assert [row["step"] for row in result.history] == list(range(5, 41, 5))


def test_with_no_readable_checkpoint_nothing_starts_and_nothing_is_deleted(runs):
    for path in runs.copy().glob("ckpt-*.index"):
        path.unlink()
    before = contents(runs.directory)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="No readable checkpoint is left"):
        runs.trainer.fit(40)
    assert contents(runs.directory) == before


@pytest.mark.filterwarnings("ignore:.*ledger.json is damaged")
@pytest.mark.parametrize("name", ["checkpoint", "_stationkeep/ledger.json"])
@pytest.mark.parametrize(
    "damage", [pathlib.Path.unlink, lambda path: path.write_bytes(b"")], ids=["missing", "empty"]
)
def test_checkpoints_are_found_without_the_files_that_list_them(runs, name, damage):
    damage(runs.copy() / name)
    runs.finish()
    assert toy.events(runs.directory, "restore")[-1]["path"].endswith("ckpt-20")


def test_a_copied_directory_resumes_and_the_original_is_untouched(runs):
    before = contents(runs.halfway)
    runs.copy()
    runs.finish()
    assert contents(runs.halfway) == before


def test_a_newer_format_is_refused_by_name(runs):
    ledger = runs.copy() / "_stationkeep/ledger.json"
    ledger.write_text(ledger.read_text().replace('"format": 1', '"format": 99'))
    before = contents(runs.directory)
    for attempt in (runs.finish, lambda: sk.load_weights(runs.trainer.model, runs.directory)):
        with pytest.raises(ValueError, match="format version 99"):
            attempt()
    assert contents(runs.directory) == before


@contextlib.contextmanager
def files_limited_to(size):
    """The kernel refuses writes as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("ignore:.* could not be written")
def test_a_full_disk_costs_a_warning_unless_it_is_the_last_save(runs, monkeypatch):
    runs.copy()
    write = bundles.write

    def full_at(*names):
        def limited(prefix, tensors):
            with files_limited_to(1000) if prefix.endswith(names) else contextlib.nullcontext():
                write(prefix, tensors)

        monkeypatch.setattr(bundles, "write", limited)

    full_at("ckpt-30", "ckpt-40")
    with pytest.warns(UserWarning, match="could not be saved"), pytest.raises(OSError, match="step 40"):
        runs.finish()
    assert sorted(path.name for path in runs.directory.glob("*.index")) == ["ckpt-10.index", "ckpt-20.index"]
    assert toy.events(runs.directory, "end")[-1]["outcome"] == "failed"
    full_at("ckpt-30")
    with pytest.warns(UserWarning, match="ckpt-30 could not be saved"):
        runs.finish()


@contextlib.contextmanager
def copies_before_each_change(directory, into, monkeypatch):
    """Each copy is what a kill at that moment would leave."""
    copies = []

    def copying(change):
        def changed(path, *args, **kwargs):
            if str(path).startswith(str(directory)) and os.path.exists(path):
                copies.append(shutil.copytree(directory, into / str(len(copies))))
            return change(path, *args, **kwargs)

        return changed

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying(os.replace))
        patch.setattr(os, "remove", copying(os.remove))
        yield copies


def test_a_kill_at_any_point_of_a_save_ends_equal_and_leaves_no_litter(runs, tmp_path, monkeypatch):
    runs.copy()
    runs.finish()
    clean = {name for name in contents(runs.directory) if "tfevents" not in name.name}
    with copies_before_each_change(runs.copy(), tmp_path, monkeypatch) as copies:
        runs.trainer.fit(30, eval_interval=10)
    assert len(copies) >= 8
    for copy in copies:
        runs.copy(copy)
        runs.finish()
        assert {name for name in contents(runs.directory) if "tfevents" not in name.name} == clean


def test_a_kill_at_any_point_of_a_rollback_never_revives_what_it_abandoned(tmp_path, monkeypatch):
    keras, directory = toy.KERAS["keras3"], tmp_path / "run"
    back = toy.Once(33, lambda run: run.request_rollback("test", min_steps_back=20, skip_batches=3))
    trainer = toy.trainer(keras, directory, actions=[back])
    trainer.fit(30)
    stop = toy.Once(15, lambda run: run.request_stop("enough"))
    trainer.add_action(stop)
    with copies_before_each_change(directory, tmp_path, monkeypatch) as copies:
        trainer.fit(35)
    trainer.fit(40)
    expected = toy.saved_state(directory)
    committed = [
        copy for copy in copies if '"rollbacks": []' not in (copy / "_stationkeep/ledger.json").read_text()
    ]
    assert any((copy / "ckpt-30.index").exists() for copy in committed)
    for copy in committed[:10]:
        shutil.rmtree(directory)
        shutil.copytree(copy, directory)
        assert sk.load_weights(toy.model(keras), directory) == 10
        trainer.fit(40)
        toy.assert_same_state(directory, expected)


@pytest.mark.parametrize("change", ["shape", "added layer"])
def test_another_model_is_an_error_that_names_the_variable(runs, change):
    model = toy.model(runs.keras, units=9) if change == "shape" else toy.model(runs.keras)
    if change == "added layer":
        model.add(runs.keras.layers.Dense(3, name="extra"))
    before = contents(runs.copy())
    with pytest.raises(ValueError, match="hidden/kernel" if change == "shape" else "extra/kernel") as error:
        protected(runs.keras, runs.directory, model=model, on_change="warn").fit(40)
    assert sum("/kernel" in line for line in str(error.value).splitlines()) == 1  # One cause.
    assert "SLOT" not in str(error.value) and "momentum" not in str(error.value)
    assert contents(runs.directory) == before


def twins(keras, names):
    class Twins(keras.Model):
        def __init__(self):
            super().__init__()
            for name in names:
                initial = keras.initializers.GlorotUniform(len(name))
                setattr(self, name, keras.layers.Dense(toy.FEATURES, "tanh", kernel_initializer=initial))

        def call(self, x):
            first, second = sorted(names)
            return getattr(self, second)(getattr(self, first)(x))

    return Twins()


def test_renamed_and_reordered_layers_never_get_each_others_state(keras, tmp_path):
    def fit(directory, names, steps):
        trainer = toy.trainer(
            keras, tmp_path / directory, model=twins(keras, names), eval_data=None, on_change="warn"
        )
        trainer.fit(steps)
        return trainer.model

    fit("run", ["a", "bb"], 10)
    with pytest.raises(ValueError, match="(?s)Not in the checkpoint.*kernel.*Only in the checkpoint.*kernel"):
        fit("run", ["a", "cc"], 20)
    with pytest.raises(ValueError, match="In another order than when saved.*kernel"):
        fit("run", ["bb", "a"], 20)


def test_odd_paths(keras, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    trainer = toy.trainer(keras, pathlib.Path("~/my runs/größe ü"), stateful=False, eval_data=None)
    trainer.fit(5)
    assert sk.load_weights(model := toy.model(keras, stateful=False), tmp_path / "my runs/größe ü") == 5
    np.testing.assert_array_equal(model.get_weights()[0], trainer.model.get_weights()[0])
    assert trainer.fit(10).step == 10
    with pytest.raises(ValueError, match=r"reads the '\[' in .* as a glob pattern"):
        toy.trainer(keras, tmp_path / "run[1]")
    (tmp_path / "run[1]").mkdir()
    (tmp_path / "plain").symlink_to(tmp_path / "run[1]")
    assert toy.trainer(keras, tmp_path / "plain")


@pytest.mark.filterwarnings("error::UserWarning", "ignore:`MagnitudePruning` ends")
def test_a_gfile_path_resumes_exactly(runs, tmp_path):
    directory = f"ram://{tmp_path.name}/run"
    for steps in (20, 40):
        result = protected(runs.keras, directory, seed=steps - 20, max_to_keep=2).fit(steps, eval_interval=10)
    reader = tf.compat.v1.train.NewCheckpointReader(tf.train.latest_checkpoint(directory))
    for key in reader.get_variable_to_shape_map().keys() - {"_CHECKPOINTABLE_OBJECT_GRAPH"}:
        np.testing.assert_array_equal(reader.get_tensor(key), runs.unbroken[key])
    assert len(result.history) == 8
    assert len(tf.io.gfile.glob(f"{directory}/ckpt-*.index")) == 2
