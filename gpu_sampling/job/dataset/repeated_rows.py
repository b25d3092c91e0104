"""Finding the rows of a new part that the pool already has, which every estimate would count twice."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gpu_sampling.execution import Pool
from gpu_sampling.io.column_names import find_columns
from gpu_sampling.job.dataset.opening import OpenPart
from gpu_sampling.job.identity import RowIndex, drop_id_column, hash_block
from gpu_sampling.job.state import RowIdentities
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import quote_text

_MIN_REPEATED_ROWS = 20


def assign_positions(
    index: RowIndex, parts: list[range], new: OpenPart, identities: RowIdentities
) -> tuple[np.ndarray, RowIdentities]:
    """Return each row's position in the extended pool, and `identities` without an ID column that repeats."""
    positions, problem = np.full(new.pool.n_rows, -1), ""
    if identities.id_column:
        (rows, pool_rows), problem = _match_ids(index, new, identities.id_column)
        positions[rows] = pool_rows
    is_new = positions < 0
    positions[is_new] = index.pool.n_rows + np.arange(is_new.sum())
    identities = drop_id_column(identities, problem) if problem else identities
    if not is_new.any():
        raise InputError(f"The job has all {len(is_new):,} of these rows already. Nothing was added.")
    if not identities.id_column and is_new.all():
        _check_not_repetition(_iter_hashes(index.pool, new), parts, new)
    return positions, identities


def _match_ids(index: RowIndex, new: OpenPart, id_column: str) -> tuple[np.ndarray, str]:
    """Pair the rows and pool rows with equal IDs and features. Also say why the IDs are not unique, if so."""
    pool_table, table, no_rows = index.table, new.input.table, np.zeros((2, 0), np.int64)
    (column,) = find_columns([id_column], table.names) if table else [None]
    if pool_table is None or table is None or column is None or id_column not in pool_table.names:
        return no_rows, "is not in the new rows"
    from gpu_sampling.io.row_ids import compute_id_keys, find_id_problem, match_id_keys, read_ids

    if problem := find_id_problem(table, column):
        return no_rows, f"{problem} of the new table"
    order = np.argsort(keys := compute_id_keys(table, column))
    pool_rows, positions = match_id_keys(pool_table, pool_table.names.index(id_column), keys[order])
    if not len(rows := order[positions]):
        return no_rows, ""
    is_equal = _select_hashes(_iter_hashes(index.pool, new), pool_rows) == _hash_part(new)[rows]
    pairs = np.array([rows, pool_rows])[:, is_equal]
    if is_equal.all():
        return pairs, ""
    (value,) = read_ids(table.take_cells(rows[~is_equal][:1]), column)
    problem = (
        f"has {quote_text(value)} both in row {pool_rows[~is_equal][0]} and in a new row with other cells"
    )
    # Where a counter has restarted, a few rows may be equal by chance.
    return pairs if is_equal.mean() > 0.5 else no_rows, problem


def _iter_hashes(pool: Pool, new: OpenPart) -> Iterator[np.ndarray]:
    """History features are left out, since they depend on other rows."""
    history = new.input.columns.history if new.input.columns else None
    width = pool.n_columns - len(history.output_names) if history else None
    return pool.map_blocks(partial(hash_block, width=width or None))


def _hash_part(new: OpenPart) -> np.ndarray:
    return np.concatenate([*_iter_hashes(new.pool, new)])


def _select_hashes(blocks: Iterator[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Scan for the hashes of the ascending `rows`, which may be most of the pool."""
    selected, start = [], 0
    for hashes in blocks:
        selected.append(hashes[rows[slice(*rows.searchsorted([start, start + len(hashes)]))] - start])
        start += len(hashes)
    return np.concatenate(selected)


def _check_not_repetition(blocks: Iterator[np.ndarray], parts: list[range], new: OpenPart) -> None:
    """Of independent rows, at most 1/e occur exactly once in another table, whatever the distribution."""
    keys, new_counts = np.unique(_hash_part(new), return_counts=True)
    pool_counts, part_hits, start = np.zeros(len(keys), np.int64), np.zeros(len(parts), np.int64), 0
    for hashes in blocks:
        indices = keys.searchsorted(hashes).clip(max=len(keys) - 1)
        rows = np.flatnonzero(keys[indices] == hashes)
        np.add.at(pool_counts, indices[rows], 1)
        part_starts = [part.start for part in parts[1:]]
        np.add.at(
            part_hits, np.searchsorted(part_starts, start + rows, "right"), new_counts[indices[rows]] == 1
        )
        start += len(hashes)
    counts = [
        (new_counts[pool_counts == 1].sum(), new.pool.n_rows),
        *zip(part_hits, map(len, parts), strict=True),
    ]
    for count, total in counts:
        if count > total / 2 + 2 * total**0.5 and count >= _MIN_REPEATED_ROWS:
            raise InputError(
                f"{count:,} of the new rows are in the job already, and would be counted twice. Nothing was "
                "added. Remove them, or give both tables an ID column, by which they are skipped."
            )
