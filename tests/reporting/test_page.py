import random
import re
import sys

import numpy as np
import pytest

from stationkeep import cli
from stationkeep.reporting import reading
from stationkeep.reporting.history import read_history
from stationkeep.reporting.reading.charts import means, thinned
from stationkeep.reporting.reading.curves import read_course
from stationkeep.reporting.reading.run_directory import RunDirectory
from tests.browser import DESKTOP, PHONE, opened
from tests.reporting.logs import EVENTFUL, event, long_run, train, write_run, write_sweep

NASTY = '"><img src=x><script>document.title=1</script> $\\frac$ {{ 7*7 }}'

# What the browser made of the page.
MEASURE = """() => {
  const all = (query, root = document) => [...root.querySelectorAll(query)];
  const box = element => element.getBoundingClientRect();
  const drawn = (figure, id) => all(`g[id="${id}"]`, figure).filter(g => box(g).width > 0).length;
  const labels = all("svg text"), overlap = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const incidents = all(".run > .events tr").map(row => row.innerText);
  all("details").forEach(details => details.open = true);
  return {
    text: document.body.innerText,
    incidents,
    active: all("script, img, link, iframe, [src], [href]:not([href^='#'])").length,
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    cutLabels: labels.filter(t => box(t).left < box(t.closest("figure")).left).length,
    overlaps: labels.filter(a => labels.some(b => a !== b && overlap(box(a), box(b)))).length,
    smallestLabel: Math.min(...labels.map(t => parseFloat(getComputedStyle(t).fontSize) * t.getScreenCTM().a)),
    charts: Object.fromEntries(all("figure").map(figure => [
      figure.querySelector("span").textContent,
      ["train", "eval", "abandoned", "rollback", "skipped-steps", "resume", "sweep"]
        .flatMap(id => Array(drawn(figure, id)).fill(id)),
    ])),
  };
}"""


def in_browser(directory, width=DESKTOP):
    with opened(directory / "report.html", width) as page:
        return page.evaluate(MEASURE)


def report(tmp_path, *runs):
    assert cli.main(["report", *map(str, runs), "-o", str(tmp_path / "report.html")]) == 0
    return (tmp_path / "report.html").read_text()


def test_the_page_in_a_browser(tmp_path):
    first = write_run(tmp_path / "a" / "run", EVENTFUL)
    write_sweep(first, {0.05: 0.7, 0.1: 0.9, 0.15: None})
    second = [
        event("start", 0, target=90),
        *(train(step, 1 / step, **{NASTY: step * 1e-7}) for step in (10, 20)),
        event(NASTY, 20, note=NASTY),
        event("warning", 20, message="\x1b[2J\ud800" + "x" * 300),
        event("end", 20, outcome="failed", reason=NASTY),
    ]
    report(tmp_path, first, write_run(tmp_path / "<b>" / "run", second))
    page = in_browser(tmp_path)
    marks = ["rollback", "skipped-steps", "resume"]
    assert page["charts"] == {
        "loss": ["train", "train", "eval", "abandoned", "abandoned", *marks],
        NASTY: ["train"],
        "learning_rate": ["train", "abandoned", *marks],
        "sparsity": ["train", "abandoned", *marks],
        "post-hoc averages: accuracy": ["sweep"],
    }
    assert (page["active"], page["overflow"], page["cutLabels"]) == (0, 0, 0)
    for expected in (
        "a/run\ncompleted",
        f"<b>/run\nfailed\n{NASTY}",
        "1 rollback (20 steps undone), 2 steps skipped, 1 sudden death, 1 resume",
        "rolled back to step 10: the loss is nan",
        "best 0.9 at sigma_rel 0.1",
        f"{NASTY} note {NASTY}",
        r"warning: \x1b[2J\ud800",
    ):
        assert expected in page["text"]
    assert str(tmp_path) not in page["text"]


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_a_long_and_troubled_run_can_be_read(tmp_path, width):
    report(tmp_path, write_run(tmp_path / "run", long_run(100_000, every=10, is_troubled=True)))
    page = in_browser(tmp_path, width)
    marks = ["rollback", "skipped-steps", "resume"]
    assert page["charts"]["loss"] == ["train", "eval", "abandoned", "abandoned", *marks]
    assert {"accuracy", "learning_rate", "gradient norm"} < page["charts"].keys()
    for expected in ("rolled back to step 55000", "row 17 of input '0' is NaN", "died without a word"):
        assert any(expected in row for row in page["incidents"])
    assert (page["active"], page["overflow"], page["cutLabels"], page["overlaps"]) == (0, 0, 0, 0)
    assert page["smallestLabel"] >= 10


@pytest.mark.parametrize(
    "content", ["<script>console.error('x')</script>", "<script>x.y</script>", "<img src=missing.png>"]
)
def test_the_browser_notices_a_faulty_page(tmp_path, content):
    (tmp_path / "report.html").write_text(content)
    with pytest.raises(AssertionError):
        in_browser(tmp_path)


def test_the_curves_are_the_history_and_lose_no_point(tmp_path):
    choose, step, events = random.Random(0), 0, []
    for _ in range(500):
        if choose.random() < 0.1:
            back = max(0, step - choose.randrange(8))
            events.append(choose.choice([event("start", back), event("rollback", step, to_step=back)]))
            step = back
        step += 1
        events.append(train(step, choose.random()))
    curve = read_course(RunDirectory(write_run(tmp_path, events))).curves["loss"]["train"]
    history = [(row["step"], row["training_loss"]) for row in read_history(tmp_path / "events.jsonl")]
    assert list(zip(curve.steps, curve.values, strict=True)) == history
    assert len({*curve.values, *(value for _, values in curve.abandoned for value in values)}) == 500


def test_thinning_keeps_spikes_and_gaps():
    values = np.random.default_rng(0).random(100_000)
    values[[123, 77_777]], values[50_000:51_000] = [9, -9], np.inf
    steps, kept = thinned(np.arange(100_000), values, 100_000)
    assert len(steps) < 1300
    assert (steps[np.nanargmax(kept)], steps[np.nanargmin(kept)]) == (123, 77_777)
    assert set(steps[np.isnan(kept)] // 1000) == {50}


def test_the_line_through_a_long_curve_is_its_mean():
    steps = np.arange(30_000)
    values = steps + np.resize([500.0, -500.0], 30_000)
    values[15_000:16_000] = np.inf
    at, line = means(steps, values)
    np.testing.assert_allclose(line, at)
    assert np.isnan(line).sum() == 5


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_awkward_values_are_drawn(tmp_path):
    events = [
        train(step, loss, never="NaN", nested={"flag": True}, words="text", many=[1, 2])
        for step, loss in enumerate([1e-300, "Infinity", 1e308])
    ]
    page = report(tmp_path, write_run(tmp_path / "run", events))
    assert re.findall("<figcaption><span>(.*?)</span>", page) == ["loss", "never", "nested/flag"]


def test_a_run_without_metrics_and_with_a_newer_sweep_still_gets_its_page(tmp_path):
    write_sweep(write_run(tmp_path, [event("start", 0)]), {}, format=2)
    page = report(tmp_path, tmp_path)
    assert "No metrics have been logged" in page
    assert "posthoc_sweep.json cannot be read: it has format 2" in page


def test_the_output_cannot_replace_the_log(tmp_path, capsys):
    log = write_run(tmp_path, EVENTFUL) / "events.jsonl"
    before = log.read_bytes()
    assert cli.main(["report", str(tmp_path), "-o", str(log)]) == 2
    assert "ends in .html" in capsys.readouterr().err
    assert log.read_bytes() == before


def test_a_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    monkeypatch.delitem(sys.modules, "stationkeep.reporting.reading.page", raising=False)
    monkeypatch.delattr(reading, "page", raising=False)
    assert cli.main(["report", str(write_run(tmp_path, EVENTFUL)), "-o", str(tmp_path / "x.html")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert 'pip install "stationkeep[report]"' in line


def test_diagnosed_skips_do_not_push_an_earlier_rollback_out_of_sight(tmp_path):
    events = [event("start", 0), event("rollback", 10, to_step=0, reason="ruined")]
    for step in range(1, 20):
        events += [event("diagnosis", step, cause="input", after="skip"), event("skip", step, count=1)]
    page = report(tmp_path, write_run(tmp_path / "run", events))
    assert "rolled back to step 0" in page.partition("<details>")[0]
