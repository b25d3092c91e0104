import io
import subprocess
import sys
from functools import reduce

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gpu_sampling as gs
from gpu_sampling.utils.serialization import read_archive, write_archive

X, Y = gs.paper_pool(3000, 3)
FRAME = pd.DataFrame(X * [1, 1e6, 1] + [0, 0, 300], columns=list("abc"), index=np.arange(3000) * 7)
FRAME = FRAME.assign(kind=np.resize(["x", "y", "z"], 3000), b=FRAME.b.mask(np.arange(3000) % 20 == 0))


def train_detector(pool):
    job = gs.Job(pool, random_state=0)
    for row_count in (40, 30, 30):
        rows = job.pick(row_count)
        job.learn(rows, Y[rows])
    return job.detector


@pytest.fixture(scope="module")
def detector():
    return train_detector(FRAME)


@pytest.fixture
def detector_path(detector, tmp_path):
    detector.save(tmp_path / "detector")
    return tmp_path / "detector"


def test_columns_are_matched_by_name_and_index_is_preserved(detector, tmp_path):
    scores = detector.decision_function(FRAME)
    assert gs.measures(Y, scores > 0).f1 > 0.85
    pd.testing.assert_index_equal(scores.index, FRAME.index)
    shuffled = FRAME[["kind", "c", "a", "b"]].assign(extra=1)
    shuffled.to_csv(tmp_path / "new.csv", index=False)
    for table in (shuffled, pl.from_pandas(shuffled), tmp_path / "new.csv"):
        np.testing.assert_allclose(detector.decision_function(table), scores, atol=1e-4)
    with pytest.raises(gs.InputError, match="'c'"):
        detector.predict(FRAME.drop(columns="c"))


def test_array_detector_accepts_any_table_of_equal_width():
    detector = train_detector(X)
    for table in (X.astype(np.float32), X.tolist(), pd.DataFrame(X, columns=list("pqr"))):
        np.testing.assert_allclose(
            detector.decision_function(table), detector.decision_function(X), atol=1e-3
        )
    with pytest.raises(gs.InputError, match="2 columns"):
        detector.predict(X[:, :2])


def test_out_of_distribution_rows_are_not_in_range(detector):
    assert detector.in_range(FRAME).mean() > 0.98
    assert detector.in_range(FRAME[Y == 1]).mean() > 0.9
    for columns in ({"c": FRAME.c - 273}, {"kind": "new"}, {"a": np.nan}, {"a": np.inf}):
        assert not detector.in_range(FRAME.assign(**columns)).any()


def test_loaded_detector_scores_identically_without_importing_sklearn(detector, detector_path, tmp_path):
    loaded = gs.load(detector_path)
    for method in ("decision_function", "predict", "in_range"):
        pd.testing.assert_series_equal(
            getattr(loaded, method)(FRAME), getattr(detector, method)(FRAME), check_exact=True
        )
    FRAME.to_parquet(tmp_path / "new.parquet", index=False)
    code = """
import sys, gpu_sampling as gs
print(gs.load(sys.argv[1]).predict(sys.argv[2]).sum(), "sklearn" in sys.modules)
"""
    stdout = subprocess.check_output(
        [sys.executable, "-c", code, detector_path, tmp_path / "new.parquet"], text=True
    )
    assert stdout.split() == [str(detector.predict(FRAME).sum()), "False"]


def test_truncated_and_unrelated_files_are_rejected(detector_path):
    valid, unrelated, pickled = detector_path.read_bytes(), io.BytesIO(), io.BytesIO()
    np.savez(unrelated, X=X)
    np.savez(pickled, header=np.array([{}], object))
    truncated = [valid[:size] for size in range(0, len(valid), 499)]
    for content in [*truncated, b"a,b\n", unrelated.getvalue(), pickled.getvalue()]:
        detector_path.write_bytes(content)
        with pytest.raises(gs.InputError, match="not a gpu_sampling detector"):
            gs.load(detector_path)
    with pytest.raises(gs.InputError, match="Cannot read"):
        gs.load(detector_path.with_name("absent"))


@pytest.mark.parametrize(
    ("key_path", "corrupt", "message"),
    [
        ("version", lambda version: version + 1, "Upgrade"),
        ("scorer.model.screen.support", lambda support: support[:, 1:], "damaged"),
        ("scorer.scaling.gap_columns", lambda columns: columns + 99, "damaged"),
        ("scorer.model.screen.coefficients", lambda coefficients: coefficients * np.nan, "damaged"),
        ("scorer.model.cascade", lambda numbers: numbers[[1, 0, 2, 3, 4]], "damaged"),
        ("scorer.model.densities.spreads", np.negative, "damaged"),
        (
            "scorer.model.members",
            lambda members: [member | {"reads_densities": False} for member in members],
            "damaged",
        ),
        ("range.mixture.covariances", np.negative, "damaged"),
    ],
)
def test_invalid_arrays_and_newer_formats_are_rejected(detector_path, key_path, corrupt, message):
    state = read_archive(detector_path)
    *parents, name = key_path.split(".")
    parent = reduce(dict.get, parents, state)
    parent[name] = corrupt(parent[name])
    write_archive(detector_path, state)
    with pytest.raises(gs.InputError, match=message):
        gs.load(detector_path)
