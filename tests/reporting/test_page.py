import html
import json
import os
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from stationkeep import cli
from stationkeep.reporting import reading
from stationkeep.reporting.history import read_history
from stationkeep.reporting.reading.charts import thinned
from stationkeep.reporting.reading.curves import read_course
from stationkeep.reporting.reading.run_directory import RunDirectory
from tests.reporting.logs import EVENTFUL, event, train, write_run, write_sweep

NASTY = '"><img src=x><script>document.title=1</script> $\\frac$ {{ 7*7 }}'

# The report allows no scripts, so a page around it measures what the browser made of it.
PROBE = """<body><script>
function measure(frame) {
  const page = frame.contentDocument, all = (query, root = page) => [...root.querySelectorAll(query)];
  const box = element => element.getBoundingClientRect();
  const drawn = (figure, id) => all(`g[id="${id}"]`, figure).filter(g => box(g).width > 0).length;
  all("details").forEach(details => details.open = true);
  document.body.textContent = JSON.stringify({
    text: page.body.innerText,
    active: all("script, img, link, iframe, [src], [href]:not([href^='#'])").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    cutLabels: all("svg text").filter(t => box(t).left < box(t.closest("figure")).left).length,
    charts: Object.fromEntries(all("figure").map(figure => [
      figure.querySelector("span").textContent,
      ["train", "eval", "abandoned", "rollback", "skipped-steps", "resume", "sweep"]
        .flatMap(id => Array(drawn(figure, id)).fill(id)),
    ])),
  });
}
</script><iframe src="report.html" width="1200" height="800" onload="measure(this)"></iframe>"""


def in_browser(directory, width=1200):
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The `chromium` browser is not installed.")
    (directory / "probe.html").write_text(PROBE.replace("1200", str(width)))
    flags = ["headless", "dump-dom", "allow-file-access-from-files", f"user-data-dir={directory}/profile"]
    flags += ["disable-background-networking", "disable-component-update", "disable-sync", "no-first-run"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", "disable-gpu"] + ["no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags), (directory / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))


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
