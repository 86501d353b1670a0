"""Every link in the manual leads somewhere, and so does every path into the manual that the code names."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_FOLDERS = ("src", "csrc", "tests", "benchmarks", "scripts", "deploy", ".ci")
CODE_SUFFIXES = {"", ".py", ".pyi", ".h", ".cpp", ".js", ".html", ".toml", ".yaml", ".service"}


def without_code_blocks(markdown):
    return re.sub(r"^ *```.*?^ *```", "", markdown, flags=re.MULTILINE | re.DOTALL)


def links_in(markdown):
    prose = re.sub(r"`[^`\n]*`", "", without_code_blocks(markdown))
    return [target for target in re.findall(r"\]\(([^)]+)\)", prose) if "://" not in target]


def anchors_in(markdown):
    """Names the headings as GitHub does, which numbers the repeats of a heading from 1."""
    headings = re.findall(r"^#+ (.+)", without_code_blocks(markdown), re.MULTILINE)
    names = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{repeat}" if repeat else name for name, count in names.items() for repeat in range(count)}


def exists(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target.read_text()))


def broken_links(page):
    return [link for link in links_in(page.read_text()) if not exists(link, page)]


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# The `/stats` route\n## Limits\n## Limits\n```sh\n# A comment\n```\n")
    good = ["other.md", "other.md#the-stats-route", "other.md#limits-1", "#here", "https://example.org/page"]
    bad = ["gone.md", "other.md#limits-2", "other.md#a-comment", "#limits"]
    page = tmp_path / "page.md"
    page.write_text("# Here\n`[code](is.md)`\n" + "\n".join(f"[`text`]({link})" for link in good + bad))
    assert broken_links(page) == bad


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    assert broken_links(page) == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {(index.parent / link.partition("#")[0]).resolve() for link in links_in(index.read_text())}
    assert [page for page in PAGES if page != index and page.resolve() not in listed] == []


def test_every_page_that_the_code_names_exists():
    files = [file for folder in CODE_FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in CODE_SUFFIXES]
    named = {
        (link, str(file.relative_to(ROOT)))
        for file in filter(Path.is_file, files)
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    }
    assert named
    assert [(link, file) for link, file in sorted(named) if not exists(link, ROOT / "README.md")] == []
