"""Scoring with history features, and with too little history."""

import re

import numpy as np
import pandas as pd
import pytest
from event_tables import SETTINGS, make_events
from scipy import sparse
from sklearn.metrics import average_precision_score

import gpu_sampling as gs
from gpu_sampling.preprocessing.history import features
from gpu_sampling.preprocessing.history.request import HistoryRequest
from gpu_sampling.preprocessing.inputs import open_input, open_table

X, y = make_events()
POOL, LATER = X[:2000], X[2000:]


def train_detector(pool, labels, **settings):
    job = gs.Job(pool, random_state=0, **settings)
    job.learn(range(400, 800), labels[400:800])
    return job.detector


@pytest.fixture(scope="module")
def detector():
    return train_detector(POOL, y, **SETTINGS)


@pytest.fixture(scope="module")
def scores(detector):
    return detector.decision_function(X).to_numpy()


def test_history_features_find_contextual_positives(detector):
    assert average_precision_score(y[2000:], detector.decision_function(LATER, history=POOL)) > 0.9


@pytest.mark.parametrize("method", ["decision_function", "predict", "predict_proba", "in_range"])
def test_history_equals_scoring_whole_table(detector, method):
    expected = np.asarray(getattr(detector, method)(X[:2100]))[2000:]
    actual = np.asarray(getattr(detector, method)(X[2000:2100], history=POOL))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_history_gives_the_reasons_of_the_whole_table(detector):
    """A contribution's last digit depends on the block shape, so contributions are compared as numbers."""
    reasons = detector.explain(X[:2100])[2000:], detector.explain(X[2000:2100], history=POOL)
    expected, actual = (re.split(r"([-+]\d\.\d+)\)", " ".join(texts)) for texts in reasons)
    # A pair's count is the same for both of its entities, so rounding decides which of the two comes first.
    pair = re.compile(r"this (shop|customer)'s 7-day count of this \w+")
    assert pair.sub("pair", "".join(actual[::2])) == pair.sub("pair", "".join(expected[::2]))
    np.testing.assert_allclose(np.array(actual[1::2], float), np.array(expected[1::2], float), atol=0.011)


def test_history_may_be_a_file_with_only_its_columns(detector, scores, tmp_path):
    POOL[detector.columns.history.input_names].to_csv(tmp_path / "past.csv", index=False)
    actual = detector.decision_function(LATER, history=tmp_path / "past.csv")
    np.testing.assert_allclose(actual, scores[2000:], atol=1e-4)


def test_history_may_contain_scored_rows(detector, scores):
    np.testing.assert_allclose(detector.decision_function(X[::7], history=X), scores[::7], atol=1e-4)


def test_lists_of_dicts_are_rows_and_history(detector, scores):
    actual = detector.decision_function(LATER[:20].to_dict("records"), history=POOL.to_dict("records"))
    np.testing.assert_allclose(actual, scores[2000:2020], atol=1e-4)


@pytest.mark.parametrize("entity_columns", [SETTINGS["entity_columns"], []])
@pytest.mark.parametrize("past", [X, POOL, X[:500], X[2100:], POOL[::9], POOL[1990:]], ids=range(6))
def test_dropping_irrelevant_events_changes_no_feature_or_count(entity_columns, past, monkeypatch):
    monkeypatch.setattr(features, "_MIN_BUCKET_EVENTS", 500)
    spec = open_input(
        POOL, history=HistoryRequest(entity_columns, SETTINGS["time_column"], "1h,1d")
    ).columns.history
    tables, results = [open_table(rows, gs.ReadOptions()) for rows in (past, LATER[:30:6])], []
    for max_rows in (0, 100):
        monkeypatch.setattr(features, "_MAX_FILTER_ROWS", max_rows)
        result = features.compute_history_features(spec, tables)
        counts = result.n_short_rows, result.n_first_rows, result.n_unseen_rows
        results.append(np.append(result.read_rows(0, 5), counts))
    np.testing.assert_array_equal(*results)


def test_dict_is_scored_with_history(detector, scores):
    actual = detector.decision_function(X.iloc[2000].to_dict(), history=POOL)
    assert actual == pytest.approx(scores[2000], abs=1e-4)


def test_dask_frames_are_scored_with_history(detector, scores):
    dd = pytest.importorskip("dask.dataframe")
    actual = detector.decision_function(dd.from_pandas(LATER, 3), history=dd.from_pandas(POOL, 2))
    np.testing.assert_allclose(actual.compute(), scores[2000:], atol=1e-4)


def test_complete_history_gives_no_warning(detector, caplog):
    detector.predict(POOL)
    detector.predict(LATER, history=POOL)
    assert not caplog.text


@pytest.mark.parametrize("history", [None, POOL[:0], POOL[:1000]], ids=["none", "empty", "gap"])
def test_short_history_is_counted(detector, caplog, history):
    detector.predict(LATER, history=history)
    expected = (LATER["time"] < LATER["time"].min() + pd.Timedelta(days=7)).sum()
    assert f"{expected} of 1,000 rows had less than 7 days of history" in caplog.text


def test_sparse_sample_of_pool_warns(detector, caplog):
    detector.predict(POOL[::100])
    assert "of 20 rows had no time, or an entity with no event" in caplog.text


def test_single_row_without_history_is_refused(detector):
    with pytest.raises(gs.InputError, match="`history`"):
        detector.predict(X.iloc[2000].to_dict())


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_encoded_matrix_is_refused(detector, convert):
    with pytest.raises(gs.InputError, match="History features"):
        detector.predict(convert(np.ones((3, detector.scorer.n_columns))))


def test_invalid_history_is_named(detector):
    with pytest.raises(gs.InputError, match="`history` cannot be read"):
        detector.predict(LATER, history=3)


def test_saved_detector_gives_same_scores(detector, scores, tmp_path):
    detector.save(tmp_path / "detector.npz")
    np.testing.assert_array_equal(gs.load(tmp_path / "detector.npz").decision_function(X), scores)


def test_stored_encoding_does_not_depend_on_entity_ids(detector):
    renamed = POOL.assign(customer="X" + POOL["customer"], shop=POOL["shop"] + 500)
    assert train_detector(renamed, y, **SETTINGS).columns.to_dict() == detector.columns.to_dict()


def test_reasons_describe_history(detector):
    reasons = detector.explain(LATER[y[2000:]], history=X)
    assert reasons.str.contains(r"amount is [\d.]+× this customer's 7-day mean").mean() > 0.9


def test_later_rows_have_not_drifted(detector):
    assert not detector.drift(LATER, history=POOL).drifted


def test_drift_names_history_features(detector):
    drift = detector.drift(LATER.assign(customer=np.arange(1000)), history=POOL)
    assert "time since this customer's previous event" in drift.columns


@pytest.mark.parametrize(("factor", "expected"), [(1, 1), (1.8, 0)])
def test_sensor_level_is_in_range_unless_its_unit_changes(factor, expected):
    rng = np.random.default_rng(0)
    runs, rare = np.arange(3000) // 500, rng.random(3000) < 0.04
    frame = pd.DataFrame({"run": runs, "time": pd.date_range("2026-01-01", periods=3000, freq="s")})
    frame["temperature"] = np.array([70, 71, 72, 73, 75, 75])[runs] + rng.normal(0, 0.05, 3000)
    frame["flow"] = rng.normal(30, 1, 3000) - 6 * rare
    detector = train_detector(frame[:2000], rare, entity_columns=["run"], time_column="time")
    later = frame[2000:].assign(temperature=factor * frame["temperature"])
    assert detector.in_range(later).mean() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("rows", "history"),
    [
        (pd.concat([X[:1].assign(time=X["time"][0] - pd.Timedelta(days=900)), LATER]), None),
        (POOL.assign(time=POOL["time"] - pd.Timedelta(days=900)), None),
        (LATER, POOL.assign(customer=POOL["customer"].astype(str) + "x")),
        (LATER.assign(time=pd.NaT), POOL),
    ],
    ids=["one stray row", "before the pool", "other IDs", "no times"],
)
def test_missing_history_is_reported(detector, rows, history, caplog):
    detector.decision_function(rows, history=history)
    assert "less reliable" in caplog.text


def test_history_may_be_several_frames(detector, scores, caplog):
    actual = detector.decision_function(LATER, history=[POOL[:900], POOL[900:]])
    np.testing.assert_allclose(actual, scores[2000:], atol=1e-4)
    assert not caplog.text


def test_placeholder_dates_do_not_change_the_windows(detector):
    pool = POOL.assign(time=POOL["time"].mask(POOL.index % 200 == 0, pd.Timestamp("1970-01-01")))
    assert gs.Job(pool, **SETTINGS).detector.columns.history.windows == detector.columns.history.windows


def test_entity_and_time_may_be_index_levels(detector):
    job = gs.Job(POOL.set_index(["customer", "time"]), **SETTINGS)
    assert job.detector.columns.history.windows == detector.columns.history.windows


def test_gap_after_the_history_is_reported(detector, caplog):
    detector.decision_function(LATER, history=POOL[POOL["time"] < LATER["time"].min() - pd.Timedelta(days=1)])
    assert "less than 7 days of history" in caplog.text
