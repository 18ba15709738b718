"""Each patch that docs/internals/patches.md lists names a test that exists."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_row_names_a_test():
    page = (ROOT / "docs/internals/patches.md").read_text()
    cells = re.findall(r"^\| .*\| (.*) \|$", page, re.MULTILINE)
    named = {cell.strip("`") for cell in cells} - {"Test"}
    sources = "\n".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert named
    assert not named - set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
