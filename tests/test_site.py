"""Builds the manual's site, strictly, and reads it from its files with no network."""

import pathlib
import re
import subprocess
import sys

import pytest

from tests.browser import DESKTOP, PHONE, opened

ROOT = pathlib.Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", directory], cwd=ROOT, check=True)
    return directory


def test_no_page_fetches_anything(site):
    pages = [path for path in site.rglob("*.html") if path.name != "404.html"]
    assert len(pages) == len(list(ROOT.glob("docs/**/*.md")))
    for path in pages:
        assert not re.findall(
            r'<(?:script|link|img|iframe)\b[^>]*="(?:https?:)?//[^>]*>', path.read_text("utf-8")
        )


@pytest.mark.parametrize(
    ("words", "found"), [("holds its lock", "troubleshooting.html"), ("learning_rate_factor", "api.html")]
)
def test_the_search_works_from_files(site, words, found):
    with opened(site / "index.html") as page:
        page.get_by_role("textbox", name="Search").press_sequentially(words)
        page.locator(f".md-search-result a[href*='{found}']").first.click()
        page.wait_for_url(f"**/{found}*")
        assert words in page.inner_text("article")


def test_the_reference_shows_signatures_arguments_and_examples(site):
    with opened(site / "api.html", DESKTOP) as page:
        text = page.inner_text("article")
        entry = page.locator(".doc-object:has(> h3[id='stationkeep.load_weights'])")
        assert "model_dir" in entry.locator(".doc-signature").inner_text()
        assert "Parameters" in entry.inner_text()
        assert 'sk.load_weights(model, "runs/mlp", which="best")' in entry.inner_text()
    assert "::: stationkeep" not in text and "```" not in text and "Args:" not in text


def test_troubleshooting_fits_a_phone(site):
    with opened(site / "troubleshooting.html", PHONE) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE
