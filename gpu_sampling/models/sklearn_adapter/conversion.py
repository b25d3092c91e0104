"""Conversion of fitted trees, linear models and SVMs to arrays, without importing their libraries."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.models.forest import Forest, Link, TreeNodes, flatten_trees
from gpu_sampling.models.learner import Model
from gpu_sampling.models.linear import DotKernelModel, LinearModel
from gpu_sampling.models.sklearn_adapter.predictions import (
    are_scores_close,
    compute_native_scores,
    get_library_name,
)
from gpu_sampling.models.svm.rbf import RbfFunction
from gpu_sampling.models.wrappers import RescaledModel

log = logging.getLogger("gpu_sampling")

_LIBRARIES = ("sklearn", "imblearn", "lightgbm", "xgboost", "cuml", "gpu_sampling")

# The attributes that a subclass may override without changing its scores.
_OVERRIDABLE = {"fit", "get_params", "set_params", "score", "_parameter_constraints", "_abc_impl"}


def convert_estimator(estimator: Any, probes: np.ndarray) -> Model | None:
    """Return None unless the estimator's type is supported and the model has the same scores on `probes`."""
    try:
        model = _convert_unchecked(estimator)
        scores = model.score_rows(probes, cpu)
        if are_scores_close(estimator, scores, compute_native_scores(estimator, probes)):
            return model
        reason = "the scores on the probe rows differ"
    except Exception as error:  # the converters read attributes that are private to each library
        reason = repr(error)
    log.debug("%s is not converted to arrays: %s", type(estimator).__name__, reason)
    return None


def get_library_class(estimator: Any) -> str | None:
    """Return a name such as "sklearn.SVC", or None if scoring is overridden, which probes could miss."""
    mro = type(estimator).__mro__
    base = next((cls for cls in mro if get_library_name(cls) in _LIBRARIES), None)
    if base is None:
        return None
    added = {name for cls in mro[: mro.index(base)] for name in vars(cls)}
    added |= {name for name, value in vars(estimator).items() if callable(value)}
    overridden = {name for name in added - _OVERRIDABLE if hasattr(base, name) and not name.startswith("__")}
    if any(not (name.startswith("set_") and name.endswith("_request")) for name in overridden):
        return None
    return f"{get_library_name(base)}.{base.__name__}"


def unwrap_estimator(estimator: Any) -> Any:
    """Return a simpler classifier with the same scores, such as a search's best estimator, or None."""
    name = get_library_class(estimator) or ""
    if name.startswith("cuml."):
        return estimator.as_sklearn()
    if name.endswith(".Pipeline"):
        from sklearn.pipeline import Pipeline

        steps = [(key, step) for key, step in estimator.steps if not _is_identity_step(step)]
        return Pipeline(steps) if name != "sklearn.Pipeline" or steps != estimator.steps else None
    return getattr(estimator, _WRAPPERS[name], None) if name in _WRAPPERS else None


def _is_identity_step(step: Any) -> bool:
    """A resampler is applied only in `fit`, and features contain no NaN to impute."""
    is_imputer = (get_library_class(step) or "").endswith("Imputer") and str(step.missing_values) == "nan"
    return is_imputer or step in (None, "passthrough") or hasattr(step, "fit_resample")


def _convert_unchecked(estimator: Any) -> Model:
    name = get_library_class(estimator)
    if name is None:
        raise NotImplementedError("custom scoring code is unsupported")
    if (delegate := unwrap_estimator(estimator)) is not None:
        return _convert_unchecked(delegate)
    return _CONVERTERS.get(name, _convert_linear)(estimator)


def _convert_linear(estimator: Any) -> Model:
    coefficients = np.array(estimator.coef_, np.float64).ravel()
    return LinearModel(coefficients, float(np.ravel(estimator.intercept_)[0]))


def _convert_svm(svm: Any) -> Model:
    if svm.kernel == "linear":
        return _convert_linear(svm)
    support = np.array(svm.support_vectors_, np.float64, order="C")
    coefficients = np.array(svm.dual_coef_, np.float64, order="C")
    gamma, intercept = float(svm._gamma), float(svm.intercept_[0])
    if svm.kernel == "rbf":
        return RbfFunction(support, coefficients, np.array([gamma]), intercept)
    degree = {"poly": int(svm.degree), "sigmoid": None}[svm.kernel]
    return DotKernelModel(gamma * support, float(svm.coef0), degree, coefficients[0], intercept)


def _convert_pipeline(pipeline: Any) -> Model:
    *transformers, classifier = (step for _, step in pipeline.steps)
    model = _convert_unchecked(classifier)
    for step in reversed(transformers):
        parameters = [np.full(step.n_features_in_, value, float) for value in _get_affine_steps(step)]
        model = RescaledModel(np.array(parameters), model)
    return model


def _get_affine_steps(step: Any) -> tuple[Any, Any, Any, Any]:
    match get_library_class(step):
        case "sklearn.StandardScaler":
            return step.mean_ if step.with_mean else 0, step.scale_ if step.with_std else 1, 1, 0
        case "sklearn.RobustScaler":
            return step.center_ if step.with_centering else 0, step.scale_ if step.with_scaling else 1, 1, 0
        case "sklearn.MaxAbsScaler" if not getattr(step, "clip", False):
            return 0, step.scale_, 1, 0
        case "sklearn.MinMaxScaler" if not step.clip:
            return 0, 1, step.scale_, step.min_
    raise NotImplementedError(f"{type(step).__name__} is not an affine scaler")


def _read_classifier_nodes(tree: Any) -> TreeNodes:
    """Leaf values are positive fractions. A bagged tree may have been fitted to only one class."""
    if get_library_class(tree) not in ("sklearn.DecisionTreeClassifier", "sklearn.ExtraTreeClassifier"):
        raise NotImplementedError(f"{type(tree).__name__} is not a tree")
    return TreeNodes.from_estimator(tree, scale=1.0 if tree.classes_[-1] == 1 else 0.0)


def _convert_bagging(bagging: Any) -> Model:
    members = zip(map(_read_classifier_nodes, bagging.estimators_), bagging.estimators_features_, strict=True)
    trees = [nodes._replace(columns=features[nodes.columns.clip(0)]) for nodes, features in members]
    return Forest(flatten_trees(trees, reads_float32=True), link="votes")


def _convert_adaboost(booster: Any) -> Model:
    weights = 2 * booster.estimator_weights_ / booster.estimator_weights_.sum()
    # After early stopping there are fewer trees than weights.
    members = zip(map(_read_classifier_nodes, booster.estimators_), weights, strict=False)
    trees = [nodes._replace(values=np.where(nodes.values > 0.5, vote, -vote)) for nodes, vote in members]
    return Forest(flatten_trees(trees, reads_float32=True))


def _convert_gradient_boosting(booster: Any) -> Model:
    if booster.init not in (None, "zero"):
        raise NotImplementedError(f"init={booster.init!r} is unsupported")
    offset = booster._raw_predict_init(np.zeros((1, booster.n_features_in_), np.float32)).item()
    return Forest.from_trees(booster.estimators_[:, 0], offset, booster.learning_rate)


def _convert_histogram_boosting(booster: Any) -> Model:
    if booster.is_categorical_ is not None:
        raise NotImplementedError("categorical splits are unsupported")
    trees = []
    for (predictor,) in booster._predictors:
        nodes = predictor.nodes
        left, right = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)), nodes["right"]
        trees.append(TreeNodes(left, right, nodes["feature_idx"], nodes["num_threshold"], nodes["value"]))
    return Forest(flatten_trees(trees), booster._baseline_prediction.item())


def _convert_lightgbm(booster: Any) -> Model:
    header, *sections = booster.booster_.model_to_string().partition("end of trees")[0].split("\nTree=")
    link = _get_booster_link(booster)
    # A forest's probabilities come from its trees' mean, but its decision function is their sum.
    scale = 1 / len(sections) if "average_output" in header.split() and link == "log odds" else 1
    trees = []
    for section in sections:
        fields = dict(line.split("=") for line in section.split("\n") if "=" in line)
        left, right, columns, decisions = (
            np.array(fields[name].split(), np.int64)
            for name in ("left_child", "right_child", "split_feature", "decision_type")
        )
        thresholds, values = (np.array(fields[name].split(), float) for name in ("threshold", "leaf_value"))
        if fields["is_linear"] != "0" or (decisions & 0b101).any():
            raise NotImplementedError("linear leaves, categorical splits and zero_as_missing are unsupported")
        # LightGBM numbers its leaves separately, as −1, −2, ... Here they follow the splits.
        left, right = (np.where(child < 0, len(columns) + ~child, child) for child in (left, right))
        padded = (np.append(array, np.full(len(values), -1)) for array in (left, right, columns, thresholds))
        trees.append(TreeNodes._make([*padded, np.append(np.zeros(len(columns)), scale * values)]))
    return Forest(flatten_trees(trees), link=link)


def _convert_xgboost(booster: Any) -> Model:
    stored = json.loads(booster.get_booster().save_raw("json"))["learner"]["gradient_booster"]
    stored |= stored.get("gbtree", stored)["model"]  # the location of dart's weights depends on the version
    trees, nodes = stored["trees"], []
    for tree, weight in zip(trees, stored.get("weight_drop") or [1] * len(trees), strict=True):
        if any(tree["split_type"]):
            raise NotImplementedError("categorical splits are unsupported")
        node_values = np.array(tree["split_conditions"], np.float32)
        indices = (np.array(tree[name]) for name in ("left_children", "right_children", "split_indices"))
        # XGBoost sends a row left only if its value is strictly below the threshold.
        thresholds = np.nextafter(node_values, -np.inf).astype(np.float64)
        nodes.append(TreeNodes._make([*indices, thresholds, weight * node_values.astype(np.float64)]))
    forest, origin = Forest(flatten_trees(nodes, reads_float32=True)), np.zeros((1, booster.n_features_in_))
    offset = booster.predict(origin, output_margin=True).item() - forest.score_rows(origin, cpu).item()
    return replace(forest, offset=offset, link=_get_booster_link(booster))


def _get_booster_link(booster: Any) -> Link:
    return "score" if hasattr(booster, "decision_function") else "log odds"


_WRAPPERS = {
    "sklearn.GridSearchCV": "best_estimator_",
    "sklearn.RandomizedSearchCV": "best_estimator_",
    "sklearn.HalvingGridSearchCV": "best_estimator_",
    "sklearn.HalvingRandomSearchCV": "best_estimator_",
    "sklearn.FixedThresholdClassifier": "estimator_",
    "sklearn.TunedThresholdClassifierCV": "estimator_",
    "sklearn.FrozenEstimator": "estimator",
}

_CONVERTERS: dict[str, Callable[[Any], Model]] = {
    "sklearn.DecisionTreeClassifier": lambda tree: Forest.from_trees([tree]),
    "sklearn.ExtraTreeClassifier": lambda tree: Forest.from_trees([tree]),
    "sklearn.RandomForestClassifier": lambda forest: Forest.from_trees(forest.estimators_),
    "sklearn.ExtraTreesClassifier": lambda forest: Forest.from_trees(forest.estimators_),
    "imblearn.BalancedRandomForestClassifier": lambda forest: Forest.from_trees(forest.estimators_),
    "sklearn.BaggingClassifier": _convert_bagging,
    "sklearn.AdaBoostClassifier": _convert_adaboost,
    "sklearn.GradientBoostingClassifier": _convert_gradient_boosting,
    "sklearn.HistGradientBoostingClassifier": _convert_histogram_boosting,
    "lightgbm.LGBMClassifier": _convert_lightgbm,
    "xgboost.XGBClassifier": _convert_xgboost,
    "xgboost.XGBRFClassifier": _convert_xgboost,
    "sklearn.SVC": _convert_svm,
    "sklearn.NuSVC": _convert_svm,
    "gpu_sampling.SVC": lambda svm: svm.function_,
    "sklearn.Pipeline": _convert_pipeline,
}
