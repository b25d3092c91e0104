"""The statistics against a brute-force reference, and their invariants."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from history_tables import compute_matrix, fit_spec, make_events
from numpy.testing import assert_allclose, assert_array_equal

from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.preprocessing.column_profile import ColumnChunk
from gpu_sampling.preprocessing.history.events import hash_keys
from gpu_sampling.preprocessing.history.statistics import WindowStatistics

WINDOWS = "2h,12h,2d,5d"


def transform_column(spec, frame, column):
    origin, scale, category, effects = spec.transforms[spec.value_columns.index(column)]
    values = np.arcsinh((frame[column].to_numpy() - origin) / scale)
    if category:
        keys = hash_keys(
            ColumnChunk(
                category,
                pa.array(frame[category].tolist(), from_pandas=True),
                CellFormat(),
                "",
                range(len(frame)),
            )
        )
        values -= np.array(effects)[keys % len(effects)]
    return values


def compute_value_statistic(statistic, value, recent, usual, is_linear):
    recent, usual = (x[~np.isnan(x)] for x in (np.append(recent, value), usual))
    mean = usual.mean() if len(usual) else value
    unit = np.sqrt((np.square(usual - mean).sum() + 3 * 0.0025) / (len(usual) + 3) + 1e-6) if is_linear else 1
    if statistic == "deviation":
        return (value - mean) / unit
    if not len(recent):
        return np.nan
    if statistic == "spread":
        variance = np.nanvar(np.append(usual, value))
        return np.log((recent.var() + 1e-6 + variance / 100) / (1.01 * variance + 1e-6)) / 2
    return recent.mean() if statistic == "mean" else (recent.mean() - mean) / unit


def compute_reference(spec, frame, feature):
    """Compare every row with every other."""
    statistic, entity, column, window = feature
    times = (frame["time"] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    ages = times[:, None] - times

    def match_rows(name):
        codes = pd.factorize(frame[name])[0] if name else np.zeros(len(frame))
        return (codes[:, None] == codes) & (codes >= 0)

    recent, usual = (match_rows(entity) & (ages > 0) & (ages <= w) for w in (window, spec.windows[-1]))
    n_recent, n_usual, is_present = recent.sum(axis=1), usual.sum(axis=1), match_rows(column).diagonal()
    n_pairs = (usual & match_rows(column)).sum(axis=1)
    if column in spec.value_columns:
        values = transform_column(spec, frame, column)
        is_linear = spec.transforms[spec.value_columns.index(column)].origin != 0
        rows = zip(values, recent, usual, strict=True)
        result = [compute_value_statistic(statistic, x, values[r], values[u], is_linear) for x, r, u in rows]
    elif statistic == "gap":
        result = np.log(np.where(usual, ages, window).min(axis=1))
    elif statistic == "count":
        result = np.log1p(n_recent)
    elif statistic == "rate":
        elapsed = np.where(usual, ages, 0).max(axis=1).clip(min=window)
        result = np.log((n_recent + 1) / (n_usual * window / elapsed + 1))
    elif statistic == "pair count":
        result = np.where(is_present, np.log1p(n_pairs), np.nan)
    elif statistic == "new pairs":
        novelty = (is_present & (n_pairs == 0)) * n_usual / (n_usual + 10)
        result = (recent @ novelty + novelty) / (n_recent + 3)
    else:
        older = usual & ~recent
        shares = ((older & match_rows(column)).sum(axis=1) + 1) / (older.sum(axis=1) + 1)
        result = np.where(is_present, np.log(shares), np.nan)
    return np.where(match_rows(entity).diagonal() & ~np.isnan(times), result, np.nan)


def make_readings(seed):
    frame = make_events(seed, 200)
    return frame.assign(time=pd.date_range("2024-01-01", periods=len(frame), freq="h"))


@pytest.fixture(scope="module")
def spec():
    return fit_spec(make_events(), windows=WINDOWS)


@pytest.mark.parametrize("seed", range(3))
def test_entity_features_match_reference(spec, seed):
    frame = make_events(seed, 250)
    expected = np.transpose([compute_reference(spec, frame, feature) for feature in spec.features])
    assert_allclose(compute_matrix(spec, frame), expected, rtol=1e-4, atol=2e-3)


def test_series_features_match_reference():
    frame = make_readings(0)
    spec = fit_spec(frame[["time", "amount", "level"]], [], windows="6h,2d")
    expected = np.transpose([compute_reference(spec, frame, feature) for feature in spec.features])
    assert_allclose(compute_matrix(spec, frame), expected, rtol=1e-4, atol=2e-3)


def test_reference_covers_every_statistic_of_irregular_events(spec):
    assert len({feature.statistic for feature in spec.features}) == 9


def test_reference_covers_category_effects(spec):
    assert spec.transforms[0].category == "channel"


@pytest.mark.parametrize("seed", range(3))
def test_features_do_not_depend_on_row_order(spec, seed):
    frame, order = make_events(seed), np.random.default_rng(seed).permutation(400)
    assert_array_equal(compute_matrix(spec, frame.iloc[order]), compute_matrix(spec, frame)[order])


@pytest.mark.parametrize("seed", range(3))
def test_later_rows_do_not_change_features(spec, seed):
    frame = make_events(seed)
    is_early = frame["time"] < frame["time"].quantile(0.5)
    assert_array_equal(compute_matrix(spec, frame[is_early]), compute_matrix(spec, frame)[is_early])


@pytest.mark.parametrize("outlier", [1e300, np.inf, -np.inf])
def test_outlier_does_not_change_other_entities(spec, outlier):
    frame = make_events()
    is_other, outputs = frame["user_id"] != 1161, spec.output_slices["user_id"]
    changed = frame.assign(amount=frame["amount"].where(is_other, outlier))
    assert_array_equal(*(compute_matrix(spec, table)[is_other, outputs] for table in (frame, changed)))


def test_outlier_has_no_effect_after_longest_window(spec):
    frame = make_events(missing_fraction=0)
    first = frame[:1].assign(time=frame["time"].min() - pd.Timedelta(days=11), level=1e300)
    assert_array_equal(compute_matrix(spec, first, frame), compute_matrix(spec, frame))


def test_keys_that_differ_only_in_low_bits_are_distinct():
    spec = fit_spec(make_events()[["time", "user_id", "level"]], "user_id", windows="1d")
    events = np.zeros(6, [("time", float), ("keys", np.uint64, (1,)), ("values", float, (1,))])
    events["time"], events["keys"][:, 0] = np.arange(6), [1, 2] * 3
    order, features = WindowStatistics(np, spec, events, "user_id").compute_features()
    assert_allclose(np.expm1(features[np.argsort(order), 1]), [0, 0, 1, 1, 2, 2], atol=1e-6)
