"""Dicts and lists of dicts are scored as the same rows are in a frame or a file."""

import logging
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs
from gpu_sampling.preprocessing import records
from gpu_sampling.preprocessing.inputs import open_input

N_ROWS = 600
N_COPIES = 130  # more rows than any shortcut for small inputs takes
METHODS = ["decision_function", "predict", "predict_proba", "in_range"]
RNG = np.random.default_rng(0)
Y = RNG.random(N_ROWS) < 0.15
TIMES = pd.Timestamp("2024-03-01", tz="Europe/Berlin") + pd.to_timedelta(RNG.integers(0, 5e6, N_ROWS), "s")
WORDS = ["please", "send", "the", "parcel", "today", "or", "call", "my", "office", "again"]
POOL = pd.DataFrame(
    {
        "amount": RNG.lognormal(size=N_ROWS) + 6 * Y,
        "count": RNG.integers(0, 50, N_ROWS),
        "town": RNG.choice(["New Leeds", "Hull", "Gießen", "3", "True", ""], N_ROWS),
        "time": TIMES,
        "wait": pd.to_timedelta(RNG.integers(0, 5000, N_ROWS), "s"),
        "note": [" ".join(RNG.choice(WORDS, 8)) + " urgent" * int(y) for y in Y],
        "vector": list(RNG.normal(size=(N_ROWS, 3))),
    }
)
ROWS = POOL.to_dict("records")

MISSING = [None, float("nan"), pd.NA, "", "n/a"]
NUMBERS = [3, 2.5, True, Decimal("1.50"), np.float32(0.1), np.int8(4), np.bool(True), 10**30, float("inf")]
NUMERALS = ["7", "-0.25", "1.125", "1,5", "1,250", "1.250,50", "0,125", " 12 ", "$1,200", "5%", "1e3", "many"]
TOWNS = [
    "Hull",
    " HULL ",
    "Gießen",
    "York",
    "Hull\t",
    '"Hull"',
    "New\xa0Leeds",
    "3.0",
    3,
    3.0,
    True,
    UUID(int=1),
]
DATES = [
    datetime(2024, 5, 1, 9, 30, 0, 250),
    datetime(2024, 5, 1, 9, 30, tzinfo=UTC),
    datetime(2024, 1, 1, 23, 30, tzinfo=timezone(timedelta(hours=-7))),
    date(2024, 5, 4),
    TIMES[0],
    pd.NaT,
    np.datetime64("2024-05-01T09:30:00"),
    1_714_555_800,
    *(
        "2024-05-01T09:30:00Z",
        "2024-05-01 09:30:00.5+05:30",
        "2024-05-01",
        "2024-02-30",
        "5 May 2024 3:10 pm",
    ),
    *("13/02/2024 10:00", "02/13/2024", "01/02/2024", "31/01/24", "02/29/2024", "29/02/2023", "pending"),
]
VALUES = {
    "amount": [*MISSING, *NUMBERS, *NUMERALS],
    "count": [*MISSING, *NUMBERS, *NUMERALS],
    "town": [*MISSING, *TOWNS],
    "time": [*MISSING, *DATES],
    "wait": [*MISSING, timedelta(minutes=3), "1:02:03", "90 s", 12.5, "12 apples"],
    "note": [*MISSING, "ok", " call\0 me  URGENT\n", "'=1+1 is urgent", "e\u0301te\u0301 到着 😀", 12345678],
    "vector": [None, [], [1, 2, 3], np.ones(3, np.float32), "[0.5, 1, 2]", [1.0, 2.0]],
}


def train_detector(pool, **settings):
    job = gs.Job(pool, random_state=0, **settings)
    job.learn(range(150), Y[:150])
    return job.detector


@pytest.fixture(scope="module")
def detector():
    return train_detector(POOL)


@pytest.fixture(scope="module")
def loaded_detector(detector, tmp_path_factory):
    detector.save(path := tmp_path_factory.mktemp("records") / "detector.npz")
    return gs.load(path)


def make_records(seed, count):
    """Each has up to three unusual values, shuffled keys and an extra key."""
    rng = np.random.default_rng(seed)
    for row in rng.choice(ROWS, count):
        names = rng.choice(list(VALUES), 3).tolist()
        record = row | {name: VALUES[name][rng.integers(len(VALUES[name]))] for name in names}
        yield {name: record[name] for name in rng.permutation(list(record)).tolist()} | {7: {"extra": [1]}}


def make_frame(record, row_count):
    return pd.DataFrame(
        {name: pd.Series([value] * row_count, dtype=object) for name, value in record.items()}
    )


def get_outcome(function, X):
    """Return the first row's result, or the error message without the input's name."""
    try:
        return np.asarray(function(X))[0]
    except gs.InputError as error:
        return re.sub("the data frame|the dict input", "X", str(error))


def assert_same_outcome(actual, expected):
    if isinstance(expected, str):
        assert actual == expected
    else:
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize(
    "options", [None, gs.ReadOptions(decimal=",", missing=["7", "York"], date_order="mdy")]
)
def test_dict_is_encoded_as_its_row_in_a_larger_frame(name, options):
    columns = open_input(POOL[[name]], options=options).columns
    encoder = records.RecordEncoder(columns)
    for value in VALUES[name]:
        actual = get_outcome(lambda X: encoder.encode_records([X]).fill_projections().dense, {name: value})
        frame = make_frame({name: value}, N_COPIES)
        expected = get_outcome(lambda X: open_input(X, columns=columns).source.take_rows([0, 1]).dense, frame)
        assert_same_outcome(actual, expected)


@pytest.mark.parametrize(
    "text", ["2024-05-01T09:30:00Z", "2024-05-01T24:00:00Z", "2024-05-01T23:30:00-02:00"]
)
def test_utc_text_is_encoded_as_beside_another_offset(text):
    columns = open_input(pd.DataFrame({"time": TIMES.tz_convert("UTC")})).columns
    source = open_input(pd.DataFrame({"time": [text, "2024-05-01T09:30:00+01:00"]}), columns=columns).source
    actual = records.RecordEncoder(columns).encode_records([{"time": text}]).dense
    np.testing.assert_array_equal(actual, source.take_rows([0, 1]).dense[:1])


@pytest.mark.parametrize("method", METHODS)
def test_dict_has_the_outcome_of_its_row_in_a_frame(loaded_detector, method):
    function = getattr(loaded_detector, method)
    for record in make_records(METHODS.index(method), 30):
        assert_same_outcome(get_outcome(function, record), get_outcome(function, make_frame(record, 2)))


@pytest.mark.parametrize("method", METHODS)
def test_dicts_have_the_results_of_a_file(detector, method, tmp_path):
    POOL[:60].to_parquet(tmp_path / "rows.parquet")
    actual = np.concatenate([getattr(detector, method)(row) for row in ROWS[:60]])
    np.testing.assert_allclose(actual, getattr(detector, method)(tmp_path / "rows.parquet"), atol=1e-5)


def test_score_does_not_depend_on_other_dicts(detector):
    outcomes = [(row, get_outcome(detector.decision_function, row)) for row in make_records(9, 120)]
    rows, expected = zip(*(pair for pair in outcomes if not isinstance(pair[1], str)), strict=True)
    np.testing.assert_allclose(detector.decision_function(list(rows)), expected, atol=1e-5)


@pytest.mark.parametrize("method", [*METHODS, "explain"])
def test_list_has_the_results_of_a_frame(detector, method):
    expected = np.asarray(getattr(detector, method)(POOL[:5]))
    np.testing.assert_array_equal(getattr(detector, method)(ROWS[:5]), expected)


def test_list_has_the_drift_of_a_frame(detector):
    rows = POOL.assign(amount=POOL.amount + 9)
    assert str(detector.drift(rows.to_dict("records"))) == str(detector.drift(rows))


@pytest.mark.parametrize("method", ["predict", "explain"])
def test_absent_key_is_named_with_its_index(detector, method):
    incomplete = {name: value for name, value in ROWS[2].items() if name != "count"}
    with pytest.raises(gs.InputError, match=r"index 2.*'count'"):
        getattr(detector, method)([*ROWS[:2], incomplete])


def test_absent_key_has_the_error_of_a_frame(detector):
    frame = POOL[:1].drop(columns="town")
    assert get_outcome(detector.predict, frame.iloc[0].to_dict()) == get_outcome(detector.predict, frame)


@pytest.mark.parametrize("method", ["predict", "explain"])
def test_unused_key_may_be_absent(detector, method):
    assert len(getattr(detector, method)([ROWS[0], ROWS[1] | {"request": 1}])) == 2


def test_invalid_cell_is_named_with_its_index(detector):
    with pytest.raises(gs.InputError, match="'amount' has 'many' in row 2"):
        detector.predict([*ROWS[:2], ROWS[2] | {"amount": "many"}, ROWS[3]])


@pytest.mark.parametrize("index", [0, 1])
def test_item_of_another_type_is_rejected(detector, index):
    with pytest.raises(gs.InputError, match=f"index {index} has the type NoneType"):
        detector.predict([*ROWS[:index], None, ROWS[2]])


@pytest.mark.parametrize("X", [[], {}])
def test_empty_input_is_rejected(detector, X):
    with pytest.raises(gs.InputError, match="no data rows"):
        detector.predict(X)


def test_dict_of_one_embedding_is_a_row():
    detector = train_detector(POOL[["vector"]])
    expected = detector.decision_function(POOL[:1]).to_numpy()
    np.testing.assert_array_equal(detector.decision_function({"vector": POOL.vector[0].tolist()}), expected)


def test_integer_keys_match_an_array_pool():
    detector = train_detector(X := POOL[["amount", "count"]].to_numpy())
    np.testing.assert_array_equal(detector.predict([dict(enumerate(x)) for x in X]), detector.predict(X))


def test_job_accepts_a_list_of_dicts(detector):
    np.testing.assert_array_equal(
        train_detector(ROWS).decision_function(POOL), detector.decision_function(POOL)
    )


def test_used_detector_pickles(detector):
    expected = detector.decision_function(ROWS[0])
    assert pickle.loads(pickle.dumps(detector)).decision_function(ROWS[0]) == expected


def test_threads_share_a_detector_whose_cache_overflows(detector, monkeypatch):
    monkeypatch.setattr(records, "_MAX_PLANS", 2)
    rows = [row | {f"extra {i % 5}": 0} for i, row in enumerate(ROWS[:100])]
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(detector.decision_function, rows))
    assert actual == list(map(detector.decision_function, ROWS[:100]))


def test_plan_cache_is_bounded(detector, monkeypatch):
    monkeypatch.setattr(records, "_MAX_PLANS", 4)
    encoder = records.RecordEncoder(detector.columns)
    encoder.encode_records([ROWS[0] | {index: 0} for index in range(10)])
    assert len(encoder._plans) <= 4


@pytest.mark.parametrize(("history", "warning_count"), [(None, 1), (POOL, 2)])
def test_warnings_are_logged_once(caplog, history, warning_count):
    detector = train_detector(POOL[["amount", "count"]])
    caplog.clear()
    with caplog.at_level(logging.WARNING, "gpu_sampling"):
        for row in ROWS[:3]:
            detector.predict_proba(row, history=history)
    assert len(caplog.records) == warning_count


def test_dict_rejects_unknown_device(detector):
    with pytest.raises(gs.InputError, match="device must be"):
        detector.predict(ROWS[0], device="gpu")


@pytest.mark.parametrize("make_key", [int, str])
def test_array_detector_matches_index_keys_in_any_order(make_key):
    X = np.random.default_rng(0).normal(size=(300, 12))
    job = gs.Job(X, random_state=0)
    job.learn(range(150), X[:150, 2] > 1)
    rows = [{make_key(j): row[j] for j in sorted(range(12), key=str)} for row in X[:20]]
    expected = job.detector.decision_function(X[:20])
    np.testing.assert_allclose(job.detector.decision_function(rows), expected, atol=1e-3)


def test_list_of_nulls_in_a_numeric_cell_is_rejected_by_name():
    job = gs.Job(POOL[["amount", "count"]], random_state=0)
    with pytest.raises(gs.InputError, match="'amount'"):
        job.detector.predict({"amount": [None, None], "count": 0})
