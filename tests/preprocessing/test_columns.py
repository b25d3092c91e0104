"""Column type inference, and applying a fitted encoding to other tables."""

import json
from itertools import pairwise

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest

from gpu_sampling.io.options import ReadOptions
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.utils.errors import InputError

N_ROWS = 6000
RNG = np.random.default_rng(0)
COLUMNS = {  # name: (values, column type or exclusion reason)
    "UDI": (np.arange(1, N_ROWS + 1), "an ID"),
    "customerId": (RNG.integers(10**6, size=N_ROWS), "an ID"),
    "card": (RNG.integers(10**17, 10**18, size=N_ROWS), "an ID"),
    "serial": ([f"{n:06x}" for n in RNG.permutation(16**5)[:N_ROWS]], "an ID"),
    "cents": (RNG.permutation(10**6)[:N_ROWS], "number"),
    "sorted_bytes": (np.cumsum(RNG.integers(1, 900, size=N_ROWS)), "number"),
    "time": (RNG.integers(30_000, 60_000, size=N_ROWS), "number"),
    "mass": (RNG.uniform(1e20, 1e21, size=N_ROWS), "number"),
    "paid": (RNG.random(N_ROWS) < 0.5, "number"),
    "late": (np.r_[np.full(N_ROWS - 3, np.nan), 1.5, 2, 3], "number"),
    "day": (pd.date_range("2024-01-01", periods=N_ROWS, freq="h"), "timestamp"),
    "born": ([f"{d} Jan 1990" for d in RNG.integers(1, 29, size=N_ROWS)], "timestamp"),
    "created_at": (RNG.integers(16 * 10**8, 17 * 10**8, size=N_ROWS), "timestamp"),
    "note": ([f"seen by the night shift, case {i}" for i in range(N_ROWS)], "text"),
    "nothing": (np.full(N_ROWS, np.nan), "empty"),
    "colour": ([*RNG.choice(["red", "blue", None], size=N_ROWS - 1), "mauve"], "category"),
    "town": ([f"town {chr(97 + n % 26)}{n}" for n in RNG.integers(300, size=N_ROWS)], "category"),
}
FRAME = pd.DataFrame({name: values for name, (values, _) in COLUMNS.items()})


def read_features(opened):
    partitions = opened.source.make_partitions(1000)
    return np.concatenate([batch.dense for partition in partitions for batch in partition.read_chunks()])


@pytest.fixture(scope="module")
def fitted():
    return open_input(FRAME)


def test_column_types_are_inferred(fitted):
    inferred = {
        column.name: getattr(column, "reason", column.column_type) for column in fitted.columns.columns
    }
    assert inferred == {name: expected for name, (_, expected) in COLUMNS.items()}
    for phrase in ("6,000 rows, 12 features", "'colour' (4 levels)", "'late' (5,997)", "Free text: 'note'"):
        assert phrase in fitted.columns.describe_columns()


@pytest.mark.parametrize("input_format", ["csv", "csv shards", "parquet shards", "polars", "categorical"])
def test_encoding_is_independent_of_input_format(fitted, tmp_path, input_format):
    offsets = [0, 1, 1, 700, N_ROWS] if "shards" in input_format else [0, N_ROWS]
    for i, (start, stop) in enumerate(pairwise(offsets)):
        shard = FRAME.iloc[start:stop]
        if i > 0:
            shard = shard.iloc[:, ::-1]
        if "csv" in input_format:
            separator, decimal = (";", ",") if i % 2 else (",", ".")
            shard.to_csv(tmp_path / f"{i}.csv", index=False, sep=separator, decimal=decimal)
        else:
            shard.to_parquet(tmp_path / f"{i}.parquet", index=False, row_group_size=500)
    frames = {"polars": pl.from_pandas(FRAME), "categorical": FRAME.astype({"colour": "category"})}
    opened = open_input(frames.get(input_format, tmp_path))
    assert opened.columns == fitted.columns
    np.testing.assert_array_equal(read_features(opened), read_features(fitted))


def test_column_can_be_excluded_and_restored(fitted):
    reduced = open_input(FRAME, columns=fitted.columns, ignore=["Colour"]).columns
    is_retained = np.array(fitted.columns.output_sources) != "colour"
    np.testing.assert_array_equal(
        read_features(open_input(FRAME, columns=reduced)), read_features(fitted)[:, is_retained]
    )
    assert open_input(FRAME, columns=reduced, features=fitted.columns.input_names).columns == fitted.columns
    assert open_input(FRAME, columns=reduced, features=["mass", "UDI"]).columns.input_names == ["UDI", "mass"]


def make_frame_with_number(**columns):
    return pd.DataFrame(columns).assign(x=lambda frame: np.linspace(0, 1, len(frame)))


ROWS = np.arange(20_000)
LARGE_POOL_COLUMNS = {
    "hour": (ROWS % 24, "number"),
    "wear": (ROWS % 13_000, "number"),
    "shop": ([f"s{n}" for n in ROWS % 4000], "category"),
    "firm": ([f"The Good Firm Number {n} Ltd" for n in ROWS % 9000], "category"),
    "store_id": (10**11 + ROWS % 4000, "category"),
    "postcode": ([f"{n:05d}" for n in ROWS % 4000], "category"),
    "target": (np.r_[np.zeros(6000), RNG.normal(size=14_000)], "number"),
    "class": (np.r_[ROWS[1:] % 2, 2], "number"),
    "Label": (ROWS % 2, "it looks like the label"),
    "filtered": (np.sort(RNG.choice(20_500, 20_000, replace=False)), "an ID"),
    "index": (ROWS % 5000, "an ID"),
    "reference": (["none yet"] * 1000 + [f"r{n}" for n in range(19_000)], "an ID"),
}


@pytest.mark.parametrize("input_format", ["frame", "csv", "dask"])
def test_inference_uses_entire_pool(input_format, tmp_path):
    frame = make_frame_with_number(**{name: values for name, (values, _) in LARGE_POOL_COLUMNS.items()})
    frame.to_csv(tmp_path / "pool.csv", index=False)
    pools = {"frame": frame, "csv": tmp_path / "pool.csv", "dask": dd.from_pandas(frame, npartitions=3)}
    pool = pools[input_format]
    inferred = [getattr(column, "reason", column.column_type) for column in open_input(pool).columns.columns]
    assert dict(zip(LARGE_POOL_COLUMNS, inferred, strict=False)) == {
        name: expected for name, (_, expected) in LARGE_POOL_COLUMNS.items()
    }


@pytest.mark.parametrize("repeat_count", [1, 4])
@pytest.mark.parametrize(
    "templates",
    [
        ["Found child {} in scoreboard slot 7", "Cannot find child {} in scoreboard"],
        ["Disk {} failed"],
        ["DISK ERROR ON NODE {}", "LINK {} IS UP"],
        ["Connection Refused By Host {}"],
        ["GET /api/items/{} HTTP/1.1"],
        ["onStepCountChanged {}", "setDailyTotal=15##{}", "REPORT : {} 50 15"],
    ],
)
def test_log_messages_are_free_text(templates, repeat_count):
    messages = [templates[i % len(templates)].format(i) for i in range(886)] * repeat_count
    assert open_input(make_frame_with_number(note=messages)).columns.columns[0].column_type == "text"


@pytest.mark.parametrize(("name", "expected"), [("message", "text"), ("shop", "category")])
def test_column_name_decides_type_of_upper_case_phrases(name, expected):
    frame = make_frame_with_number(**{name: [f"NORTH GATE {i}" for i in range(886)] * 3})
    assert open_input(frame).columns.columns[0].column_type == expected


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, da.from_array])
def test_array_past_column_limit_is_rejected(convert):
    with pytest.raises(InputError, match="16,001 columns; the limit is 16,000"):
        open_input(convert(np.eye(3, 16_001)))


def test_integer_codes_match_after_conversion_to_float():
    frame = make_frame_with_number(store_id=LARGE_POOL_COLUMNS["store_id"][0])
    columns = open_input(frame).columns
    assert not columns.find_unseen_rows(read_features(open_input(frame.astype(float), columns=columns))).any()


@pytest.mark.parametrize(
    ("make_cell", "column_type", "is_default_feature"),
    [
        (lambda i: [i, 0.5], "embedding", True),
        ("[{}, 0.5]".format, "embedding", True),
        ("a;b{}".format, "text", False),
        ("seen {}".format, "text", False),
        ("配送が遅れています{}".format, "text", True),
    ],
)
def test_lists_and_free_text_are_never_categorical(make_cell, column_type, is_default_feature):
    frame = make_frame_with_number(note=[make_cell(i) for i in range(200)])
    assert ("note" in open_input(frame).columns.input_names) == is_default_feature
    assert open_input(frame, features=["x", "note"]).columns.columns[0].column_type == column_type


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        ("class", ["w", "n", "n", None], False),
        ("Label", [0, 0, 1, None], False),
        ("isFraud", [False, True, False, False], False),
        ("class", ["first", "second", "third", "third"], True),
        ("target", [0, 4, 2, 7], True),
        ("smoker", [0, 1, 1, 0], True),
    ],
)
def test_label_column_is_excluded_unless_requested(name, values, is_feature, tmp_path):
    frame = pd.DataFrame({"x": np.linspace(0, 1, 40), name: values * 10})
    frame.to_csv(tmp_path / "pool.csv", index=False)
    for pool in (frame, tmp_path / "pool.csv"):
        assert (name in open_input(pool).columns.output_sources) == is_feature
        assert name in open_input(pool, features=["x", name]).columns.output_sources


def test_ordinal_scale_is_categorical_and_single_text_cell_is_rejected():
    assert open_input(pd.DataFrame({"kids": ["0", "1", "2", "3+"] * 20})).columns.features[0].width == 4
    with pytest.raises(InputError, match="'two' in row 80"):
        open_input(pd.DataFrame({"kids": ["0", "1", "2", "3"] * 20 + ["two"]}))


def test_unseen_categories_are_detected(fitted):
    new_rows = FRAME.head(4).assign(
        colour=["green", " red ", "red", "?"], town=[*FRAME.town[:2], "Ur", FRAME.town[3]]
    )
    X = read_features(open_input(new_rows, columns=fitted.columns))
    assert fitted.columns.find_unseen_rows(X).tolist() == [True, False, True, False]
    assert not fitted.columns.find_unseen_rows(read_features(fitted)).any()


def test_columns_are_matched_by_name(fitted):
    new_rows = FRAME.iloc[:50, ::-1].drop(columns="UDI").rename(columns=str.upper).assign(extra="x")
    np.testing.assert_array_equal(
        read_features(open_input(new_rows, columns=fitted.columns)), read_features(fitted)[:50]
    )
    with pytest.raises(InputError, match="needs the columns 'cents', 'colour'"):
        open_input(FRAME.drop(columns=["cents", "colour"]), columns=fitted.columns)


def test_scored_output_is_matched_by_renamed_columns():
    pool = pd.DataFrame({"score": [0.5, 1.5], "x": [2.5, 3.5]})
    scored = pd.DataFrame({"row": [0, 1], "score": [-9.0, 9.0], "score_original": pool.score, "x": pool.x})
    np.testing.assert_array_equal(read_features(open_input(scored, columns=open_input(pool).columns)), pool)


def test_headerless_columns_are_matched_by_position(tmp_path):
    frame = pd.DataFrame({"id": range(20), "x": np.linspace(0, 1, 20), "y": np.linspace(5, 9, 20)})
    columns = open_input(frame).columns
    X = frame[["x", "y"]].to_numpy()
    frame.to_csv(tmp_path / "headerless.csv", header=False, index=False)
    assert open_input(X, columns=columns).source is X
    for data in (frame.to_numpy(), X.tolist(), tmp_path / "headerless.csv"):
        np.testing.assert_array_equal(read_features(open_input(data, columns=columns)), X)
    with pytest.raises(InputError, match="has 4 where the detector needs 2"):
        open_input(np.ones((3, 4)), columns=columns)


@pytest.mark.parametrize(
    "values",
    [
        [*range(0, 50, 3), "n.d."],
        ["unknown"] * N_ROWS + [i / 4 for i in range(20)],
        [f"{i * 7} kg" for i in range(40)],
        [f"{i},5" for i in range(40)],
    ],
    ids=["one non-numeric cell", "text first", "units", "decimal commas"],
)
def test_numbers_with_text_raise_instead_of_becoming_categories(values):
    with pytest.raises(InputError, match=r"numeric=\['x'\]"):
        open_input(pd.DataFrame({"x": values, "y": 0.5}))


def test_options_override_inferred_types():
    options = ReadOptions(categorical=["paid"], numeric=["created_at"])
    opened = open_input(
        FRAME, features=["udi", "paid", "created_at", "cents"], ignore="cents", options=options
    )
    assert opened.source.column_names == ["UDI", "paid=false", "paid=true", "created_at"]
    with pytest.raises(InputError, match="`ignore` needs the column 'colur'"):
        open_input(FRAME, ignore=["colur"])
    with pytest.raises(InputError, match=r"No column can be used.*'UDI' \(an ID\)"):
        open_input(FRAME[["UDI"]])


def test_column_over_category_limit_is_excluded():
    frame = pd.DataFrame({"x": 0.5, "user": [f"u{i // 3}" for i in range(33_000)]})
    assert open_input(frame).columns.columns[1].reason == "over 10,000 different values"
    with pytest.raises(InputError, match=r"'user' \(over 10,000 different values\) cannot"):
        open_input(frame, features=["user"])


def test_encoding_and_options_round_trip_through_json(fitted):
    assert TableEncoding.from_dict(json.loads(json.dumps(fitted.columns.to_dict()))) == fitted.columns
    options = ReadOptions(delimiter="tab", missing=["x"], header=False)
    assert ReadOptions.from_json(json.loads(json.dumps(options.to_json()))) == options


@pytest.mark.parametrize(
    "corruption", [{"kind": "pickle"}, {"levels": []}, {"levels": [1]}, {"name": []}, {"unknown_key": 1}]
)
def test_corrupt_encoding_is_rejected(fitted, corruption):
    state = fitted.columns.to_dict()
    state["columns"][-1] |= corruption
    for invalid_state in (state, None, [], {"columns": 3}):
        with pytest.raises(InputError, match="damaged"):
            TableEncoding.from_dict(invalid_state)
