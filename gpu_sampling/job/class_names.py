"""The words that stand for the two classes in a sheet or a table of labels."""

import logging
import re
from collections.abc import Collection
from dataclasses import replace

from gpu_sampling.io.column_names import normalize_name
from gpu_sampling.job.state import LabelColumn, SheetMetadata
from gpu_sampling.utils.errors import InputError, MessagePart, Option
from gpu_sampling.utils.formatting import format_list

ClassNames = tuple[str, str]  # (positive, negative)
CLASS_NAME_OPTIONS: tuple[MessagePart, ...] = (Option("positive"), " and ", Option("negative"))
MISSING_MARKERS = ("na", "nan")  # what R and Python write for a cell that they read as empty

_DEFAULT_LABELS = dict.fromkeys(("1", "yes", "y", "true"), 1) | dict.fromkeys(("0", "no", "n", "false"), 0)

log = logging.getLogger("gpu_sampling")


def build_label_map(class_names: ClassNames | None) -> dict[str, int]:
    """Map each accepted, normalized cell text to its label."""
    if class_names is None:
        return _DEFAULT_LABELS
    positive, negative = class_names
    custom = {normalize_label(positive): 1, normalize_label(negative): 0}
    if len(custom) < 2 or "" in custom:
        problem = f" must be two different words, not {positive!r} and {negative!r}."
        raise InputError(*CLASS_NAME_OPTIONS, problem)
    if any(_DEFAULT_LABELS.get(text, label) != label for text, label in custom.items()):
        return custom  # if "no" is the rare class, 1 and 0 are ambiguous
    return _DEFAULT_LABELS | custom


def rename_classes(metadata: SheetMetadata, old: ClassNames | None, new: ClassNames) -> SheetMetadata:
    """`old` holds the names that labels or sheets use, if any. No such name may ever change its class."""
    build_label_map(new)  # rejects the names that `learn` would reject
    former = metadata.former_labels | {normalize_label(old[0]): 1, normalize_label(old[1]): 0} if old else {}
    for name, label in zip(new, (1, 0), strict=True):
        if old and former.get(normalize_label(name), label) != label:
            problem = f"This job's labels and sheets use {old[0]!r} and {old[1]!r}. They can be renamed,"
            raise InputError(f"{problem} but {name!r} has meant the other class, so it would reverse them.")
    return replace(metadata, class_names=new, former_labels=former)


def normalize_label(text: str) -> str:
    """Make 1, +1 and 1.00 equal, and also Yes and yes."""
    return re.sub(r"^\+?(-?\d+)([.,]0+(e\+?0+)?)?$", r"\1", normalize_name(text))


def parse_classes(
    values: Collection[str], column: LabelColumn, stored_names: ClassNames | None, is_validated: bool
) -> dict[str, tuple[bool, str | None]]:
    """Map each value of a label column to its label and subclass.

    With `column.negative` alone, every other value is a subclass of the rare class. With `column.positive`
    alone, there may be only one other word, since a third may mean "unsure". A single word must occur in
    `values`, in case it is misspelt, unless it has done so in an earlier table.
    """
    positive, negative = (None if word is None else normalize_label(str(word)) for word in column[1:])
    words, label_map = {value: normalize_label(value) for value in values}, build_label_map(stored_names)
    others = set(words.values()) - {positive, negative}
    is_present = is_validated or len(others) < len(set(words.values()))
    if positive is None and negative is not None and is_present:
        # 0 and no remain normal, unless the named value is itself 1 or yes.
        negatives = {negative} | {w for w in label_map if label_map[w] == 0 == label_map.get(negative, 0)}
        unnamed = negatives.union(label_map)
        return {v: (word not in negatives, None if word in unnamed else v) for v, word in words.items()}
    if positive is not None:
        # Beside a word of the user's own, 1 and yes still mean the rare class.
        if label_map.get(positive, 1) and not positive.lstrip("-").isdecimal():
            others -= {word for word in label_map if label_map[word]}
        if (
            negative is None
            and len(others) == 1
            and is_present
            and (negative := others.pop()) not in label_map
        ):
            log.warning("%r in %r is read as the normal class.", negative, column.name)
        negative = negative or ("yes" if positive == "no" else "no")
        label_map = build_label_map((positive, negative))
    if unknown := [value for value, word in words.items() if word not in label_map]:
        problem = f"The column {column.name!r} holds {format_list(unknown)}, which is not a known label."
        remedy = " Use 1/0, yes/no, true/false or blank, or name the classes with "
        raise InputError(
            problem, remedy, *CLASS_NAME_OPTIONS, ". The latter alone makes all other values rare."
        )
    return {value: (bool(label_map[word]), None) for value, word in words.items()}
