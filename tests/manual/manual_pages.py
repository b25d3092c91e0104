"""Paths of the manual's pages, and the pattern of a fenced code block."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]

CODE_BLOCK_PATTERN = re.compile(r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)


def get_relative_path(page_path):
    return page_path.relative_to(REPOSITORY_ROOT).as_posix()
