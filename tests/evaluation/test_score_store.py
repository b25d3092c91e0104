"""The pool is scored once for each model, and every later result reads the stored scores."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.neighbors import KNeighborsClassifier

import gpu_sampling as gs
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.evaluation import pool_scores, score_store
from gpu_sampling.job.duplicates import count_duplicates
from gpu_sampling.job.job import get_context
from gpu_sampling.preprocessing.feature_store import FeatureStore
from gpu_sampling.reports.files import write_report

X, Y = gs.paper_pool(3000)
LABEL_COUNT = 200


@pytest.fixture
def scored_counts(monkeypatch):
    """The row count of each block that a scan scores. Rescoring on the host is excluded."""
    counts, score_block = [], Scorer.score_block

    def record_block(scorer, block, *, float64=False):
        if not float64:
            counts.append(len(block))
        return score_block(scorer, block, float64=float64)

    monkeypatch.setattr(Scorer, "score_block", record_block)
    return counts


@pytest.fixture
def pool_path(tmp_path):
    path = tmp_path / "pool.csv"
    np.savetxt(path, X, delimiter=",", header="a,b", comments="")
    return path


def create_job(source=X, **options):
    job = gs.Job(source, random_state=0, **options)
    job.learn(range(LABEL_COUNT), Y[:LABEL_COUNT], kinds=np.where(X[:LABEL_COUNT, 0] > 0, "high", "low"))
    return job


def label_rows(job, rows):
    job.learn(rows, Y[rows])


def compute_results(job):
    suspects, audit_rows = job.suspects(30).tolist(), job.audit(60).tolist()
    label_rows(job, audit_rows)
    estimates = [job.estimate(), job.set_threshold(flags=40), job.set_threshold(recall=0.8)]
    return suspects, audit_rows, estimates, str(job.workload()), str(job.plan_audit()), job.review_kinds()


def list_score_files(directory):
    return sorted(Path(directory).rglob("*.scores"))


def raise_disk_full(*_):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("storage", ["array", "file", "dask"])
def test_all_results_share_one_scoring_scan(storage, pool_path, scored_counts):
    expected = compute_results(create_job())
    sources = {"array": X, "file": pool_path}
    source = (
        sources.get(storage) if storage in sources else pytest.importorskip("dask.array").from_array(X, 700)
    )
    scored_counts.clear()
    assert compute_results(create_job(source)) == expected
    subclasses = expected[-1].kinds  # each one's model scores the flagged rows that have no label
    assert sum(scored_counts) == len(X) + len(subclasses) * sum(subclass.likely for subclass in subclasses)


def test_later_commands_and_the_report_read_stored_scores(pool_path, tmp_path, scored_counts):
    directory = tmp_path / "job"
    label_rows(job := create_job(pool_path, directory=directory), job.audit(60))
    scored_counts.clear()
    compute_results(gs.Job(directory=directory))
    job = gs.Job(directory=directory)
    with get_context(job).hold_snapshot():
        write_report(job, 50, "pick --audit")
    assert sum(scored_counts) < len(X) // 2  # the attributions score variants of the top rows
    assert len(list_score_files(directory)) == 1


def test_only_the_current_model_and_audited_models_are_retained(tmp_path, scored_counts):
    job = create_job(directory=tmp_path)
    label_rows(job, job.audit(60))
    (audited_file,) = list_score_files(tmp_path)
    for _ in range(3):
        label_rows(job, job.pick(10))
        scored_counts.clear()
        gs.Job(X, directory=tmp_path).estimate()
        assert sum(scored_counts) == len(X)
        assert audited_file in list_score_files(tmp_path)
        assert len(list_score_files(tmp_path)) == 2


def test_audit_scores_survive_an_added_part(pool_path, tmp_path, scored_counts):
    job = create_job(pool_path, directory=tmp_path / "job")
    label_rows(job, job.audit(60))
    np.savetxt(tmp_path / "later.csv", X[:500] + 0.01, delimiter=",", header="a,b", comments="")
    job.add(tmp_path / "later.csv")
    scored_counts.clear()
    job.estimate()
    assert sum(scored_counts) == len(X) + 500


@pytest.mark.parametrize("content", [None, b"", bytes(4 * len(X))], ids=["deleted", "empty", "overwritten"])
def test_invalid_score_file_is_recomputed(content, tmp_path):
    job = create_job(directory=tmp_path)
    label_rows(job, job.audit(60))
    expected = job.estimate()
    (path,) = list_score_files(tmp_path)
    del job  # unmaps the file
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    assert gs.Job(X, directory=tmp_path).estimate() == expected


def test_scores_past_the_memory_budget_are_streamed_from_a_temporary_file(pool_path, tmp_path, monkeypatch):
    expected = compute_results(create_job(pool_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(score_store, "MEMORY_BUDGET_BYTES", len(X))
    monkeypatch.setattr(pool_scores, "_HOST_BLOCK_ROWS", 400)
    monkeypatch.setattr(pool_scores, "_CHUNK_VALUES", 30)
    job = create_job(pool_path)
    assert compute_results(job) == expected
    assert isinstance(get_context(job).get_evaluator().get_scores().values, np.memmap)
    assert not list_score_files(tmp_path)  # the file has no name


def test_unwritable_cache_falls_back_to_memory(tmp_path, monkeypatch):
    expected, job = compute_results(create_job()), create_job(directory=tmp_path)
    monkeypatch.setattr(FeatureStore, "reset_entries", raise_disk_full)
    assert compute_results(job) == expected


def test_full_temporary_directory_is_reported(pool_path, monkeypatch):
    job = create_job(pool_path)
    monkeypatch.setattr(score_store, "MEMORY_BUDGET_BYTES", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_disk_full)
    with pytest.raises(gs.InputError, match=r"No space left on device.*TMPDIR"):
        job.suspects(5)


def test_score_file_is_no_more_readable_than_the_table(pool_path, tmp_path):
    pool_path.chmod(0o600)
    create_job(pool_path, directory=tmp_path / "job").suspects(5)
    (path,) = list_score_files(tmp_path)
    assert not path.stat().st_mode & 0o077


def test_copied_job_gives_equal_results(tmp_path):
    create_job(directory=tmp_path / "original").suspects(5)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    original, copied = (gs.Job(X, directory=tmp_path / name) for name in ("original", "copy"))
    assert compute_results(copied) == compute_results(original)


def test_each_fit_of_a_host_model_has_its_own_scores(tmp_path):
    job = create_job(directory=tmp_path, learner=KNeighborsClassifier(3))
    for _ in range(3):
        assert job.estimate().flagged == job.detector.predict(X).sum()
        label_rows(job, job.pick(30))


@pytest.mark.parametrize("n", [5, 200, 5000])
@pytest.mark.parametrize("distinct_count", [40, 1500])
def test_suspects_and_their_duplicates_match_brute_force(n, distinct_count, monkeypatch):
    monkeypatch.setattr(pool_scores, "_CHUNK_VALUES", 500)
    originals = np.append(
        np.arange(LABEL_COUNT), np.random.default_rng(0).integers(distinct_count, size=4000) + 180
    )
    job = create_job(X[originals])
    negatives = [row for row, label in job.labels.items() if not label]
    first_rows = LABEL_COUNT + np.unique(originals[LABEL_COUNT:], return_index=True)[1]
    eligible = first_rows[~np.isin(originals[first_rows], negatives)]
    scores = job.detector.decision_function(X[originals])
    suspects = job.suspects(n)
    assert len(set(originals[suspects]) - set(negatives)) == len(suspects)
    np.testing.assert_allclose(scores[suspects], np.sort(scores[eligible])[::-1][:n], atol=1e-5)
    context = get_context(job)
    counts = count_duplicates(context.statistics, context.get_evaluator().get_scores(), suspects)
    assert_array_equal(counts, np.bincount(originals)[originals[suspects]])
