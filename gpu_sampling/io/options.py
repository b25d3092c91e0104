"""Options for reading ambiguous files, and limits on input size."""

from __future__ import annotations

import io
from dataclasses import dataclass, fields
from typing import Any

from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.serialization import declare_field, dump_fields, load_fields

MAX_COLUMNS = 16_000  # with the result columns, still within a spreadsheet's 16,384
MAX_CATEGORIES = 10_000  # per categorical column
MAX_CELL_BYTES = 1 << 20  # in a text file this bounds the whole row

DATE_ORDERS = ("dmy", "mdy", "ymd")


class ReadOption(Option):
    """A reference to a field of `ReadOptions` in an error message."""

    def __str__(self) -> str:
        return f"ReadOptions.{self.name}" if self.value is None else f"ReadOptions({super().__str__()})"


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file that is ambiguous. Pass it as `options` to `gs.Job`, `gs.sample` or `gs.Grid`.

    Parameters
    ----------
    Each field is the command-line flag of the same name (docs/files.md). None means "detect it".

    Examples
    --------
    >>> np.savetxt("pool.csv", [[1, 2], [3, 5], [4, 9]], delimiter=";", header="a;b", comments="")
    >>> len(gs.sample("pool.csv", 3, options=gs.ReadOptions(delimiter=";", header=True)))
    3
    """

    encoding: str = declare_field("encoding", default="utf-8")
    delimiter: str | None = declare_field("delimiter", default=None)  # one character, or "tab"
    decimal: str | None = declare_field("decimal", default=None)  # "." or ","; the other groups digits
    header: bool | None = declare_field("header", default=None)
    skip_rows: int | None = declare_field("skip_rows", default=None)  # lines above the header
    skip_after_header: int = declare_field("skip_after_header", default=0)  # lines, such as units
    skip_footer: int | None = declare_field("skip_footer", default=None)  # non-blank rows below the data
    tab: str | int | None = declare_field("tab", default=None)  # a name, or a 1-based index of visible tabs
    missing: tuple[str, ...] = declare_field("missing", default=())  # further missing-value tokens
    numeric: tuple[str, ...] = declare_field("numeric", default=())  # units are dropped; text is missing
    categorical: tuple[str, ...] = declare_field("categorical", default=())
    tidy: bool = declare_field("tidy", default=True)  # exclude totals and notes, and fill merged cells
    date_order: str | None = declare_field("date_order", default=None)  # for dates such as 01/02/2024

    def __post_init__(self) -> None:
        for field in ("missing", "numeric", "categorical"):
            object.__setattr__(self, field, to_name_tuple(getattr(self, field)))
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            problem = "is not a text encoding. Try utf-8, cp1252 or utf-16"
            raise self._make_error("encoding", problem) from None
        char = self.delimiter
        if char is not None and (len(char) != 1 or not char.isascii() or char in '"\r\n\0'):
            raise self._make_error("delimiter", "must be one character such as , or ; or the word tab")
        if self.decimal not in (None, ".", ","):
            raise self._make_error("decimal", "must be . or ,")
        if self.date_order not in (None, *DATE_ORDERS):
            raise self._make_error("date_order", "must be dmy, mdy or ymd")
        for name in ("skip_rows", "skip_after_header", "skip_footer"):
            if (getattr(self, name) or 0) < 0:
                raise self._make_error(name, "cannot be negative")

    def _make_error(self, name: str, problem: str) -> InputError:
        return InputError(ReadOption(name, getattr(self, name)), f" {problem}.")

    def is_consistent_with(self, other: ReadOptions) -> bool:
        """Return whether every non-default field has the same value in `other`."""
        return all(getattr(self, f.name) in (f.default, getattr(other, f.name)) for f in fields(self))

    def to_json(self) -> dict[str, Any]:
        return {key: list(v) if isinstance(v, tuple) else v for key, v in dump_fields(self).items()}

    @classmethod
    def from_json(cls, data: Any) -> ReadOptions:
        """A missing key takes its default. An unknown key raises InputError."""
        try:
            return load_fields(cls, data)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"The saved reading options are damaged ({error!r}).") from None


def to_name_tuple(names: Any) -> tuple[str, ...]:
    """Convert None, one name or several to a tuple of strings. A frame's column names may be numbers."""
    if names is None:
        return ()
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def check_width(width: int, source_name: str) -> None:
    if width > MAX_COLUMNS:
        raise InputError(
            f"{source_name} has {width:,} columns; the limit is {MAX_COLUMNS:,}. "
            "Use fewer columns, or transpose it if its rows are the features."
        )
