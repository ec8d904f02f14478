"""The manual's lists of names, and its links."""

import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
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


def test_the_api_reference_is_current():
    script = runpy.run_path(str(DOCS.parent / "scripts" / "list_api.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/list_api.py"


def test_every_public_name_has_a_description():
    entries = re.findall(r"^ *- `.*", (DOCS / "api.md").read_text(), re.M)
    assert [each for each in entries if "`:" not in each] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)(.+?)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles]
            assert anchor in slugs, link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+?\]\(docs/(.+?)\)", PAGES[0].read_text(), re.M)
    assert sorted(listed) == [page.name for page in PAGES[1:]]
