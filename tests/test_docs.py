"""The table of the originals' names, and the examples that open the toolkit's pages."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
ROWS = [
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in (DOCS / "originals.md").read_text().splitlines()
    if line.startswith("| ")
][1:]


def test_every_name_of_the_originals_imports():
    assert len([source for source, *_ in ROWS if source]) == 5
    for _, names, place, _ in ROWS:
        home = pkgutil.resolve_name(place.strip("`"))
        for name in (each.strip("`") for each in names.split(", ")):
            assert hasattr(home, name), f"{place} lacks {name}"
            assert not inspect.ismodule(home) or name in home.__all__, name


@pytest.mark.parametrize(
    ("page", "result", "length"),
    [("towers", "costs", 2), ("backend", "sums", 100), ("checkpoints", "values", 2)],
)
def test_the_first_example_runs(page, result, length, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.S)[1], scope)
    assert len(scope[result]) == length
