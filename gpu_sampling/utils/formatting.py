"""Formatting of lists, counts and tables in messages."""

from collections.abc import Iterable, Sequence


def join_items(items: Sequence[str], max_count: int = 12) -> str:
    more = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + more


def format_list(items: Sequence[str], max_count: int = 12) -> str:
    return join_items(list(map(quote_text, items)), max_count)


def quote_text(text: str) -> str:
    """Quote `text` for a message: truncated to 60 characters, with control characters escaped."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, has_names: bool = False) -> str:
    """Right-align the columns. If `has_names`, the first column is left-aligned."""
    lines = [headers, *rows]
    first_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    align_first = str.ljust if has_names else str.rjust
    aligned = ([align_first(first, first_width), *map(str.rjust, rest, widths)] for first, *rest in lines)
    return "\n".join("  ".join(cells).rstrip() for cells in aligned)
