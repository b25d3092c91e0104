import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import gpu_sampling as gs
from gpu_sampling.job.job import get_context

X, Y = gs.paper_pool(6000, 3)


def run_rounds(job, y, rounds=(40, 20, 20, 20)):
    for row_count in rounds:
        rows = job.pick(row_count)
        job.learn(rows, y[rows])
    return job


def test_100_queried_labels_beat_300_random_labels():
    X_test, y_test = gs.paper_pool(6000, 3, random_state=1)
    active_metrics, random_metrics = [], []
    for seed in range(8):
        rows = gs.sample(X, 300, "srs", random_state=seed).indices
        active_model = run_rounds(gs.Job(X, random_state=seed), Y).detector
        random_model = gs.SVC().fit(X[rows], Y[rows])
        for metrics, model in ((active_metrics, active_model), (random_metrics, random_model)):
            scores = model.decision_function(X_test)
            metrics.append((average_precision_score(y_test, scores), gs.measures(y_test, scores > 0).f1))
    assert (np.mean(active_metrics, axis=0) > [0.97, 0.9]).all()
    assert (np.mean(active_metrics, axis=0) > np.mean(random_metrics, axis=0)).all()


def test_pick_never_repeats_a_row_even_if_unanswered():
    job, queried = gs.Job(X[:700], random_state=0), []
    for round_index, row_count in enumerate([1, 1, 0, 30, 1, 2, 7, 400, 258]):
        rows = job.pick(row_count)
        assert len(rows) == row_count
        queried += rows.tolist()
        if round_index != 5:
            job.learn(rows, Y[rows])
    assert sorted(queried) == list(range(700))
    assert len(job.pick(5)) == 0


def test_picks_depend_on_seed_and_not_on_block_size(set_block_size):
    expected = run_rounds(gs.Job(X, random_state=3), Y).labels
    assert expected != run_rounds(gs.Job(X, random_state=4), Y).labels
    set_block_size(3 * 211, threads=3)
    assert expected == run_rounds(gs.Job(X, random_state=3), Y).labels


def test_pick_skips_duplicate_rows():
    source_rows = np.append(np.arange(120), np.random.default_rng(0).integers(3, size=60_000))
    distinct = 2 * X[:120]
    distinct[::9, 0] = np.nan
    y = (np.abs(X[:120, 0]) > 1.5)[source_rows]
    job = run_rounds(gs.Job(distinct[source_rows], random_state=0), y, (40, 40, 30, 30))
    assert sorted(source_rows[list(job.labels)]) == list(range(120))


def test_only_negative_labels_flag_nothing_and_rank_outliers_first():
    job = gs.Job(np.vstack([X, [9, 9, 9]]), random_state=0)
    round_ = job.learn(np.arange(30), np.zeros(30))
    assert round_.labelled == 30
    assert round_.found == 0
    assert round_.more_labels_help
    assert "No positive" in str(round_)
    assert not job.detector.predict(100 * X).any()
    assert job.suspects(3)[0] == 6000


def test_imported_positives_suffice_to_start():
    positive_rows = np.flatnonzero(Y)[:8]
    job = gs.Job(X, random_state=0)
    job.learn(positive_rows, [True] * 8)
    suspects = job.suspects(50)
    assert Y[suspects].mean() > 0.5
    assert not np.isin(positive_rows, np.append(suspects, job.pick(50))).any()


def test_thousands_of_imported_labels_are_used():
    job = gs.Job(X, random_state=0)
    job.learn(np.arange(4000), Y[:4000])
    assert gs.measures(Y[4000:], job.detector.predict(X[4000:])).f1 > 0.9


def test_suspects_are_the_top_unlabelled_rows(set_block_size):
    job = run_rounds(gs.Job(X, random_state=0), Y, [40])
    set_block_size(900)
    scores = job.detector.decision_function(X)
    scores[list(job.labels)] = -np.inf
    np.testing.assert_array_equal(job.suspects(70), np.argsort(-scores, kind="stable")[:70])
    assert len(job.suspects(10**6)) == 6000 - 40


@pytest.mark.parametrize("max_duplicates", [1, 20])
def test_suspects_exclude_duplicates(set_block_size, max_duplicates):
    rng = np.random.default_rng(0)
    source_rows = rng.permutation(np.repeat(np.arange(900), rng.integers(1, 2 + max_duplicates, 900)))
    job = run_rounds(gs.Job(X[source_rows], random_state=0), Y[source_rows], [40])
    set_block_size(3000)
    scores = job.detector.decision_function(X[:900])
    negative_rows = [row for row, label in job.labels.items() if not label]
    scores[source_rows[negative_rows]] = -np.inf
    scores[np.setdiff1d(np.arange(900), np.delete(source_rows, list(job.labels)))] = -np.inf
    np.testing.assert_array_equal(source_rows[job.suspects(200)], np.argsort(-scores)[:200])
    assert len(job.suspects(5000)) == np.isfinite(scores).sum()
    assert len(job.suspects(0)) == 0


def test_corrected_and_skipped_labels_do_not_affect_the_model():
    reference, corrected_job = gs.Job(X, random_state=0), gs.Job(X, random_state=0)
    rows = reference.pick(40)
    reference.learn(rows[2:], Y[rows[2:]])
    corrected_job.learn(rows, [None, np.nan, 1 - Y[rows[2]], *Y[rows[3:]]])
    assert corrected_job.learn(rows[2:4], [Y[rows[2]], pd.NA]).corrected == 1
    assert corrected_job.labels == reference.labels
    np.testing.assert_array_equal(
        corrected_job.detector.decision_function(X), reference.detector.decision_function(X)
    )
    assert corrected_job.learn(rows[2:], Y[rows[2:]]).labelled == 0
    assert len(corrected_job.rounds) == 2


@pytest.mark.parametrize(
    ("rows", "labels", "message"),
    [
        ([1, 2], [1], "2 rows and 1 labels"),
        ([1, 2], [1, -1], "-1"),
        ([1], ["1"], "got '1'"),
        ([1, 1], [0, 1], "twice"),
        ([1, 6000], [0, 1], "6000"),
    ],
)
def test_invalid_labels_leave_state_unchanged(rows, labels, message):
    job = gs.Job(X)
    with pytest.raises(gs.InputError, match=message):
        job.learn(rows, labels)
    assert job.labels == {}


def test_convergence_is_reported_on_signal_but_not_on_noise():
    y = X[:, 0] > 2
    converged = run_rounds(gs.Job(X + 3 * y[:, None], random_state=0), y)
    assert converged.rounds[0].more_labels_help
    assert not converged.rounds[-1].more_labels_help
    assert "too soon" in replace(converged.rounds[-1], change=0.0, more_labels_help=True).advice
    noise = np.random.default_rng(0).random(6000) < 0.1
    assert run_rounds(gs.Job(X, random_state=0), noise).rounds[-1].more_labels_help


def test_later_rounds_find_a_dense_cluster_of_another_subclass():
    success_count = 0
    for seed in range(5):
        rng = np.random.default_rng(seed)
        pool = rng.standard_normal((20_000, 6))
        pool[:100, 0] += 7
        pool[100:400] = 0.15 * pool[100:400] + [-1, 1, 0, 0, 0.5, 0]
        job = gs.Job(pool, random_state=seed)
        job.learn(np.r_[:5, 400:435], np.arange(40) < 5)
        run_rounds(job, np.arange(20_000) < 400, [20] * 4)
        success_count += job.detector.predict(pool[100:400]).mean() > 0.8
    assert success_count >= 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "pool", [np.ones((50, 2)), X[:1], X[:3], np.full((9, 2), np.nan), X[:60, :1] * 1e300]
)
@pytest.mark.parametrize("label", [0, 1])
def test_degenerate_pool_gives_finite_scores(pool, label):
    job = run_rounds(gs.Job(pool, random_state=0), np.full(len(pool), label), [2, 5])
    assert np.isfinite(job.detector.decision_function(pool)).all()
    assert job.detector.in_range(pool).mean() > 0.9


def make_difficult_pool(name, rng):
    pool = rng.standard_normal((20_000, 200 if name == "wide" else 6))
    y = np.arange(20_000) < 60
    if name == "stuck at zero":
        pool[:, 0] = np.where(y, 0, np.where(rng.random(20_000) < 0.03, np.nan, 230 + pool[:, 0]))
    elif name == "duplicate inliers":
        y = np.arange(20_000) < 200
        pool[y] = 1.2
    elif name == "one flag of many":
        pool = np.c_[pool, y, rng.random((20_000, 20)) < 0.005]
    elif name == "heavy tail":
        pool[:, 0] = np.exp(3 * pool[:, 0])
        y = pool[:, 0] > np.quantile(pool[:, 0], 0.995)
    else:
        pool[y, :6] += 5 if name == "wide" else 2.5
    if name == "near-zero majority":
        pool[6000:] *= 1e-3
    if name == "scattered errors":
        pool *= np.where(rng.random(pool.shape) < 0.02, 10.0 ** rng.integers(2, 9, pool.shape), 1)
    return pool, y


@pytest.mark.parametrize(
    "name",
    [
        "stuck at zero",
        "duplicate inliers",
        "one flag of many",
        "heavy tail",
        "wide",
        "near-zero majority",
        "scattered errors",
    ],
)
def test_difficult_pool_is_learned(name):
    average_precisions = []
    for seed in range(5):
        pool, y = make_difficult_pool(name, np.random.default_rng(seed))
        scores = run_rounds(gs.Job(pool, random_state=seed), y).detector.decision_function(pool)
        average_precisions.append(average_precision_score(y, scores))
    assert np.mean(average_precisions) > 0.75


def test_learn_accepts_sets_and_dict_views():
    job, rows = gs.Job(X), {1000, 3, 64}
    job.learn(rows, [row == 64 for row in rows])
    assert job.labels == {3: False, 64: True, 1000: False}
    assert job.learn(job.labels.keys(), job.labels.values()).labelled == 0


def test_job_is_thread_safe_and_picklable(tmp_path):
    job = gs.Job(X, random_state=0)
    with ThreadPoolExecutor(4) as executor:
        batches = list(executor.map(job.pick, [10] * 12))
    assert len(set(np.concatenate(batches))) == 120
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(job)).pick(5), job.pick(5))
    stored = gs.Job(X, directory=tmp_path)
    rows = pickle.loads(pickle.dumps(stored)).pick(3)
    assert rows.tolist() == get_context(gs.Job(X, directory=tmp_path)).state.batches[0].rows


def test_shallow_copy_has_independent_state():
    job = gs.Job(X, random_state=0)
    job_copy = copy.copy(job)
    rows = job_copy.pick(5)
    job_copy.learn(rows, [1, 0, 0, 0, 0])
    assert job.labels == {}
    np.testing.assert_array_equal(job.pick(5), rows)
