"""Drift detection on new rows."""

from dataclasses import replace
from functools import cache

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs
from gpu_sampling.detector.summary import PoolSummary


def make_employees(n_rows, seed):
    """Return a synthetic table. `get_detector` labels the top 2% of salaries as rare."""
    rng = np.random.default_rng(seed)
    columns = {
        "salary": rng.lognormal(10.8, 0.4, n_rows).round(),
        "age": np.where(rng.random(n_rows) < 0.1, np.nan, rng.integers(20, 65, n_rows)),
        "bonus": np.where(rng.random(n_rows) < 0.8, 0, 100),
        "site": rng.choice(["Leeds", "Derby", "Hull"], n_rows, p=[0.7, 0.25, 0.05]),
        "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 28 * 86400, n_rows), "s"),
    }
    return pd.DataFrame(columns)


@cache
def get_detector():
    pool = make_employees(4000, 0)
    job = gs.Job(pool, random_state=0)
    job.learn(range(400), pool["salary"][:400] > 111_000)
    return job.detector


@pytest.mark.parametrize(("n_rows", "n_draws"), [(1, 5), (100, 40), (40_000, 3)])
def test_samples_from_pool_distribution_rarely_drift(n_rows, n_draws):
    false_alarm_count = sum(
        get_detector().drift(make_employees(n_rows, seed)).drifted for seed in range(1, 1 + n_draws)
    )
    assert false_alarm_count <= n_draws // 20


def test_significant_shift_with_small_effect_size_is_not_drift():
    X, y = gs.paper_pool(9000, 3)
    job = gs.Job(X, random_state=0)
    job.learn(range(300), y[:300])
    tiled = np.tile(X, (5, 1))
    assert not job.detector.drift(tiled + np.array([0, 0.1, 0])).drifted
    assert job.detector.drift(da.from_array(tiled + np.array([0, 0.4, 0]), chunks=(7000, 3))).columns == ["1"]


@pytest.mark.parametrize(
    ("column", "transform", "expected_text"),
    [
        ("salary", lambda cells: cells / 1000, "100% of rows are under"),
        ("bonus", lambda cells: cells / 1000, "100% of rows are under 50"),
        ("bonus", lambda cells: cells * 1000, "are over 100"),
        ("age", lambda cells: cells.where(cells.index % 2 == 0), "are blank"),
        ("age", lambda cells: cells * np.nan, "100% of rows are blank"),
        ("site", lambda cells: cells.replace("Derby", "York"), "a value that the pool did not"),
        ("site", lambda cells: cells.replace("Leeds", "Hull"), "of rows are '"),
        ("seen", lambda cells: cells.dt.normalize(), "spread differently by time of day"),
    ],
)
def test_drifted_column_is_named(column, transform, expected_text):
    rows = make_employees(200, 1)
    drift = get_detector().drift(rows.assign(**{column: transform(rows[column])}))
    assert drift.drifted
    assert drift.columns == [column]
    assert expected_text in drift.changes[column]
    assert repr(column) in str(drift)


def test_flagged_fraction_drifts_without_column_drift():
    rows = make_employees(20_000, 1)
    rows.loc[:200, "salary"] = 150_000
    summary = replace(get_detector().summary, flagged=(10_000, 1_000_000))
    drift = replace(get_detector(), summary=summary).drift(rows)
    assert drift.drifted
    assert drift.flags_moved
    assert not drift.columns
    assert drift.flagged_share == get_detector().predict(rows).mean()
    assert "against 1% in the pool" in str(drift)


def test_scores_drift_when_column_correlation_changes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 1)) + 0.2 * rng.normal(size=(3000, 2))
    job = gs.Job(X, random_state=0)
    job.learn(range(300), abs(X[:300, 0] - X[:300, 1]) > 0.55)
    drift = job.detector.drift(rng.permuted(X, axis=0))
    assert drift.scores_moved
    assert drift.flags_moved
    assert not drift.columns


def test_threshold_updates_pool_flagged_fraction():
    X, y = gs.paper_pool(20_000, 2)
    job = gs.Job(X, random_state=0)
    job.learn(range(300), y[:300])
    rows = job.audit(20)
    job.learn(rows, y[rows])
    for flags, tolerance in ((4000, 0.02), (10, 0)):  # a small flagged count is exact, not sampled
        job.set_threshold(flags=flags)
        drift = job.detector.drift(X)
        assert not drift.drifted
        assert abs(drift.pool_flagged_share - flags / len(X)) <= tolerance


def test_loaded_detector_detects_drift_without_storing_categories(tmp_path):
    path = tmp_path / "detector.npz"
    get_detector().save(path)
    rows = make_employees(300, 1).assign(site="Hull")
    assert gs.load(path).drift(rows).columns == ["site"]
    assert "Hull" not in str(gs.load(path).drift(rows))
    assert b"Leeds" not in path.read_bytes()


def test_summary_of_wrong_width_is_rejected():
    with pytest.raises(ValueError, match="shape"):
        PoolSummary.from_dict(get_detector().summary.to_dict(), None, 3)


def test_format_1_detector_cannot_check_drift(request):
    directory = request.path.parents[1] / "formats" / "version_1"
    with pytest.raises(gs.InputError, match="Drift cannot be checked"):
        gs.load(directory / "detector.npz").drift(directory / "table.csv")


def make_period(day_count, start="2024-03-02"):
    rows = make_employees(2000, 1)
    seconds = np.random.default_rng(2).uniform(0, day_count * 86400, len(rows))
    return rows.assign(seen=pd.Timestamp(start) + pd.to_timedelta(seconds, "s"))


@pytest.mark.parametrize("day_count", [0.1, 1, 1.5, 3, 6, 10])
def test_short_table_does_not_drift(day_count):
    assert not get_detector().drift(make_period(day_count)).drifted


def test_shift_in_short_table_is_drift():
    rows = make_period(1)
    drift = get_detector().drift(rows.assign(salary=rows["salary"] * 2))
    assert (drift.columns, drift.scores_moved, drift.flags_moved) == (["salary"], True, True)


def test_weekends_of_a_month_are_drift():
    rows = make_period(28)
    assert "day of the week" in get_detector().drift(rows[rows["seen"].dt.day_of_week > 4]).changes["seen"]


def test_night_peak_in_one_day_is_drift():
    rows = pd.concat([make_period(1), make_period(0.2)])
    assert "time of day" in get_detector().drift(rows).changes["seen"]


@pytest.mark.parametrize(("shift", "expected"), [(1e-4, []), (-1e-4, []), (100, ["bonus"])])
def test_discrete_column_drifts_only_by_a_material_shift(shift, expected):
    rows = make_employees(2000, 1)
    assert get_detector().drift(rows.assign(bonus=rows["bonus"] + shift)).columns == expected
