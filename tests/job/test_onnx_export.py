"""`Job.export_onnx`. Inputs are built here as docs/onnx.md describes them, without the package's help."""

import json
import os
import stat
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from embedding_tools import MODEL, install_fake_model
from history_tables import ENTITIES, make_events
from messages import make_messages
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.detector.calibration import Calibration
from gpu_sampling.detector.range_check import RangeCheck
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.preprocessing.scaling import RobustScaler

ROW_COUNT = 700
Y = np.arange(ROW_COUNT) % 15 == 7
OUTPUT_NAMES = ["score", "probability", "flagged", "in_range"]


@pytest.fixture(autouse=True)
def use_temporary_working_directory(onnx_runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_numbers(**columns):
    values = np.random.default_rng(0).normal(size=(2, ROW_COUNT))
    return pd.DataFrame({"heat": values[0] + 4 * Y, "speed": values[1], **columns})


def make_times(seed=0, zone=None):
    seconds = np.random.default_rng(seed).integers(1_700_000_000, 1_740_000_000, ROW_COUNT)
    times = pd.Series(pd.to_datetime(seconds, unit="s"))
    return times.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else times


def make_mixed_table():
    rng = np.random.default_rng(1)
    table = make_numbers(
        site=rng.choice(["north", "North ", "south", "São  Paulo"], ROW_COUNT),
        amount=rng.lognormal(3, 1.5, ROW_COUNT),
        store_id=rng.integers(100, 160, ROW_COUNT),
        is_new=rng.random(ROW_COUNT) < 0.3,
        depth=np.where(rng.random(ROW_COUNT) < 0.03, -9999, rng.normal(size=ROW_COUNT)),
        wait=pd.to_timedelta(rng.integers(9000, size=ROW_COUNT), unit="s"),
        opened=make_times(zone="Europe/Berlin"),
        vector=list(rng.normal(size=(ROW_COUNT, 5)).astype(np.float32)),
    )
    for name in ("site", "amount", "store_id", "wait", "opened", "vector"):
        table[name] = table[name].mask(rng.random(ROW_COUNT) < 0.05, None)
    return table


def make_job(X, **settings):
    job = gs.Job(X, random_state=0, **settings)
    job.learn(range(200), Y[:200])
    return job


def export_session(job, **arguments):
    import onnxruntime

    job.export_onnx("model.onnx", **arguments)
    return onnxruntime.InferenceSession("model.onnx")


@cache
def get_mixed_export():
    job = make_job(make_mixed_table())
    session = export_session(job)
    return job.detector, session, Path("model.onnx").read_bytes()


def convert_column(column, item):
    if item.type == "tensor(string)":
        return np.array(["" if pd.isna(cell) else str(cell) for cell in column], object)
    if len(item.shape) == 2:
        return np.array([np.full(item.shape[1], np.nan) if v is None else v for v in column], np.float32)
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz=column.dt.tz)
    return (column.dt.total_seconds() if column.dtype.kind == "m" else column).to_numpy(np.float64)


def make_inputs(session, table):
    return {item.name: convert_column(table[item.name], item) for item in session.get_inputs()}


def assert_outputs_match(outputs, detector, X, **arguments):
    score, probability, flagged, in_range = outputs
    assert_allclose(score, detector.decision_function(X, **arguments), atol=5e-4)
    assert_allclose(probability, detector.predict_proba(X, **arguments)[:, 1], atol=2e-3)
    assert_array_equal(flagged, detector.predict(X, **arguments))
    assert_array_equal(in_range, detector.in_range(X, **arguments))


def assert_export_matches(job, table):
    session = export_session(job)
    assert_outputs_match(session.run(OUTPUT_NAMES, make_inputs(session, table)), job.detector, table)


def test_inputs_have_the_documented_names_and_types():
    inputs = {item.name: (item.type[7:-1], item.shape) for item in get_mixed_export()[1].get_inputs()}
    expected = dict.fromkeys(make_mixed_table(), ("double", ["n"]))
    expected |= dict.fromkeys(["site", "store_id"], ("string", ["n"])) | {"vector": ("float", ["n", 5])}
    assert inputs == expected


@pytest.mark.parametrize("row_count", [1, 2, 256, 257, ROW_COUNT])
def test_mixed_table_matches_detector(row_count):
    (detector, session, _), table = get_mixed_export(), make_mixed_table()[:row_count]
    assert_outputs_match(session.run(None, make_inputs(session, table)), detector, table)


def test_empty_batch_gives_empty_outputs():
    session = get_mixed_export()[1]
    inputs = {name: values[:0] for name, values in make_inputs(session, make_mixed_table()).items()}
    assert [output.shape for output in session.run(None, inputs)] == [(0,)] * 4


def test_blocks_grow_with_a_large_batch(monkeypatch):
    monkeypatch.setattr("gpu_sampling.utils.onnx_graph._MAX_BLOCKS", 2)
    assert_export_matches(make_job(make_numbers()), make_numbers())


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("site", ["NORTH", " south", "São  Paulo", "são paulo", "west", "", "N/A", "nan", "None", "<NA>"]),
        ("store_id", ["101", "101.0", "101 ", "7", "NaN"]),
        ("heat", [np.nan, np.inf, -np.inf, 1e300, 0.0]),
        ("amount", [np.nan, np.inf, -np.inf, 1e300, -5.0, 0.0]),
        ("depth", [-9999.0, -1e9, 1e9]),
    ],
)
def test_unusual_cells_match_detector(name, cells):
    detector, session, _ = get_mixed_export()
    table = make_mixed_table()[: len(cells)].assign(**{name: cells})
    assert_outputs_match(session.run(None, make_inputs(session, table)), detector, table)


def test_make_onnx_inputs_matches_the_documented_inputs():
    detector, session, _ = get_mixed_export()
    inputs = detector.make_onnx_inputs(table := make_mixed_table())
    assert_array_equal(session.run(None, inputs), session.run(None, make_inputs(session, table)))


def test_reference_evaluator_matches_detector():
    from onnx import load_from_string
    from onnx.reference import ReferenceEvaluator

    (detector, session, content), table = get_mixed_export(), make_mixed_table()[:20]
    with np.errstate(all="ignore"):
        outputs = ReferenceEvaluator(load_from_string(content)).run(None, make_inputs(session, table))
    assert_outputs_match(outputs, detector, table)


def test_model_declares_only_standard_opsets():
    from onnx import load_from_string

    model = load_from_string(get_mixed_export()[2])
    assert {opset.domain: opset.version for opset in model.opset_import} == {"": 17, "ai.onnx.ml": 3}


def test_metadata_repeats_the_doc_string_of_each_input():
    from onnx import load_from_string

    _, session, content = get_mixed_export()
    descriptions = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
    assert descriptions == {item.name: item.doc_string for item in load_from_string(content).graph.input}
    assert "Europe/Berlin" in descriptions["opened"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scaling_is_bit_exact(dtype):
    from gpu_sampling.utils.onnx_graph import Graph, run_model

    rng = np.random.default_rng(0)
    X = np.column_stack([rng.lognormal(0, 2, 5000), -rng.lognormal(size=5000), rng.normal(size=(5000, 2))])
    X[::50, 2], X[::70, 3], X[::90, 0] = -9999, np.nan, np.nan
    scaler, graph = RobustScaler.fit(FeatureBatch(X := X.astype(dtype))), Graph()
    graph.add_output("features", scaler.build_onnx(graph.add_input("X", dtype, ("n", 4))), ("n", None))
    assert_array_equal(run_model(graph.make_model(), {"X": X})["features"], scaler.transform(X, cpu))


@pytest.mark.parametrize(
    ("first_zone", "second_zone"),
    [(None, None), ("America/New_York", "Asia/Kolkata"), ("America/New_York", None), (None, "Europe/Berlin")],
)
def test_two_timestamps_match_detector(first_zone, second_zone):
    table = make_numbers(opened=make_times(0, first_zone), closed=make_times(1, second_zone))
    assert_export_matches(make_job(table), table)


@pytest.mark.parametrize("transition", ["2024-03-31 01:00", "2035-10-28 01:00", "1996-10-27 01:00"])
def test_daylight_saving_starts_at_the_right_second(transition):
    detector, session, _ = get_mixed_export()
    times = pd.Timestamp(transition, tz="UTC") + pd.to_timedelta([-1, 0, 1], unit="s")
    table = make_mixed_table()[:3].assign(opened=times)
    assert_allclose(
        session.run(None, make_inputs(session, table))[0], detector.decision_function(table), atol=2e-5
    )


def test_text_file_matches_detector():
    times = make_times()
    table = make_numbers(day=times.dt.strftime("%d/%m/%Y"), clock=times.dt.strftime("%H:%M"))
    table["timestamp"] = (make_times(1) - pd.Timestamp(0)).dt.total_seconds().astype(int)
    table.to_csv("pool.csv", index=False, sep=";", decimal=",")
    job = make_job("pool.csv")
    inputs = job.detector.make_onnx_inputs("pool.csv")
    assert_array_equal(inputs["clock"], times.dt.hour * 3600 + times.dt.minute * 60)
    assert_outputs_match(export_session(job).run(None, inputs), job.detector, "pool.csv")


def test_declared_missing_values_match_detector():
    table = make_numbers(site=np.resize(["a", "b", "unknown"], ROW_COUNT))
    table.loc[::9, "speed"] = -1
    assert_export_matches(make_job(table, options=gs.ReadOptions(missing=["-1", "unknown"])), table)


def test_table_of_one_category_matches_detector():
    table = pd.DataFrame({"site": np.where(Y, "east", np.resize(["north", "south", "west", "x"], ROW_COUNT))})
    assert_export_matches(make_job(table, keep=["site"]), table)


def test_added_part_contributes_its_spellings():
    job = make_job(make_numbers(site=np.resize(["north", "south"], ROW_COUNT)))
    added = make_numbers(site=np.resize(["nOrTh", "east"], ROW_COUNT), speed=np.sin(range(ROW_COUNT)))
    job.add(added)
    assert_export_matches(job, added)


@pytest.mark.parametrize("convert", [np.float32, np.float64, sparse.csr_array])
def test_array_is_one_input(convert):
    job = make_job(X := convert(make_numbers().to_numpy()))
    inputs = {"X": X.toarray() if sparse.issparse(X) else X}
    assert_outputs_match(export_session(job).run(None, inputs), job.detector, X)


def test_column_names_do_not_collide_with_other_names():
    table = make_numbers(a=np.arange(ROW_COUNT) % 7 / 2, b=np.arange(ROW_COUNT) % 11 / 2)
    table.columns = ["score", "score_original", "_1", "Flagged"]
    names = [item.name for item in export_session(make_job(table)).get_inputs()]
    assert names == ["score_original_original", "score_original", "_1", "Flagged"]


def test_history_features_are_inputs():
    events = make_events(n_rows=ROW_COUNT).sort_values("time")
    job, later = make_job(events[:500], entity_columns=ENTITIES, time_column="time"), events[500:]
    outputs = export_session(job).run(None, job.detector.make_onnx_inputs(later, history=events[:500]))
    assert_outputs_match(outputs, job.detector, later, history=events[:500])


def test_current_threshold_is_exported():
    job = make_job(table := make_numbers())
    job.set_threshold(flags=100)
    assert_export_matches(job, table)


def test_job_without_labels_gives_outlier_scores():
    assert_export_matches(gs.Job(make_numbers(), random_state=0), make_numbers())


def make_job_with_kinds():
    job, table = gs.Job(make_numbers(), random_state=0), make_numbers()
    kinds = np.where(table["speed"] > 0.3, "fast", np.where(table["speed"] < -0.3, "slow", None))
    job.learn(range(400), Y[:400], kinds=kinds[:400])
    return job


def test_kinds_match_detector():
    job, table = make_job_with_kinds(), make_numbers()
    session = export_session(job, kinds=True)
    kinds, *columns = session.run(
        ["kind", "probability_fast", "probability_slow"], make_inputs(session, table)
    )
    assert_array_equal(kinds, job.detector.predict_kind(table))
    assert_allclose(np.transpose(columns), job.detector.predict_kind_proba(table), atol=2e-3)


def test_kinds_are_omitted_by_default(caplog):
    assert [item.name for item in export_session(make_job_with_kinds()).get_outputs()] == OUTPUT_NAMES
    assert "kinds=True" in caplog.text


def test_kinds_need_labels_with_a_kind():
    with pytest.raises(gs.InputError, match="needs positive labels with a kind"):
        make_job(make_numbers()).export_onnx("model.onnx", kinds=True)


def test_free_text_is_refused_by_name():
    job = make_job(make_numbers(note=make_messages(ROW_COUNT)[0]))
    with pytest.raises(gs.InputError, match=r"'note' \(free text\).*ignore=\['note'\]"):
        job.export_onnx("model.onnx")


def test_embedded_text_is_refused_by_name(monkeypatch):
    install_fake_model(monkeypatch)
    job = make_job(make_numbers(note=make_messages(ROW_COUNT)[0]), embedding_model=MODEL)
    with pytest.raises(gs.InputError, match=r"'note' \(free text\)"):
        job.export_onnx("model.onnx")


def test_wide_sparse_matrix_is_refused():
    job = make_job(sparse.random_array((ROW_COUNT, 300), density=0.05, format="csr", rng=0))
    with pytest.raises(gs.InputError, match="sparse matrix"):
        job.export_onnx("model.onnx")


@pytest.mark.parametrize(
    ("owner", "method_name", "distort", "output_name"),
    [
        (Scorer, "build_onnx", lambda tensor: tensor + 0.002, "score"),
        (Calibration, "build_onnx", lambda tensor: tensor * 0.9, "probability"),
        (RangeCheck, "build_onnx", lambda tensor: tensor & False, "in_range"),
    ],
)
def test_disagreement_writes_nothing(owner, method_name, distort, output_name, monkeypatch, tmp_path):
    method = getattr(owner, method_name)
    monkeypatch.setattr(owner, method_name, lambda *arguments: distort(method(*arguments)))
    with pytest.raises(gs.InputError, match=f"Nothing was written.*'{output_name}'"):
        make_job(make_numbers()).export_onnx("model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_warns_of_category_names(caplog):
    make_job(make_numbers()).export_onnx("model.onnx")
    assert "model.onnx holds category names" in caplog.text


def test_other_file_is_replaced_only_with_force(tmp_path):
    (path := tmp_path / "model.onnx").write_text("notes")
    with pytest.raises(gs.InputError, match="force=True"):
        (job := make_job(make_numbers())).export_onnx(path)
    job.export_onnx(path, force=True)
    job.export_onnx(path)  # its own output
    assert path.stat().st_size > 1000


@pytest.mark.parametrize("path", ["pool.csv", "job/job.json", "missing/model.onnx"])
def test_invalid_path_is_refused_with_force(path):
    make_numbers().to_csv("pool.csv", index=False)
    with pytest.raises(gs.InputError, match=path):
        gs.Job("pool.csv", directory="job").export_onnx(path, force=True)


def test_model_is_no_more_readable_than_the_table(tmp_path):
    make_numbers().to_csv("pool.csv", index=False)
    (tmp_path / "pool.csv").chmod(0o600)
    make_job("pool.csv").export_onnx("model.onnx")
    assert stat.S_IMODE((tmp_path / "model.onnx").stat().st_mode) == 0o600


def test_missing_extra_names_the_installation_command(monkeypatch):
    for name in ("gpu_sampling.utils.onnx_graph", "gpu_sampling.detector.onnx_export.graph"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(gs.InputError, match=r"needs onnx.*gpu_sampling\[onnx\]"):
        make_job(make_numbers()).export_onnx("model.onnx")


@pytest.mark.parametrize(
    "convert",
    [
        lambda times: times.astype("datetime64[s]").astype("int64"),
        lambda times: times.astype("datetime64[ms]").astype("int64"),
        lambda times: times.astype("datetime64[ns]").astype("int64"),
        lambda times: times.astype("datetime64[s]").astype("int64") / 86_400 + 25_569,
        lambda times: times.dt.strftime("%Y%m%d").astype("int64"),
        lambda times: times.dt.strftime("%Y%m%d%H%M%S").astype("int64"),
    ],
    ids=["seconds", "milliseconds", "nanoseconds", "serial days", "date digits", "time digits"],
)
def test_numeric_timestamps_are_fed_unchanged(convert):
    table = make_numbers(created_date=convert(make_times()), closed_date=convert(make_times(seed=1)))
    session = export_session(job := make_job(table))
    assert "'created_date' (" in job.describe().partition("Dates and times")[2]
    table["closed_date"] = table["closed_date"].mask(table.index % 9 == 0)
    outputs = session.run(None, {name: table[name].to_numpy(float) for name in table})
    assert_outputs_match(outputs, job.detector, table)


def test_make_onnx_inputs_normalises_spellings_that_the_pool_lacks():
    table = make_numbers(site=np.resize(["north", "south", "501"], ROW_COUNT))
    session = export_session(job := make_job(table))
    job.detector.save("detector.npz")
    table["site"] = np.resize(["nOrth   ", "south\t", "00501", "west"], ROW_COUNT)
    outputs = session.run(None, gs.load("detector.npz").make_onnx_inputs(table))
    assert_outputs_match(outputs, job.detector, table)


def test_export_creates_no_telemetry_device_id(tmp_path):
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    code = "import gpu_sampling as gs; gs.Job(gs.paper_pool(500)[0]).export_onnx('model.onnx')"
    subprocess.run([sys.executable, "-c", code], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["model.onnx"]
