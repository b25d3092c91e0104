"""Detecting changes to the pool of an open job."""

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs

X, Y = gs.paper_pool(3000, 2)
WRITERS = {
    "npy": np.save,
    "csv": lambda path, X: pd.DataFrame(X, columns=["a", "b"]).to_csv(path, index=False),
    "parquet": lambda path, X: pd.DataFrame(X, columns=["a", "b"]).to_parquet(path),
}


def assert_change_detected(job, rows):
    for operation in (
        lambda: job.pick(5),
        lambda: job.audit(5),
        lambda: job.suspects(5),
        job.estimate,
        lambda: job.learn(rows, Y[rows]),
    ):
        with pytest.raises(gs.InputError, match="changed since the job began"):
            operation()
    assert not job.labels


@pytest.mark.parametrize("directory", [None, "job"])
@pytest.mark.parametrize("suffix", WRITERS)
def test_reordered_file_is_rejected_until_restored(tmp_path, suffix, directory):
    path = tmp_path / f"pool.{suffix}"
    WRITERS[suffix](path, X)
    job = gs.Job(path, directory=tmp_path / directory if directory else None)
    rows = job.pick(20)
    WRITERS[suffix](path, X[::-1])
    assert_change_detected(job, rows)
    WRITERS[suffix](path, X)
    assert job.learn(rows, Y[rows]).labelled == 20


@pytest.mark.parametrize("is_memmap", [False, True])
def test_swapped_queried_rows_are_detected(tmp_path, is_memmap):
    np.save(tmp_path / "pool.npy", X)
    pool = np.load(tmp_path / "pool.npy", mmap_mode="r+" if is_memmap else None)
    job = gs.Job(pool)
    rows = job.pick(20)
    pool[rows[:2]] = pool[rows[1::-1]]
    assert_change_detected(job, rows)


@pytest.mark.filterwarnings("ignore:The inplace keyword")
@pytest.mark.parametrize("ignore_index", [False, True])
def test_frame_may_gain_a_column_but_not_be_sorted(ignore_index):
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(site=np.where(X[:, 1] > 0, "north", "south"))
    job = gs.Job(frame)
    frame["note"] = "seen"
    rows = job.pick(20)
    frame.sort_values("a", inplace=True, ignore_index=ignore_index)
    assert_change_detected(job, rows)


def test_series_of_vectors_is_accepted_as_unchanged():
    job = gs.Job(pd.Series(list(X[:300])), random_state=0)
    job.learn(range(50), Y[:50])
    assert len(job.pick(3)) == 3
