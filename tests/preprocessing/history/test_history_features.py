"""Several tables, formats, partitioning and the feature store."""

import pickle

import numpy as np
import pandas as pd
import pytest
from history_tables import compute_features, compute_matrix, fit_spec, make_events
from numpy.testing import assert_array_equal

import gpu_sampling as gs
from gpu_sampling.preprocessing.feature_store import FeatureStore
from gpu_sampling.preprocessing.history import features as features_module

FRAME = make_events()
COMPLETE = make_events(missing_fraction=0).sort_values("time", ignore_index=True)


@pytest.fixture(scope="module")
def spec():
    return fit_spec(FRAME, windows="2h,12h,1d")


@pytest.fixture
def shrink_partitions(monkeypatch):
    def shrink_partitions():
        for name, value in {"_BLOCK_ROWS": 64, "_MIN_BUCKET_EVENTS": 50, "_PERIOD_WINDOWS": 3}.items():
            monkeypatch.setattr(features_module, name, value)

    return shrink_partitions


@pytest.mark.parametrize(
    "past",
    [[slice(300)], [slice(400)], [slice(350)], [slice(100), slice(50, 320)], [slice(0), slice(300)]],
    ids=["disjoint", "superset", "overlapping", "two overlapping", "one empty"],
)
def test_past_tables_give_features_of_union(spec, past):
    actual = compute_matrix(spec, *(FRAME[rows] for rows in past), FRAME[300:])
    assert_array_equal(actual, compute_matrix(spec, FRAME)[300:])


def test_duplicate_rows_within_table_all_count(spec):
    doubled = pd.concat([FRAME, FRAME])
    assert_array_equal(compute_matrix(spec, doubled, FRAME), compute_matrix(spec, doubled)[:400])


def test_partitioning_does_not_change_features(spec, shrink_partitions):
    expected = compute_matrix(spec, FRAME)
    shrink_partitions()
    assert_array_equal(compute_matrix(spec, FRAME[:300], FRAME[100:]), expected[100:])


def test_partitioning_does_not_change_one_series(shrink_partitions):
    spec = fit_spec(FRAME, [], windows="2h,1d")
    expected = compute_matrix(spec, FRAME)
    shrink_partitions()
    assert_array_equal(compute_matrix(spec, FRAME), expected)


@pytest.mark.parametrize("rows", [[399, 0, 64, 63, 64], range(60, 200), [399], []])
def test_rows_are_read_across_blocks(spec, shrink_partitions, rows):
    expected = compute_matrix(spec, FRAME)[rows := np.array(rows, int)]
    shrink_partitions()
    features = compute_features(spec, FRAME)
    assert_array_equal(pickle.loads(pickle.dumps(features)).take_rows(rows), expected)


@pytest.mark.parametrize("column", ["time", "user_id"])
def test_column_without_values_gives_missing_features(spec, column):
    assert np.isnan(
        compute_matrix(spec, FRAME.assign(**{column: None}))[:, spec.output_slices["user_id"]]
    ).all()


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.assign(user_id=frame["user_id"].astype(float)),
        lambda frame: frame.assign(user_id=frame["user_id"].map(" {}.0".format)),
        lambda frame: frame.assign(user_id=frame["user_id"].astype(str).astype("category")),
        lambda frame: frame.assign(time=frame["time"].astype(str)),
        lambda frame: frame.assign(time=frame["time"].dt.strftime("%m/%d/%Y %I:%M %p")),
        lambda frame: frame.assign(time=frame["time"].astype("datetime64[ms]").astype(int)),
        lambda frame: frame[frame.columns[::-1]],
    ],
    ids=["float ID", "padded ID", "category ID", "ISO time", "US time", "epoch time", "column order"],
)
def test_format_of_past_does_not_change_features(spec, convert):
    assert_array_equal(
        compute_matrix(spec, convert(COMPLETE), COMPLETE[300:]), compute_matrix(spec, COMPLETE)[300:]
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda ids: ids + 10**17,
        lambda ids: (ids + 10**17).astype(str),
        lambda ids: ids + 9 * 10**18,
        lambda ids: ids.map("ü{}".format),
    ],
    ids=["18 digits", "18 digits as text", "19 digits", "words"],
)
def test_distinct_ids_stay_distinct(spec, convert):
    renamed = COMPLETE.assign(user_id=convert(COMPLETE["user_id"]))
    assert_array_equal(compute_matrix(spec, renamed), compute_matrix(spec, COMPLETE))


def test_pool_date_order_applies_to_ambiguous_dates():
    frame = COMPLETE.assign(time=COMPLETE["time"].dt.strftime("%m/%d/%Y %H:%M"))
    spec, is_april = fit_spec(frame), COMPLETE["time"].dt.month == 4
    assert_array_equal(compute_matrix(spec, frame[is_april]), compute_matrix(spec, COMPLETE[is_april]))


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_times_are_instants_across_daylight_saving(zone):
    frame = COMPLETE.assign(time=COMPLETE["time"].dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin"))
    past = frame.assign(
        time=frame["time"].dt.tz_convert(zone) if zone else frame["time"].dt.tz_localize(None)
    )
    spec = fit_spec(frame)
    assert_array_equal(compute_matrix(spec, past, frame[300:]), compute_matrix(spec, frame)[300:])


def test_missing_input_column_is_named(spec):
    with pytest.raises(gs.InputError, match="'shop_id'"):
        compute_features(spec, FRAME.drop(columns="shop_id"), FRAME)


@pytest.mark.parametrize(
    ("past", "is_short"),
    [(slice(0), True), (slice(100), True), (slice(300), False), (slice(200, 300), False)],
)
def test_short_history_is_counted(spec, past, is_short):
    rows = COMPLETE[300:]
    expected = (rows["time"] < rows["time"].min() + pd.Timedelta(days=1)).sum() if is_short else 0
    assert compute_features(spec, COMPLETE[past], rows).n_short_rows == expected


def test_pool_has_no_short_rows(spec):
    assert compute_features(spec, FRAME).n_short_rows == 0


def test_first_events_are_counted(spec):
    assert compute_features(spec, COMPLETE.drop_duplicates("user_id")).n_first_rows == 6


def test_stored_features_are_reused(spec, tmp_path, monkeypatch):
    FRAME.to_parquet(path := tmp_path / "events.parquet")
    expected = compute_matrix(spec, path, store=FeatureStore(tmp_path / "store"))
    monkeypatch.delattr(features_module, "_Shuffle")
    assert_array_equal(compute_matrix(spec, path, store=FeatureStore(tmp_path / "store")), expected)


def test_changed_file_invalidates_stored_features(spec, tmp_path):
    for frame in (FRAME, COMPLETE):
        frame.to_parquet(path := tmp_path / "events.parquet")
        actual = compute_matrix(spec, path, store=FeatureStore(tmp_path / "store"))
    assert_array_equal(actual, compute_matrix(spec, COMPLETE))


def test_unwritable_store_falls_back_to_temporary_one(spec, tmp_path):
    FRAME.to_parquet(path := tmp_path / "events.parquet")
    assert_array_equal(
        compute_matrix(spec, path, store=FeatureStore(path / "store")), compute_matrix(spec, FRAME)
    )


def test_dask_frame_matches_pandas_frame(spec):
    frame = pytest.importorskip("dask.dataframe").from_pandas(FRAME, npartitions=3)
    assert_array_equal(compute_matrix(spec, frame), compute_matrix(spec, FRAME))


def test_cluster_matches_threads(spec, tmp_path):
    distributed = pytest.importorskip("distributed")
    FRAME.to_parquet(path := tmp_path / "events.parquet")
    options = {"n_workers": 1, "processes": False, "protocol": "inproc", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, gs.connected(cluster):
        actual = compute_matrix(fit_spec(path, windows="2h,12h,1d"), path)
    assert_array_equal(actual, compute_matrix(spec, FRAME))
