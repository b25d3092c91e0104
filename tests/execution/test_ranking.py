import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_sampling.execution import open_pool, ranking
from gpu_sampling.preprocessing.inputs import open_input


def get_first_column(block):
    return block.values[:, 0].copy()


def make_pool(values):
    return open_pool(open_input(np.array(values, np.float32)[:, None]).source, "cpu")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    values=st.lists(st.integers(-20, 20) | st.just(np.nan), min_size=1, max_size=300),
    count=st.integers(0, 12),
    step=st.integers(2, 9),
    distinct=st.booleans(),
    block_rows=st.sampled_from([50, 1000]),
)
def test_select_lowest_rows_matches_full_sort(values, count, step, distinct, block_rows):
    excluded = np.arange(1, len(values), step)
    ranked = sorted(
        (value, row) for row, value in enumerate(values) if not np.isnan(value) and row not in excluded
    )
    if distinct:
        first_row_by_value = dict(reversed(ranked))
        ranked = sorted(first_row_by_value.items())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_FIRST_SLICE_ROWS", 4)
        patch.setattr(ranking, "_GROWTH_FACTOR", 2)
        patch.setenv("GPU_SAMPLING_BLOCK_VALUES", str(block_rows))
        actual = ranking.select_lowest_rows(
            make_pool(values), get_first_column, count, excluded, distinct=distinct
        )
    assert actual.tolist() == [row for _, row in ranked[:count]]


def test_running_limit_filters_out_most_rows(monkeypatch):
    values = np.random.default_rng(0).random(2_000_000, np.float32)
    candidate_counts = []

    def filter_block(block, limit):
        rows, candidate_values = block.backend.filter_scores(get_first_column(block), -np.inf, limit)
        candidate_counts.append(len(rows))
        return rows, candidate_values

    monkeypatch.setenv("GPU_SAMPLING_BLOCK_VALUES", str(len(values)))
    actual = ranking.select_lowest_filtered(make_pool(values), filter_block, 100, np.zeros(0, np.int64))
    assert actual.tolist() == np.argsort(values, kind="stable")[:100].tolist()
    assert sum(candidate_counts) < len(values) / 20
