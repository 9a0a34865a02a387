import subprocess
import sys

from stationkeep import cli
from tests.reporting.logs import EVENTFUL, event, inspected, train, write_run
from tests.reporting.test_page import NASTY, in_browser, report


def stats(step, norm):
    layers = {
        NASTY: {"weight_norm": 1.0, "gradient_norm": norm, "update_ratio": 1e-3},
        "out": {"weight_norm": "NaN"},
    }
    return event("layer_stats", step, layers=layers)


def diagnosis(step, cause, where, rows, after="skip", **fields):
    return event("diagnosis", step, cause=cause, where=where, rows=rows, after=after, **fields)


DIAGNOSED = [
    event("start", 0, target=900),
    *(stats(step, step**2 / 1e4) for step in (200, 400, 600, 800)),
    diagnosis(812, "input", "price", [3, 17], value="NaN", batch="incidents/step-812.npz"),
    diagnosis(820, "input", "price", [4], value="infinite"),
    event("skip", 850, count=5),
    train(850, 1.0),
    diagnosis(
        861, "spike", f"{NASTY}\x1b[2J", [], "rollback", growth=250.0, earlier_gradient_norms=[1.0, 2.0, 5.0]
    ),
    event("rollback", 900, to_step=800, reason="the loss is too high"),
    event("diagnosis", 800, note="a user's own event of this name"),
]


def explained(capsys, path):
    assert cli.main(["explain", str(path)]) == 0
    return capsys.readouterr().out


def test_it_prints_each_incident_what_they_share_and_what_to_try(tmp_path, capsys):
    lines = explained(capsys, write_run(tmp_path, DIAGNOSED)).splitlines()
    assert lines[:3] == [
        "Step 812 skipped: rows 3 and 17 of input 'price' are NaN (counted within the batch).",
        f"  Its batch: {tmp_path}/incidents/step-812.npz",
        "Step 820 skipped: row 4 of input 'price' is infinite (counted within the batch).",
    ]
    assert (
        lines[3].startswith("Step 861 diverged: a spike")
        and "250 times" in lines[3]
        and lines[3].isprintable()
    )
    assert lines[4].startswith("3 more skipped steps only counted")
    assert lines[6:9] == [
        "In common:",
        "  2 of 3 have the cause 'input', at input 'price'.",
        "  The gradient norm was rising before each of them.",
    ]
    assert [line.split(":")[0] for line in lines[10:]] == ["What to try", "  input", "  spike", "  rows"]
    assert [each["step"] for each in inspected(capsys, tmp_path)["diagnoses"]] == [812, 820, 861]


def test_with_no_incidents_or_no_diagnoses_it_says_so(tmp_path, capsys):
    assert explained(capsys, write_run(tmp_path / "calm", EVENTFUL[:3])).startswith("No incidents")
    text = explained(capsys, write_run(tmp_path / "eventful", EVENTFUL))
    assert "2 steps skipped, with no diagnosis" in text and "Step 30 rolled back to step 10" in text
    assert "Add `actions.Diagnose()`" in text


def test_it_needs_no_tensorflow(tmp_path):
    program = "import sys; from stationkeep import cli; cli.main(sys.argv[1:]); assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, "explain", write_run(tmp_path, DIAGNOSED)], check=True)


def test_the_report_shows_them_with_their_incidents_and_as_text(tmp_path):
    report(tmp_path, write_run(tmp_path / "run", DIAGNOSED))
    for width in (1200, 360):
        seen = in_browser(tmp_path, width)
        assert (seen["active"], seen["overflow"]) == (0, 0)
        assert {"gradient norm", "update-to-weight ratio", "weight norm"} < seen["charts"].keys()
        after_skip = seen["text"].partition("skipped 5 steps")[2]
        assert after_skip.strip().startswith("Step 812 skipped: rows 3 and 17 of input 'price' are NaN")
        assert seen["text"].count(NASTY) == 3 and "a user's own event" in seen["text"]
