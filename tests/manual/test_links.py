"""Every link in the manual, and every page path in the source, resolves."""

import re

import pytest
from manual_pages import CODE_BLOCK_PATTERN, PAGE_PATHS, REPOSITORY_ROOT, get_relative_path


def read_without_code_blocks(page_path):
    return CODE_BLOCK_PATTERN.sub("", page_path.read_text("utf-8"))


def get_anchors(page_path):
    """Return the anchors that GitHub generates from the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_without_code_blocks(page_path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page_path):
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", read_without_code_blocks(page_path)):
        relative_path, _, anchor = link.partition("#")
        target_path = page_path.parent / relative_path if relative_path else page_path
        if not target_path.exists() or (anchor and anchor not in get_anchors(target_path)):
            yield link


@pytest.mark.parametrize("page_path", [*PAGE_PATHS, REPOSITORY_ROOT / "CHANGELOG.md"], ids=get_relative_path)
def test_links_resolve_to_files_and_headings(page_path):
    assert list(find_broken_links(page_path)) == []


def test_broken_links_are_detected(tmp_path):
    page_path = tmp_path / "page.md"
    page_path.write_text(
        "# `gs.load`, again\n```sh\n# comment\n```\n"
        "[a](#gsload-again) [b](page.md#comment) ![c](missing.png) [d](page.md) "
        "[e](https://example.org/missing)"
    )
    assert list(find_broken_links(page_path)) == ["page.md#comment", "missing.png"]


def test_pages_referenced_in_source_exist():
    referenced_pages = set()
    for pattern in ("gpu_sampling/**/*.py", "bench/*.py", "kernels/*.cu*", "docker/*"):
        for source_path in REPOSITORY_ROOT.glob(pattern):
            referenced_pages.update(re.findall(r"docs/[\w/-]+\.md", source_path.read_text("utf-8")))
    assert referenced_pages
    assert referenced_pages - set(map(get_relative_path, PAGE_PATHS)) == set()
