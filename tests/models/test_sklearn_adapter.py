"""The scikit-learn adapter: scores, conversion to arrays, and serialization."""

import io
import json
import pickle
import re
import sys
import zipfile

import imblearn.pipeline
import numpy as np
import pytest
import skops.io
from imblearn.over_sampling import SMOTE
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import rankdata
from sklearn import clone, config_context, ensemble, linear_model, preprocessing, svm
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA, FactorAnalysis, FastICA, KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import RFE, SelectFromModel, SelectKBest, mutual_info_classif
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    StratifiedKFold,
    TunedThresholdClassifierCV,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.models.learner import FallbackRequiredError, LabelledData
from gpu_sampling.models.serialization import deserialize_model
from gpu_sampling.models.sklearn_adapter.host_model import predict_log_odds
from gpu_sampling.models.sklearn_adapter.learner import SklearnLearner
from gpu_sampling.models.sklearn_adapter.predictions import compute_native_scores
from gpu_sampling.models.sklearn_adapter.unfitted_serialization import deserialize_learner, serialize_learner
from gpu_sampling.utils.serialization import read_archive, write_archive

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_rows(n_rows):
    """Values are rounded to one decimal, so that test rows coincide with split thresholds."""
    return (np.random.default_rng(n_rows).normal(size=(n_rows, 4)) * [1, 1, 3, 0.5] + 1).round(1)


X, X_TEST = make_rows(150), make_rows(3000)
Y = X[:, 0] + (X[:, 1] - 1) ** 2 / 2 + np.random.default_rng(0).normal(size=150) / 3 > 2.3
EXAMPLES = LabelledData(X, Y, np.ones(150))


def make_forest(**parameters):
    return RandomForestClassifier(10, random_state=0, **parameters)


def make_lightgbm(**parameters):
    return LGBMClassifier(
        n_estimators=8, min_child_samples=5, n_jobs=1, random_state=0, verbose=-1, **parameters
    )


def make_xgboost(name, **parameters):
    return getattr(pytest.importorskip("xgboost"), name)(
        n_estimators=8, n_jobs=1, random_state=0, **parameters
    )


def make_members():
    return [
        ("a", make_forest()),
        ("b", LogisticRegression()),
        ("c", KNeighborsClassifier()),
        ("d", make_lightgbm()),
    ]


CONVERTIBLE_FACTORIES = {
    "tree": lambda: DecisionTreeClassifier(random_state=0),
    "forest": make_forest,
    "forest with impure leaves": lambda: make_forest(min_samples_leaf=4, class_weight="balanced"),
    "bagging": lambda: ensemble.BaggingClassifier(max_features=3, max_samples=6, random_state=0),
    "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=9, random_state=0),
    "gradient boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=9, random_state=0),
    "histogram boosting": lambda: ensemble.HistGradientBoostingClassifier(max_iter=9),
    "lightgbm": make_lightgbm,
    "lightgbm random forest": lambda: make_lightgbm(boosting_type="rf", subsample=0.7, subsample_freq=1),
    "xgboost": lambda: make_xgboost("XGBClassifier"),
    "xgboost random forest": lambda: make_xgboost("XGBRFClassifier"),
    "xgboost dart": lambda: make_xgboost("XGBClassifier", booster="dart", rate_drop=0.3),
    "xgboost keywords": lambda: make_xgboost("XGBClassifier", eta=0.1, monotone_constraints=(1, 0, 0, 0)),
    "lightgbm dart": lambda: make_lightgbm(boosting_type="dart", drop_rate=0.3),
    "lightgbm keywords": lambda: make_lightgbm(metric="auc", monotone_constraints=[1, 0, 0, 0]),
    "imputed": lambda: make_pipeline(KNNImputer(), LogisticRegression()),
    "logistic": LogisticRegression,
    "ridge": linear_model.RidgeClassifier,
    "sgd": lambda: linear_model.SGDClassifier(random_state=0),
    "lda": LinearDiscriminantAnalysis,
    "gs.SVC": gs.SVC,
    **{
        kernel: lambda k=kernel: svm.SVC(kernel=k, coef0=0.3)
        for kernel in ("rbf", "linear", "poly", "sigmoid")
    },
    "standardised": lambda: make_pipeline(SimpleImputer(), StandardScaler(), svm.SVC()),
    "scaled twice": lambda: make_pipeline(
        preprocessing.RobustScaler(), preprocessing.MinMaxScaler(), make_lightgbm()
    ),
    "scaled forest": lambda: make_pipeline(preprocessing.MaxAbsScaler(copy=False), make_forest()),
    "resampled": lambda: imblearn.pipeline.make_pipeline(
        SMOTE(random_state=0), StandardScaler(), make_forest()
    ),
    "grid search": lambda: GridSearchCV(make_pipeline(StandardScaler(), svm.SVC()), {"svc__C": [1, 9]}, cv=2),
}
SKOPS_FACTORIES = {
    "neighbours": KNeighborsClassifier,
    "mlp": lambda: MLPClassifier(8, max_iter=60, learning_rate_init=0.05, random_state=0),
    "bayes": GaussianNB,
    "resampled bayes": lambda: imblearn.pipeline.make_pipeline(SMOTE(random_state=0), GaussianNB()),
    "imputed bayes": lambda: make_pipeline(SimpleImputer(add_indicator=True), GaussianNB()),
    "column transformer": lambda: make_pipeline(
        ColumnTransformer([("first", SimpleImputer(add_indicator=True), [0, 1])], remainder="passthrough"),
        LogisticRegression(),
    ),
    **{
        type(step).__name__: lambda step=step: make_pipeline(clone(step), LogisticRegression())
        for step in (
            RFE(LogisticRegression()),
            SelectFromModel(make_forest()),
            FactorAnalysis(2),
            FastICA(2, random_state=0),
            KernelPCA(3, kernel="rbf", random_state=0),
            preprocessing.Binarizer(threshold=1),
            preprocessing.KBinsDiscretizer(strategy="uniform"),
        )
    },
    "qda": QuadraticDiscriminantAnalysis,
    "gaussian process": lambda: GaussianProcessClassifier(1.0 * RBF(2.0), optimizer=None),
    "pca": lambda: make_pipeline(PCA(), make_forest()),
    "feature selection": lambda: make_pipeline(
        SelectKBest(k=2), preprocessing.PolynomialFeatures(), svm.SVC()
    ),
    "quantile transform": lambda: make_pipeline(preprocessing.QuantileTransformer(n_quantiles=9), gs.SVC()),
    "power transform": lambda: make_pipeline(preprocessing.PowerTransformer(), LogisticRegression()),
    "clipped": lambda: make_pipeline(preprocessing.MinMaxScaler(clip=True), LogisticRegression()),
    "nystroem": lambda: make_pipeline(Nystroem(n_components=20, random_state=0), LogisticRegression()),
    "calibrated": lambda: CalibratedClassifierCV(svm.SVC(), cv=2),
    "isotonic": lambda: CalibratedClassifierCV(gs.SVC(), method="isotonic", cv=2),
    "isotonic forest": lambda: CalibratedClassifierCV(make_forest(), method="isotonic", cv=2),
    "isotonic without probabilities": lambda: CalibratedClassifierCV(svm.SVC(), method="isotonic", cv=2),
    "soft voting with gs.SVC": lambda: ensemble.VotingClassifier(
        [("a", gs.SVC()), ("b", GaussianNB())], voting="soft"
    ),
    "soft voting": lambda: ensemble.VotingClassifier(make_members(), voting="soft"),
    "hard voting": lambda: ensemble.VotingClassifier(make_members()),
    "stacking": lambda: ensemble.StackingClassifier(make_members(), cv=2),
    "bagged neighbours": lambda: ensemble.BaggingClassifier(KNeighborsClassifier(), 3, random_state=0),
    "grid search of neighbours": lambda: GridSearchCV(
        KNeighborsClassifier(), {"n_neighbors": range(3, 5)}, cv=2
    ),
}
FACTORIES = CONVERTIBLE_FACTORIES | SKOPS_FACTORIES


def fit_learner(estimator, examples=EXAMPLES, seed=0):
    return SklearnLearner(estimator, seed).fit(examples)


@pytest.mark.parametrize("name", FACTORIES)
def test_model_and_stored_copy_match_native_scores(name, tmp_path):
    model = fit_learner(FACTORIES[name]()).model
    reference = FACTORIES[name]().fit(X.copy(), Y.astype(int))
    assert model.is_array_only == (name in CONVERTIBLE_FACTORIES)
    write_archive(tmp_path / "model", model.to_dict())
    restored = deserialize_model(read_archive(tmp_path / "model"), 4)
    for block in (X_TEST, X_TEST.astype(np.float32)):
        scores = model.score_rows(block, cpu)
        expected = compute_native_scores(reference, block)
        assert_allclose(scores, expected, rtol=1e-4, atol=1e-4)
        unambiguous = (np.abs(expected) > 1e-4) | (expected == 0)
        assert_array_equal(
            (scores > 0)[unambiguous], reference.predict(block.astype(np.float64))[unambiguous]
        )
        assert_array_equal(restored.score_rows(block, cpu), scores)
    restored_twice = deserialize_model(pickle.loads(pickle.dumps(restored)).to_dict(), 4)
    assert_array_equal(restored_twice.score_rows(X_TEST, cpu), restored.score_rows(X_TEST, cpu))


@pytest.mark.parametrize("name", FACTORIES)
def test_unfitted_learner_json_round_trip(name):
    estimator = FACTORIES[name]()
    restored = deserialize_learner(json.loads(json.dumps(serialize_learner(estimator), allow_nan=False)))
    assert repr(restored) == repr(estimator).replace("range(3, 5)", "[3, 4]")


@pytest.mark.parametrize("name", ["forest", "bayes", "neighbours"])
def test_scores_preserve_probability_ranking_and_ties(name):
    reference = FACTORIES[name]().fit(X, Y).predict_proba(X_TEST * 2)[:, 1]
    scores = fit_learner(FACTORIES[name]()).model.score_rows(X_TEST * 2, cpu)
    assert_array_equal(rankdata(scores), rankdata(reference))
    assert np.abs(scores).max() < 2


THRESHOLD_CLASSIFIERS = {
    "probability": FixedThresholdClassifier(LogisticRegression(), threshold=0.9),
    "decision function": FixedThresholdClassifier(svm.SVC(), threshold=-0.5),
    "platt scaling": FixedThresholdClassifier(gs.SVC(), threshold=0.8),
    "ties": FixedThresholdClassifier(make_forest(), threshold=0.2),
    "ties of class 0": FixedThresholdClassifier(make_forest(), threshold=0.2, pos_label=0),
    "tuned": TunedThresholdClassifierCV(make_forest(), cv=2),
    "pipeline": make_pipeline(PCA(), FixedThresholdClassifier(GaussianNB(), threshold=0.1)),
    "search": GridSearchCV(FixedThresholdClassifier(LogisticRegression()), {"threshold": [0.1, 0.2]}, cv=2),
}


@pytest.mark.parametrize("name", THRESHOLD_CLASSIFIERS)
def test_threshold_reproduces_native_predictions(name):
    estimator = THRESHOLD_CLASSIFIERS[name]
    fit = fit_learner(deserialize_learner(serialize_learner(estimator)))
    expected = clone(estimator).fit(X, Y.astype(int)).predict(X_TEST)
    assert_array_equal(fit.model.score_rows(X_TEST, cpu) > fit.threshold, expected)


@pytest.mark.parametrize("estimator", [LogisticRegression(), FixedThresholdClassifier(LogisticRegression())])
def test_default_threshold_is_left_to_the_job(estimator):
    assert fit_learner(estimator).threshold is None


@pytest.mark.parametrize("estimator", [LGBMClassifier(n_jobs=1), DecisionTreeClassifier(min_samples_leaf=20)])
def test_constant_scores_require_the_fallback_learner(estimator):
    with pytest.raises(FallbackRequiredError, match="every row the same score after a fit to 30 rows"):
        fit_learner(estimator, EXAMPLES[:30])


def test_nested_seeds_are_set_without_modifying_estimator():
    inner = make_pipeline(Nystroem(n_components=9), LogisticRegression())
    grid = {"logisticregression": [RandomForestClassifier(3), RandomForestClassifier(4)]}
    search = GridSearchCV(inner, grid, cv=StratifiedKFold(2, shuffle=True))
    before = pickle.dumps(search)
    first, second, other_seed = (
        fit_learner(search, seed=seed).model.score_rows(X_TEST, cpu) for seed in (0, 0, 1)
    )
    assert_array_equal(first, second)
    assert (first != other_seed).any()
    assert pickle.dumps(search) == before


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda estimator: estimator,
        lambda estimator: make_pipeline(FunctionTransformer(), make_pipeline(estimator)),
        lambda estimator: GridSearchCV(make_pipeline(estimator), {"logisticregression__C": [1]}, cv=2),
        lambda estimator: ensemble.VotingClassifier([("only", estimator)], voting="soft"),
    ],
)
@pytest.mark.filterwarnings("ignore:The scoring")
def test_sample_weights_reach_nested_classifier(wrap, routing):
    weights = np.where(Y, 9.0, 1.0)
    with config_context(enable_metadata_routing=routing):
        model = fit_learner(wrap(LogisticRegression()), LabelledData(X, Y, weights)).model
    assert_array_equal(
        model.score_rows(X_TEST, cpu) > 0, LogisticRegression().fit(X, Y, weights).predict(X_TEST)
    )


@pytest.mark.parametrize("name", ["neighbours", "soft voting", "grid search of neighbours"])
def test_unsupported_sample_weights_are_ignored(name):
    weighted = fit_learner(FACTORIES[name](), LabelledData(X, Y, np.where(Y, 9.0, 1.0)))
    assert_array_equal(
        weighted.model.score_rows(X_TEST, cpu), fit_learner(FACTORIES[name]()).model.score_rows(X_TEST, cpu)
    )


def test_held_out_scores_do_not_leak_labels():
    shuffled = LabelledData(X, np.random.default_rng(1).permutation(Y), np.ones(150))
    assert roc_auc_score(Y, fit_learner(make_forest()).held_out_scores) > 0.85
    assert roc_auc_score(shuffled.positive, fit_learner(make_forest(), shuffled).held_out_scores) < 0.65


@pytest.mark.parametrize("n_positives", [1, 2])
def test_held_out_scores_with_one_or_two_positives(n_positives):
    positive = np.arange(12) < n_positives
    examples = LabelledData(X[:12] + 30 * positive[:, None], positive, np.ones(12))
    scores = fit_learner(svm.SVC(C=9), examples).held_out_scores
    positive_sign = 0 if n_positives == 1 else 1  # a single positive cannot be held out
    assert np.sign(scores).tolist() == [positive_sign] * n_positives + [-1] * (12 - n_positives)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["neighbours", "calibrated", "qda", "stacking"])
def test_too_few_examples_are_distinguished_from_invalid_parameters(name):
    examples = LabelledData(X[:3], np.array([True, False, False]), np.ones(3))
    with pytest.raises(FallbackRequiredError, match="needs more labels than 1 rare and 2 normal rows"):
        fit_learner(FACTORIES[name](), examples)
    with pytest.raises(gs.InputError, match=r"cannot be fitted.*penalt") as error_info:
        fit_learner(svm.LinearSVC(penalty="l1", loss="hinge"), examples)
    assert not isinstance(error_info.value, FallbackRequiredError)


@pytest.mark.parametrize(
    "learner",
    ["forest", 3, LogisticRegression, linear_model.Ridge(), KMeans(), PCA(), ensemble.IsolationForest()],
)
def test_non_classifier_raises_error(learner):
    with pytest.raises(gs.InputError, match=r"`learner` must be (a classifier|an instance)"):
        SklearnLearner(learner, 0)


class NearestCentre:
    def fit(self, X, y):
        self.centres = np.array([X[y == 0].mean(axis=0), X[y == 1].mean(axis=0)])

    def predict(self, X):
        return np.square(X[:, None] - self.centres).sum(axis=2).argmin(axis=1)


class CustomPredictForest(RandomForestClassifier):
    def predict_proba(self, X):
        return np.where(X[:, :1] == 77, [1.0, 0.0], super().predict_proba(X))


class CustomFitForest(RandomForestClassifier):
    def fit(self, X, y):
        return super().fit(np.tile(X, (2, 1)), np.tile(y, 2))


class Clipper(BaseEstimator):
    def fit(self, X, y):
        return self

    def transform(self, X):
        return X.clip(-99, 99)

    def __sklearn_is_fitted__(self):
        return True


def test_subclass_is_converted_only_if_scoring_is_not_overridden():
    assert fit_learner(CustomFitForest(5)).model.is_array_only
    scores = fit_learner(CustomPredictForest(5)).model.score_rows(
        np.array([[76.0, 1, 1, 1], [77, 1, 1, 1]]), cpu
    )
    assert scores.round().tolist() == [2, -2]


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (NearestCentre(), "NearestCentre"),
        (CustomPredictForest(5), "CustomPredictForest"),
        (make_pipeline(Clipper(), LogisticRegression()), "Clipper"),
        (make_pipeline(FunctionTransformer(np.tanh), LogisticRegression()), "FunctionTransformer"),
        (KNeighborsClassifier(weights=lambda distances: 1 / (1 + distances)), "lambda"),
    ],
)
def test_user_defined_code_scores_but_is_not_serializable(estimator, reason):
    model = fit_learner(estimator).model
    assert roc_auc_score(Y, model.score_rows(X, cpu)) > 0.6
    for serialize in (model.to_dict, lambda: serialize_learner(estimator)):
        with pytest.raises(gs.InputError, match=f"cannot be stored safely: .*{reason}"):
            serialize()


@pytest.mark.parametrize("parameters", [{"zero_as_missing": True}, {"linear_tree": True}, {"sigmoid": 1}])
def test_unusual_booster_options_preserve_scores(parameters):
    expected = compute_native_scores(make_lightgbm(**parameters).fit(X, Y), X_TEST)
    assert_allclose(
        fit_learner(make_lightgbm(**parameters)).model.score_rows(X_TEST, cpu), expected, atol=1e-9
    )


def test_cuml_is_converted_through_as_sklearn():
    class FakeCumlForest:
        __module__ = "cuml.ensemble"

        def fit(self, X, y):
            self.inner = make_forest().fit(X, y)

        def predict_proba(self, X):
            return self.inner.predict_proba(X).astype(np.float32)

        def as_sklearn(self):
            return self.inner

    fitted = fit_learner(FakeCumlForest())
    assert (fitted.model.model_type, fitted.solver) == ("forest", "cuML's FakeCumlForest on the GPU")
    assert fit_learner(make_forest()).solver == "scikit-learn's RandomForestClassifier on the CPU"


@pytest.fixture(scope="module")
def stored_state():
    return fit_learner(KNeighborsClassifier(algorithm="brute", p=1)).model.to_dict()


def replace_estimator(stored_state, estimator, **changes):
    vars(estimator).update(changes)
    return stored_state | {"skops": np.frombuffer(skops.io.dumps((estimator, [])), np.uint8)}


@pytest.mark.parametrize(
    ("estimator", "changes", "reason"),
    [
        (svm.SVC(), {}, "SVC, which is not allowed"),  # by default, skops would load it
        (DecisionTreeClassifier(), {}, "which is not allowed"),
        (GaussianNB(), {"predict_proba": np.exp}, "exp, which is not allowed"),
        (GaussianNB(), {"priors": print}, "print, which is not allowed"),
        (GaussianNB(), {"stack_method_": ["set_params"]}, "must name scoring methods"),
        (GaussianNB(), {}, "differ from the stored scores"),
        (KNeighborsClassifier(algorithm="brute", p=1), {"_y": np.full(150, 1 << 30)}, "out of bounds"),
        (KNeighborsClassifier(algorithm="brute", p=1), {"_fit_X": X[:, :2]}, "4 features"),
    ],
)
def test_untrusted_or_corrupt_classifier_is_rejected(stored_state, estimator, changes, reason):
    with pytest.raises(ValueError, match=f"damaged: .*{reason}"):
        deserialize_model(replace_estimator(stored_state, estimator.fit(X, Y), **changes), 4)


def test_skops_file_uses_released_type_name_and_keys():
    model = fit_learner(
        ensemble.VotingClassifier([("svm", gs.SVC()), ("bayes", GaussianNB())], voting="soft")
    ).model
    state = model.to_dict()
    with zipfile.ZipFile(io.BytesIO(bytes(state["skops"]))) as archive:
        schema = archive.read("schema.json").decode()
    assert set(re.findall(r"gpu_sampling[\w.]*", schema)) == {"gpu_sampling.models.foreign.fitted"}
    (member,) = json.loads(schema)["content"][1]["content"]
    assert member["__class__"] == "Member"
    assert member["content"]["content"].keys() == {"n_features_in_", "decides", "odds"}
    loaded = pickle.loads(pickle.dumps(deserialize_model(state, 4)))
    assert_allclose(loaded.score_rows(X_TEST, cpu), model.score_rows(X_TEST, cpu), atol=1e-4)


def test_stored_n_jobs_is_reset(stored_state):
    neighbours = KNeighborsClassifier(algorithm="brute", p=1).fit(X, Y)
    restored = deserialize_model(replace_estimator(stored_state, neighbours, n_jobs=64), 4)
    assert restored.estimator.n_jobs is None


def test_corrupt_skops_bytes_are_rejected(stored_state):
    compressed = io.BytesIO()
    with zipfile.ZipFile(compressed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("schema.json", " " * 100_000)
    blob = stored_state["skops"]
    for corrupt_blob in (
        blob[:-9],
        blob[:0],
        np.roll(blob, 1),
        pickle.dumps(GaussianNB()),
        compressed.getvalue(),
    ):
        with pytest.raises(ValueError, match="damaged"):
            deserialize_model(stored_state | {"skops": np.frombuffer(bytes(corrupt_blob), np.uint8)}, 4)


def test_version_mismatch_is_accepted_only_if_scores_match(stored_state):
    older = stored_state | {"versions": {"scikit-learn": "0.9", "skops": "0.1"}}
    assert_array_equal(
        deserialize_model(older, 4).score_rows(stored_state["probes"], cpu), stored_state["scores"]
    )
    with pytest.raises(gs.InputError, match=r"saved with scikit-learn 0\.9"):
        deserialize_model(older | {"scores": -stored_state["scores"]}, 4)


def test_missing_library_is_named_in_error(stored_state, monkeypatch):
    learner = serialize_learner(make_lightgbm())
    array_state = fit_learner(make_lightgbm()).model.to_dict()
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    monkeypatch.setitem(sys.modules, "skops.io", None)
    monkeypatch.delitem(sys.modules, "gpu_sampling.models.sklearn_adapter.fitted_serialization")
    assert deserialize_model(array_state, 4).model_type == "forest"
    with pytest.raises(gs.InputError, match=r"needs lightgbm\.LGBMClassifier"):
        deserialize_learner(learner)
    with pytest.raises(gs.InputError, match="skops"):
        deserialize_model(stored_state, 4)


@pytest.mark.parametrize(
    "state",
    [
        {"class": "pathlib.Path", "parameters": {}},
        {"class": "sklearn.feature_selection.f_classif", "parameters": {}},
        {"function": "builtins.print"},
        {"class": "sklearn.pipeline.Pipeline", "parameters": {"steps": [], "memory": "cache"}},
        {"class": "lightgbm.LGBMClassifier", "parameters": {"forcedsplits_filename": "splits"}},
        {"class": "sklearn.svm.SVC", "parameters": 3},
        {"class": "sklearn.svm.SVC"},
        [],
    ],
)
def test_untrusted_or_invalid_learner_state_is_rejected(state):
    with pytest.raises(ValueError, match=r"learner state|known to be safe"):
        deserialize_learner(state)


def test_search_grid_cannot_set_unsafe_parameter():
    inner = make_pipeline(SelectKBest(mutual_info_classif), LogisticRegression(class_weight={0: 1, 1: 9}))
    assert repr(deserialize_learner(serialize_learner(inner))) == repr(inner)
    with pytest.raises(gs.InputError, match="'memory'"):
        serialize_learner(GridSearchCV(inner, {"memory": ["cache"]}))


@pytest.mark.parametrize("estimator", [LogisticRegression(), svm.LinearSVC()])
def test_predict_log_odds_of_either_class(estimator):
    decisions = estimator.fit(X, np.where(Y, "fraud", "ok")).decision_function(X_TEST)
    assert_allclose(predict_log_odds(estimator, X_TEST, "ok"), decisions, atol=1e-6)
    assert_allclose(predict_log_odds(estimator, X_TEST, "fraud"), -decisions, atol=1e-6)
