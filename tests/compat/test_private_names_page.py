"""docs/contributing/private-names.md lists every file of `_compat`, with its count of private names and a test."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMPAT = ROOT / "stationkeep/_compat"
PAGE = ROOT / "docs/contributing/private-names.md"


def rows():
    """Returns the file, the count and the test of each row of the page's first table."""
    return re.findall(r"(?m)^\| `(\S+\.py)` \| .+ \| (\d+) \| `(\S+)` \|$", PAGE.read_text(encoding="utf-8"))


def private_names_in(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute):
            if re.match(r"_[^_]", node.attr) and ast.unparse(node.value) != "self":
                names.add(node.attr)
        elif isinstance(node, ast.Constant):
            if re.fullmatch(r"_(?!stationkeep)[a-z]\w+", str(node.value)):
                names.add(node.value)
        elif isinstance(node, ast.ImportFrom) and re.search(r"\.(python|src)\b", node.module or ""):
            names.update(alias.name for alias in node.names)
    return names


def test_every_file_has_a_row_with_its_count():
    files = [path for path in COMPAT.rglob("*.py") if path.name != "__init__.py"]
    counts = {path.relative_to(COMPAT).as_posix(): len(private_names_in(path)) for path in files}
    assert {name: int(count) for name, count, _ in rows()} == counts


def test_every_row_names_a_test_file_that_exists():
    assert [test for *_, test in rows() if not (ROOT / "tests" / test).is_file()] == []
