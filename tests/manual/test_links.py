"""What the manual refers to exists: its links, the source files that it names, and the pages that the source names."""

import re

import pytest

from tests.manual.pages import PAGES, README, ROOT, prose


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(README)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_paths_that_a_page_names_exist(page):
    """A path is a Python file in a folder, or a folder. It begins at the repository's root or at the package's."""
    paths = re.findall(r"`((?:[a-z_]+/)+(?:\w+\.py)?)`", prose(page))
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "fastai_dist" / path).exists())] == []


def test_the_pages_that_the_source_names_exist():
    files = [ROOT / "pyproject.toml"]
    files += [file for folder in ("fastai_dist", "benchmarks", "tests") for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"\bdocs/[\w-]+\.md", file.read_text(encoding="utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
