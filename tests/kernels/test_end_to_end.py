"""The public API with device="cuda" against device="cpu", for input on the host and on the device.

The CuPy mock rejects mixed host and device arrays, so these tests also cover the algorithms' array code.
"""

import numpy as np
import pytest
from job_tools import set_state
from kernel_cases import make_pool, make_rows
from numpy import float32, float64
from numpy.testing import assert_allclose, assert_array_equal

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.job.job import get_context


@pytest.fixture(params=["host", "device"])
def to_input(request, cuda, override_tuning):
    """A function that moves an array to the host or to the device. Scans have several blocks."""
    with override_tuning(block_rows=1500):
        yield np.asarray if request.param == "host" else cuda.xp.asarray


def assert_same_output(method, reference, X, to_input, tolerance):
    X_input = to_input(X)
    result = method(X_input)
    assert type(result) is type(X_input)
    expected = reference(X)
    assert result.dtype == expected.dtype
    assert_allclose(cpu.to_host(result), expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_sample(X, to_input, **options):
    actual = gs.sample(to_input(X), 60, random_state=1, device="cuda", **options)
    expected = gs.sample(X, 60, random_state=1, device="cpu", **options)
    assert type(actual.indices) is type(actual.probabilities) is type(to_input(X))
    assert_array_equal(cpu.to_host(actual.indices), expected.indices)
    assert_allclose(cpu.to_host(actual.probabilities), expected.probabilities, rtol=1e-12)


@pytest.mark.parametrize("dtype", [float32, float64, np.int32])
@pytest.mark.parametrize("method", ["2rs", "adaptive", "srs"])
def test_sample_matches_cpu_for_same_seed(to_input, method, dtype):
    X = (100 * make_pool()[0]).astype(dtype)
    assert_same_sample(X, to_input, method=method)
    assert_same_sample(
        np.asfortranarray(X), to_input, method=method, exclude=to_input(np.arange(0, len(X), 7))
    )


@pytest.mark.parametrize("method", ["2rs", "adaptive"])
@pytest.mark.parametrize("scale", [1e-42, 1e37])
def test_sample_near_float32_limits(to_input, method, scale):
    assert_same_sample((make_pool(float64)[0] * scale).astype(float32), to_input, method=method)


@pytest.mark.parametrize("method", ["2rs", "adaptive"])
def test_sample_of_wide_rows(to_input, method):
    assert_same_sample(make_rows(1600, 131, float32), to_input, method=method)


def test_sample_with_missing_values(to_input):
    X = make_pool()[0]
    X[::50, 1], X[3::40, 2] = np.nan, -9999
    assert_same_sample(X, to_input, method="adaptive")
    with pytest.raises(gs.InputError, match="Column 1 contains a missing value"):
        gs.sample(to_input(X), 5, method="2rs", device="cuda")


@pytest.mark.parametrize("dtype", [float32, float64])
def test_svc_matches_cpu(to_input, dtype):
    X, y = make_pool(dtype)
    weights = np.linspace(1, 2, 300)
    model = gs.SVC(device="cuda", tol=1e-6).fit(to_input(X[:300]), to_input(y[:300]), to_input(weights))
    reference = gs.SVC(device="cpu", tol=1e-6).fit(X[:300], y[:300], weights)
    for method in ("decision_function", "predict_proba", "predict"):
        assert_same_output(getattr(model, method), getattr(reference, method), X, to_input, 1e-3)
    assert model.score(to_input(X), to_input(y)) == reference.score(X, y)
    X[7] = np.finfo(dtype).max
    assert_same_output(model.decision_function, reference.decision_function, X, to_input, 1e-3)
    X[9, 2] = np.nan
    with pytest.raises(gs.InputError, match="NaN"):
        model.predict(to_input(X))


def test_svc_with_string_classes_and_large_gamma(to_input):
    X, y = make_pool()
    names = np.array(["normal", "rare"])[y]
    model, reference = (
        gs.SVC(gamma=1e7, device=device).fit(X[:60], names[:60]) for device in ("cuda", "cpu")
    )
    assert_array_equal(model.predict(to_input(X)), reference.predict(X))


@pytest.mark.filterwarnings("ignore:EM did not converge")
@pytest.mark.parametrize(("init_params", "small_pool_rows"), [("kmeans", 0), ("random", 0), ("kmeans", 4000)])
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_gaussian_mixture_matches_cpu(to_input, covariance_type, init_params, small_pool_rows, monkeypatch):
    monkeypatch.setattr(
        "gpu_sampling.models.mixture.em._SMALL_POOL_ROWS", small_pool_rows
    )  # 0 uses the fused kernel
    X, weights = make_pool()[0], np.linspace(0, 2, 4000)
    options = {"covariance_type": covariance_type, "init_params": init_params, "max_iter": 3, "tol": 0}
    model = gs.GaussianMixture(2, random_state=0, device="cuda", **options)
    model.fit(to_input(X), sample_weight=to_input(weights))
    reference = gs.GaussianMixture(2, random_state=0, device="cpu", **options).fit(X, sample_weight=weights)
    for name in ("weights_", "means_", "covariances_", "lower_bound_"):
        assert_allclose(getattr(model, name), getattr(reference, name), atol=1e-4, equal_nan=False)
    for method in ("score_samples", "predict_proba"):
        assert_same_output(getattr(model, method), getattr(reference, method), X, to_input, 1e-3)
    assert np.mean(cpu.to_host(model.predict(to_input(X))) != reference.predict(X)) < 0.002
    assert model.bic(to_input(X)) == pytest.approx(reference.bic(X), rel=1e-5)


def test_gaussian_mixture_on_rows_that_overflow_float32(to_input):
    X = make_pool()[0]
    model = gs.GaussianMixture(2, random_state=0, device="cuda").fit(to_input(X))
    reference = gs.GaussianMixture(2, random_state=0, device="cpu").fit(X)
    X[5] = 1e30
    assert_same_output(model.score_samples, reference.score_samples, X, to_input, 1e-3)
    X[6] = np.nan
    with pytest.raises(gs.InputError, match="NaN"):
        model.fit(to_input(X))


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("learner", ["mixture", "svm", "logistic"])
def test_self_training_matches_cpu(to_input, learner, guard):
    from sklearn.linear_model import LogisticRegression

    X, y = make_pool(float64)
    y[300:] = -1

    def fit_classifier(device, X, y):
        estimator = {"svm": gs.SVC(device=device, tol=1e-6), "logistic": LogisticRegression()}.get(learner)
        options = {"guard": guard, "max_iter": 3, "max_rows": 300, "device": device}
        return gs.GatedSelfTrainingClassifier(estimator, **options).fit(X, y)

    model, reference = fit_classifier("cuda", to_input(X), to_input(y)), fit_classifier("cpu", X, y)
    assert (model.rounds_, model.fell_back_) == (reference.rounds_, reference.fell_back_)
    for method in ("decision_function", "predict_proba", "predict", "score_samples", "in_range"):
        assert_same_output(getattr(model, method), getattr(reference, method), X, to_input, 1e-3)
    assert_array_equal(model.provisional_labels(to_input(X), to_input(y)), reference.provisional_labels(X, y))


@pytest.mark.kernels
@pytest.mark.parametrize("limit", ["total_bytes", "pool_limit"])
def test_pool_larger_than_device_memory_is_streamed(gpu, limit):
    X, y = make_pool(n_rows=150_000)
    setattr(gpu, limit, gpu.used_bytes + X.nbytes * 2 // 3)
    for method in ("2rs", "adaptive"):
        assert_same_sample(X, np.asarray, method=method)
    model, reference = (gs.SVC(device=device).fit(X[:100], y[:100]) for device in ("cuda", "cpu"))
    assert_same_output(model.predict_proba, reference.predict_proba, X, np.asarray, 1e-3)
    model, reference = (
        gs.GaussianMixture(2, random_state=0, device=device).fit(X) for device in ("cuda", "cpu")
    )
    assert_same_output(model.predict_proba, reference.predict_proba, X, np.asarray, 1e-3)


def test_tail_set_matches_cpu(to_input):
    X = np.random.default_rng(0).standard_t(4, (9000, 5)).astype(np.float32)
    jobs = gs.Job(to_input(X), random_state=0, device="cuda"), gs.Job(X, random_state=0, device="cpu")
    assert_array_equal(*(get_context(job).statistics.get_or_find_tail_set().rows for job in jobs))


@pytest.mark.parametrize("has_missing", [False, True])
def test_job_matches_cpu(to_input, has_missing, tmp_path):
    X, y = make_pool()
    if has_missing:
        X[::50, 1] = np.nan
    job = gs.Job(to_input(X), random_state=0, device="cuda")
    reference = gs.Job(X, random_state=0, device="cpu")
    for _ in range(3):
        picked, expected = job.pick(20), reference.pick(20)
        assert type(picked) is type(to_input(X))
        assert_array_equal(cpu.to_host(picked), expected)
        job.learn(picked, to_input(y[expected]))
        reference.learn(expected, y[expected])
    assert len(np.intersect1d(cpu.to_host(job.suspects(50)), reference.suspects(50))) >= 48
    # Strata are score ranges, so rounding a row into the next bin can move a boundary and change the sample.
    audited = cpu.to_host(job.audit(40))
    assert len(np.intersect1d(audited, reference.audit(40))) >= 30
    job.learn(to_input(audited), y[audited])
    set_state(reference, get_context(job).state)
    assert job.estimate().positives.value == pytest.approx(reference.estimate().positives.value, rel=1e-2)
    assert job.set_threshold(flags=70).flagged == reference.set_threshold(flags=70).flagged == 70
    job.detector.save(tmp_path / "detector.npz")
    for detector in (job.detector, gs.load(tmp_path / "detector.npz", device="cuda")):
        for method in ("decision_function", "predict", "predict_proba", "in_range"):
            assert_same_output(
                getattr(detector, method), getattr(reference.detector, method), X, to_input, 1e-3
            )


@pytest.mark.parametrize("directory", [None, "job"])
def test_added_rows_drift_attributions_and_subclasses(to_input, directory, tmp_path):
    X, y = gs.paper_pool(2400, 2)
    X[1600:, 1] += 2
    job_directory = tmp_path / directory if directory else None
    job = gs.Job(to_input(X[:1600]), random_state=0, device="cuda", directory=job_directory)
    reference = gs.Job(X[:1600], random_state=0, device="cpu")
    for current_job, new_rows in ((job, to_input(X[1600:])), (reference, X[1600:])):
        current_job.learn(range(200), y[:200], np.where(X[:200, 0] > 0, "high", "low"))
        assert current_job.add(new_rows).columns == ["1"]
    picked = job.pick(12)
    assert type(picked) is type(to_input(X))
    assert_array_equal(cpu.to_host(picked), reference.pick(12))
    assert cpu.to_host(job.audit(10, part=1)).min() >= 1600
    expected_counts = [subclass.likely for subclass in reference.review_kinds().kinds]
    assert [subclass.likely for subclass in job.review_kinds().kinds] == expected_counts
    assert job.detector.explain(to_input(X[y == 1][:1]))[0].startswith("column 0 = ")
    positives = X[y == 1][:20]
    assert_array_equal(
        job.detector.predict_kind(to_input(positives)), reference.detector.predict_kind(positives)
    )
    probabilities = job.detector.predict_kind_proba(to_input(positives))
    assert type(probabilities) is type(to_input(X))
    assert_allclose(cpu.to_host(probabilities), reference.detector.predict_kind_proba(positives), atol=0.01)
