"""Whitespace-aligned text, as written by `np.savetxt`, `to_string` and `column -t`."""

import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from gpu_sampling.io.cell_format import MISSING_TOKENS, NUMBER_PATTERN

type Splitter = Callable[[str], list[str]]

_CELL = re.compile(r'"[^"]*"(?!\S)|\S+')


def detect_aligned_columns(head: list[str]) -> tuple[list[list[str]], Splitter] | None:
    """Return the cells of the lines `head`, and a splitter for the rest. None if they have no columns."""
    head = [line.rstrip("\n").replace("\xa0", " ") for line in head]
    non_blank = [i for i, line in enumerate(head) if line.strip()]
    if len(non_blank) < 2:
        return None
    if head[non_blank[0]].startswith("# "):  # the header prefix of np.savetxt
        head[non_blank[0]] = " " + head[non_blank[0]][1:]
    header, *body = (head[i] for i in non_blank)
    boundaries = _find_boundaries(header, body)
    is_rectangular = len({len(split_on_whitespace(line)) for line in (header, *body)}) == 1
    split: Splitter = split_on_whitespace
    if boundaries and not is_rectangular:
        split = partial(_split_at_boundaries, boundaries)
    rows = list(map(split, head))
    lower_rows = [rows[i] for i in non_blank[len(non_blank) // 2 :]]
    n_names = len(rows[non_blank[0]])
    if header[0] in ' "' and n_names == len(lower_rows[0]) - 1:  # an unnamed index column
        rows[non_blank[0]].insert(0, "")
    return (rows, split) if _is_table(rows[non_blank[0]], lower_rows) else None


def split_on_whitespace(line: str) -> list[str]:
    return [cell.strip('"') for cell in _CELL.findall(line)] if '"' in line else line.split()


def _split_at_boundaries(boundaries: list[int], line: str) -> list[str]:
    """Fall back to splitting on whitespace if a boundary would cut a cell in two."""
    if any(len(line) > i and not (line[i - 1].isspace() or line[i].isspace()) for i in boundaries):
        return split_on_whitespace(line)
    return [line[start:stop].strip() for start, stop in pairwise([0, *boundaries, None])]


def _find_boundaries(header: str, body: list[str]) -> list[int]:
    """Return the offsets between aligned columns. Names and cells may then contain spaces or be empty."""
    width = max(map(len, (header, *body)))
    characters = np.array([line.ljust(width) for line in (header, *body)]).view(np.uint32)
    is_filled = characters.reshape(-1, width) != ord(" ")
    edges = np.diff(is_filled.any(axis=0), prepend=False, append=False)
    runs = np.flatnonzero(edges).reshape(-1, 2).tolist()
    has_index = bool(len(runs) > 1 and not is_filled[0, : runs[0][1]].any() and is_filled[1:, 0].all())
    has_index = has_index and (runs[1][0] - runs[0][1] > 1 or body[0][: runs[0][1]].strip().isdecimal())
    i = int(has_index)
    while i < len(runs) > 1:  # merge a run with no name or no cells into its nearer neighbour
        if is_filled[0, slice(*runs[i])].any() and is_filled[1:, slice(*runs[i])].any():
            i += 1
            continue
        before = runs[i][0] - runs[i - 1][1] if i > has_index else np.inf
        after = runs[i + 1][0] - runs[i][1] if i + 1 < len(runs) else np.inf
        is_left_aligned = is_filled[:, 0].all() and not is_filled[:, -1].all()
        if before < after or (before == after and (is_left_aligned or after == np.inf)):
            i -= 1
        runs[i : i + 2] = [[runs[i][0], runs[i + 1][1]]]
    # Later cells may be longer. They extend away from the edge that their column is aligned to.
    return [stop if is_filled[:, stop - 1].all() else start for (_, stop), (start, _) in pairwise(runs)]


def _is_table(header: list[str], rows: list[list[str]]) -> bool:
    """A single column of addresses, times or quantities also splits evenly, but its header does not."""
    if len({len(row) for row in rows}) > 1 or len(rows[0]) < 2:
        return False
    if len(header) == 1 and rows[0][0].startswith(("[", "(", "{")):  # a column of vectors
        return False
    columns = [{c for c in cells if c.lower() not in MISSING_TOKENS} for cells in zip(*rows, strict=True)]
    n_numeric = sum(2 * len(list(filter(NUMBER_PATTERN.fullmatch, cells))) > len(cells) for cells in columns)
    has_names = len(header) == len(columns) and not any(map(NUMBER_PATTERN.fullmatch, header))
    return n_numeric > 1 or (n_numeric == 1 and has_names and min(map(len, columns)) > 1)
