"""What the manual points at is there: files, headings, and the tests of docs/faults.md."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MARKDOWN = MarkdownIt().enable("table")


def spans_of(page):
    blocks = MARKDOWN.parse(page.read_text())
    return [span for block in blocks for span in block.children or []]


def anchors_of(page):
    """As GitHub makes them, which numbers the repeats of a heading."""
    blocks = MARKDOWN.parse(page.read_text())
    anchors = []
    for place in (place for place, block in enumerate(blocks) if block.type == "heading_open"):
        title = "".join(span.content for span in blocks[place + 1].children)
        anchors.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    repeats = {f"{anchor}-{n}" for anchor in anchors for n in range(1, anchors.count(anchor))}
    return {*anchors, *repeats}


def is_broken(link, page):
    parts = urlsplit(link)
    if parts.scheme:
        return False
    target = page.parent / unquote(parts.path) if parts.path else page
    if parts.fragment and target.suffix == ".md" and target.exists():
        return unquote(parts.fragment) not in anchors_of(target)
    return not target.exists()


def names_of_tests(source):
    """Those that run: a C test that `main` does not list is an unused function."""
    pattern = r"^def (test_\w+)\(" if source.suffix == ".py" else r"^static void (\w+)\(void \*\*"
    return re.findall(pattern, source.read_text(), re.M) if source.exists() else []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_leads_somewhere(page):
    links = [span.attrGet("href") or span.attrGet("src") for span in spans_of(page)]
    assert [link for link in links if link and is_broken(link, page)] == []


def test_every_fault_names_tests_that_exist():
    lines = (ROOT / "docs/faults.md").read_text().splitlines()
    _, _, *rows = (line.split("|")[1:-1] for line in lines if line.startswith("|"))
    faults = [(fault, tests) for fault, outcome, tests in rows if outcome.strip()]
    assert faults
    for fault, tests in faults:
        names = re.findall(r"`(.+?)`", tests)
        assert names, f"no test is named for:{fault}"
        for name in names:
            file, _, test = name.partition("::")
            assert test in names_of_tests(ROOT / "tests" / file), name
