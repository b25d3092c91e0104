"""Job directories and detectors in format 1. Never regenerate the sample files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import gpu_sampling as gs
from gpu_sampling.job.job import get_context


@pytest.fixture(params=["version_1", "version_1_columns"])
def sample_directory(request, tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "moved"))


def read_labels_file(sample_directory):
    return dict(np.loadtxt(sample_directory / "job" / "labels.csv", int, delimiter=",", skiprows=1).tolist())


def test_detector_scores_are_unchanged(sample_directory):
    scores, in_range = np.loadtxt(sample_directory / "scores.csv", delimiter=",").T
    detector = gs.load(sample_directory / "detector.npz")
    np.testing.assert_allclose(detector.decision_function(sample_directory / "table.csv"), scores, atol=1e-3)
    np.testing.assert_array_equal(detector.in_range(sample_directory / "table.csv"), in_range)


def test_resaved_detector_has_equal_scores_and_no_category_names(sample_directory):
    original = gs.load(sample_directory / "detector.npz")
    original.save(sample_directory / "resaved.npz")
    table = sample_directory / "table.csv"
    content = (sample_directory / "resaved.npz").read_bytes()
    actual = gs.load(sample_directory / "resaved.npz").decision_function(table)
    np.testing.assert_array_equal(actual, original.decision_function(table))
    assert b"example.org" not in content
    assert b'"x"' not in content


def test_job_keeps_its_column_encoding(sample_directory):
    job = gs.Job(directory=sample_directory / "job")
    assert get_context(job).input.columns == gs.load(sample_directory / "detector.npz").columns


def test_job_opens_and_resumes(sample_directory):
    labels = read_labels_file(sample_directory)
    job = gs.Job(directory=sample_directory / "job")
    assert job.labels == labels
    assert [round_.labelled for round_ in job.rounds] == [20, 10, 15]
    assert job.estimate().audited == 15
    assert len(set(job.pick(5)) - set(labels)) == 5


@pytest.mark.parametrize("case", ["totals", "tabs", "folder", "hive", "hive_csv", "index"])
@pytest.mark.parametrize("moved", [False, True])
def test_job_keeps_its_rows_despite_reader_changes(tmp_path, case, moved):
    sample_directory = Path(
        shutil.copytree(Path(__file__).parent / "version_1_files" / case, tmp_path / case)
    )
    labels = read_labels_file(sample_directory)
    features = np.loadtxt(sample_directory / "features.csv", delimiter=",")
    (pool,) = sample_directory.glob("pool*")
    if moved:
        pool = pool.rename(tmp_path / pool.name)
    for data in (pool if moved else None, None, pool):  # migrated, then reopened in the new format
        job = gs.Job(data, directory=sample_directory / "job", options=gs.ReadOptions())
        assert job.labels == labels
        assert get_context(job).pool.n_rows == len(features)
        actual = get_context(job).input.source.take_rows(np.arange(len(features))).dense
        np.testing.assert_array_equal(actual, features)
