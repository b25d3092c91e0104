"""Jobs on free text."""

import pickle
import tracemalloc
import zipfile

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from messages import KEYWORDS, label_rounds, make_messages
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import average_precision_score
from sklearn.naive_bayes import GaussianNB

import gpu_sampling as gs
from gpu_sampling.models.sparse import learner as sparse_learner
from gpu_sampling.preprocessing.encoders import ngrams
from gpu_sampling.preprocessing.inputs import open_input

TEXTS, IS_RARE = make_messages(1200)
POOL, X_TEST = pd.DataFrame({"note": TEXTS}), pd.DataFrame({"note": make_messages(1200, 1)[0]})


@pytest.fixture(scope="module")
def job():
    return label_rounds(gs.Job(POOL, random_state=0), IS_RARE)


def compute_average_precision(job, rows):
    return average_precision_score(IS_RARE, job.detector.decision_function(rows))


@pytest.mark.parametrize("script", KEYWORDS)
def test_keywords_are_learned_and_attributed_in_any_script(script):
    pool, X_test = (pd.DataFrame({"note": make_messages(1200, seed, script)[0]}) for seed in (0, 1))
    job = label_rounds(gs.Job(pool, random_state=0), IS_RARE)
    assert "Free text: 'note'" in job.describe()
    assert compute_average_precision(job, X_test) > 0.95
    assert job.detector.predict(X_test)[IS_RARE].mean() > 0.5
    assert job.detector.predict(X_test)[~IS_RARE].mean() < 0.01
    assert any(f"has “{word}”" in job.detector.explain(X_test[7:8]).iloc[0] for word in KEYWORDS[script])


@pytest.mark.filterwarnings("error")  # such as a solver's deprecation, or its failure to converge
def test_blend_favours_the_informative_modality():
    noise = np.random.default_rng(0).normal(size=(2, 1200))
    text_job = label_rounds(gs.Job(POOL.assign(x=noise[0]), random_state=0), IS_RARE)
    assert compute_average_precision(text_job, X_TEST.assign(x=noise[1])) > 0.95
    # Sorting makes the texts independent of the labels, so only `x` is informative.
    pool = pd.DataFrame({"note": np.sort(TEXTS), "x": noise[1] + 4 * IS_RARE})
    X_test = pd.DataFrame({"note": np.sort(TEXTS)[::-1], "x": noise[0] + 4 * IS_RARE})
    with_text, without_text = (
        label_rounds(gs.Job(pool, random_state=0, ignore=names), IS_RARE) for names in ([], "note")
    )
    assert (
        compute_average_precision(with_text, X_test) > compute_average_precision(without_text, X_test) - 0.02
    )


@pytest.mark.parametrize("input_format", ["csv", "dask", "parts"])
def test_scores_are_independent_of_input_format(job, input_format, tmp_path, set_block_size):
    set_block_size(2000)
    POOL.to_csv(tmp_path / "pool.csv", index=False)
    pools = {"csv": tmp_path / "pool.csv", "dask": dd.from_pandas(POOL, npartitions=5), "parts": POOL[:500]}
    other_job = gs.Job(pools[input_format], random_state=0)
    if input_format == "parts":
        other_job.add(POOL[500:])
        other_job.learn(list(job.labels), list(job.labels.values()))
    else:
        assert label_rounds(other_job, IS_RARE).labels == job.labels
    scores = other_job.detector.decision_function(dd.from_pandas(X_TEST, npartitions=3)).compute()
    assert_allclose(scores, job.detector.decision_function(X_TEST), atol=1e-4)
    assert other_job.suspects(10).tolist() == job.suspects(10).tolist()


@pytest.mark.parametrize("learner", [None, GaussianNB()], ids=["default", "custom"])
def test_stored_job_is_resumed_with_its_audit(learner, tmp_path):
    pool, X_test = (frame.assign(x=np.sin(np.arange(1200))) for frame in (POOL, X_TEST))
    original = label_rounds(
        gs.Job(pool, random_state=0, directory=tmp_path / "job", learner=learner), IS_RARE
    )
    rows = original.audit(60)
    original.learn(rows, IS_RARE[rows])
    reopened = gs.Job(pool, directory=tmp_path / "job")
    assert reopened.estimate().positives == original.estimate().positives
    assert reopened.estimate().positives.low <= IS_RARE.sum() <= reopened.estimate().positives.high
    assert compute_average_precision(reopened, X_test) > 0.9


def test_saved_detector_has_equal_scores_and_no_plaintext(job, tmp_path):
    path = tmp_path / "detector.npz"
    job.detector.save(path)
    for restored in (gs.load(path), pickle.loads(pickle.dumps(job)).detector):
        assert_array_equal(restored.decision_function(X_TEST), job.detector.decision_function(X_TEST))
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist())).lower()
    for word in (*KEYWORDS["Latin"], TEXTS[7][:9]):
        assert not any(
            word.lower().encode(encoding) in content for encoding in ("utf-8", "utf-16-le", "utf-32-le")
        )


def test_missing_values_and_formula_escaping_do_not_change_scores(job):
    cells = ["", None, " N/A ", "=refund it now please", "'=refund it now please"]
    scores = job.detector.decision_function({"note": cells}).tolist()
    assert_allclose(scores, [scores[0]] * 3 + [scores[3]] * 2, atol=1e-5)
    assert scores[0] < scores[3]


def test_drift_is_detected_only_for_different_text(job):
    assert not job.detector.drift(X_TEST).drifted
    cyrillic = pd.DataFrame({"note": make_messages(300, 1, "Cyrillic")[0]})
    assert job.detector.drift(cyrillic).columns == ["note"]
    assert not job.detector.in_range(cyrillic).any()


def test_large_text_column_is_partitioned(tmp_path):
    pool = pd.DataFrame({"note": [f"{i} {TEXTS[0] * 20}" for i in range(30_000)]})
    pool.to_parquet(tmp_path / "pool.parquet", row_group_size=5000)
    for data in (pool, tmp_path / "pool.parquet"):
        assert len(open_input(data).source.make_partitions(1)) > 1


def test_series_equals_a_one_column_frame(job):
    assert gs.Job(POOL["note"]).describe() == job.describe()
    assert_array_equal(job.detector.predict(X_TEST["note"]), job.detector.predict(X_TEST))


def test_pseudo_negatives_do_not_degrade_ranking_when_positives_are_frequent():
    rows = np.r_[0:1200, np.flatnonzero(IS_RARE).repeat(3)]
    pool = pd.DataFrame({"note": [f"{TEXTS[row]} {TEXTS[i % 7][:4]}{i}" for i, row in enumerate(rows)]})
    job = gs.Job(pool, random_state=0)
    job.learn(range(200), IS_RARE[:200])
    assert compute_average_precision(job, X_TEST) > 0.95


def test_repeated_messages_are_inferred_as_text():
    assert "Free text" in gs.Job(pd.concat([POOL] * 20, ignore_index=True)).describe()


def test_similarity_search_by_phrase_and_by_rows():
    job = gs.Job(POOL.assign(subject=np.sort(TEXTS)[::-1]), features=["note"], random_state=0)
    assert all("refund" in TEXTS[row].lower() for row in job.pick(10, like="REFUNDS"))
    rows = job.pick(8, like=[7, 27])
    assert IS_RARE[rows].all()
    assert not {7, 27} & set(rows)
    with pytest.raises(gs.InputError, match="empty"):
        job.pick(5, like=" ")


def test_scoring_memory_is_bounded_by_tile_size(job, monkeypatch, set_block_size):
    set_block_size(1 << 23, threads=1)
    monkeypatch.setattr(ngrams, "_TILE_BYTES", 1 << 14)
    rows, detector = pd.DataFrame({"note": [" ".join(TEXTS[:100])] * 500}), job.detector
    detector.decision_function(rows[:1])
    tracemalloc.start()
    detector.decision_function(rows)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    untiled_hash_bytes = 16 * rows["note"].str.len().sum()
    assert peak_bytes < 0.9 * untiled_hash_bytes


def test_subsampled_labels_rank_text_like_all_labels(monkeypatch):
    texts, is_rare = make_messages(2000, 2)

    def evaluate_job():
        job = gs.Job(pd.DataFrame({"note": texts}), random_state=0)
        job.learn(np.arange(1600), is_rare[:1600])
        return compute_average_precision(job, POOL)

    subsampled_precision = evaluate_job()
    monkeypatch.setattr(sparse_learner, "_LABEL_COUNT_RANGE", (1600, 1600))
    assert subsampled_precision > evaluate_job() - 0.03
