"""labels.csv, a human-readable copy of the labels in job.json. Only `JobStore` writes it."""

import csv
import io
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpu_sampling.execution.threads import use_one_thread
from gpu_sampling.job.state import JobState, RowIdentities
from gpu_sampling.utils.errors import InputError, Option

ROW_COLUMN, LABEL_COLUMN, SUBCLASS_COLUMN, HASH_COLUMN = "row", "label", "kind", "row_hash"
_MAX_UPDATED_ROWS = 500


def format_labels(state: JobState, rows: list[int] | None = None) -> bytes:
    """A job of an earlier format has only `row` and `label` until it is changed."""
    import pyarrow as pa

    from gpu_sampling.io.arrow import to_string_array
    from gpu_sampling.io.output_formats import CsvWriter

    rows, identities, ids = rows or sorted(state.labels), state.identities, None
    columns = {ROW_COLUMN: np.array(rows, np.int64), LABEL_COLUMN: np.array([state.labels[r] for r in rows])}
    if identities.rows:
        pairs = [identities.rows.get(row, ("", "")) for row in rows]
        columns[SUBCLASS_COLUMN] = np.array([state.subclass_by_row.get(row, "") for row in rows], object)
        columns[HASH_COLUMN] = np.array([row_hash for _, row_hash in pairs], object)
        if identities.id_column:
            ids = pa.Table.from_arrays([to_string_array(pair[0] for pair in pairs)], [identities.id_column])
    with use_one_thread():
        CsvWriter().write_batches(stream := io.BytesIO(), [(columns, ids)])
    return stream.getvalue()


def update_labels(content: bytes, old: JobState, new: JobState) -> bytes:
    """Return `format_labels(new)`, given the `content` of `old`. It formats only the changed lines."""
    old_key, new_key = ([s.job_id, s.identities.id_column, *s.identities.column_sums] for s in (old, new))
    is_extension = old_key == new_key and old.log == new.log[: len(old.log)]
    if not (is_extension and old.labels and len(new.log) - len(old.log) < _MAX_UPDATED_ROWS):
        return format_labels(new)
    rows = {entry.row for entry in new.log[len(old.log) :]}
    rows.update(row for row, _ in old.subclass_by_row.items() ^ new.subclass_by_row.items())
    labelled_rows, text = sorted(filter(new.labels.__contains__, rows)), bytearray(content)
    lines = format_labels(new, labelled_rows).splitlines(keepends=True)[1:] if labelled_rows else []
    if content.count(b"\n") + len(lines) != 1 + len(old.labels) + len(labelled_rows):  # a cell spans lines
        return format_labels(new)

    def get_row_at(offset: int) -> int:
        start = content.rfind(b"\n", 0, offset) + 1
        return int(content[start : content.index(b",", start)]) if start else -1

    for row in sorted(rows, reverse=True):
        start = bisect_left(range(len(content)), row, key=get_row_at)
        stop = content.index(b"\n", start) + 1 if row in old.labels else start
        text[start:stop] = lines.pop() if row in new.labels else b""
    return bytes(text)


def parse_labels(text: bytes) -> dict[int, tuple[bool, str]]:
    """Return each row's label, and the text of its other cells."""
    header, *lines = [*csv.reader(io.StringIO(text.decode("utf-8-sig", errors="replace"), None))] or [[]]
    if header[:2] != [ROW_COLUMN, LABEL_COLUMN]:
        raise ValueError(f"the first line must start with 'row,label'; got {','.join(header)[:60]!r}")
    labels: dict[int, tuple[bool, str]] = {}
    for number, line in enumerate(lines, 2):
        row, label, *others = (cell.strip() for cell in [*line, "", ""])
        if not row and not label:
            continue
        is_valid = row.isdecimal() and len(row) < 20 and label in ("0", "1")
        value = label == "1", "".join(others)
        if not is_valid or labels.setdefault(int(row), value) != value:
            text_line = ",".join(line)[:60]
            raise ValueError(f"line {number} must be a unique row number and 0 or 1; got {text_line!r}")
    return labels


def is_labels_file_stale(path: Path, content: bytes, state: JobState) -> bool:
    """Whether `content` is empty or was left behind by a crash.

    Raises InputError for any other difference from `state.labels`, because that may be a user's edit.
    """
    try:
        labels, expected = parse_labels(content), parse_labels(format_labels(state))
        if labels == expected:
            return False
        if labels and not _matches_previous_labels(labels, state):
            rows = [row for row in labels | expected if labels.get(row) != expected.get(row)]
            row = min([r for r in rows if labels.get(r, [None])[0] != state.labels.get(r)] or rows)
            raise ValueError(f"it differs from the job's log at row {row}")
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"{path} is damaged, truncated or edited: {error}. Move it out of the job directory, and it is "
            "written again. To apply the edit, then learn the moved file with ",
            Option("correct", True),
            ".",
        ) from None
    return True


def _matches_previous_labels(labels: dict[int, tuple[bool, str]], state: JobState) -> bool:
    """Whether these were the job's labels before its last round, or before its last write to the log."""
    before_last_round = [entry for entry in state.log if entry.round != state.log[-1].round]
    before_last_write = [entry for entry in state.log if entry.time != state.log[-1].time]
    return any(
        labels == parse_labels(format_labels(replace(state, log=log, identities=identities)))
        for log in (before_last_round, before_last_write)
        for identities in (state.identities, RowIdentities())  # an earlier release wrote no subclasses
    )
