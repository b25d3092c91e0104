"""Detection of non-data rows and columns: totals, notes and a saved index.

Totals are verified arithmetically, so that neither the language nor a company named Total misleads.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.io.arrow import has_other_bytes, is_blank, to_numpy
from gpu_sampling.io.options import ReadOption
from gpu_sampling.io.readers.layout import FOOTER_ROWS, Layout
from gpu_sampling.io.table import INDEX_REASON
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import quote_text

_TOTAL_WORDS = (
    r"(grand|sub)?[ -]?tot(als?|ale|aal|alt)|sum|summe|summa|suma|soma|somme|sous-total|subtotale|subtotaal|"
    r"eindtotaal|(gesamt|zwischen|teil|end)(summe|ergebnis)|(ins)?gesamt|zusammen|"
    r"total g[eé]n[eé]ral|total geral|"
    r"totale complessivo|razem|celkem|yhteensä|összesen|toplam|итого?|всего|"
    r"合计|总计|小计|合計|総計|小計|합계|총계"
)
_TOTAL_LABEL = re.compile(rf"\W*({_TOTAL_WORDS})\W*", re.IGNORECASE)
# As in Excel's "North Total".
_CONTAINS_TOTAL = rf"(?i)(^|[ (*])({_TOTAL_WORDS}|ergebnis|all|overall)([ :)*]|$)"
_MEAN_WORDS = r"average|avg|mean|mittelwert|durchschnitt|moyenne|promedio"
_MEAN_LABEL = re.compile(rf"({_MEAN_WORDS})\W*", re.IGNORECASE)
_CONTAINS_MEAN = rf"(?i)(^|[ (*])({_MEAN_WORDS})([ :)*]|$)"
_STATISTIC_WORDS = r"min(imum)?|max(imum)?|median|count|anzahl|n|sd|st\.? ?d(ev)?"
_STATISTIC_LABEL = re.compile(rf"({_STATISTIC_WORDS})\W*", re.IGNORECASE)
_NOTE_PREFIX = r"^\s*([*#©†(]|//|--|[^\d:]{2,}[:：](\s|$))"
_NOTE_HEADER = re.compile(r"$|(notes?|source): +\S", re.IGNORECASE)
_TIMESTAMP_BYTES = b"0123456789 +-./:TZ"  # these spell no label

_LABEL_COLUMNS = 10  # searched for the label of a total
_SAMPLE_CELLS = 1 << 18  # the window that is searched for a first subtotal, or compared with the last rows
# Evidence is in decimal digits: a value of d means a false match has a probability of about 10^-d.
_ONE_DIGIT_EVIDENCE = 0.5  # of a matching sum with one significant digit
_MIN_EVIDENCE = 4  # required of a total with no label


class RowWindow(NamedTuple):
    texts: list[pa.Array]  # one array per column
    values: np.ndarray  # (n_rows, n_numeric), NaN if missing or non-numeric

    def get_cells(self, row: int) -> list[str]:
        return [column[row].as_py().strip() for column in self.texts]


@dataclass(frozen=True)
class ParsedTableView:
    """Lazy access to the rows of a parsed table."""

    source_name: str
    n_rows: int
    take_rows: Callable[[Sequence[int], np.ndarray], list[pa.Array]]  # (fields, rows) -> columns
    text_fields: list[int]
    number_fields: list[int]
    sums: np.ndarray  # of each of `number_fields`
    non_numeric_indices: list[int]  # indices into `text_fields` of the columns with non-numeric text
    complete_indices: list[int]  # and of those with a number in every row

    def __len__(self) -> int:
        return self.n_rows

    @property
    def window_size(self) -> int:
        return max(_SAMPLE_CELLS // len(self.text_fields), 2 * FOOTER_ROWS)

    def read_window(self, start: int, stop: int) -> RowWindow:
        rows, n_texts = np.arange(start, min(stop, len(self))), len(self.text_fields)
        columns = self.take_rows(self.text_fields + self.number_fields, rows)
        return RowWindow(columns[:n_texts], _stack_columns(columns[n_texts:], len(rows)))

    def read_values(self, start: int, stop: int) -> np.ndarray:
        rows = np.arange(start, min(stop, len(self)))
        return _stack_columns(self.take_rows(self.number_fields, rows), len(rows))


def _stack_columns(columns: list[pa.Array], n_rows: int) -> np.ndarray:
    return np.array(list(map(to_numpy, columns))).reshape(-1, n_rows).T


def find_non_data_columns(
    layout: Layout, n_rows: int, read_chunks: Callable[[int], Iterable[pa.Array]]
) -> dict[int, str]:
    """Return the reason for excluding each non-data column; "" if it has neither a name nor cells."""
    header = layout.header
    unnamed = [j for j, name in enumerate(header) if not name]
    reasons = {j: "" for j in unnamed if all(is_blank(chunk).all() for chunk in read_chunks(j))}
    if not any(header):
        return reasons
    leading = list(takewhile(lambda j: not header[j], range(len(header))))
    for j in set(leading).difference(reasons):
        if not any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", line.cells[j]) for line in layout.body):
            reasons[j] = INDEX_REASON

    def is_short(j: int) -> bool:
        n_filled = sum(int((~is_blank(chunk)).sum()) for chunk in read_chunks(j))
        return n_filled <= max(n_rows / 2, min(n_rows - 1, 10))

    later = range(len(leading) + 1, len(header))
    notes = {j for j in later if _NOTE_HEADER.match(header[j]) and is_short(j)}
    for j in (j for j in later if j in reasons):  # an empty column separates the table from notes
        block = list(takewhile(lambda k: k not in reasons, range(j + 1, len(header))))
        notes.update(block if all(map(is_short, block)) else ())
    return dict.fromkeys(notes, "a note beside the table") | reasons


def find_blank_rows(table: ParsedTableView) -> list[int]:
    """Return the rows that are blank except for a note beside the table."""
    blank_rows = []
    for start in range(0, len(table), table.window_size):
        texts = table.read_window(start, start + table.window_size).texts
        blank_rows += (start + np.flatnonzero(np.all(list(map(is_blank, texts)), axis=0))).tolist()
    return blank_rows


def find_note_rows(table: ParsedTableView) -> list[int]:
    """Return the rows with only a note, such as `Note: sensor swapped`, unless data rows start that way."""
    note_rows = []
    for start in range(0, len(table), table.window_size):
        if not np.isnan(table.read_values(start, start + table.window_size)).all(axis=1).any():
            continue
        first, *others = table.read_window(start, start + table.window_size).texts
        is_only_cell = np.ones(len(first), dtype=bool)
        for column in others:
            if not np.logical_and(is_only_cell, is_blank(column), out=is_only_cell).any():
                break
        if others and is_only_cell.any():
            is_note = to_numpy(pc.match_substring_regex(first, _NOTE_PREFIX + r".*\pL"))
            if is_note[~is_only_cell].any():
                return []
            note_rows += (start + np.flatnonzero(is_note)).tolist()
    return note_rows


def find_total_rows(table: ParsedTableView) -> dict[int, np.ndarray]:
    """Return the values, by row index, of the subtotals and group means, or of a total in the first row."""
    labels = [j for j in range(len(table.text_fields))[:_LABEL_COLUMNS] if j not in table.complete_indices]
    if len(table) < 3 or not table.number_fields or not labels:
        return {}
    head = table.read_window(0, table.window_size)
    text_columns = [j for j in table.non_numeric_indices if j in labels]
    match_labels = partial(_match_labels, _CONTAINS_TOTAL, text_columns)
    first, has_label = head.values[0], match_labels(head)
    other_sums = table.sums - np.nan_to_num(first)
    if has_label[0] and _count_matching_digits(first, other_sums, len(table) - 1) > _ONE_DIGIT_EVIDENCE:
        return {0: first}
    has_mean_label = _match_labels(_CONTAINS_MEAN, text_columns, head).any()
    if has_mean_label and (totals := _find_group_summaries(table, text_columns)):
        return totals
    for j in (None, *labels):
        candidates = np.flatnonzero(has_label if j is None else is_blank(head.texts[j]))
        for row in candidates[: 3 if j is None else 1].tolist():
            if row and _count_matching_digits(head.values[row], np.nansum(head.values[:row], axis=0), row):
                if totals := _find_subtotals(table, match_labels, j):
                    return totals
                break
    return {}


def count_footer_rows(
    table: ParsedTableView, totals: dict[int, np.ndarray], n_blank: int, has_ragged_rows: bool
) -> int:
    """Count the trailing rows that are totals or notes. The last `n_blank` rows are known to be blank."""
    stop = len(table) - n_blank
    start = max(0, stop - table.window_size)
    tail = table.read_window(start, stop)
    roles: list[str] = []  # in reverse row order
    sums = table.sums - np.nansum([np.zeros_like(table.sums), *totals.values()], axis=0)
    for row in range(stop - start - 1, max(0, stop - start - 1 - FOOTER_ROWS), -1):
        if start + row in totals:
            roles.append("total")
            continue
        sums = sums - np.nan_to_num(tail.values[row])
        n_above = start + row - len(totals)
        roles.append(_classify_row(tail, row, sums, n_above, table.non_numeric_indices, has_ragged_rows))
        if roles[-1] == "data" or (roles[-1] == "total" and "total" in roles[:-1] and totals):
            break
    n_footer = max((i for i, role in enumerate(roles, 1) if role in ("total", "note")), default=0)
    n_ambiguous = max((i for i, role in enumerate(roles, 1) if role == "ambiguous"), default=0)
    if n_ambiguous > n_footer:
        text = ", ".join(filter(None, tail.get_cells(stop - start - n_ambiguous)))
        problem = f"Near the end of {table.source_name}, the row {quote_text(text)} may be data, or a total "
        exclude, keep = ReadOption("skip_footer", n_ambiguous + n_blank), ReadOption("skip_footer", 0)
        raise InputError(problem, "or a note. Exclude it with ", exclude, ", or keep it with ", keep, ".")
    if "total" not in roles[:n_footer]:  # a row labelled Max or Count is data unless there is also a total
        n_footer = len(list(takewhile(lambda role: role != "statistic", roles[:n_footer])))
    return n_footer + n_blank


def _match_labels(pattern: str, columns: Sequence[int], rows: RowWindow) -> np.ndarray:
    """Return a mask of the `rows` in which one of `columns` matches `pattern`."""
    mask = np.zeros(len(rows.values), dtype=bool)
    for j in columns:
        if not has_other_bytes(rows.texts[j], _TIMESTAMP_BYTES):
            continue
        encoded = rows.texts[j].dictionary_encode()
        if len(encoded.dictionary) < 500:  # Python matches these faster than Arrow compiles the pattern
            matches = np.array([_match_label(pattern, label) for label in encoded.dictionary.to_pylist()])
        else:
            matches = to_numpy(pc.match_substring_regex(encoded.dictionary, pattern))
        mask |= matches[to_numpy(encoded.indices)]
    return mask


@lru_cache(maxsize=1 << 12)  # the files of a pool repeat their categories
def _match_label(pattern: str, label: str) -> bool:
    return bool(re.search(pattern, label))


def _find_subtotals(
    table: ParsedTableView, match_labels: Callable[[RowWindow], np.ndarray], blank_column: int | None
) -> dict[int, np.ndarray]:
    """Find the rows labelled Total, or blank in `blank_column`, that sum the rows since an earlier one."""
    totals, evidence, n_others = dict[int, np.ndarray](), 0.0, 0
    starts = [(0, np.zeros_like(table.sums))]  # the count and sums of the data rows before each open group
    excluded_sums = np.zeros_like(table.sums)
    for row, rows, index, has_label, above in _iter_candidate_rows(table, match_labels, blank_column):
        values, count, sums = rows.values[index], row - len(totals), above - excluded_sums
        for i in reversed(range(len(starts))):
            n = count - starts[i][0]
            if n and (digits := _count_matching_digits(values, sums - starts[i][1], n)):
                totals[row], excluded_sums = values, excluded_sums + np.nan_to_num(values)
                starts[i + 1 :] = [(count, sums)]
                if n > 1:  # a copy of one row is no evidence, nor is a sum that stays small
                    evidence += digits + np.log10(np.clip(np.nanmax(abs(values)), 1, n))
                if digits >= _ONE_DIGIT_EVIDENCE:
                    evidence += 1.5 * has_label + 2 * any(map(_TOTAL_LABEL.fullmatch, rows.get_cells(index)))
                break
        else:
            n_others += not np.isnan(values).all()
            if n_others > len(totals) + 3 or not (has_label or np.isnan(values).all()):
                return {}  # the label is an ordinary category, or the blank an ordinary missing value
    is_regular = len(totals) >= max(n_others, 1 if blank_column is None else 2)
    return totals if is_regular and evidence >= _MIN_EVIDENCE - 0.5 else {}


def _find_group_summaries(table: ParsedTableView, text_columns: list[int]) -> dict[int, np.ndarray]:
    """Find the rows labelled Average or Total, if all of them summarize the rows since an earlier one.

    Average is also an ordinary rating, and a constant column equals its mean, so one mismatch rejects all.
    """
    totals, evidence = dict[int, np.ndarray](), 0.0
    starts, excluded_sums = [(0, np.zeros_like(table.sums))], np.zeros_like(table.sums)
    pattern = f"{_CONTAINS_TOTAL}|{_CONTAINS_MEAN.removeprefix('(?i)')}"
    match_labels = partial(_match_labels, pattern, text_columns)
    for row, rows, index, _, above in _iter_candidate_rows(table, match_labels, None):
        values, count, sums = rows.values[index], row - len(totals), above - excluded_sums
        is_mean = any(re.search(_CONTAINS_MEAN, cell) for cell in rows.get_cells(index))
        for i in reversed(range(len(starts))):
            n, group_sums = count - starts[i][0], sums - starts[i][1]
            if n and _count_matching_digits(values, group_sums, n, is_mean):
                break
        else:
            return {}
        if n > 1 and row - 1 not in totals and index:
            changed = np.where(values == rows.values[index - 1], np.nan, values)
            evidence += max(_count_matching_digits(changed, group_sums, n, is_mean) - 1, 0)
        totals[row], excluded_sums = values, excluded_sums + np.nan_to_num(values)
        starts[i + 1 :] = [(count, sums)]
    return totals if len(totals) > 1 and evidence >= _MIN_EVIDENCE else {}


def _iter_candidate_rows(
    table: ParsedTableView, match_labels: Callable[[RowWindow], np.ndarray], blank_column: int | None
) -> Iterator[tuple[int, RowWindow, int, bool, np.ndarray]]:
    """Yield each candidate's row index, window, index in the window, label match, and the sums above it."""
    running_sums = np.zeros_like(table.sums)
    for start in range(0, len(table), table.window_size):
        rows = table.read_window(start, start + table.window_size)
        has_label, above = match_labels(rows), np.nancumsum(np.vstack([running_sums, rows.values]), axis=0)
        is_candidate = has_label if blank_column is None else has_label | is_blank(rows.texts[blank_column])
        for index in np.flatnonzero(is_candidate).tolist():
            yield start + index, rows, index, has_label[index], above[index]
        running_sums = above[-1]


def _count_matching_digits(values: np.ndarray, sums: np.ndarray, n_rows: int, means: bool = False) -> float:
    """Count the significant digits in which `values` match `sums`, or the means of `n_rows` rows if `means`.

    Return 0 unless at least half of `values` match a sum or a mean.
    """
    if np.all(np.nan_to_num(values) == 0):
        is_zero_sum = np.any(values == 0) and np.all(abs(sums[values == 0]) < 1e-6)
        return _ONE_DIGIT_EVIDENCE / 10 if is_zero_sum else 0
    is_informative = np.isfinite(values) & np.isfinite(sums) & (values != 0)
    values, sums = values[is_informative], sums[is_informative]
    size, n_rows = np.abs(values), max(n_rows, 1)
    errors = abs(values - sums / (n_rows if means else 1))
    if not np.any(errors <= size / 2):
        return 0
    exponent = np.floor(np.log10(size))
    leading = np.round(size / 10 ** (exponent - 5))  # the first six digits
    digits = 1 + np.count_nonzero(leading[:, None] % 10 ** np.arange(1, 6), axis=1)
    unit = np.minimum(10 ** (exponent + 1 - digits), 1)  # of the last significant digit
    # Each number may have been rounded when it was saved.
    is_sum = abs(values - sums) <= np.minimum(unit * n_rows**0.5, 1e-3 * size) + 1e-6 * size
    is_mean = abs(values - sums / n_rows) <= unit / 2 + 1e-6 * size
    if 2 * np.count_nonzero(is_sum | is_mean) < len(values):
        return 0
    exact_digits = np.log10(size / np.maximum(errors, 1e-6 * size))
    evidence = np.minimum(digits - 1 + _ONE_DIGIT_EVIDENCE, exact_digits).clip(_ONE_DIGIT_EVIDENCE)
    return float(evidence[is_mean if means else is_sum].sum())


def _classify_row(
    tail: RowWindow, row: int, sums: np.ndarray, n_rows: int, text_columns: list[int], has_ragged_rows: bool
) -> str:
    """Return "data", "total", "statistic", "note" or "ambiguous". `sums` covers the `n_rows` rows above."""
    values = tail.values[row]
    labels = {j: cell for j in text_columns[:_LABEL_COLUMNS] if (cell := tail.texts[j][row].as_py().strip())}
    first_rows = {j: pc.index(tail.texts[j], tail.texts[j][row]).as_py() for j in labels}
    new_labels = [cell for j, cell in labels.items() if first_rows[j] == row]
    digits = _count_matching_digits(values, sums, n_rows)
    if not new_labels and not digits:
        return "data"
    cells = tail.get_cells(row)
    if any(map(_TOTAL_LABEL.fullmatch, new_labels)):
        return "total" if digits or _has_unusual_blank(tail, row, cells) else "ambiguous"
    has_mean_label = any(map(_MEAN_LABEL.fullmatch, new_labels))
    if has_mean_label and _count_matching_digits(values, sums, n_rows, means=True):
        return "total"
    if any(_MEAN_LABEL.fullmatch(cell) or _STATISTIC_LABEL.fullmatch(cell) for cell in new_labels):
        return "statistic"
    if digits >= _ONE_DIGIT_EVIDENCE:
        evidence = digits + _score_total_evidence(tail, row, cells, new_labels, text_columns)
        if evidence >= _MIN_EVIDENCE:
            return "total"
    first = next((j for j, cell in enumerate(cells) if cell), -1)
    if labels.get(first) in new_labels and (np.isnan(values).all() or labels[first].endswith(":")):
        return _classify_text_row(tail, row, cells, first, has_ragged_rows)
    return "data"


def _has_unusual_blank(tail: RowWindow, row: int, cells: list[str]) -> bool:
    """Return whether `row` is blank in a column that is filled in every row above."""
    return any(not cell and not is_blank(tail.texts[j][:row]).any() for j, cell in enumerate(cells))


def _score_total_evidence(
    tail: RowWindow, row: int, cells: list[str], new_labels: list[str], text_columns: list[int]
) -> float:
    """Return the evidence that `row` is a total, other than its matching digits."""
    above, values = np.nan_to_num(tail.values[:row]), tail.values[row]
    # A copy of another row matches the sum whenever the rest cancel out or are negligible.
    repeats = (above == values).any(axis=0) | np.isclose(abs(above).max(axis=0), abs(values), 2e-3, 0)
    n_terms = np.count_nonzero(above, axis=0)[np.isfinite(values) & ~repeats].max(initial=0)
    if n_terms < 2:
        return -np.inf
    labels = [tail.texts[j][: row + 1] for j in text_columns[:_LABEL_COLUMNS]]
    has_only_blank = any(np.flatnonzero(is_blank(column)).tolist() == [row] for column in labels)
    window = RowWindow([column[row : row + 1] for column in tail.texts], tail.values[:1])
    has_label = _match_labels(_CONTAINS_TOTAL, text_columns[:_LABEL_COLUMNS], window)[0]
    if has_only_blank or (new_labels and has_label):
        return 3.1 + np.log10(n_terms)
    if n_terms < 3:  # as in the sequence 1, 2, 3
        return -np.inf
    new_label_columns = (column for column in labels if column[row].as_py().strip() in new_labels)
    has_rare_label = any(len(column.unique()) <= 1 + 2 * row / 3 for column in new_label_columns)
    return np.log10(n_terms) + (2.5 if has_rare_label or _has_unusual_blank(tail, row, cells) else 0)


def _classify_text_row(tail: RowWindow, row: int, cells: list[str], j: int, has_ragged_rows: bool) -> str:
    """Classify a row with no number. It is a note if its cell `j` is unlike those of the data rows above."""
    n_filled = np.sum([~is_blank(column[:row]) for column in tail.texts], axis=0)
    has_numbers = np.isfinite(tail.values[:row]).any(axis=1)
    is_data = has_numbers if has_numbers.any() else n_filled > 1
    is_only_cell = sum(map(bool, cells)) == 1
    if not is_data.any() or not (is_only_cell or has_numbers.any()):
        return "data"

    def get_max_above(counts: pa.Array) -> int:
        return int(to_numpy(counts)[:row][is_data].max())

    column, n_words = tail.texts[j], len(cells[j].split())
    has_prefix = re.match(_NOTE_PREFIX, cells[j])
    if has_prefix and not get_max_above(pc.match_substring_regex(column, _NOTE_PREFIX)):
        return "note"
    max_words = get_max_above(pc.count_substring_regex(column, r"\S+"))
    if n_words >= max(max_words + 2, 2 * max_words):
        return "note"
    if not is_only_cell or len(cells) == 1 or np.any(n_filled[: -FOOTER_ROWS or None] == 1):
        return "data"
    if re.search(r"[^\W\d]{4}", cells[j]) and not get_max_above(pc.match_substring_regex(column, r"\pL{2}")):
        return "note"
    if n_words <= max_words:
        return "data"
    if has_ragged_rows:
        return "note"
    return "ambiguous" if len(cells) > 2 else "data"
