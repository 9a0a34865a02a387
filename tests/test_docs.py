"""Runs each page's code blocks in order, in a process of its own, and the quickstart."""

import contextlib
import doctest
import io
import os
import pathlib
import re
import runpy
import shutil

import pytest
import tensorflow as tf

import stationkeep as sk
from tests import toy
from tests.faults.children import exit_code, start

ROOT = pathlib.Path(__file__).parent.parent
PAGES = {
    path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(page, language="python"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", PAGES[page].read_text(encoding="utf-8"))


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


def run_reference(directory):
    """A docstring's example takes a model, a trainer and a finished run for granted."""
    os.chdir(directory)
    sk.distribute.use_cpu_devices(4)
    keras, modules = toy.KERAS["keras3"], (sk.actions, sk.optimization, sk.distribute, sk.utils, sk)
    names = {name: getattr(module, name) for module in modules for name in module.__all__}
    names |= {
        "sk": sk,
        "keras": keras,
        "tf": tf,
        "os": os,
        "train": toy.train_data(),
        "validation": toy.eval_data(),
    }
    finished = toy.trainer(keras, "runs/mlp", checkpoint_interval=1000, steps_per_loop=100)
    finished.add_action(sk.actions.ExportBest("accuracy", "max"))
    finished.add_action(sk.actions.PostHocSnapshots(100))
    finished.fit(1000)
    names |= {"model": finished.model, "optimizer": finished.optimizer, "loss": finished.loss}
    for index, block in enumerate(blocks("api.md")):
        own = dict(names)
        if block.startswith("trainer."):
            own["trainer"] = toy.trainer(keras, f"runs/{index}", checkpoint_interval=1000, steps_per_loop=500)
            own["model"] = own["trainer"].model
        elif "model.evaluate(validation" in block:
            own["model"] = toy.model(keras)
            own["model"].compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
        # One that makes a trainer of its own is another experiment.
        exec(block.replace("runs/mlp", f"runs/{index}") if "Trainer(" in block else block, own)
    for block in blocks("api.md", "pycon"):
        example = doctest.DocTestParser().get_doctest(
            block, {**names, "__name__": __name__}, "api.md", None, 0
        )
        assert doctest.DocTestRunner().run(example).failed == 0


def test_the_references_examples_run(tmp_path):
    assert exit_code(start(run_reference, tmp_path)) == 0


def anchors_in(path):
    headings = re.findall(r"(?m)^#+ (.*)$", path.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", PAGES[page].read_text(encoding="utf-8")):
        path = PAGES[page].parent / (target or page)
        assert path.exists() and (not anchor or anchor in anchors_in(path)), f"{target}#{anchor}"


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
