"""Reads the manual's pages, and holds what they show against what was printed."""

import pathlib
import re

ROOT = pathlib.Path(__file__).parent.parent
NUMBER = r"\d+(?:[.,]\d+)*(?:e-?\d+)?"


def fenced(page):
    """Returns the opening, such as `python title="a.py"`, and the text of each block of a page."""
    return re.findall(r"(?ms)^```([^\n]*)\n(.*?)^```$", (ROOT / page).read_text(encoding="utf-8"))


def blocks(page):
    return [text for opening, text in fenced(page) if opening == "python"]


def assert_shown(shown, printed, directory):
    """The shown lines must be among the printed ones, in order. Numbers may differ, and `...` is any text."""
    remaining = (" ".join(line.split()) for line in printed.replace(str(directory), "/home/you").splitlines())
    for line in shown.splitlines():
        if line.strip() not in ("", "..."):
            pieces = [re.split(NUMBER, part) for part in " ".join(line.split()).split("...")]
            pattern = ".*".join(NUMBER.join(map(re.escape, words)) for words in pieces)
            assert any(re.fullmatch(pattern, each) for each in remaining), f"No {line!r} in:\n{printed}"
