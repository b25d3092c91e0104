"""Job directories and detectors in format 2, with their expected values.

Never regenerate the sample files. Their tables are synthetic: a row is positive if its index ends in 7.
No sample uses skops, whose files may not load under another version of scikit-learn.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from format_records import (
    compute_features_and_strata,
    compute_outputs,
    get_state_record,
    is_rare,
    unpack_samples,
)
from scipy import sparse

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.job.job import get_context

SAMPLES = Path(__file__).parent / "version_2"
ARRAY_DETECTORS = ["forest", "boosted", "linear", "rbf", "polynomial", "untaught"]
POOLS = {
    "table": lambda: "table/pool",
    "embedding": lambda: "embedding.jsonl",
    "sparse": lambda: sparse.load_npz("sparse.npz"),
    **dict.fromkeys(ARRAY_DETECTORS, lambda: np.load("array/X.npy")),
}
JOBS = {
    "table": lambda: gs.Job(directory="table/job"),
    "array": lambda: gs.Job(np.load("array/X.npy"), directory="array/job"),
}


@pytest.fixture(autouse=True)
def unpacked_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_samples(SAMPLES, tmp_path / "moved"))


@pytest.mark.parametrize("name", POOLS)
def test_loaded_and_resaved_detector_match_expected_outputs(name):
    X, detector = POOLS[name](), gs.load(f"detectors/{name}.npz")
    detector.save("resaved.npz")
    for loaded in (detector, gs.load("resaved.npz")):
        np.testing.assert_allclose(compute_outputs(loaded, X), np.load(f"detectors/{name}.npy"), atol=1e-3)


def test_detector_keeps_its_pool_summary():
    detector, X = gs.load("detectors/forest.npz"), np.load("array/X.npy")
    assert not detector.drift(X).drifted
    assert detector.drift(X * [1, 5, 1]).columns == ["1"]
    assert detector.explain(X[7:8])[0].startswith("column 0 = ")


@pytest.mark.parametrize("name", JOBS)
def test_job_state_matches_expected(name, caplog):
    job = JOBS[name]()
    assert get_state_record(job) == json.loads(Path(name, "expected.json").read_bytes())
    actual = compute_features_and_strata(job)
    expected = {key: np.load(f"{name}/{key}.npy") for key in actual}
    np.testing.assert_allclose(actual["encoded"], expected["encoded"], rtol=1e-5, atol=1e-5)
    assert actual["strata"].shape == expected["strata"].shape
    assert np.mean(actual["strata"] == expected["strata"]) > 0.99  # rounding may move a row across a boundary
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert all("upgraded from format 2 to 3" in message for message in warnings)


@pytest.mark.parametrize("name", JOBS)
def test_job_estimates_and_resumes(name):
    job = JOBS[name]()
    before, estimate = dict(job.labels), job.estimate()
    assert estimate.audited == len(get_context(job).state.held_out_rows)
    assert estimate.audited > 0
    assert job.estimate(part=0).positives.value == pytest.approx(len(job.parts[0]) / 10, rel=0.5)
    for query in (job.pick, job.audit):
        rows = query(5)
        job.learn(rows, is_rare(rows))
    labels = JOBS[name]().labels
    assert len(labels) == len(before) + 10
    assert labels.items() >= before.items()


def test_job_keeps_its_learner_and_threshold():
    detector = JOBS["array"]().detector
    assert "RandomForestClassifier" in detector.describe()
    assert detector.target == gs.load("detectors/forest.npz").target
    assert detector.target != ""


@pytest.mark.parametrize("sheet", ["filled.xlsx", "filled.csv"])
def test_pending_sheet_is_imported_with_stored_class_names(sheet):
    before = JOBS["table"]().labels
    assert main(["learn", f"table/{sheet}", "--job", "table/job"]) == 0
    new_labels = dict(JOBS["table"]().labels.items() - before.items())
    assert len(new_labels) == 5
    assert list(new_labels.values()) == is_rare(list(new_labels)).tolist()
