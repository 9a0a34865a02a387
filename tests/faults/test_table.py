"""The fault table over `fit`, `CustomLoop` and `GuardedController`, on one and two workers. Others cover `Trainer`."""

import os
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from tests import toy
from tests.faults import ways
from tests.faults.harness import model_and_optimizer_in, named, state_in
from tests.faults.ways import Script

MAIN = [
    Script("fit", "keras3"),
    Script("runner", "tf_keras"),
    Script("fit", "tf_keras", workers=2),
    Script("runner", "tf_keras", workers=2),
    Script("loop", "keras3"),
    Script("steps", "tf_keras", workers=2),
]
# The Keras version matters to the rows about the step, and not to those about files.
OTHERS = [
    Script("fit", "tf_keras"),
    Script("runner", "keras3"),
    Script("loop", "tf_keras"),
    Script("steps", "keras3"),
]
COMPILED = [
    Script("trainer", "tf_keras", jit_compile=True),
    Script("fit", "keras3", jit_compile=True),
    Script("runner", "tf_keras", jit_compile=True),
]

about_files, about_steps = named(MAIN), named(MAIN + OTHERS + COMPILED)
about_resumes = named(MAIN + COMPILED)


def flip_a_slot(directory):
    prefix, path = str(directory / "ckpt-20"), directory / "ckpt-20.data-00000-of-00001"
    key = [
        key
        for key, shape in tf.train.list_variables(prefix)
        if key.startswith("optimizer") and shape == [8, 3]
    ][-1]
    content = bytearray(path.read_bytes())
    content[content.index(tf.train.load_variable(prefix, key).tobytes()) + 5] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda directory: os.truncate(directory / "ckpt-20.data-00000-of-00001", 100),
    "a flipped byte in a slot": flip_a_slot,
    "no index": lambda directory: (directory / "ckpt-20.index").unlink(),
}


@about_resumes
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over(way, damage, tmp_path):
    DAMAGE[damage](way.halfway(tmp_path))
    assert "damaged checkpoint" in way.finish(tmp_path).warnings[0]
    assert toy.events(tmp_path, "restore")[-1]["step"] == 10


@about_files
def test_with_no_readable_checkpoint_it_raises(way, tmp_path):
    for path in way.halfway(tmp_path).glob("ckpt-*.data*"):
        path.unlink()
    way.fails(tmp_path, "ckpt-20")


@about_files
@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 0)], ids=["missing", "empty"])
def test_the_state_file_is_not_needed(way, harm, tmp_path):
    harm(state_file := way.halfway(tmp_path) / "checkpoint")
    if way.script.way == "runner" and state_file.exists():
        # TensorFlow's own manager refuses an empty one, before there is any controller. The docs give this cure.
        way.fails(tmp_path, "Invalid checkpoint state")
        state_file.unlink()
    way.finish(tmp_path)
    assert toy.events(tmp_path, "restore")[-1]["step"] == 20


@about_files
def test_a_copy_with_an_odd_name_resumes_and_the_original_is_untouched(way, tmp_path):
    original = way.halfway(tmp_path / "original")
    contents = lambda: {path: path.read_bytes() for path in original.rglob("*") if path.is_file()}  # noqa: E731
    before = contents()
    way.finish(shutil.copytree(original, tmp_path / "mein Lauf \N{LATIN SMALL LETTER U WITH DIAERESIS}"))
    assert contents() == before


@about_files
def test_a_name_that_would_be_globbed_is_refused(way, tmp_path):
    assert way.fails(tmp_path / "run[1]", "run[1]").step == 0


@about_resumes
def test_kills_in_a_step_and_in_a_save(way, tmp_path):
    assert -signal.SIGKILL in way.exit_codes(tmp_path, faults=((("step", 17), "kill"),))
    assert -signal.SIGKILL in way.exit_codes(tmp_path, failing_saves=(("ckpt-30", "kill"),))
    assert (tmp_path / "_stationkeep/staging").exists()
    way.finish(tmp_path)
    assert not (tmp_path / "_stationkeep/staging").exists()


@about_files
def test_a_full_disk_costs_one_checkpoint_unless_it_is_the_last(way, tmp_path):
    ending = way.fails(
        tmp_path, "could not", failing_saves=(("ckpt-20", "disk full"), ("ckpt-40", "disk full"))
    )
    assert ending.step == 40 and any("No space left" in each for each in ending.warnings)
    assert [event["step"] for event in toy.events(tmp_path, "save")] == [10, 30]
    way.finish(tmp_path)


@about_files
def test_a_second_writer_is_refused_and_a_reader_is_not(way, tmp_path):
    with CheckpointDirectory(way.halfway(tmp_path)).lock():
        way.fails(tmp_path, "Another run is writing")
        assert sk.load_weights(ways.model_of(way.script), tmp_path) == 20


@about_files
def test_another_model_is_named_and_nothing_is_deleted(way, tmp_path):
    before = sorted(way.halfway(tmp_path / "a").glob("ckpt*"))
    way.fails(tmp_path / "a", "units was 8, and is now 9", model="wider")
    assert sorted((tmp_path / "a").glob("ckpt*")) == before
    way.run(tmp_path / "b", model="pq", steps=10)
    way.fails(tmp_path / "b", "In another order", model="qp", options=(("on_change", "warn"),))


@about_steps
def test_a_signal_in_a_loop_saves_and_is_passed_on(way, tmp_path):
    for name, step in (("SIGTERM", 13), ("SIGINT", 19)):
        endings = way.attempt(tmp_path, faults=((("step", step), name),))
        # A loop in a graph has read its flag for the next step already.
        last = step if way.script.way in ("loop", "steps") else step + 1
        assert {(each.outcome, each.step) for each in endings} == {("preempted", last)}
        assert endings[-1].signals == [name]
    assert way.finish(tmp_path).losses == way.unbroken.losses[1:]


@about_steps
def test_an_error_in_an_evaluation_leaves_the_live_weights(way, tmp_path):
    ending = way.fails(tmp_path, "a fault", faults=((("eval", 20), "raise"),))
    sk.load_weights(live := ways.model_of(way.script), way.halfway(tmp_path / "halfway"))
    np.testing.assert_equal(ending.weights, [weight.numpy() for weight in live.trainable_weights])
    way.finish(tmp_path)


@about_steps
def test_evaluations_of_the_averages_change_nothing(way, tmp_path):
    assert way.run(tmp_path, evaluates=False).losses == way.unbroken.losses
    np.testing.assert_equal(model_and_optimizer_in(tmp_path), model_and_optimizer_in(way.root / "unbroken"))


@about_steps
def test_nan_batches_are_as_if_they_had_never_come(way, tmp_path):
    bad = tuple(range(12, 200, 40))
    ours = way.run(tmp_path / "ours", bad=bad, steps=200, interval=200, actions=())
    clean = way.run(tmp_path / "clean", without=bad, steps=195, interval=195, actions=())
    assert ours.step == 200 and np.isfinite(ours.losses).all()
    if way.script.way in (
        "loop",
        "steps",
    ):  # It gives a mean for every 100 steps, of which 97 and 98 are applied.
        assert np.dot(ours.losses, [97, 98]) == pytest.approx(np.dot(clean.losses, [100, 95]), rel=1e-12)
    else:
        assert ours.losses[-1] == clean.losses[-1]
    assert sum(event["count"] for event in toy.events(tmp_path / "ours", "skip")) == 5
    np.testing.assert_equal(
        model_and_optimizer_in(tmp_path / "ours"), model_and_optimizer_in(tmp_path / "clean")
    )


@about_resumes
def test_if_every_step_is_bad_it_says_so(way, tmp_path):
    assert (
        way.fails(
            tmp_path, "50 steps in a row", bad=tuple(range(99)), steps=900, interval=900, actions=()
        ).step
        == 50
    )


@about_steps
def test_a_divergence_before_the_first_save_or_just_before_a_later_one_is_rolled_back(way, tmp_path):
    way.finish(tmp_path, seed=0, faults=((("train", 10), "poison"), (("train", 30), "poison")))
    assert [event["to_step"] for event in toy.events(tmp_path, "rollback")] == [0, 20]


@about_resumes
def test_without_recovery_it_raises_and_saves_no_nan(way, tmp_path):
    way.fails(tmp_path, "not finite", actions=(), faults=((("train", 20), "poison"),))
    assert tf.train.latest_checkpoint(tmp_path).endswith("ckpt-10")


@named([*MAIN, Script("trainer", "keras3"), Script("trainer", "keras3", workers=2), *COMPILED])
def test_a_diagnosis_changes_nothing(way, tmp_path):
    faults = {"bad": (12,), "faults": ((("train", 30), "poison"),)}
    plain = way.run(tmp_path / "plain", **faults)
    watched = way.run(tmp_path / "watched", **faults, actions=(*way.script.actions, "diagnose"))
    assert (watched.losses, watched.warnings) == (plain.losses, [])
    toy.assert_same_state(state_in(tmp_path / "watched"), state_in(tmp_path / "plain"), ignore=["Diagnose"])
    skip, rollback = toy.events(tmp_path / "watched", "diagnosis")
    assert (skip["step"], skip["cause"], skip["rows"], rollback["cause"]) == (13, "input", [7], "transient")
    with np.load(tmp_path / "watched" / skip["batch"]) as saved:
        assert np.isnan(saved["input_0"]).all(1).tolist() == [False] * 7 + [True]
