import json
import os
import random
import subprocess
import sys
import threading

import filelock
import pytest

from stationkeep import cli
from stationkeep.checkpoints.files.ledger import Entry, Ledger
from stationkeep.reporting.events import read_events
from stationkeep.reporting.reading.run_directory import RunDirectory
from tests.reporting.logs import EVENTFUL, evaluation, event, inspected, train, write_run


def lock_of(path):
    (path / "_stationkeep").mkdir(exist_ok=True)
    return filelock.FileLock(path / "_stationkeep" / "lock", timeout=0.5)


def write_ledger(path, entries=(), **fields):
    (path / "_stationkeep").mkdir(parents=True, exist_ok=True)
    Ledger(list(entries), **fields).write(str(path))
    for entry in entries:
        (path / f"{entry.name}.index").touch()


def export(step, value, run="..", rollbacks=0):
    info = {"series": 0, "mode": "max", "metric": "f1", "value": value, "run": run, "rollbacks": rollbacks}
    return Entry(f"ckpt-{step}", step, 0.0, info=info)


def test_the_json_interface(tmp_path, capsys):
    write_ledger(write_run(tmp_path, EVENTFUL), [Entry("ckpt-40", 40, 0.0)])
    assert inspected(capsys, tmp_path) == {
        "format": 1,
        "state": "completed",
        "reason": None,
        "step": 40,
        "target": 40,
        "updated": 1e9 + 17,
        "evaluation": {"step": 40, "metrics": {"validation_loss": 0.8}},
        "best": [{"metric": "validation_loss", "mode": "min", "value": 0.6, "step": 20, "path": None}],
        "checkpoints": [{"step": 40, "path": str(tmp_path / "ckpt-40")}],
        "incidents": [
            {"time": 1e9 + 3, "step": 20, "kind": "skip", "text": "skipped 2 steps"},
            {
                "time": 1e9 + 7,
                "step": 30,
                "kind": "rollback",
                "text": "rolled back to step 10: the loss is nan",
            },
            {"time": 1e9 + 11, "step": 30, "kind": "died", "text": "died without a word"},
            {"time": 1e9 + 13, "step": 20, "kind": "restore", "text": "resumed from ckpt-20"},
        ],
        "diagnoses": [],
        "set_aside": [],
        # The log has no totals, so each call's time counts as steps.
        "seconds": {"steps": 11 + 5, "redone": 0, "evaluation": 0, "saves": 0, "actions": 0, "other": 0},
        "damage": [],
    }


@pytest.mark.parametrize("outcome", ["completed", "stopped", "data_exhausted", "preempted", "failed"])
def test_the_state_is_the_outcome_unless_a_writer_holds_the_lock(tmp_path, capsys, outcome):
    write_run(tmp_path, [event("start", 0), event("end", 5, outcome=outcome, reason="why")])
    with lock_of(tmp_path):
        found = inspected(capsys, tmp_path)
        assert (found["state"], found["reason"]) == ("running", None)
    found = inspected(capsys, tmp_path)
    assert (found["state"], found["reason"]) == (outcome, "why")


@pytest.mark.parametrize(("lines", "step"), [(7, 30), (8, 10), (12, 30), (13, 20)])
def test_a_killed_run_is_where_its_log_left_it(tmp_path, capsys, lines, step):
    found = inspected(capsys, write_run(tmp_path, EVENTFUL[:lines]))
    assert (found["state"], found["step"]) == ("died", step)


def test_a_run_that_has_only_just_taken_the_lock_is_running(tmp_path, capsys):
    with lock_of(tmp_path):
        assert inspected(capsys, tmp_path)["state"] == "running"


def test_onlookers_hold_off_no_writer_and_do_not_see_each_other(tmp_path):
    lock, done, seen = lock_of(tmp_path), threading.Event(), []
    run = RunDirectory(tmp_path)

    def look():
        while not done.is_set():
            run.has_writer()

    onlooker = threading.Thread(target=look)
    onlooker.start()
    try:
        for _ in range(5):
            with lock:
                seen.append(run.has_writer())
            seen.append(run.has_writer())
    finally:
        done.set()
        onlooker.join()
    assert seen == [True, False] * 5


def test_a_run_that_moved_from_a_controller_to_a_trainer_is_read_as_one(tmp_path, capsys):
    write_run(tmp_path / "_stationkeep", EVENTFUL[:12])
    assert inspected(capsys, tmp_path)["step"] == 30
    write_run(tmp_path, [{**each, "time": 2e9} for each in EVENTFUL[12:]])
    found = inspected(capsys, tmp_path)
    assert (found["state"], len(found["incidents"])) == ("completed", 4)


def test_an_export_that_a_rollback_abandoned_is_not_the_best(tmp_path, capsys):
    write_ledger(write_run(tmp_path, EVENTFUL[:8]), rollbacks=[10])
    write_ledger(tmp_path / "best", [export(10, 0.5), export(20, 0.9)])
    assert [(best["step"], best["value"]) for best in inspected(capsys, tmp_path)["best"]] == [(10, 0.5)]


def test_exports_are_found_wherever_they_are_but_only_this_runs(tmp_path, capsys):
    run, ours, theirs = tmp_path / "run", tmp_path / "ours", tmp_path / "theirs"
    logged = [ours, theirs, "/before/the/move/deep/down"]
    write_run(run, [event("export", 1, path=f"{directory}/ckpt-1") for directory in logged])
    write_ledger(ours, [export(1, 0.1, str(run))])
    write_ledger(theirs, [export(1, 0.2, "/another/run")])
    write_ledger(run / "deep" / "down", [export(1, 0.3, "../..")])
    write_ledger(run / "best", [export(1, float("inf"))])
    assert [best["value"] for best in inspected(capsys, run)["best"]] == ["Infinity", 0.1, 0.3]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n \n\n").rstrip(),
        lambda text: text.replace('":', '" : '),
        lambda text: text + '{"time":1,"step":50,"kind":"tra',
    ],
    ids=["windows", "blank lines", "spaces", "torn"],
)
def test_a_log_saved_again_reads_the_same(tmp_path, capsys, resave):
    expected, log = inspected(capsys, write_run(tmp_path, EVENTFUL)), tmp_path / "events.jsonl"
    log.write_bytes(resave(log.read_text()).encode())
    assert inspected(capsys, tmp_path) == expected


@pytest.mark.parametrize(
    ("before", "after"),
    [('"kind"', '"Kind"'), (":30,", ':"30",'), ("}", ",}"), ("}", "},"), ('"', "'"), ("}", "}{}")],
)
def test_a_line_garbled_by_an_edit_is_named(tmp_path, capsys, before, after):
    log = write_run(tmp_path, EVENTFUL) / "events.jsonl"
    lines = log.read_text().splitlines()
    lines[7] = lines[7].replace(before, after)
    log.write_text("\n".join(lines))
    found = inspected(capsys, tmp_path)
    [damage] = found["damage"]
    assert damage["path"] == str(log) and damage["reason"].endswith(lines[7][:80])
    assert [incident["kind"] for incident in found["incidents"]] == ["skip", "died", "restore"]


def test_a_log_that_a_formatter_spread_over_lines_is_named(tmp_path, capsys):
    log = write_run(tmp_path, EVENTFUL) / "events.jsonl"
    lines = log.read_text().splitlines()
    formatted = json.dumps([json.loads(line) for line in lines[:12]], indent=2)
    log.write_text("\n".join([formatted, *lines[12:]]))
    [damage] = inspected(capsys, tmp_path)["damage"]
    assert damage["path"] == str(log) and '"time"' in damage["reason"]


def test_a_line_torn_anywhere_is_not_damage(tmp_path, capsys):
    log = write_run(tmp_path, EVENTFUL) / "events.jsonl"
    lines = log.read_text().splitlines()
    torn = [line[:end] for line in lines[1:3] for end in range(len(line))]
    log.write_text("\n".join([*lines[:12], *torn, "\0" * 9, *lines[12:], torn[-1]]))
    assert inspected(capsys, tmp_path)["damage"] == []


def test_skimming_loses_only_routine_lines(tmp_path):
    choices = [train(0, 1.0)] * 30 + [
        event("save", 0),
        evaluation(0, 1.0),
        event("note", 0, of={"kind": "train"}),
    ]
    pick = random.Random(0).choice
    events = [{**pick(choices), "step": step} for step in range(12_000)] + [{**choices[-1], "step": 12_000}]
    log = write_run(tmp_path, events) / "events.jsonl"
    log.write_text(log.read_text() + '{"time":1,"step":12001,"kind":"train","met')
    steps = [each["step"] for each in read_events(log, skim=True)]
    needed = {each["step"] for each in events if each["kind"] in ("eval", "note")}
    needed.add(max(each["step"] for each in events if each["kind"] == "train"))
    assert steps == sorted(set(steps))
    assert needed <= set(steps)
    assert len(steps) < len(needed) + 10


def test_users_text_stays_text_and_skips_do_not_bury_a_rollback(tmp_path, capsys):
    nasty = "[red]\x1b[2J\nx\ud800"
    events = [event("rollback", 9, to_step=0, reason=nasty), *(event("skip", i, count=1) for i in range(99))]
    cli.main(["inspect", str(write_run(tmp_path, [*events, evaluation(99, "NaN", **{nasty: 1})]))])
    text = capsys.readouterr().out
    assert text.count(r"[red]\x1b[2J\nx\ud800") == 2
    assert "validation_loss nan" in text
    assert "1 rollback (9 steps undone), 99 steps skipped" in text
    assert "and 85 more" in text


@pytest.mark.parametrize("command", ["inspect", "report"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "does not exist"),
        ("empty", "is not a run"),
        ("other", "holds no events"),
        ("other/events.jsonl", "is not a run"),
        ("newer", "format version 2"),
        ("empty/ckpt-5", "is a checkpoint"),
    ],
)
def test_what_is_not_a_run_gets_one_line(tmp_path, capsys, monkeypatch, command, name, message):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    (tmp_path / "empty" / "ckpt-5.index").touch()
    write_run(tmp_path / "other", [{"event": "click"}])
    write_ledger(write_run(tmp_path / "newer", EVENTFUL))
    (tmp_path / "newer" / "_stationkeep" / "ledger.json").write_text('{"format": 2}')
    assert cli.main([command, name]) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error and name in error


def test_a_report_leaves_out_the_files_that_lie_beside_the_runs(tmp_path, capsys):
    run, page = str(write_run(tmp_path / "run", EVENTFUL)), tmp_path / "all.html"
    assert cli.main(["report", run, "-o", str(page)]) == 0
    alone = page.read_text()
    assert cli.main(["report", str(page), run, "-o", str(page)]) == 0
    assert capsys.readouterr().out.endswith(f"leaving out files: {page}\n")
    assert page.read_text().count("<svg") == alone.count("<svg") > 0


def test_inspect_imports_nothing_heavy(tmp_path):
    write_ledger(write_run(tmp_path, EVENTFUL) / "best", [export(10, 0.5)])
    command = [sys.executable, "-X", "importtime", "-m", "stationkeep", "inspect", tmp_path, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "stationkeep.cli" in imported
    assert not imported & {"tensorflow", "keras", "numpy", "matplotlib", "jinja2", "rich"}
    assert json.loads(done.stdout)["best"][0]["value"] == 0.5
