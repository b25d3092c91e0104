"""Changing a job's feature columns keeps its labels."""

import numpy as np
import pandas as pd
import pytest
from cli_tools import HEADER, IS_RARE, make_table_rows, read_stored_labels

import gpu_sampling as gs
from gpu_sampling.cli import main

FRAME = pd.DataFrame(make_table_rows(), columns=HEADER).astype(dict.fromkeys(HEADER[2:], float))


def create_audited_job(X, **settings):
    job = gs.Job(X, random_state=0, **settings)
    for query in (job.pick, job.audit):
        rows = query(30)
        job.learn(rows, IS_RARE[rows])
    return job


@pytest.mark.parametrize("pool_type", ["frame", "frame in a directory", "file", "array"])
def test_changed_columns_match_a_new_job_with_the_same_labels(pool_type, tmp_path):
    FRAME.to_csv(tmp_path / "pool.csv", index=False)
    X = {"file": tmp_path / "pool.csv", "array": FRAME[HEADER[2:]].to_numpy()}.get(pool_type, FRAME)
    ignore = ["2" if pool_type == "array" else "noise"]
    directory = None if pool_type == "frame" else tmp_path / "job"
    job = create_audited_job(X, directory=directory)
    labels, jobs = job.labels, [job]
    if directory:  # `job` was open before the change, and must reload
        jobs += [gs.Job(X, directory=directory, ignore=ignore), gs.Job(X, directory=directory)]
        job.learn([], [])
    else:
        job.choose_columns(ignore=ignore)
    expected = gs.Job(X, random_state=0, ignore=ignore)
    expected.learn(list(labels), list(labels.values()))
    for actual in jobs:
        assert actual.labels == labels
        assert len(actual.rounds) == 2
        assert actual.describe() == expected.describe()
        np.testing.assert_array_equal(
            actual.detector.decision_function(X), expected.detector.decision_function(X)
        )
    rows = job.audit(20)
    job.learn(rows, IS_RARE[rows])
    assert job.estimate().audited == 20
    assert not set(job.pick(5)) & set(job.labels)


def test_equivalent_or_invalid_selection_keeps_the_audit(tmp_path):
    create_audited_job(FRAME, directory=tmp_path, ignore=["noise"])
    for invalid_names in (["nois"], HEADER):
        with pytest.raises(gs.InputError, match=r"lacks|No column"):
            gs.Job(FRAME, directory=tmp_path, ignore=invalid_names)
    for selection in ({"ignore": ["noise", "part id"]}, {"features": ["site", "heat", "speed"]}):
        assert gs.Job(FRAME, directory=tmp_path, **selection).estimate().audited == 30


def test_cli_changes_columns_and_keeps_labels(tmp_path):
    FRAME.to_csv(tmp_path / "pool.csv", index=False)
    directory = tmp_path / "job"
    labels = create_audited_job(tmp_path / "pool.csv", directory=directory).labels
    for flag, expected_features in (
        ("--ignore=site", ["heat", "speed", "noise"]),
        ("--features=site,heat", ["site", "heat"]),
    ):
        assert main(["report", "--job", str(directory), flag]) == 0
        assert gs.load(directory / "detector.npz").feature_names_in_.tolist() == expected_features
    assert read_stored_labels(directory) == labels
