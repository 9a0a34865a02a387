"""Runs each page's code blocks in order, in a process of its own, and the quickstart."""

import contextlib
import io
import os
import re
import runpy
import shutil

import pytest

from tests import toy
from tests.faults.children import exit_code, start
from tests.pages import ROOT, assert_shown, blocks, fenced

MANUAL = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))
PAGES = ["README.md", "CHANGELOG.md", *MANUAL]


def run_page(page, directory):
    os.chdir(directory)
    namespace = {"__name__": "__main__"}
    for index, (opening, text) in enumerate(fenced(page)):
        if opening == "python":
            # AutoGraph reads a function's source from its file.
            (path := directory / f"block_{index}.py").write_text(text, encoding="utf-8")
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(text, str(path), "exec"), namespace)
            print(printed.getvalue())
        elif opening == 'text title="output"':
            assert_shown(text, printed.getvalue(), directory)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != "docs/api.md"])
def test_code_blocks_run_and_print_what_is_shown(page, tmp_path):
    assert exit_code(start(run_page, page, tmp_path)) == 0


@pytest.mark.parametrize("printed", ["step 1: saved\nloss 0.5", "loss 0.5", "loss nan\nstep 1: saved"])
def test_output_in_another_order_or_wording_is_noticed(printed, tmp_path):
    assert_shown("loss 0.25\n...\nstep 20: ...", "start\nloss 1e-3\nstep 1: saved", tmp_path)
    with pytest.raises(AssertionError):
        assert_shown("loss 0.25\n...\nstep 20: ...", printed, tmp_path)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)$", text_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_in(page):
    """Returns the file and the anchor of each link that has no scheme."""
    path = ROOT / page
    links = re.findall(r"\]\(([^):#]*)#?([^):]*)\)", text_of(page))
    return [((path.parent / (target or path.name)).resolve(), anchor) for target, anchor in links]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in links_in(page):
        assert path.exists() and (not anchor or anchor in anchors_in(path)), f"{path}#{anchor}"


def test_the_index_lists_every_page():
    listed = {path for path, _ in links_in("docs/index.md")}
    assert [page for page in MANUAL if (ROOT / page).resolve() not in listed] == ["docs/index.md"]


def test_the_guides_stay_short():
    assert 0 < sum(len(text_of(page).split()) for page in MANUAL if "/guides/" in page) <= 12_000


def run_quickstart(directory):
    os.chdir(directory)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(shutil.copy(ROOT / "examples/quickstart.py", directory), run_name="__main__")
    (directory / "printed").write_text(printed.getvalue())


def test_the_quickstart_survives_both_accidents_and_names_the_commands(tmp_path):
    assert exit_code(start(run_quickstart, tmp_path)) == 0
    run, printed = tmp_path / "runs/digits", (tmp_path / "printed").read_text()
    assert [len(toy.events(run, kind)) for kind in ("skip", "rollback")] == [1, 1]
    assert "Step 350 skipped: row 17 of input '0' is NaN" in printed
    assert toy.events(run, "eval")[-1]["metrics"]["accuracy"] > 0.95
    assert [line.split()[:2] for line in printed.splitlines()[-3:]] == [
        ["stationkeep", "explain"],
        ["stationkeep", "inspect"],
        ["stationkeep", "report"],
    ]
