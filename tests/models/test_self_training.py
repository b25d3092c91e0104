import pickle
import tracemalloc
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_estimator

import gpu_sampling as gs
from gpu_sampling import GatedSelfTrainingClassifier
from gpu_sampling.backends import cpu
from gpu_sampling.models.self_training import loop
from gpu_sampling.models.self_training.class_mixture import clip_rows, compute_loo_distances


def make_pool(n_rows=1500, n_columns=4, shift=2.0, seed=0, label_counts=(60, 10)):
    """Return rows, labels that are mostly −1, and the true labels, of which 10% are positive."""
    rng = np.random.default_rng(seed)
    y_true = (rng.random(n_rows) < 0.1).astype(int)
    X = rng.normal(size=(n_rows, n_columns))
    X[:, :2] += shift * y_true[:, None]
    y = np.full(n_rows, -1)
    for label, count in enumerate(label_counts):
        y[np.flatnonzero(y_true == label)[:count]] = label
    return X, y, y_true


def compute_log_joint(X, labels):
    classes = [X[labels == label] for label in (0, 1)]
    log_priors = np.log([len(rows) / (labels >= 0).sum() for rows in classes])
    gaussians = [multivariate_normal(rows.mean(axis=0), np.cov(rows.T, bias=True)) for rows in classes]
    return log_priors[:, None] + [gaussian.logpdf(X) for gaussian in gaussians]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_columns", [2, 40])
def test_density_bound_gates_same_rows_as_exact_density(n_columns, dtype):
    X, y, _ = make_pool(n_columns=n_columns)
    rng = np.random.default_rng(1)
    X = X @ rng.normal(size=(n_columns, n_columns)) * rng.lognormal(0, 0.4, (len(X), 1))
    X = (X * np.geomspace(1e-4, 1e4, n_columns)).astype(dtype)
    model = GatedSelfTrainingClassifier().fit(X, y).model_.classifier
    mixture = model.mixture
    scales = X.std(axis=0, dtype=float)
    components = zip(
        mixture.weights, mixture.means / scales, mixture.covariances / np.outer(scales, scales), strict=True
    )
    log_densities = [
        np.log(weight) + multivariate_normal(*moments).logpdf(X / scales) for weight, *moments in components
    ]
    exact = logsumexp(log_densities, axis=0) - np.log(scales).sum()
    threshold = np.sort(exact)[150:152].mean()
    bounds, _ = model.compute_gate_inputs(X, clip_rows(X, model.clip_bounds, cpu), threshold, cpu)
    np.testing.assert_array_equal(bounds > threshold, exact > threshold)
    assert (bounds <= exact + 1e-4 * (1 + abs(exact))).all()
    assert (bounds < exact - 0.1).any()


@pytest.mark.parametrize("outlier_scale", [1, 1e5])
@pytest.mark.parametrize("n_columns", [3, 33])
def test_incremental_moments_exclude_removed_rows(n_columns, outlier_scale, monkeypatch):
    X, y, _ = make_pool(n_columns=n_columns)
    X[-6:] *= outlier_scale
    X, scan_pool = X.astype(np.float32), loop._scan_pool
    scan_spy = Mock(wraps=scan_pool)
    monkeypatch.setattr(loop, "_scan_pool", scan_spy)
    GatedSelfTrainingClassifier(clip=False, max_iter=1).fit(X, y)
    problem, model, _ = scan_spy.call_args_list[0].args
    without_density_gate = replace(model.gates, density_gate=False)
    ungated = scan_pool(problem, replace(model, gates=without_density_gate), None)
    gated = scan_pool(problem, model, ungated)
    assert gated.counts[:2].sum() < ungated.counts[:2].sum()
    for code, centre in enumerate(problem.density.centres):
        offsets = X[gated.outcomes == code] - centre
        for actual, expected in zip(
            gated.moments, (len(offsets), offsets.sum(axis=0), offsets.T @ offsets), strict=True
        ):
            np.testing.assert_allclose(actual[code], expected, atol=1e-5 * len(offsets))


def run_reference_loop(X, y, n_rounds, min_density, min_probability, both_classes):
    labels, rounds = y, []
    for _ in range(n_rounds):
        log_densities = compute_log_joint(X, labels)
        predicted = log_densities.argmax(axis=0)
        out_of_distribution = np.exp(logsumexp(log_densities, axis=0)) < min_density
        uncertain = (
            ~out_of_distribution
            & (softmax(log_densities, axis=0).max(axis=0) < min_probability)
            & (both_classes | (predicted == 0))
        )
        labels = np.where(y >= 0, y, np.where(out_of_distribution | uncertain, -1, predicted))
        rounds.append(
            tuple(mask[y < 0].sum() for mask in (labels == 0, labels == 1, out_of_distribution, uncertain))
        )
    log_densities = compute_log_joint(X, labels)
    return log_densities[1] - log_densities[0], rounds


@pytest.mark.parametrize("density_gate", [False, True])
@pytest.mark.parametrize(("class_gate", "both_classes"), [(False, False), (True, False), (True, True)])
def test_unguarded_loop_matches_paper(density_gate, class_gate, both_classes, set_block_size):
    set_block_size(1000)
    X, y, _ = make_pool()
    model = GatedSelfTrainingClassifier(
        density_gate=density_gate, class_gate=class_gate, gate_both_classes=both_classes
    )
    model.set_params(density_threshold=3e-4, class_threshold=0.9, guard=False, clip=False, shrinkage=0)
    model.fit(X, y)
    min_density = 3e-4 if density_gate else 0
    min_probability = 0.9 if class_gate else 0
    scores, rounds = run_reference_loop(X, y, model.n_iter_, min_density, min_probability, both_classes)
    assert model.n_iter_ > 1
    assert model.rounds_ == rounds
    np.testing.assert_allclose(model.decision_function(X), scores, atol=1e-3)


def test_stops_at_convergence_or_max_iter():
    X, y, _ = make_pool()
    converged = GatedSelfTrainingClassifier().fit(X, y)
    truncated = GatedSelfTrainingClassifier(max_iter=1).fit(X, y)
    assert converged.termination_condition_ == "no_change"
    assert truncated.termination_condition_ == "max_iter"
    assert truncated.n_iter_ == 1
    assert 1 < converged.n_iter_ < 20
    np.testing.assert_allclose(converged.rounds_[-1][:2], converged.rounds_[-2][:2], rtol=0.01)


def test_true_labels_are_never_changed():
    X, y, y_true = make_pool(shift=5)
    mislabelled = np.flatnonzero((y < 0) & (y_true == 1))[0]
    y[mislabelled] = 0
    original = y.copy()
    model = GatedSelfTrainingClassifier().fit(X, y)
    completed = model.provisional_labels(X, y)
    assert model.predict(X)[mislabelled] == 1
    np.testing.assert_array_equal(y, original)
    np.testing.assert_array_equal(completed[y >= 0], y[y >= 0])
    pseudo_labelled = (y < 0) & (completed >= 0)
    assert pseudo_labelled.mean() > 0.8
    assert (completed == y_true)[pseudo_labelled].mean() > 0.99
    assert all(sum(counts) == (y < 0).sum() for counts in model.rounds_)


def test_outliers_are_out_of_range_and_do_not_affect_fit():
    X, y, _ = make_pool()
    outliers = np.random.default_rng(1).normal(40, 1, size=(1000, 4))
    clean = GatedSelfTrainingClassifier().fit(X, y)
    contaminated = GatedSelfTrainingClassifier().fit(np.vstack([X, outliers]), np.r_[y, np.full(1000, -1)])
    np.testing.assert_allclose(contaminated.decision_function(X), clean.decision_function(X), atol=1e-9)
    assert not contaminated.in_range(outliers).any()
    assert contaminated.in_range(X).mean() > 0.9
    assert not GatedSelfTrainingClassifier(density_gate=False).fit(X, y).in_range(outliers).any()


@pytest.mark.parametrize("n_columns", [3, 40, 400])
def test_most_in_distribution_rows_are_in_range(n_columns):
    X, y, _ = make_pool(n_rows=600, n_columns=n_columns)
    assert 0.85 < GatedSelfTrainingClassifier(max_iter=0).fit(X, y).in_range(X[y < 0]).mean() < 1


def test_guard_falls_back_when_unlabelled_rows_mislead():
    X, y, _ = make_pool()
    # These rows lie between the classes and off axis, so pseudo-labelling them positive rotates the boundary.
    X[y < 0] = np.random.default_rng(1).normal([3, -1.5, 2, 2], 0.3, size=((y < 0).sum(), 4))
    X_test, _, y_true = make_pool(seed=5)
    guarded, unguarded, supervised = (
        GatedSelfTrainingClassifier(density_gate=False, **parameters).fit(X, y)
        for parameters in ({}, {"guard": False}, {"max_iter": 0})
    )
    assert guarded.fell_back_
    np.testing.assert_array_equal(guarded.decision_function(X_test), supervised.decision_function(X_test))
    aucs = [roc_auc_score(y_true, model.decision_function(X_test)) for model in (guarded, unguarded)]
    assert aucs[0] > aucs[1] + 0.02


def test_shrinkage_and_self_training_improve_auc_with_ten_positives():
    aucs = []
    for seed in range(15):
        X, y, y_true = make_pool(n_columns=8, shift=1.5, seed=seed, label_counts=(20, 10))
        models = (
            GatedSelfTrainingClassifier(shrinkage=0, max_iter=0),
            GatedSelfTrainingClassifier(max_iter=0),
            GatedSelfTrainingClassifier(),
        )
        aucs.append(
            [roc_auc_score(y_true[y < 0], model.fit(X, y).decision_function(X[y < 0])) for model in models]
        )
    unshrunk, supervised, trained = np.mean(aucs, axis=0)
    assert unshrunk + 0.1 < supervised
    assert supervised < trained


def test_positive_class_does_not_collapse_in_large_pool():
    X, y, y_true = make_pool(n_rows=40_000, n_columns=16, shift=1.5, label_counts=(100, 10))
    model = GatedSelfTrainingClassifier().fit(X, y)
    assert sum(model.rounds_[-1]) == 40_000 - 110
    assert model.rounds_[-1].passed_rare > y_true.sum() / 10
    supervised = GatedSelfTrainingClassifier(max_iter=0).fit(X, y)
    assert model.predict(X)[y_true == 1].sum() > supervised.predict(X)[y_true == 1].sum()


def test_scores_are_invariant_to_units_block_size_and_dtype(set_block_size):
    X, y, _ = make_pool()
    expected = GatedSelfTrainingClassifier().fit(X, y).decision_function(X)
    set_block_size(500)
    transformed = X * [1e-8, 1, 1e8, 3] + [0, 1e4, 0, -5]
    np.testing.assert_allclose(
        GatedSelfTrainingClassifier().fit(transformed, y).decision_function(transformed), expected, atol=1e-6
    )
    X_float32 = np.asfortranarray(X, np.float32)
    np.testing.assert_allclose(
        GatedSelfTrainingClassifier().fit(X_float32, y).decision_function(X_float32), expected, atol=1e-3
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("label_counts", [(1, 1), (30, 1), (30, 2), (5, 5)])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_degenerate_columns_and_few_labels_give_finite_results(label_counts, dtype):
    X, y, y_true = make_pool(n_columns=12, shift=6, label_counts=label_counts)
    X[:, 2] = 0.1
    X[:, 3] = X[:, 0]
    X[:, 4] = (y < 0) & (X[:, 4] > 2)  # constant on the labelled rows
    X[:, 5] = 0
    X[-1, 6] = 1e30
    X = X.astype(dtype)
    model = GatedSelfTrainingClassifier().fit(X, y)
    assert np.isfinite(model.score_samples(X)).all()
    assert roc_auc_score(y_true, model.decision_function(X)) > 0.9
    assert not model.in_range(X)[-1]


def test_loo_distance_matches_refit():
    rows = np.random.default_rng(0).normal(size=(12, 3))
    ridge = np.diag([0.2, 0.5, 0.1])

    def compute_distance_and_log_det(sample):
        centred = sample - sample.mean(axis=0)
        covariance = 0.7 * centred.T @ centred / 12 + ridge
        offset = rows[0] - sample.mean(axis=0)
        return offset @ np.linalg.solve(covariance, offset), np.linalg.slogdet(covariance)[1]

    distance, log_determinant = compute_distance_and_log_det(rows)
    assert compute_loo_distances(distance, 1 / 12, 0.7 / 12) == pytest.approx(
        sum(compute_distance_and_log_det(rows[1:])) - log_determinant
    )


@pytest.mark.parametrize(
    "estimator", [gs.SVC(), LogisticRegression(), RidgeClassifier(), KNeighborsClassifier()]
)
def test_estimator_receives_at_most_max_rows(estimator):
    X, y, y_true = make_pool(shift=3)
    model = GatedSelfTrainingClassifier(estimator, max_rows=300, max_iter=3).fit(X, y)
    assert {sum(counts) for counts in model.rounds_} == {300}
    assert roc_auc_score(y_true, model.decision_function(X)) > 0.95
    np.testing.assert_array_equal(model.predict(X), model.estimator_.predict(X))
    assert not hasattr(estimator, "classes_")


def test_estimator_is_refitted_on_labelled_and_accepted_rows():
    X, y, _ = make_pool()
    model = GatedSelfTrainingClassifier(KNeighborsClassifier(), guard=False, max_iter=2).fit(X, y)
    last = model.rounds_[-1]
    assert last.stopped_by_density > 0
    assert model.estimator_.n_samples_fit_ == 70 + last.passed_normal + last.passed_rare


@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
@pytest.mark.parametrize("dtype", [object, str])
def test_minority_string_label_is_rare_class(estimator, dtype):
    X, y, _ = make_pool()
    string_labels = np.array(["ok", "fault", -1], object)[y].astype(dtype)
    string_model = GatedSelfTrainingClassifier(estimator).fit(X, string_labels)
    integer_model = GatedSelfTrainingClassifier(estimator).fit(X, y)
    assert string_model.rare_class_ == "fault"
    assert string_model.rounds_ == integer_model.rounds_
    np.testing.assert_array_equal(string_model.predict(X) == "fault", integer_model.predict(X) == 1)
    np.testing.assert_allclose(
        string_model.predict_proba(X), integer_model.predict_proba(X)[:, ::-1], atol=1e-6
    )
    np.testing.assert_array_equal(
        string_model.provisional_labels(X, string_labels) == "fault",
        integer_model.provisional_labels(X, y) == 1,
    )


@pytest.mark.parametrize(
    ("y", "parameters", "message"),
    [
        ([-1, 1, -1, 1], {}, r"only -1 and \+1.*label them 0"),
        ([-1, 0, -1, 0], {}, "only one class"),
        ([-1, -1, -1, -1], {}, "no label but -1"),
        ([0, 1, 2, -1], {}, "Only binary"),
        ([0, 1, np.nan, 1], {}, "-1 where there is none"),
        (["a", "b", None, "a"], {}, "-1 where there is none"),
        ([0, 1], {}, "one label per row"),
        ([0, 1, 0, -1], {"class_threshold": 1}, "class_threshold"),
        ([0, 1, 0, -1], {"shrinkage": "much"}, "shrinkage"),
        ([0, 1, 0, -1], {"estimator": LinearRegression()}, "predict_proba or decision_function"),
    ],
)
def test_invalid_input_raises_error(y, parameters, message):
    with pytest.raises(gs.InputError, match=message):
        GatedSelfTrainingClassifier(**parameters).fit(np.arange(8.0).reshape(4, 2), y)


def test_peak_memory_and_model_size_are_independent_of_row_count(set_block_size):
    set_block_size(1 << 16, threads=1)
    peaks = []
    for n_rows in (1500, 200_000, 2_000_000):
        X, y, _ = make_pool(n_rows, n_columns=2)
        tracemalloc.start()
        model = GatedSelfTrainingClassifier(max_iter=1).fit(X, y)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 900_000
    assert len(pickle.dumps(model)) < 10_000


@pytest.mark.parametrize("estimator", [None, gs.SVC()])
def test_sklearn_estimator_checks(estimator):
    results = check_estimator(GatedSelfTrainingClassifier(estimator), on_fail=None, on_skip=None)
    failed = {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"}
    # This check uses −1 as a class. scikit-learn exempts its own semi-supervised estimators by name.
    assert "only -1 and +1" in str(failed.pop("check_classifiers_classes"))
    assert not failed


def test_object_dtype_labels():
    X = np.random.default_rng(0).normal(size=(200, 3))
    y = np.where(np.arange(200) < 60, X[:, 0] > 0.8, -1)
    as_objects = np.array([-1 if label == -1 else bool(label) for label in y], object)
    integer_model, object_model = (GatedSelfTrainingClassifier().fit(X, labels) for labels in (y, as_objects))
    np.testing.assert_array_equal(object_model.predict(X), integer_model.predict(X))


@pytest.mark.parametrize("class_labels", [[0, 1, -1], ["ok", "fault", -1]])
def test_score_excludes_unlabelled_rows(class_labels):
    X, y, _ = make_pool()
    labels = np.array(class_labels, object)[y]
    weights = np.arange(len(y))
    model = GatedSelfTrainingClassifier().fit(X, labels)
    correct = (model.predict(X) == labels)[y >= 0]
    assert model.score(X, labels) == pytest.approx(correct.mean())
    assert model.score(X, labels, weights) == pytest.approx(np.average(correct, weights=weights[y >= 0]))
    search = GridSearchCV(GatedSelfTrainingClassifier(), {"max_iter": [0, 2]}, cv=3).fit(X, y)
    assert search.best_score_ > 0.85
    with pytest.raises(gs.InputError, match="nothing to score"):
        model.score(X, np.full(len(X), -1))


def test_score_excludes_unlabelled_rows_with_dask():
    import dask.array as da

    X, y, _ = make_pool()
    model = GatedSelfTrainingClassifier().fit(X, y)
    assert model.score(da.from_array(X, (500, 4)), da.from_array(y, 700)) == pytest.approx(model.score(X, y))


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_estimator_receives_column_names_text_and_missing_values(make_frame):
    X, y, y_true = make_pool(shift=0)
    X[::7, 0] = np.nan
    frame = make_frame({"a": X[:, 0], "b": X[:, 1], "site": np.where(y_true, "north", "south")})
    columns = make_column_transformer((OneHotEncoder(), ["site"]), ("passthrough", ["a"]))
    learner = make_pipeline(columns, HistGradientBoostingClassifier(min_samples_leaf=2, max_iter=20))
    model = GatedSelfTrainingClassifier(learner, max_iter=1, max_rows=200).fit(frame, y)
    assert model.estimator_.feature_names_in_.tolist() == ["a", "b", "site"]
    assert model.score(frame, y_true) > 0.99
    assert model.in_range(frame)[::7].mean() > 0.9


@pytest.mark.parametrize("guard", [False, True])
def test_transduction_labels_and_weights_reproduce_last_fit(guard):
    X, y, _ = make_pool()
    sample_weight = np.linspace(0.5, 2, len(X))
    learner = LogisticRegression(tol=1e-10)
    model = GatedSelfTrainingClassifier(learner, guard=guard, max_rows=500, provisional_weight=0.3).fit(
        X, y, sample_weight=sample_weight
    )
    labels, weights, used = model.transduction_, model.transduction_weights_, model.labeled_iter_ >= 0
    np.testing.assert_allclose(
        model.estimator_.coef_, learner.fit(X[used], labels[used], weights[used]).coef_, atol=1e-5
    )
    np.testing.assert_array_equal(labels == -1, ~used)
    np.testing.assert_array_equal(model.labeled_iter_ == 0, y >= 0)
    if not guard:
        np.testing.assert_allclose(weights, sample_weight * np.where(y >= 0, 1, 0.3) * used)
    for unsupported in (None, KNeighborsClassifier()):
        with pytest.raises(gs.InputError, match="sample_weight needs an estimator"):
            GatedSelfTrainingClassifier(unsupported).fit(X, y, sample_weight=sample_weight)


def test_labeled_iter_is_round_of_last_label_change():
    X, y, _ = make_pool()
    models = [GatedSelfTrainingClassifier(guard=False, max_iter=max_iter).fit(X, y) for max_iter in (1, 2, 3)]
    first, second, last = (model.transduction_ for model in models)
    expected = np.select([y >= 0, last < 0, second != last, first != last], [0, -1, 3, 2], 1)
    np.testing.assert_array_equal(models[-1].labeled_iter_, expected)
    assert set(expected) == {-1, 0, 1, 2, 3}


def test_custom_density_gate_with_admit_normal():
    X, y, _ = make_pool()
    density = gs.GaussianMixture(2, covariance_type="diag", random_state=0)
    parameters = {"admit": "normal", "guard": False, "max_iter": 1, "density_quantile": 0.1}
    unfrozen = GatedSelfTrainingClassifier(LogisticRegression(), density=density, **parameters).fit(X, y)
    assert not hasattr(density, "mixture_")
    frozen_density = FrozenEstimator(density.fit(X))
    frozen = clone(GatedSelfTrainingClassifier(LogisticRegression(), density=frozen_density, **parameters))
    frozen.fit(X, y)
    assert frozen.mixture_ is density.mixture_
    log_densities = density.score_samples(X)
    confident = LogisticRegression().fit(X[y >= 0], y[y >= 0]).predict_proba(X)[:, 0] >= 0.8
    passed = confident & (log_densities >= np.quantile(log_densities[y < 0], 0.1, method="lower"))
    for model in (unfrozen, frozen):
        np.testing.assert_array_equal(model.transduction_, np.where(y >= 0, y, np.where(passed, 0, -1)))
    guarded = GatedSelfTrainingClassifier(gs.SVC(), density=density, max_rows=200).fit(X, y)
    assert guarded.rounds_[-1].stopped_by_density > 0
    with pytest.raises(gs.InputError, match="fitted to 4 features"):
        unfrozen.set_params(density=density).fit(X[:, :3], y)


def test_svm_estimator_keeps_class_gate_and_calibration():
    X, y, _ = make_pool(shift=1.5, label_counts=(200, 20))
    model = GatedSelfTrainingClassifier(gs.SVC(), guard=False, max_iter=1).fit(X, y)
    assert min(model.rounds_[0]) > 0
    used = model.transduction_ >= 0
    assert model.predict_proba(X[used])[:, 1].mean() == pytest.approx(
        model.transduction_[used].mean(), rel=0.1
    )


def test_class_quantile_rejects_top_scoring_fraction():
    X, y, _ = make_pool()
    parameters = {"admit": "normal", "density_gate": False, "guard": False, "max_iter": 1}
    model = GatedSelfTrainingClassifier(LogisticRegression(), class_quantile=0.3, **parameters).fit(X, y)
    scores = LogisticRegression().fit(X[y >= 0], y[y >= 0]).decision_function(X[y < 0])
    passed = model.transduction_[y < 0] == 0
    assert passed.mean() == pytest.approx(0.7, abs=0.002)
    assert scores[passed].max() < scores[~passed].min()
