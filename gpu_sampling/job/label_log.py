"""The append-only log of labels, and the validation of `Job.learn`'s arguments as entries for it."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import numpy as np

from gpu_sampling.execution.arguments import to_flat_array, validate_rows
from gpu_sampling.io.column_names import normalize_name
from gpu_sampling.utils.errors import InputError


def parse_answers(rows: Any, labels: Any, kinds: Any, by: Any, n_rows: int, index: Any) -> list[LabelEntry]:
    """One entry for each row that was not skipped. `index` is the pool's pandas index, or None."""
    if not isinstance(by, str | None):
        raise InputError(f"by must be the labeller's name; got {by!r}.")
    annotator = (by or "").strip() or None
    positions = validate_rows(rows, n_rows)
    if _get_index(rows) is not None and rows.dtype == bool:  # a mask over the pool
        positions = validate_rows(_align_values(rows, "rows", np.arange(n_rows), None, index), n_rows)
    labels = _align_values(labels, "labels", positions, rows, index)
    if kinds is None:
        kinds = [None] * len(positions)
    kinds = _align_values(kinds, "kinds", positions, rows, index)
    answers: dict[int, LabelEntry] = {}
    for row, label, subclass in zip(positions.tolist(), map(_parse_label, labels), kinds, strict=True):
        entry = LabelEntry(row, label, _parse_subclass(subclass) if label else None, annotator)
        if label is not None and answers.setdefault(row, entry) != entry:
            argument = "kinds" if answers[row].label == label else "labels"
            raise InputError(f"Row {row} is given twice, with different {argument}.")
    return list(answers.values())


def _align_values(values: Any, name: str, positions: np.ndarray, rows: Any, pool_index: Any) -> list[Any]:
    """One value for each position. A Series is aligned by its index, unless that is just 0 to n − 1."""
    if isinstance(values, set | frozenset):
        raise InputError(f"{name} must be in the order of rows; got a set, which is unordered.")
    if name == "kinds" and type(values) is list:
        values = np.array(values, object)  # or NumPy would convert a NaN among strings to "nan"
    array = to_flat_array(values, name)
    if len(array) != len(positions):
        raise InputError(f"There are {len(positions)} rows and {len(array)} {name}; each row needs one.")
    index = _get_index(values)
    if index is None or index.tolist() == list(range(len(index))):
        return array.tolist()
    uses_pool_index = pool_index is not None and index.isin(pool_index).any()
    candidates = [_get_index(rows), pool_index[positions] if uses_pool_index else positions]
    if uses_pool_index and not pool_index.is_unique:
        candidates.append(positions)  # each part is indexed from 0, so a unique index must hold positions
    for expected in (candidate for candidate in candidates if candidate is not None):
        if index.tolist() == expected.tolist():
            return array.tolist()
        if index.is_unique and set(index.tolist()) == set(expected.tolist()):
            return array[index.get_indexer(expected)].tolist()
    if not uses_pool_index and index.inferred_type != "integer":  # the index is unrelated to the rows
        return array.tolist()
    raise InputError(
        f"The index of {name} does not match rows. Rows are positions, so use y.iloc[rows] instead of "
        f"y[rows]. If the {name} are already in the order of rows, pass {name}.to_numpy()."
    )


def _get_index(values: Any) -> Any:
    """The index of a pandas or cuDF Series as a pandas index, or None for any other type."""
    if not hasattr(values, "iloc"):
        return None
    return values.index.to_pandas() if hasattr(values, "to_cupy") else values.index


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, numbers.Real) and value != value
    return value is None or is_nan or type(value).__name__ == "NAType"


def _parse_label(value: Any) -> bool | None:
    if _is_missing(value):
        return None
    if isinstance(value, numbers.Real | np.bool_) and value in (0, 1):
        return bool(value)
    message = f"A label is 1 or True (rare), 0 or False (normal), or None (skipped); got {value!r}."
    if value == -1:
        message += " -1 is ambiguous: libraries use it both for a normal row and for no label."
    raise InputError(message)


def _parse_subclass(value: Any) -> str | None:
    if _is_missing(value):
        return None
    if not isinstance(value, str):
        raise InputError(f"A kind is a name or None; got {value!r}.")
    return value.strip() or None


class LabelEntry(NamedTuple):
    """A "label" replaces the row's label, a "dispute" records a second opinion, and "undo" reverts either."""

    row: int
    label: bool | None  # True is the rare class, and None a skip
    subclass: str | None = None
    annotator: str | None = None
    note: str | None = None
    action: Literal["label", "dispute", "undo"] = "label"
    time: str | None = None  # UTC, as ISO 8601
    round: int | None = None

    @property
    def annotator_key(self) -> str:
        """Equal for names that differ only in case, spacing or Unicode form, and "" for no name."""
        return normalize_name(self.annotator or "")


def get_effective_entry(entries: Iterable[LabelEntry]) -> LabelEntry | None:
    """The entry that labels a row, given its active `entries`, with any subclass or note added since."""
    current = None
    for entry in entries:
        if entry.action == "label":
            current = entry
        elif current and entry.label in (None, current.label):
            current = _merge_details(current, entry)
    return current if current and current.label is not None else None


def select_current_entries(entries: Iterable[LabelEntry]) -> list[LabelEntry]:
    """Those of a row's active `entries` that were neither replaced by their annotator nor overruled."""
    latest: dict[tuple[str, bool], LabelEntry] = {}
    for entry in entries:
        if entry.action == "label":
            latest = {key: other for key, other in latest.items() if other.label == entry.label}
        latest[entry.annotator_key, entry.label is None] = entry
    return list(latest.values())


def find_disputed_entries(entries: Sequence[LabelEntry]) -> list[LabelEntry]:
    """Each named annotator's current label among a row's active `entries`, if they disagree."""
    opinions = [e for e in select_current_entries(entries) if e.annotator and e.label is not None]
    return opinions if len({entry.label for entry in opinions}) > 1 else []


def is_protected(entries: Sequence[LabelEntry], answer: LabelEntry) -> bool:
    """Whether `answer` is named, and another named annotator gave the row's effective label."""
    if not answer.annotator or not (current := get_effective_entry(entries)):
        return False
    names = {entry.annotator_key for entry in select_current_entries(entries) if entry.label == current.label}
    return bool(names - {"", answer.annotator_key})


def resolve_answer(answer: LabelEntry, entries: Sequence[LabelEntry], decide: bool) -> LabelEntry:
    """Return the entry that records `answer`, given the row's active `entries`.

    Without `decide`, a named annotator does not override another, and agreeing neither takes over a label
    nor ends a dispute. A subclass or note of None is inherited from the entries that agree; "" clears it.
    """
    current, details = get_effective_entry(entries), LabelEntry(answer.row, None)
    if current is None or (decide and answer.label is not None):
        is_second_opinion = False
    elif answer.label == current.label:
        is_foreign = current.annotator_key not in ("", answer.annotator_key)
        is_second_opinion = is_foreign or bool(find_disputed_entries(entries))
    else:
        is_second_opinion = answer.label is None or is_protected(entries, answer)
    for entry in [*select_current_entries(entries), current]:
        if entry and entry.label == answer.label and not is_second_opinion:
            details = _merge_details(details, entry)
    return answer._replace(
        subclass=details.subclass if answer.subclass is None else answer.subclass or None,
        note=details.note if answer.note is None else answer.note or None,
        action="dispute" if is_second_opinion else "label",
    )


def create_entries(
    answers: Sequence[LabelEntry], active: Mapping[int, list[LabelEntry]], decide: bool
) -> list[LabelEntry]:
    """Resolve and timestamp the answers that are not redundant."""
    time, new_entries, updated = get_timestamp(), [], dict[int, list[LabelEntry]]()
    for answer in answers:
        decides = decide and answer.row not in updated  # a further answer for the row is a second opinion
        if entries := updated.setdefault(answer.row, list(active.get(answer.row, []))):
            answer = resolve_answer(answer, entries, decides)
            if _is_redundant(answer, entries):
                continue
        entries.append(answer._replace(time=answer.time or time))
        new_entries.append(entries[-1])
    return new_entries


def _is_redundant(answer: LabelEntry, entries: Sequence[LabelEntry]) -> bool:
    current = get_effective_entry(entries)
    own_labels = [e.label for e in entries if e.annotator_key == answer.annotator_key and e.label is not None]
    is_repeat = own_labels[-1:] == [answer.label]
    if not current or current.label != answer.label:
        return is_repeat and answer.action == "dispute"  # reimporting a sheet must not reopen a dispute
    ends_dispute = answer.action == "label" and find_disputed_entries(entries)
    is_new_opinion = answer.annotator and not is_repeat
    return _merge_details(current, answer) == current and not is_new_opinion and not ends_dispute


def _merge_details(entry: LabelEntry, later: LabelEntry) -> LabelEntry:
    return entry._replace(subclass=later.subclass or entry.subclass, note=later.note or entry.note)


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
