"""Normalization and lookup of column names."""

import unicodedata
from collections.abc import Iterable, Sequence

from gpu_sampling.utils.errors import InputError, MessagePart
from gpu_sampling.utils.formatting import format_list

ORIGINAL_SUFFIX = "_original"  # appended to an input column's name if a result column has that name


def normalize_name(text: str) -> str:
    """Return a key for comparing names that ignores case, whitespace and Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def has_custom_names(names: Sequence[str]) -> bool:
    """Return False for the default names that pandas, polars and this package give to unnamed columns."""
    defaults = (("", 0), ("column_", 0), ("column_", 1))
    return not any(
        all(name == f"{stem}{i}" for i, name in enumerate(names, first)) for stem, first in defaults
    )


def sanitize_names(names: Iterable[object]) -> list[str]:
    """Strip whitespace, name the unnamed columns, and number the duplicates."""
    stripped = [str(name).strip() or f"column_{i}" for i, name in enumerate(names, 1)]
    used, last_suffix, unique_names = set(stripped), dict[str, int](), []
    for name in stripped:
        is_duplicate, candidate = name in last_suffix, name
        last_suffix.setdefault(name, 1)
        while is_duplicate and candidate in used:
            last_suffix[name] += 1
            candidate = f"{name}_{last_suffix[name]}"
        used.add(candidate)
        unique_names.append(candidate)
    return unique_names


def rename_conflicts(result_names: Iterable[str], input_names: Sequence[str]) -> list[str]:
    """Return `input_names`, with `ORIGINAL_SUFFIX` appended to those that conflict with `result_names`."""
    reserved = {normalize_name(name) for name in result_names}
    used = reserved | {normalize_name(name) for name in input_names}
    renamed = []
    for name in input_names:
        if normalize_name(name) in reserved:
            while normalize_name(name) in used:
                name += ORIGINAL_SUFFIX
            used.add(normalize_name(name))
        renamed.append(name)
    return renamed


def resolve_renamed(names: Sequence[str], table_names: Sequence[str], pool_names: Sequence[str]) -> list[str]:
    """Return the pool's `names`, with the suffixes of `rename_conflicts` if the table is our own output."""
    added = set(table_names).difference(pool_names) if table_names[0] == "row" else set()
    return [name + ORIGINAL_SUFFIX if name + ORIGINAL_SUFFIX in added else name for name in names]


def has_predicted_kinds(names: Iterable[str], pool_names: Iterable[str]) -> bool:
    """Whether `names` are those of a scored table, whose `kind` column holds predictions and not labels."""
    added = set(map(normalize_name, names)).difference(map(normalize_name, pool_names))
    return "in_range" in added and any(name.startswith("probability_") for name in added)


def find_columns(requested: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return the index in `names` of each requested name: its exact match, or its only normalized match."""
    exact = {name: i for i, name in enumerate(names)}
    indices = [exact.get(name) for name in requested]
    if None not in indices:
        return indices
    folded: dict[str, int | None] = {}
    for index in set(exact.values()).difference(indices):
        key = normalize_name(names[index])
        folded[key] = None if key in folded else index
    pairs = zip(requested, indices, strict=True)
    return [folded.get(normalize_name(name)) if index is None else index for name, index in pairs]


def require_columns(requested: Sequence[str], names: Sequence[str], requester: MessagePart) -> list[int]:
    """Like `find_columns`, but raise InputError if a name is missing."""
    indices = find_columns(requested, names)
    if missing := [name for name, index in zip(requested, indices, strict=True) if index is None]:
        needed = f"{'columns' if len(missing) > 1 else 'column'} {format_list(missing)}"
        problem = f" needs the {needed}, which the table lacks. Its columns are {format_list(names, 30)}."
        raise InputError(requester, problem)
    return [index for index in indices if index is not None]
