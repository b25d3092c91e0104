"""Job directories and detectors in format 3, with their expected values.

Never regenerate the sample files. Their tables are synthetic: an event is positive if its index ends in 7.
The text sample was embedded by the fake model of embedding_tools.py, whose vectors must never change.

- events: IDs, a label column, history features, a table that was sorted after its first sheet, renamed
  classes, the page's settings, kinds, a dispute and a stopped audit.
- review: a finished review, with a log tail.
- text: an embedding model, and kinds.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from embedding_tools import install_fake_model
from format_records import (
    compute_features_and_strata,
    compute_outputs,
    get_version_3_record,
    is_rare,
    unpack_samples,
)

import gpu_sampling as gs
from gpu_sampling.cli import main

JOB_NAMES = ["events", "review", "text"]
DETECTOR_INPUTS = {"events": ("events/next.csv", "events/pool.csv"), "text": ("text/pool.csv", None)}


@pytest.fixture(autouse=True)
def unpacked_samples(tmp_path, monkeypatch):
    install_fake_model(monkeypatch)
    monkeypatch.chdir(unpack_samples(Path(__file__).parent / "version_3", tmp_path / "moved"))


@pytest.mark.parametrize("name", DETECTOR_INPUTS)
def test_loaded_and_resaved_detector_match_expected_outputs(name):
    (X, history), detector = DETECTOR_INPUTS[name], gs.load(f"detectors/{name}.npz")
    detector.save("resaved.npz")
    for loaded in (detector, gs.load("resaved.npz")):
        outputs = [compute_outputs(loaded, X, history), loaded.predict_kind_proba(X, history=history)]
        np.testing.assert_allclose(np.column_stack(outputs), np.load(f"detectors/{name}.npy"), atol=1e-3)


def test_detector_keeps_its_kinds_id_column_and_metrics():
    detector = gs.load("detectors/events.npz")
    assert detector.kinds_.tolist() == ["large", "small"]
    assert detector.id_column == "order_id"
    assert "precision" in detector.performance


@pytest.mark.parametrize("name", JOB_NAMES)
def test_job_state_matches_expected(name):
    job = gs.Job(directory=f"{name}/job")
    assert get_version_3_record(job) == json.loads(Path(name, "expected.json").read_bytes())


@pytest.mark.parametrize("name", JOB_NAMES)
def test_job_features_and_strata_match_expected(name):
    actual = compute_features_and_strata(gs.Job(directory=f"{name}/job"))
    np.testing.assert_allclose(actual["encoded"], np.load(f"{name}/encoded.npy"), rtol=1e-5, atol=1e-5)
    expected_strata = np.load(f"{name}/strata.npy")
    assert actual["strata"].shape == expected_strata.shape
    # Rounding may move a row across a boundary.
    assert np.count_nonzero(actual["strata"] != expected_strata) <= 0.01 * expected_strata.size


@pytest.mark.parametrize("name", JOB_NAMES)
def test_job_resumes(name):
    job = gs.Job(directory=f"{name}/job")
    before, rows = dict(job.labels), job.pick(5)
    job.learn(rows, is_rare(rows))
    assert gs.Job(directory=f"{name}/job").labels == before | dict(zip(rows, is_rare(rows), strict=True))


def test_stopped_audit_counts_in_the_estimate():
    assert gs.Job(directory="events/job").estimate().audited == 40 + 15


def test_sheet_of_the_former_row_order_and_class_names_is_imported():
    assert main(["learn", "events/filled.csv", "--job", "events/job"]) == 0
    rows = pd.read_csv("events/filled.csv")["order_id"].str.removeprefix("A").astype(int)
    labels = gs.Job(directory="events/job").labels
    assert [labels[row] for row in rows] == is_rare(rows).tolist()
