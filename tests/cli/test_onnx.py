"""The commands `export-onnx` and `onnx-inputs`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_tools import N_ROWS, parse_csv
from history_tables import ENTITIES, make_events
from numpy.testing import assert_allclose

import gpu_sampling as gs


@pytest.mark.parametrize(
    ("arguments", "expected_path"),
    [((), "job/detector.onnx"), (("a.onnx",), "a.onnx"), (("-o", "b.onnx"), "b.onnx")],
)
def test_export_prints_the_path_that_it_wrote(onnx_runtime, cli, labels, arguments, expected_path):
    assert cli("export-onnx", "--job", "job", *arguments) == expected_path
    inputs = onnx_runtime.InferenceSession(expected_path).get_inputs()
    assert [item.name for item in inputs] == ["site", "heat", "speed", "noise"]


def test_export_names_the_force_flag(onnx_runtime, cli, labels):
    Path("a.onnx").write_text("notes")
    assert "--force" in cli.expect_error("export-onnx", "--job", "job", "a.onnx")


def test_inputs_follow_the_row_id(cli, labels):
    cli("report", "--job", "job")
    assert cli.get_exit_code("onnx-inputs", "job/detector.npz", "parts.csv") == 0
    records = parse_csv(cli.out)
    assert (len(records), list(records[0])) == (N_ROWS, ["part id", "site", "heat", "speed", "noise"])


def test_inputs_with_history_feed_the_model(onnx_runtime, cli, monkeypatch):
    monkeypatch.setattr("gpu_sampling.detector.onnx_export.inputs._BATCH_VALUES", 2000)
    events = make_events(n_rows=600).sort_values("time")
    events["vector"] = list(np.random.default_rng(0).normal(size=(600, 4)))
    events[:400].to_parquet("past.parquet", index=False)
    events[400:].to_parquet("new.parquet", index=False)
    job = gs.Job("past.parquet", entity_columns=ENTITIES, time_column="time", random_state=0)
    job.learn(range(200), np.arange(200) % 10 == 0)
    job.detector.save("detector.npz")
    job.export_onnx("detector.onnx")
    arguments = "detector.npz", "new.parquet", "--history", "past.parquet", "-o", "inputs.parquet"
    assert cli.get_exit_code("onnx-inputs", *arguments) == 0
    inputs = {name: np.stack(cells.tolist()) for name, cells in pd.read_parquet("inputs.parquet").items()}
    scores = onnx_runtime.InferenceSession("detector.onnx").run(["score"], inputs)[0]
    assert_allclose(scores, job.detector.decision_function("new.parquet", history="past.parquet"), atol=5e-4)
