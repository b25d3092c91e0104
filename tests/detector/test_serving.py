"""Later inputs are scored as the pool was, whatever their format, time zone or row count."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

import gpu_sampling as gs
from gpu_sampling.preprocessing.inputs import open_input

N_ROWS = 1200
RNG = np.random.default_rng(0)
Y = RNG.random(N_ROWS) < 0.1
BASE = pd.DataFrame({"a": RNG.normal(size=N_ROWS) + 3 * Y, "b": RNG.normal(size=N_ROWS)})
STEPS = RNG.integers(1, 9, N_ROWS).cumsum()
REPEATS = (RNG.random(N_ROWS) < 0.3).cumsum()
TIMES = pd.Series(pd.Timestamp("2024-03-01") + pd.to_timedelta(RNG.integers(0, 60 * 86400, N_ROWS), "s"))
INSTANTS = TIMES.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")  # they span a change of UTC offset


def train_detector(pool):
    job = gs.Job(pool, random_state=0)
    job.learn(range(150), Y[:150])
    return job.detector


def encode_rows(table, columns=None):
    source = open_input(table, columns=columns).source
    return source.take_rows(np.arange(source.n_rows)).dense


def assert_encoded_equally(table, pool):
    np.testing.assert_allclose(encode_rows(table, open_input(pool).columns), encode_rows(pool), atol=1e-6)


@pytest.mark.parametrize(
    ("constant", "changed"),
    [(2024, 2025), (False, True), ("v1", "v2"), (pd.Timestamp("2024-05-01"), pd.Timestamp("2025-05-02"))],
)
def test_constant_column_does_not_affect_scores(constant, changed):
    pool = BASE.assign(export=constant, time=TIMES)
    detector = train_detector(pool)
    expected = detector.decision_function(pool)
    np.testing.assert_array_equal(detector.decision_function(pool.assign(export=changed)), expected)


def test_constant_array_column_does_not_affect_scores():
    detector = train_detector(BASE.assign(year=2024).to_numpy())
    old, new = (detector.decision_function(BASE.assign(year=year).to_numpy()) for year in (2024, 2025))
    np.testing.assert_array_equal(new, old)


def test_constant_partition_key_does_not_affect_scores(tmp_path):
    for name in ("old/year=2024", "new/year=2025"):
        (tmp_path / name).mkdir(parents=True)
        BASE.to_parquet(tmp_path / name / "part.parquet")
    detector = train_detector(tmp_path / "old")
    expected = detector.decision_function(tmp_path / "old")
    np.testing.assert_array_equal(detector.decision_function(tmp_path / "new"), expected)


def test_column_that_varies_only_in_labelled_rows_is_learned():
    X = np.c_[np.random.default_rng(1).normal(size=40_000), np.zeros(40_000)]
    job = gs.Job(X, random_state=0)
    rows = np.setdiff1d(np.arange(100), job._context.statistics.uniform_sample)
    X[rows[:8], 1] = 1
    job = gs.Job(X, random_state=0)
    job.learn(rows, X[rows, 1] == 1)
    assert job.detector.predict([[0.0, 1.0], [0.0, 0.0]]).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", STEPS),
        ("x", 500_000 + 100 * STEPS),
        ("x", STEPS[::-1]),
        ("x", 500_000 + REPEATS),
        ("x", 1.7e9 + np.sort(RNG.beta(2, 2, N_ROWS)) * 1e6),
        ("x", 1_700_000_000_000 + 999 * STEPS),
        ("x", np.random.default_rng(1).integers(1, 500, N_ROWS).cumsum()),
        ("x", 500_000 + 3 * np.arange(N_ROWS) + np.random.default_rng(1).integers(0, 15, N_ROWS)),
        ("Belegnummer", np.random.default_rng(1).geometric(0.001, N_ROWS).cumsum()),
        ("bill_number", REPEATS),
        ("invoice_number", np.random.default_rng(1).permutation(REPEATS)),
        ("InvoiceNo", REPEATS),
        ("order_id", REPEATS),
        ("invoice_number", np.random.default_rng(1).permutation(STEPS)),
        ("invoice", [f"INV-{number}" for number in REPEATS]),
    ],
)
def test_counter_is_excluded(name, values):
    assert open_input(BASE.assign(**{name: values})).columns.input_names == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("wear", np.linspace(0, 250, N_ROWS)),
        ("wear", STEPS % 250),
        ("age", np.sort(RNG.integers(18, 90, N_ROWS))),
        ("odometer", np.sort(RNG.integers(0, 300_000, N_ROWS))),
        ("order_amount", np.sort(RNG.lognormal(15, 1, N_ROWS)).round()),
        ("pressure", np.sort(RNG.normal(1e8, 1e7, N_ROWS)).round()),
        ("invoice", RNG.integers(1, 5000, N_ROWS)),
        ("store_id", 500_000 + REPEATS),
        ("price", np.sort(np.random.default_rng(1).integers(20_000, 90_000, N_ROWS))),
        ("x", np.sort(np.random.default_rng(1).choice(10**7, N_ROWS, replace=False))),
        ("reynolds_number", np.random.default_rng(1).choice(10**7, N_ROWS, replace=False)),
    ],
)
def test_sorted_measurement_is_a_feature(name, values):
    assert name in open_input(BASE.assign(**{name: values})).columns.input_names


TIME_CONVERSIONS = {
    "UTC": lambda times: times.dt.tz_convert("UTC"),
    "another zone": lambda times: times.dt.tz_convert("Asia/Kathmandu").dt.as_unit("ms"),
    "text": lambda times: times.dt.tz_convert("America/St_Johns").astype(str),
    "epoch seconds": lambda times: times.dt.as_unit("s").astype("int64"),
    "epoch text": lambda times: times.dt.as_unit("ms").astype("int64").astype(str),
}


@pytest.mark.parametrize("conversion", TIME_CONVERSIONS)
@pytest.mark.parametrize("pool_conversion", ["another zone", "text", "epoch seconds"])
def test_equal_instants_are_encoded_equally(pool_conversion, conversion):
    pool, table = (
        pd.DataFrame({"due": TIMES.dt.date[::-1].tolist(), "time": TIME_CONVERSIONS[name](INSTANTS)})
        for name in (pool_conversion, conversion)
    )
    assert_encoded_equally(table, pool)


@pytest.mark.parametrize("read", [lambda path: pl.read_csv(path, try_parse_dates=True), pyarrow.csv.read_csv])
def test_saved_detector_scores_times_that_a_library_converted_to_utc(read, tmp_path):
    BASE.assign(time=INSTANTS).to_csv(path := tmp_path / "pool.csv", index=False)
    (detector := train_detector(path)).save(tmp_path / "d.npz")
    actual = gs.load(tmp_path / "d.npz").decision_function(read(path))
    np.testing.assert_allclose(actual, detector.decision_function(path), atol=1e-5)


@pytest.mark.parametrize("pool_times", [INSTANTS, INSTANTS.astype(str)])
def test_naive_times_are_in_the_pool_time_zone(pool_times):
    assert_encoded_equally(BASE.assign(time=INSTANTS.dt.tz_localize(None)), BASE.assign(time=pool_times))


def test_utc_times_match_a_naive_pool():
    assert_encoded_equally(BASE.assign(time=TIMES.dt.tz_localize("UTC")), BASE.assign(time=TIMES))


def test_utc_offset_is_rejected_if_the_pool_is_naive():
    with pytest.raises(gs.InputError, match="pool's times have no time zone"):
        assert_encoded_equally(BASE.assign(time=INSTANTS), BASE.assign(time=TIMES))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["x", "date"])
def test_infinite_value_gives_no_warning(name):
    assert len(encode_rows(pd.DataFrame({"a": 0.5, name: [np.inf, *(45_000.0 + STEPS[::-2])][:50]}))) == 50


@pytest.fixture(scope="module")
def german_columns(tmp_path_factory):
    path = tmp_path_factory.mktemp("german") / "pool.csv"
    path.write_text("amount;share\n" + "1.250,50;12,5 %\n25.178;3 %\n17,25;4 %\n" * 10)
    return open_input(path).columns


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("amount", "share", "expected"),
    [("25.178", "3 %", [25178, 0.03]), ("25,178", "1,5%", [25.178, 0.015]), ("25.178", "0.5", [25.178, 0.5])],
)
def test_frame_of_strings_defaults_to_pool_decimal_mark(german_columns, make_frame, amount, share, expected):
    frame = make_frame({"amount": [amount], "share": [share]})
    assert encode_rows(frame, german_columns).tolist() == [expected]


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_ambiguous_file_has_pool_decimal_mark(german_columns, delimiter, tmp_path):
    (tmp_path / "row.csv").write_text(f"amount{delimiter}share\n25.178{delimiter}3\n")
    assert encode_rows(tmp_path / "row.csv", german_columns).tolist() == [[25178, 3]]


@pytest.mark.parametrize("pool_cells", [["$861", "$2,500"], ["$8.50", "$2,500.00"], [861.0, 2500.0]])
def test_dollar_amount_has_thousands_separator(pool_cells):
    columns = open_input(pd.DataFrame({"price": pool_cells * 5})).columns
    assert encode_rows(pa.table({"price": ["$14,861"]}), columns).tolist() == [[14861]]


@pytest.mark.parametrize("cell", ["14,861 USD", "INR 14,861"])
def test_amount_with_currency_code_has_thousands_separator(cell):
    assert encode_rows(pa.table({"price": [cell]})).tolist() == [[14861]]


def test_file_of_dollar_amounts_has_thousands_separator(tmp_path):
    (tmp_path / "pool.csv").write_text('price,count\n"$14,861",3\n$861,4\n')
    assert encode_rows(tmp_path / "pool.csv").tolist() == [[14861, 3], [861, 4]]


CATEGORIES = {
    "zip": RNG.choice(["00501", "01234", "02134", "90210"], N_ROWS),
    "town": RNG.choice(["New Leeds", "Hull", "Gießen"], N_ROWS),
    "state": RNG.choice(["True", "False", "unknown", "pending", "None"], N_ROWS),
}


@cache
def get_category_detector():
    return train_detector(BASE.assign(**CATEGORIES))


@pytest.mark.parametrize(
    ("name", "original", "variant"),
    [
        ("zip", "00501", 501),
        ("zip", "00501", 501.0),
        ("town", "New Leeds", " NEW  LEEDS"),
        ("town", "Gießen", "GIESSEN"),
        ("state", "True", True),
        ("state", "None", None),
    ],
)
def test_category_variant_has_equal_score(name, original, variant, tmp_path):
    row = {"a": 1.0, "b": 0.0, "zip": "01234", "town": "Hull", "state": "False"}
    detector = get_category_detector()
    detector.save(tmp_path / "d.npz")
    expected = detector.decision_function(row | {name: original})
    assert detector.decision_function(row | {name: variant}) == expected
    assert gs.load(tmp_path / "d.npz").decision_function(row | {name: variant}) == expected


def test_blank_string_is_a_missing_number(german_columns):
    assert np.isnan(encode_rows(pa.table({"amount": [""], "share": [""]}), german_columns)).all()


def test_pool_merges_variants_of_words_but_not_short_codes():
    columns = open_input(pd.DataFrame({"x": ["Leeds", "Leeds", "LEEDS", "mW", "MW", "01", "1"] * 5})).columns
    assert columns.output_names == ["x=01", "x=1", "x=Leeds", "x=MW", "x=mW"]


def test_mixed_case_codes_stay_distinct():
    cells = ["aB3xQ", "Ab3Xq", "McDonald", "McDonald", "MCDONALD"] * 5
    assert open_input(pd.DataFrame({"x": cells})).columns.output_names == ["x=Ab3Xq", "x=McDonald", "x=aB3xQ"]


def test_grouped_numeral_is_not_a_variant_of_its_first_group():
    columns = open_input(pd.DataFrame({"x": ["1", "few", "many"] * 5})).columns
    assert not encode_rows(pa.table({"x": ["1,000"]}), columns).any()


def test_encoding_without_new_keys_converts_nothing():
    pool = pd.DataFrame({"time": INSTANTS, "town": CATEGORIES["town"]})
    columns = open_input(pool).columns
    state = columns.to_dict()
    del state["columns"][0]["zone"], state["columns"][1]["variants"]
    table = pd.DataFrame({"time": INSTANTS.dt.tz_convert("UTC"), "town": "HULL"})
    expected = encode_rows(pd.DataFrame({"time": TIMES, "town": "York"}), columns)
    np.testing.assert_array_equal(encode_rows(table, type(columns).from_dict(state)), expected)


def test_dict_accepts_pandas_missing_values():
    detector = train_detector(BASE.assign(time=INSTANTS))
    expected = detector.decision_function({"a": 1.0, "b": None, "time": None})
    assert detector.decision_function({"a": 1.0, "b": pd.NA, "time": pd.NaT}) == expected
