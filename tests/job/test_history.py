"""History features in a job: choosing them, storing them, and adding rows."""

import gc
import pickle

import numpy as np
import pandas as pd
import pytest
from event_tables import SETTINGS, make_events

import gpu_sampling as gs
from gpu_sampling.job.job import get_context

X, y = make_events()


def make_job(data=X, **settings):
    return gs.Job(data, random_state=0, **SETTINGS | settings)


def get_features(job):
    pool = get_context(job).pool
    return pool.take_rows(np.arange(pool.n_rows)).dense


def get_output_names(job):
    return get_context(job).input.columns.output_names


def get_spec(job):
    return get_context(job).input.columns.history


def convert_frame(form, directory):
    if form == "polars":
        return pytest.importorskip("polars").from_pandas(X)
    if form == "arrow":
        return pytest.importorskip("pyarrow").Table.from_pandas(X)
    if form == "dask":
        return pytest.importorskip("dask.dataframe").from_pandas(X, npartitions=3)
    X[:1000].to_csv(directory / "a.csv", index=False)
    X[1000:].to_parquet(directory / "b.parquet")
    return directory


@pytest.mark.parametrize("form", ["polars", "arrow", "dask", "directory"])
def test_features_do_not_depend_on_input_form(form, tmp_path):
    expected = get_features(make_job())
    np.testing.assert_array_equal(get_features(make_job(convert_frame(form, tmp_path))), expected)


def test_entity_is_not_a_feature_even_if_requested():
    encoding = get_context(make_job(features=["customer", "amount"])).input.columns
    assert [column.name for column in encoding.cell_features] == ["amount"]


def test_numeric_time_is_not_a_feature():
    steps = X.assign(time=np.random.default_rng(0).uniform(0, 500, len(X)))
    assert "time" not in get_output_names(make_job(steps, windows=None))


def test_table_may_have_only_entity_and_time():
    job = make_job(X[["customer", "time"]], entity_columns=["customer"], ignore=["time"])
    assert len(job.pick(10)) == 10


def test_description_names_history_features():
    job = make_job()
    assert get_spec(job).output_names[0] in job.describe()


@pytest.mark.parametrize("column", ["amount", "shop"])
def test_ignored_column_leaves_history_features(column):
    job = make_job()
    job.choose_columns(ignore=[column])
    assert not [name for name in get_output_names(job) if column in name]


def test_leaking_column_is_reported_without_its_history_features():
    job = make_job(X.assign(refund=y * X["amount"]))
    job.learn(range(600), y[:600])
    with pytest.raises(gs.InputError, match="The column 'refund' mirrors"):
        _ = job.detector


def test_history_is_added_to_existing_job():
    job = gs.Job(X, random_state=0)
    job.learn([3, 4], [1, 0])
    job.choose_columns(**SETTINGS)
    np.testing.assert_array_equal(get_features(job), get_features(make_job()))
    assert job.labels == {3: True, 4: False}


def test_removing_history_restores_entities():
    job = make_job()
    job.choose_columns(time_column="")
    assert job.describe() == gs.Job(X).describe()


def test_custom_windows_survive_column_change():
    job = make_job(windows="2h,5d")
    job.choose_columns(entity_columns=["shop"])
    assert get_spec(job).windows == (7200, 5 * 86_400)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time_column": None}, "time_column"),
        ({"time_column": "channel"}, "time_column"),
        ({"entity_columns": ["client"]}, "entity_columns.*'client'"),
        ({"windows": "soon"}, "windows"),
    ],
)
def test_invalid_settings_are_named(settings, message):
    with pytest.raises(gs.InputError, match=message):
        make_job(**settings)


def test_resuming_with_same_settings_keeps_audits(tmp_path):
    job = make_job(directory=tmp_path)
    job.learn(range(300), y[:300])
    rows = job.audit(30)
    job.learn(rows, y[rows])
    assert make_job(directory=tmp_path).estimate().audited == 30


def test_resuming_detects_changed_entities(tmp_path):
    make_job(directory=tmp_path)
    with pytest.raises(gs.InputError, match="does not hold the rows"):
        make_job(X.assign(shop=X["shop"].to_numpy()[::-1]), directory=tmp_path)


def test_column_change_deletes_stale_features(tmp_path):
    X.to_parquet(tmp_path / "events.parquet")
    job = make_job(tmp_path / "events.parquet", directory=tmp_path / "job")
    job.choose_columns(windows="1d")
    assert len(list(tmp_path.rglob("history_*.json"))) == 1


def test_pickled_job_outlives_original():
    job = make_job()
    expected, content = get_features(job), pickle.dumps(job)
    del job
    gc.collect()
    np.testing.assert_array_equal(get_features(pickle.loads(content)), expected)


@pytest.mark.parametrize("is_stored", [False, True])
def test_added_rows_use_pool_as_past(is_stored, tmp_path):
    job = make_job(X[:2000], directory=tmp_path if is_stored else None)
    job.add(X[2000:2500])
    job.add(X[2500:])
    if is_stored:
        job = gs.Job(X[:2000], directory=tmp_path)
    expected = job.detector.open_rows(X)[1].take_rows(np.arange(len(X))).dense
    np.testing.assert_array_equal(get_features(job), expected)


def test_adding_earlier_rows_keeps_pool_features():
    job = make_job(X[1000:])
    expected = get_features(job)
    job.add(X[:1000])
    np.testing.assert_array_equal(get_features(job)[:2000], expected)


def test_adding_new_category_keeps_history_features_and_audit():
    job = make_job(X[:2000])
    job.learn(range(300), y[:300])
    rows = job.audit(30)
    job.learn(rows, y[rows])
    width = len(get_spec(job).output_names)
    expected = get_features(job)[:, -width:]
    job.add(X[2000:].replace({"app": "phone"}))
    np.testing.assert_array_equal(get_features(job)[:2000, -width:], expected)
    assert job.estimate(part=0).audited == 30


def test_adding_after_gap_warns(caplog):
    make_job(X[:2000]).add(X[2000:].assign(time=X["time"] + pd.Timedelta(days=30)))
    assert "of 1,000 rows had less than 7 days of history" in caplog.text
