"""Speed cases for the SVM, the mixture and self-training."""

from functools import partial

import numpy as np
import sklearnex.svm
import torch
from harness import Case
from pomegranate.distributions import Normal
from pomegranate.gmm import GeneralMixtureModel
from sklearn import discriminant_analysis, metrics, mixture, semi_supervised, svm
from speed_sampling import INPUT_CONVERTERS, format_title, make_pool

import gpu_sampling as gs

SVM_PARAMETERS = {"C": 10, "class_weight": None}
SCORING_CONVERTERS = INPUT_CONVERTERS | {
    "Dask in 8 chunks": lambda X: INPUT_CONVERTERS["Dask"](X).rechunk((len(X) // 8, -1)).persist()
}


def make_noisy_labels(X):
    return (np.abs(X[:, 0]) + 0.8 * np.random.default_rng(1).standard_normal(len(X)) > 1.5).astype(int)


def make_agreement_check(reference_peer, tolerance, extract=lambda result: result):
    def check_agreement(result, results):
        np.testing.assert_allclose(extract(result), extract(results[reference_peer]), atol=tolerance)

    return check_agreement


def iter_svm_fit_cases():
    for shape in [(100, 4), (1000, 16), (1000, 768), (5000, 16)]:
        X = make_pool(*shape, np.float64)
        y = make_noisy_labels(X)
        peers = {
            "scikit-learn": partial(svm.SVC(**SVM_PARAMETERS).fit, X, y),
            "intelex": partial(sklearnex.svm.SVC(**SVM_PARAMETERS).fit, X, y),
        }
        check = make_agreement_check(
            "scikit-learn", 0.01, lambda model, X=X: model.decision_function(X[:200])
        )
        yield Case(format_title("SVM fit", X), partial(gs.SVC(**SVM_PARAMETERS).fit, X, y), peers, check)


def make_scoring_case(n_rows, n_columns, dtype=np.float32, input_format=""):
    X = make_pool(n_rows, n_columns, dtype)
    X_train = X[: 640 if n_columns <= 16 else 420]
    data = SCORING_CONVERTERS[input_format](X)
    y = make_noisy_labels(X_train)
    model, reference, intelex = (
        estimator_type(**SVM_PARAMETERS).fit(X_train, y)
        for estimator_type in (gs.SVC, svm.SVC, sklearnex.svm.SVC)
    )
    # scikit-learn takes seconds, and the peers get the same array for every input format.
    peers = {} if input_format else {"scikit-learn": partial(reference.decision_function, X)}
    peers["intelex"] = partial(intelex.decision_function, X)
    targets = {"scikit-learn": 30, "intelex": 2} if n_rows > 1000 else {}
    if n_columns >= 128:
        support = model.support_vectors_.astype(dtype)
        product = np.empty((n_rows, len(support)), dtype)
        peers["matrix product only"] = partial(np.matmul, X, support.T, out=product)
        targets = {"intelex": 1, "matrix product only": round(1 / 1.15, 2)}
    return Case(
        format_title("RBF scores", X, f"{len(model.support_)} vectors", input_format),
        lambda: np.asarray(model.decision_function(data)),
        peers,
        make_agreement_check("scikit-learn", 1e-3)
        if not input_format
        else make_agreement_check("intelex", 0.01),
        multiply_adds=X.size * len(model.support_),
        dtype=dtype,
        targets=targets,
    )


def iter_scoring_cases():
    yield make_scoring_case(1000, 16)
    yield make_scoring_case(400_000, 16)
    yield make_scoring_case(400_000, 16, np.float64)
    for input_format in ("pandas", "polars", "Dask", "Dask in 8 chunks"):
        yield make_scoring_case(400_000, 16, input_format=input_format)
    for shape in [(400_000, 2), (222_222, 45), (100_000, 128), (30_000, 768)]:
        yield make_scoring_case(*shape)


def make_clustered_pool(n_rows, n_columns, n_components, dtype):
    X = make_pool(n_rows, n_columns, dtype)
    X += 2 * make_pool(n_components, n_columns, dtype)[np.arange(n_rows) % n_components]
    return X


def make_pomegranate_mixture(means):
    eye = torch.eye(means.shape[1], dtype=torch.from_numpy(means).dtype)
    components = [Normal(torch.from_numpy(row.copy()), eye.clone()) for row in means]
    return GeneralMixtureModel(components, max_iter=10, tol=-np.inf, check_data=False).to(eye.dtype)


def make_fixed_iteration_settings(means, covariance_type):
    n_components, n_columns = means.shape
    precisions = {
        "full": np.tile(np.eye(n_columns), (n_components, 1, 1)),
        "tied": np.eye(n_columns),
        "diag": np.ones(means.shape),
        "spherical": np.ones(n_components),
    }
    initial = {
        "weights_init": [1 / n_components] * n_components,
        "means_init": means,
        "precisions_init": precisions[covariance_type],
    }
    return initial | {"max_iter": 10, "tol": 0, "init_params": "random_from_data"}


def iter_cases_for_mixture(
    n_rows,
    n_columns,
    n_components,
    dtype=np.float32,
    covariance_type="full",
    with_scoring=False,
    use_defaults=False,
):
    """With `use_defaults`, a fit initialises itself and stops when it has converged."""
    X = make_clustered_pool(n_rows, n_columns, n_components, dtype)
    means = X[:n_components]
    tensor = torch.from_numpy(X)
    is_large = n_rows > 1000
    settings = {"random_state": 0} if use_defaults else make_fixed_iteration_settings(means, covariance_type)
    model, reference = (
        estimator_type(n_components, covariance_type=covariance_type, **settings)
        for estimator_type in (gs.GaussianMixture, mixture.GaussianMixture)
    )
    notes = f"K = {n_components}", "" if covariance_type == "full" else covariance_type
    peers = {"scikit-learn": partial(reference.fit, X)}
    multiply_adds = 0
    if covariance_type == "full" and not use_defaults:
        peers["pomegranate"] = lambda: make_pomegranate_mixture(means).fit(tensor)
        multiply_adds = n_components * X.size * (n_columns + 1) / 2
    yield Case(
        format_title("mixture fit with defaults" if use_defaults else "10 EM iterations", X, *notes),
        partial(model.fit, X),
        peers,
        make_agreement_check("scikit-learn", 0.02, lambda model: np.sort(model.means_, axis=0)),
        multiply_adds=20 * multiply_adds,
        dtype=dtype,
        targets={"scikit-learn": 8, "pomegranate": 2} if is_large else {},
    )
    if with_scoring:
        peers = {
            "scikit-learn": partial(reference.score_samples, X),
            "pomegranate": partial(make_pomegranate_mixture(means).log_probability, tensor),
        }
        check = make_agreement_check("scikit-learn", 0.05)
        targets = dict.fromkeys(peers, 2) if is_large else {}
        score_rows = partial(model.score_samples, X)
        yield Case(
            format_title("mixture scores", X, *notes),
            score_rows,
            peers,
            check,
            X.nbytes,
            multiply_adds,
            dtype,
            targets,
        )


def iter_mixture_cases():
    for shape in [
        (1000, 16, 4),
        (300_000, 11, 3),
        (300_000, 11, 3, np.float64),
        (10**6, 2, 4),
        (50_000, 128, 4),
    ]:
        yield from iter_cases_for_mixture(*shape, with_scoring=True)
    for dtype in (np.float32, np.float64):
        for shape in [(10**5, 5, 2), (10**5, 20, 8), (10**5, 32, 2)]:
            yield from iter_cases_for_mixture(*shape, dtype)
        for covariance_type in ("tied", "diag", "spherical"):
            yield from iter_cases_for_mixture(300_000, 11, 3, dtype, covariance_type)
        yield from iter_cases_for_mixture(300_000, 11, 3, dtype, use_defaults=True)


def iter_self_training_cases():
    for shape in [(1000, 16), (400_000, 16), (100_000, 45, np.float64), (50_000, 128)]:
        X = make_pool(*shape)
        y_true = np.arange(len(X)) % 10 == 0
        X[y_true, :4] += 1.5
        y = np.where(np.arange(len(X)) < 200, y_true, -1)
        gaussians = discriminant_analysis.QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.5)
        peers = {
            "scikit-learn": partial(semi_supervised.SelfTrainingClassifier(gaussians, max_iter=20).fit, X, y)
        }

        def check_auc(model, results, X=X, y_true=y_true):
            models = (model, *results.values())
            aucs = [metrics.roc_auc_score(y_true, fitted.predict_proba(X)[:, 1]) for fitted in models]
            assert aucs[0] > aucs[1] - 0.02, aucs

        fit_model = partial(gs.GatedSelfTrainingClassifier(random_state=0).fit, X, y)
        targets = {"scikit-learn": 2 if len(X) > 1000 else 1}
        yield Case(format_title("self-training", X), fit_model, peers, check_auc, targets=targets)
