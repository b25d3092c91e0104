"""Every input type gives the same results as an in-memory NumPy array."""

import gc
import subprocess
import sys
import threading
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpu_sampling as gs
from gpu_sampling.execution import open_pool, progress
from gpu_sampling.job.job import get_context

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

METHODS = ["adaptive", "2rs", "srs"]
BOUNDARIES = [0, 1, 700, 700, 5000, 12_000]  # uneven, and empty at both ends and in the middle


def to_dask_array(X, boundaries=BOUNDARIES, columns=-1):
    sizes = tuple(np.diff([0, *boundaries, len(X)]).tolist())
    return da.from_array(X, chunks=(sizes, columns)[: X.ndim])


def to_dask_frame(frame, boundaries=BOUNDARIES):
    partitions = [frame.iloc[start:stop] for start, stop in pairwise([0, *boundaries, len(frame)])]
    return dd.from_delayed([dask.delayed(partition) for partition in partitions], meta=frame.iloc[:0])


def to_frame(X):
    return pd.DataFrame(X, columns=[f"x{j}" for j in range(X.shape[1])])


def make_mixed_frame(X):
    """A category in only one partition, missing values, an ID, and a column that is missing at first."""
    frame, rng = to_frame(X), np.random.default_rng(1)
    frame["x1"] = frame["x1"].mask(rng.random(len(X)) < 0.1)
    frame["site"] = pd.array(rng.choice(["north", "south", None], len(X)), dtype="string")
    frame.loc[9000:9003, "site"] = "east"
    frame["group"] = pd.Categorical(rng.choice(["a", "b"], len(X)))
    frame["count"] = pd.array(rng.poisson(3, len(X)), dtype="Int64")
    frame.loc[800:900, "count"] = pd.NA
    frame["id"] = np.arange(len(X))
    frame["late"] = np.where(np.arange(len(X)) > 8000, rng.normal(size=len(X)), np.nan)
    return frame


@pytest.fixture
def inputs(labelled_pool, write_parquet_files, tmp_path):
    X = labelled_pool[0]
    np.save(tmp_path / "pool.npy", X)
    to_frame(X).to_csv(tmp_path / "pool.csv", index=False)
    padded = to_dask_array(np.insert(X, [5, 5, 9000], np.inf, axis=0))
    return {
        "memmap": np.load(tmp_path / "pool.npy", mmap_mode="r"),
        "npy": tmp_path / "pool.npy",
        "csv": tmp_path / "pool.csv",
        "parquet": write_parquet_files(X, [10, 4000, 4000]),
        "uneven, chunked by column": to_dask_array(X, columns=2),
        "unknown sizes": padded[padded[:, 0] < np.inf],
        "frame": to_dask_frame(to_frame(X)),
    }


def test_single_partition_uses_all_threads_without_cluster(set_block_size):
    set_block_size(100, threads=2)
    X = np.arange(400.0).reshape(-1, 2)
    barrier = threading.Barrier(2, timeout=20)

    def get_first_column(block):
        if len(block.values) > 1:  # skips the dummy row that gives the result's dtype
            barrier.wait()
        return block.values[:, 0]

    with dask.config.set(scheduler="threads"):
        np.testing.assert_array_equal(
            open_pool(to_dask_array(X, boundaries=[0])).map_rows(get_first_column), X[:, 0]
        )


def run_rounds(data, y, round_count=2):
    job, queries = gs.Job(data, random_state=3), []
    for _ in range(round_count):
        rows = job.pick(20)
        job.learn(rows, y[rows])
        queries.append(rows.tolist())
    assert job.detector.training.positive_count
    return job, [*queries, job.suspects(10).tolist()]


@pytest.mark.parametrize("method", METHODS)
def test_sample_is_independent_of_input_type(client, labelled_pool, inputs, method):
    expected = gs.sample(labelled_pool[0], 50, method, random_state=1, exclude=range(0, 12_000, 7))
    for name, data in inputs.items():
        actual = gs.sample(data, 50, method, random_state=1, exclude=range(0, 12_000, 7))
        assert actual.indices.tolist() == expected.indices.tolist(), name
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, rtol=1e-12, err_msg=name)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 3000), max_size=20).map(sorted), st.sampled_from(METHODS), st.integers(1, 3))
def test_sample_is_independent_of_partitioning(labelled_pool, boundaries, method, columns):
    X = labelled_pool[0][:3000]
    actual, expected = (
        gs.sample(x, 30, method, random_state=0) for x in (to_dask_array(X, boundaries, columns), X)
    )
    assert actual.indices.tolist() == expected.indices.tolist()


def test_job_rounds_are_independent_of_input_type(client, labelled_pool, inputs):
    X, y = labelled_pool
    expected = run_rounds(X, y)[1]
    for name in ("memmap", "parquet", "unknown sizes", "frame"):
        assert run_rounds(inputs[name], y)[1] == expected, name


def test_tail_set_is_independent_of_input_type(client, labelled_pool, inputs):
    def find_tail_rows(source):
        return get_context(gs.Job(source, random_state=0)).statistics.get_or_find_tail_set().rows.tolist()

    expected = find_tail_rows(labelled_pool[0])
    for name, source in inputs.items():
        assert find_tail_rows(source) == expected, name


def test_audit_and_estimate_match_on_cluster(client, labelled_pool, inputs):
    X, y = labelled_pool
    results = []
    for data in (X, inputs["parquet"], inputs["frame"]):
        job = run_rounds(data, y, 1)[0]
        rows = job.audit(30)
        job.learn(rows, y[rows])
        results.append((rows.tolist(), round(job.estimate().positives.value, 6)))
    assert results[1] == results[0]
    assert results[2] == results[0]


def test_job_created_on_cluster_reopens_locally(cluster, inputs, tmp_path):
    with gs.connected(cluster):
        rows = gs.Job(inputs["parquet"], directory=tmp_path / "job").pick(5)
    for path in inputs["parquet"].iterdir():
        path.touch()  # so that the workers' checksums are compared with this process's
    assert get_context(gs.Job(directory=tmp_path / "job")).state.queried.tolist() == rows.tolist()


def test_mixed_dask_frame_matches_pandas(client, labelled_pool):
    X, y = labelled_pool
    frame = make_mixed_frame(X)
    local_job, expected_queries = run_rounds(frame, y)
    job, queries = run_rounds(to_dask_frame(frame), y)
    dask_input, local_input = get_context(job).input, get_context(local_job).input
    assert dask_input.columns == local_input.columns
    assert "site=east" in dask_input.columns.output_names
    assert "late" in dask_input.columns.output_names
    assert queries == expected_queries
    indices = np.array([11_999, 0, 850, 0, 9001])
    assert dask_input.table.take_cells(indices).equals(local_input.table.take_cells(indices))
    sites = dask_input.table.take_cells(np.arange(len(frame)))["site"]
    assert sites.to_pylist() == frame["site"].to_numpy(object, na_value=None).tolist()
    reordered = to_dask_frame(frame[frame.columns[::-1]], [6000])
    scores = job.detector.decision_function(reordered).compute()
    np.testing.assert_allclose(scores, local_job.detector.decision_function(frame), atol=1e-4)


def test_file_categories_are_counted_on_cluster(client, labelled_pool, tmp_path):
    frame = make_mixed_frame(labelled_pool[0])
    frame.to_parquet(tmp_path / "mixed.parquet")
    expected = get_context(gs.Job(frame)).input.columns
    assert get_context(gs.Job(tmp_path / "mixed.parquet")).input.columns == expected


@pytest.mark.parametrize("storage", ["persisted array", "persisted frame", "scattered"])
def test_grid_holds_reference_to_cluster_data(client, labelled_pool, storage):
    X = labelled_pool[0]

    def upload_data():
        if storage == "scattered":
            return da.from_delayed(dask.delayed(client.scatter(X)), X.shape, X.dtype) + 0
        return (to_dask_array(X) if storage == "persisted array" else to_dask_frame(to_frame(X))).persist()

    grid = gs.Grid(upload_data())
    lazy_cells = gs.Grid(upload_data(), "2rs").row_cells()
    gc.collect()
    np.testing.assert_array_equal(lazy_cells.compute(), gs.Grid(X, "2rs").row_cells())
    del lazy_cells
    expected = gs.sample(X, 9, random_state=0, exclude=X[:, 0] > 0)
    actual = grid.sample(9, random_state=0, exclude=to_dask_array(X)[:, 0] > 0)
    assert actual.indices.tolist() == expected.indices.tolist()


def test_ignore_drops_dask_array_columns(labelled_pool):
    X = labelled_pool[0]
    actual = gs.sample(to_dask_array(X), 20, random_state=0, ignore=["1"])
    assert actual.indices.tolist() == gs.sample(X[:, [0, 2]], 20, random_state=0).indices.tolist()


def test_job_reopens_with_different_partitioning(labelled_pool, tmp_path):
    X = labelled_pool[0]
    rows = gs.Job(to_dask_array(X), directory=tmp_path, random_state=0).pick(5)
    reopened = gs.Job(to_dask_array(X, [4000]), directory=tmp_path)
    assert get_context(reopened).state.queried.tolist() == rows.tolist()
    with pytest.raises(gs.InputError, match="does not hold the rows"):
        gs.Job(to_dask_array(X[::-1]), directory=tmp_path)


@pytest.mark.parametrize("weighted", [False, True])
def test_gaussian_mixture_matches_in_memory_fit(client, labelled_pool, weighted):
    X = labelled_pool[0]
    weights = np.random.default_rng(2).random(len(X)) if weighted else None
    expected = gs.GaussianMixture(2, random_state=0).fit(X, sample_weight=weights)
    data = to_dask_frame(to_frame(X)) if weighted else to_dask_array(X, columns=1)
    mixture = gs.GaussianMixture(2, random_state=0)
    mixture.fit(data, sample_weight=to_dask_array(weights, [77]) if weighted else None)
    assert mixture.n_iter_ == expected.n_iter_
    np.testing.assert_allclose(mixture.means_, expected.means_, atol=1e-10)
    np.testing.assert_allclose(mixture.covariances_, expected.covariances_, atol=1e-10)
    np.testing.assert_allclose(mixture.predict_proba(data).compute(), expected.predict_proba(X), atol=1e-9)
    assert mixture.bic(data) == pytest.approx(expected.bic(X))


def test_self_training_accepts_dask_labels(client, labelled_pool):
    X, y = labelled_pool
    partial_labels = np.where(np.arange(len(y)) % 20 == 0, y, -1)
    expected = gs.GatedSelfTrainingClassifier().fit(X, partial_labels)
    model = gs.GatedSelfTrainingClassifier().fit(
        to_dask_array(X), to_dask_frame(pd.DataFrame({"y": partial_labels}), [9])["y"]
    )
    assert model.rounds_ == expected.rounds_
    np.testing.assert_allclose(
        model.decision_function(to_dask_array(X)).compute(), expected.decision_function(X)
    )
    with pytest.raises(gs.InputError, match="one label per row"):
        model.fit(to_dask_array(X), to_dask_array(partial_labels[1:], [5]))


def test_svc_supports_string_labels(client, labelled_pool):
    X, y = labelled_pool
    labels = np.array(["normal", "rare"])[y]
    weights = np.arange(len(y))
    expected = gs.SVC().fit(X[:400], labels[:400])
    svm = gs.SVC().fit(to_dask_array(X[:400], [100]), to_dask_array(labels[:400], [300]))
    predicted = svm.predict(to_dask_array(X))
    assert predicted.chunks == to_dask_array(X).chunks[:1]
    assert predicted.compute().tolist() == expected.predict(X).tolist()
    shifted_labels = np.roll(labels, 1)
    assert svm.score(to_dask_array(X), to_dask_array(shifted_labels, [3]), weights) == pytest.approx(
        expected.score(X, shifted_labels, weights)
    )


def test_gather_above_limit_raises_error(labelled_pool, monkeypatch):
    X, y = labelled_pool
    monkeypatch.setattr("gpu_sampling.execution.dask.cluster.MAX_GATHERED_VALUES", 1000)
    with pytest.raises(gs.InputError, match="at most 1,000 values"):
        gs.SVC().fit(to_dask_array(X), y)
    with pytest.raises(gs.InputError, match="all 12,000 labels, weights"):
        gs.GaussianMixture().fit(to_dask_array(X), sample_weight=to_dask_array(y))


def test_row_wise_results_are_lazy(labelled_pool):
    X, y = labelled_pool
    detector = run_rounds(X, y, 1)[0].detector
    grid = gs.Grid(to_dask_array(X), "2rs")
    reads = []

    def record_read(rows):
        reads.append(len(rows))
        return rows

    instrumented = to_dask_array(X).map_blocks(record_read, meta=X[:0])
    for name in ("decision_function", "predict", "in_range"):
        lazy, expected = getattr(detector, name)(instrumented), getattr(detector, name)(X)
        assert not reads
        assert lazy.dtype == expected.dtype
        np.testing.assert_allclose(lazy.compute(), expected, atol=1e-4)
        reads.clear()
    np.testing.assert_array_equal(grid.row_cells().compute(), gs.Grid(X, "2rs").row_cells())


def test_deep_reduction_keeps_order_and_reports_progress(client):
    pool = open_pool(da.arange(140, chunks=2)[:, None])
    fractions = []
    with progress.track_progress(lambda done, total: fractions.append(done / total)):
        rows = pool.reduce_blocks(lambda block: block.values[:, 0], np.concatenate)
    assert rows.tolist() == list(range(140))
    assert fractions == sorted(fractions)
    assert len(fractions) > 2
    assert fractions[-1] == 1
    assert pool.take_rows(np.array([139, 0, 7, 7])).dense[:, 0].tolist() == [139, 0, 7, 7]


def test_nondeterministic_partition_raises_error(labelled_pool):
    shuffled = to_dask_frame(to_frame(labelled_pool[0])).map_partitions(
        lambda partition: partition.sample(frac=1)
    )
    with pytest.raises(gs.InputError, match="persist"):
        gs.sample(shuffled, 5)
    assert len(gs.sample(shuffled.persist(), 5)) == 5


def make_empty_array_of_unknown_size():
    zeros = da.zeros((5, 2))
    return zeros[zeros[:, 0] > 0]


@pytest.mark.parametrize(
    ("make_collection", "message"),
    [
        (lambda: da.zeros(5), "2-D"),
        (lambda: da.zeros((5, 2), dtype=complex), "real numbers"),
        (make_empty_array_of_unknown_size, "empty"),
        (lambda: to_dask_frame(to_frame(np.zeros((0, 2))), [0]), "no data rows"),
        (lambda: to_dask_frame(to_frame(np.zeros((4, 2))), [2])["x0"], "2-D"),
    ],
)
def test_invalid_collection_raises_error(make_collection, message):
    with pytest.raises(gs.InputError, match=message):
        gs.sample(make_collection(), 1)


def test_dask_is_imported_lazily():
    code = (
        "import sys, gpu_sampling as gs; gs.sample([[0], [1]], 1); gs.connected; print('dask' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
