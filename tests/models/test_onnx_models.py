"""The contract of `Model.build_onnx`, and the conversion of users' classifiers."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose
from sklearn import ensemble, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.models.learner import LabelledData, Model
from gpu_sampling.models.sklearn_adapter.learner import SklearnLearner
from gpu_sampling.models.wrappers import FeatureSubsetModel

pytestmark = [
    pytest.mark.usefixtures("onnx_runtime"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

# Values are rounded, so that test rows coincide with split thresholds.
X, X_TEST = np.split(np.random.default_rng(0).normal(size=(600, 4)).round(1), [200])
Y = X[:, 0] + X[:, 1] ** 2 / 2 + np.random.default_rng(1).normal(size=200) / 3 > 1.3


def make_forest(**parameters):
    return ensemble.RandomForestClassifier(5, random_state=0, **parameters)


def make_members():
    return [("a", make_forest()), ("b", LogisticRegression()), ("c", GaussianNB())]


def fit_model(estimator):
    return SklearnLearner(estimator, 0).fit(LabelledData(X, Y, np.ones(len(X)))).model


def fit_ensemble():
    job = gs.Job(X, random_state=0)
    job.learn(range(len(X)), Y)
    return job.detector.scorer.model


ESTIMATORS = {
    "linear": LogisticRegression(),
    "rbf": svm.SVC(),
    "polynomial": svm.SVC(kernel="poly", coef0=0.3),
    "sigmoid": svm.SVC(kernel="sigmoid"),
    "forest": make_forest(min_samples_leaf=3),
    "single-leaf trees": ensemble.BaggingClassifier(max_samples=4, random_state=0),
    "boosted trees": LGBMClassifier(n_estimators=8, min_child_samples=5, n_jobs=1),
    "rescaled": make_pipeline(StandardScaler(), make_forest()),
    "neighbours": KNeighborsClassifier(),
    "mlp": MLPClassifier(8, max_iter=30),
    "member with a margin": make_pipeline(PCA(3), svm.SVC()),
    "member with probabilities": make_pipeline(PCA(3), make_forest()),
    "calibrated svm": CalibratedClassifierCV(svm.SVC(), cv=2),
    "calibrated forest": CalibratedClassifierCV(make_forest(), method="isotonic", cv=2),
    "soft voting": ensemble.VotingClassifier(make_members(), voting="soft"),
    "hard voting": ensemble.VotingClassifier(make_members()),
    "stacking": ensemble.StackingClassifier(make_members(), cv=2),
}
FACTORIES = {name: lambda estimator=estimator: fit_model(estimator) for name, estimator in ESTIMATORS.items()}
FACTORIES["ensemble"] = fit_ensemble
FACTORIES["subset"] = lambda: FeatureSubsetModel(
    np.array([0, 2]), replace(get_model("linear"), coefficients=np.array([1.0, -2.0]))
)


@cache
def get_model(name):
    return FACTORIES[name]()


def build_model(model, dtype=np.float64):
    from gpu_sampling.utils.onnx_graph import Graph

    graph = Graph()
    graph.add_output("scores", model.build_onnx(graph.add_input("X", dtype, ("n", 4))), ("n", 1))
    return graph.make_model()


def score_in_runtime(model, rows):
    from gpu_sampling.utils.onnx_graph import run_model

    return run_model(build_model(model, rows.dtype), {"X": rows})["scores"][:, 0]


def test_every_model_type_has_a_case():
    model_classes = {cls for cls in Model.__subclasses__() if cls.__module__.startswith("gpu_sampling.")}
    assert {type(get_model(name)) for name in FACTORIES} == model_classes


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FACTORIES)
def test_graph_matches_score_rows(name, dtype):
    model, rows = get_model(name), X_TEST.astype(dtype)
    assert_allclose(score_in_runtime(model, rows), model.score_rows(rows, cpu), atol=1e-4)


def test_ensemble_scores_rows_that_all_skip_the_second_stage():
    model = get_model("ensemble")
    rows = X_TEST[model.first_stage.score_rows(X_TEST, cpu) < model.cascade.ramp_start]
    assert len(rows) > 10
    assert_allclose(score_in_runtime(model, rows), model.score_rows(rows, cpu), atol=1e-9)


def test_classifier_without_a_converter_is_refused_by_name():
    model = fit_model(make_pipeline(Nystroem(n_components=10), LogisticRegression()))
    with pytest.raises(gs.InputError, match=r"Pipeline, cannot be converted to ONNX.*Nystroem"):
        build_model(model)


def test_classifier_that_converts_wrongly_is_refused_by_name(monkeypatch):
    model = get_model("neighbours")
    monkeypatch.setattr(KNeighborsClassifier, "predict_proba", lambda _, X: np.full((len(X), 2), 0.5))
    with pytest.raises(gs.InputError, match=r"KNeighborsClassifier.*different scores"):
        build_model(model)
