"""`Detector.predict_kind` and `predict_kind_proba`: their results, their cost and their storage."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

import gpu_sampling as gs
from gpu_sampling.job import model_cache
from gpu_sampling.job.job import get_context
from gpu_sampling.training import subclasses
from gpu_sampling.utils import serialization
from gpu_sampling.utils.serialization import read_archive, write_archive

NAMES = ["wear", "heat", "leak"]
KINDS = np.array([*NAMES * 40, *[None] * 1380])
X = np.random.default_rng(0).normal(size=(len(KINDS), 4))
X[np.arange(120), np.arange(120) % 3] += 5
LABELLED_ROWS, TEST_ROWS = np.r_[:30, 200:260], np.arange(30, 120)


def create_job(kinds=KINDS, pool=X, **options):
    job = gs.Job(pool, random_state=0, **options)
    job.learn(LABELLED_ROWS, LABELLED_ROWS < 120, kinds[LABELLED_ROWS])
    return job


def measure_accuracy(detector, pool=X):
    return np.mean(detector.predict_kind(pool)[TEST_ROWS] == KINDS[TEST_ROWS])


@pytest.fixture(scope="module")
def detector():
    return create_job().detector


@pytest.fixture
def trainings(monkeypatch):
    """The arguments of each training of the subclasses' scorers."""
    calls, train = [], model_cache.train_subclass_scorers
    monkeypatch.setattr(
        model_cache, "train_subclass_scorers", lambda *args: calls.append(args) or train(*args)
    )
    return calls


def test_positives_get_their_kind(detector):
    assert measure_accuracy(detector) > 0.95


def test_kinds_are_sorted(detector):
    assert detector.kinds_.tolist() == ["heat", "leak", "wear"]


def test_every_row_gets_its_most_probable_kind(detector):
    assert_array_equal(
        detector.predict_kind(X), detector.kinds_[detector.predict_kind_proba(X).argmax(axis=1)]
    )


def test_probabilities_of_a_row_sum_to_at_most_one(detector):
    assert detector.predict_kind_proba(X).sum(axis=1).max() <= 1


def test_expected_count_of_positives_is_near_the_detectors(detector):
    assert_allclose(detector.predict_kind_proba(X).sum(), detector.predict_proba(X)[:, 1].sum(), rtol=0.2)


def test_probabilities_do_not_depend_on_the_threshold():
    job = create_job()
    before = job.detector
    job.set_threshold(flags=20)
    assert job.detector.scorer.threshold != before.scorer.threshold
    assert_allclose(job.detector.predict_kind_proba(X), before.predict_kind_proba(X), atol=1e-5)


def test_probability_ranks_its_kind_first(detector):
    for name, probabilities in zip(detector.kinds_, detector.predict_kind_proba(X).T, strict=True):
        assert average_precision_score(name == KINDS, probabilities) > 0.9


def test_frame_gives_a_series_with_its_index():
    frame = pd.DataFrame(X, columns=list("abcd"), index=np.arange(len(X)) + 7)
    result = create_job(pool=frame).detector.predict_kind(frame[:3])
    assert (result.name, result.to_dict()) == ("kind", {7: "wear", 8: "heat", 9: "leak"})


def test_records_get_their_kinds():
    frame = pd.DataFrame(X, columns=list("abcd"))
    detector, records = create_job(pool=frame).detector, frame[:3].to_dict("records")
    assert detector.predict_kind(records).tolist() == NAMES
    assert detector.predict_kind(records[0]).tolist() == NAMES[:1]


def test_dask_array_gives_a_lazy_array(detector):
    da = pytest.importorskip("dask.array")
    assert_array_equal(detector.predict_kind(da.from_array(X, (500, 4))).compute(), detector.predict_kind(X))


@pytest.mark.parametrize("method", ["predict_kind", "predict_kind_proba"])
def test_detector_without_kinds_raises_input_error(method):
    with pytest.raises(gs.InputError, match="has no kinds"):
        getattr(create_job(np.full(len(X), None)).detector, method)(X)


def test_only_kind_has_the_whole_probability():
    detector = create_job(np.where(np.arange(len(X)) < 120, "wear", None)).detector
    assert_allclose(detector.predict_kind_proba(X), detector.predict_proba(X)[:, 1:], atol=1e-5)


def test_kind_with_one_label_is_predicted():
    job = gs.Job(X, random_state=0)
    rows = np.setdiff1d(LABELLED_ROWS, np.arange(5, 30, 3))
    job.learn(rows, rows < 120, KINDS[rows])
    assert np.mean(job.detector.predict_kind(X[32:120:3]) == "leak") > 0.7


def test_unnamed_positives_of_another_kind_keep_their_probability():
    job = create_job(np.where(KINDS == "wear", KINDS, None))
    fractions = job.detector.predict_kind_proba(X)[:, 0] / job.detector.predict_proba(X)[:, 1]
    assert np.median(fractions[30:120:3]) > 0.8
    assert np.median(fractions[31:120:3]) < 0.2
    assert set(job.detector.predict_kind(X)) == {"wear"}
    assert job.review_kinds().kinds[0].likely < job.detector.predict(X).sum() / 2


def test_positives_that_are_unnamed_at_random_do_not_confuse_the_kinds():
    assert measure_accuracy(create_job(np.where(np.arange(len(X)) < 15, KINDS, None)).detector) > 0.95


def test_only_the_largest_kinds_are_modelled(monkeypatch):
    monkeypatch.setattr(subclasses, "_MAX_SUBCLASSES", 2)
    kinds = KINDS.copy()
    kinds[0] = "heat"
    assert create_job(kinds).detector.kinds_.tolist() == ["heat", "leak"]


def test_audit_labels_do_not_train_the_kinds():
    job = create_job()
    expected = job.detector.predict_kind(X)
    rows = job.audit(40)
    job.learn(rows, rows < 120, np.where(rows < 120, "audited", None))
    assert "audited" in job.kinds
    assert_array_equal(job.detector.predict_kind(X), expected)


def test_custom_learner_fits_the_kinds():
    detector = create_job(learner=LogisticRegression()).detector
    assert {scorer.model.model_type for scorer in detector.subclasses.get_scorers()} == {"linear"}
    assert measure_accuracy(detector) > 0.95


def test_learner_that_cannot_fit_one_kind_is_replaced_for_all(caplog):
    kinds = KINDS.copy()
    kinds[0] = "single"
    detector = create_job(kinds, learner=QuadraticDiscriminantAnalysis()).detector
    assert {scorer.model.model_type for scorer in detector.subclasses.get_scorers()} == {"committee"}
    assert caplog.text.count("default learner") == 1


def make_texts():
    rng = np.random.default_rng(0)
    words = rng.choice([f"word{index}" for index in range(50)], (len(KINDS), 6))
    return pd.DataFrame(
        {"note": [" ".join([*row, kind or ""]) for row, kind in zip(words, KINDS, strict=True)]}
    )


def make_sparse_matrix():
    matrix = sparse.random_array((len(KINDS), 400), density=0.01, rng=0).tolil()
    matrix[np.arange(120), np.arange(120) % 3] = 1
    return matrix.tocsr()


@pytest.mark.parametrize("make_pool", [lambda: X, make_texts, make_sparse_matrix])
def test_saved_detector_gives_the_same_probabilities(make_pool, tmp_path):
    detector = create_job(pool=(pool := make_pool())).detector
    detector.save(tmp_path / "detector.npz")
    loaded = gs.load(tmp_path / "detector.npz")
    assert measure_accuracy(loaded, pool) > 0.95
    assert_array_equal(loaded.predict_kind_proba(pool), detector.predict_kind_proba(pool))


def test_save_warns_that_the_names_are_stored(detector, tmp_path, caplog):
    detector.save(tmp_path / "detector.npz")
    assert "names of the kinds" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"names": []},
        {"names": ["heat", "heat", "wear"]},
        {"names": ["heat"]},
        {"names": [1, 2, 3]},
        {"names": "abc"},
        {"scorers": []},
        {"scorers": [{}, {}, {}]},
        {"scorers": None},
    ],
)
def test_damaged_entry_raises_input_error(detector, changes, tmp_path):
    detector.save(path := tmp_path / "detector.npz")
    state = read_archive(path)
    write_archive(path, state | {"subclasses": state["subclasses"] | changes})
    with pytest.raises(gs.InputError, match="damaged"):
        gs.load(path)


def test_detector_that_could_not_be_loaded_is_not_saved(detector, monkeypatch, tmp_path):
    monkeypatch.setattr(serialization, "MAX_ARCHIVE_BYTES", 1000)
    with pytest.raises(gs.InputError, match="fewer kinds"):
        detector.save(tmp_path / "detector.npz")
    assert not list(tmp_path.iterdir())


def test_pickled_detector_has_the_kinds(detector):
    restored = pickle.loads(pickle.dumps(create_job().detector))
    assert_array_equal(restored.predict_kind_proba(X), detector.predict_kind_proba(X))


def test_rounds_and_other_methods_do_not_train_the_kinds(trainings):
    job = create_job()
    job.pick(5)
    job.estimate()
    for method in ("predict", "predict_proba", "in_range", "drift"):
        getattr(job.detector, method)(X)
    assert job.detector.kinds_.size == 3
    assert trainings == []


@pytest.mark.parametrize("method", ["decision_function", "predict", "predict_proba", "in_range"])
def test_dask_graph_does_not_train_the_kinds(method, trainings):
    da = pytest.importorskip("dask.array")
    import cloudpickle

    cloudpickle.dumps(getattr(create_job().detector, method)(da.from_array(X, (500, 4))))
    assert trainings == []


def test_kinds_are_trained_once_for_the_same_labels(trainings):
    job = create_job()
    job.detector.predict_kind(X)
    job.pick(5)
    job.review_kinds()
    job.detector.predict_kind_proba(X)
    assert len(trainings) == 1


def test_reopened_job_loads_the_kinds_from_its_cache(trainings, tmp_path):
    job = create_job(directory=tmp_path / "job")
    expected = job.detector.predict_kind_proba(X)
    get_context(job).model_cache.save_entries()
    assert_array_equal(gs.Job(X, directory=tmp_path / "job").detector.predict_kind_proba(X), expected)
    assert len(trainings) == 1


def test_renaming_a_kind_invalidates_the_cache(tmp_path):
    job = create_job(directory=tmp_path / "job")
    job.detector.predict_kind(X)
    get_context(job).model_cache.save_entries()
    job.learn(range(0, 30, 3), [1] * 10, ["abrasion"] * 10, decide=True)
    for current in (job, gs.Job(X, directory=tmp_path / "job")):
        assert current.detector.predict_kind(X[:3]).tolist() == ["abrasion", "heat", "leak"]


def test_untrained_kinds_ignore_later_labels_and_changes_to_the_pool(detector):
    job = create_job(pool=(pool := X.copy()))
    earlier = job.detector
    job.learn(range(30, 60), [1] * 30, ["later"] * 30)
    job.detector.predict_kind(X)
    pool[:] = 0
    assert_array_equal(earlier.predict_kind_proba(X), detector.predict_kind_proba(X))


def test_untrained_kinds_do_not_need_the_pools_file(tmp_path):
    (frame := make_texts()).to_parquet(path := tmp_path / "notes.parquet")
    detector = create_job(pool=path).detector
    path.unlink()
    assert measure_accuracy(detector, frame) > 0.95


def test_kinds_use_the_history():
    times = pd.date_range("2026-01-01", periods=len(X), freq="h")
    frame = pd.DataFrame(X, columns=list("abcd")).assign(time=times, machine=np.arange(len(X)) % 7)
    detector = create_job(pool=frame, entity_columns=["machine"], time_column="time").detector
    later_rows = detector.predict_kind_proba(frame[60:], history=frame[:60])
    assert_allclose(later_rows, detector.predict_kind_proba(frame)[60:], atol=1e-4)
    assert_array_equal(
        detector.predict_kind(frame[60:], history=frame[:60]), detector.predict_kind(frame)[60:]
    )


def test_probabilities_of_a_row_sum_to_at_least_its_probability(detector):
    assert (detector.predict_kind_proba(X).sum(axis=1) >= detector.predict_proba(X)[:, 1] - 1e-5).all()
