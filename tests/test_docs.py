"""Runs each page's code blocks in order, in a process of its own, and the quickstart."""

import contextlib
import io
import os
import pathlib
import re
import runpy
import shutil

import pytest

from tests import toy
from tests.faults.children import exit_code, start

ROOT = pathlib.Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```$", PAGES[page].read_text(encoding="utf-8"))


def run_page(page, directory):
    os.chdir(directory)
    namespace = {"__name__": "__main__"}
    for index, block in enumerate(blocks(page)):
        # AutoGraph reads a function's source from its file.
        (path := directory / f"block_{index}.py").write_text(block, encoding="utf-8")
        exec(compile(block, str(path), "exec"), namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != "api.md"])
def test_code_blocks_run(page, tmp_path):
    assert exit_code(start(run_page, page, tmp_path)) == 0


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", PAGES[page].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def run_quickstart(directory):
    os.chdir(directory)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(shutil.copy(ROOT / "examples/quickstart.py", directory), run_name="__main__")
    (directory / "printed").write_text(printed.getvalue())


def test_the_quickstart_survives_both_accidents_and_names_the_commands(tmp_path):
    assert exit_code(start(run_quickstart, tmp_path)) == 0
    run, printed = tmp_path / "runs/digits", (tmp_path / "printed").read_text()
    assert [len(toy.events(run, kind)) for kind in ("skip", "rollback")] == [1, 1]
    assert toy.events(run, "eval")[-1]["metrics"]["accuracy"] > 0.95
    assert [line.split()[:2] for line in printed.splitlines()[-2:]] == [
        ["stationkeep", "inspect"],
        ["stationkeep", "report"],
    ]
