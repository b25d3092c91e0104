"""Serialization of an unfitted classifier as its class name and parameters, restricted to an allowlist."""

import importlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpu_sampling.models.sklearn_adapter.predictions import get_library_name
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import DESERIALIZATION_ERRORS, StateDict

# Public names, which are stabler than private module paths. None calls a function that a parameter names.
_NAMES = {
    "gpu_sampling": "GridUnderSampler SVC",
    "cuml": "KNeighborsClassifier LinearSVC LogisticRegression RandomForestClassifier SVC",
    "imblearn.ensemble": "BalancedRandomForestClassifier",
    "imblearn.over_sampling": "ADASYN BorderlineSMOTE RandomOverSampler SMOTE",
    "imblearn.pipeline": "Pipeline",
    "imblearn.under_sampling": "RandomUnderSampler",
    "lightgbm": "LGBMClassifier",
    "xgboost": "XGBClassifier XGBRFClassifier",
    "sklearn.calibration": "CalibratedClassifierCV",
    "sklearn.compose": "ColumnTransformer",
    "sklearn.decomposition": "FactorAnalysis FastICA KernelPCA PCA TruncatedSVD",
    "sklearn.discriminant_analysis": "LinearDiscriminantAnalysis QuadraticDiscriminantAnalysis",
    "sklearn.dummy": "DummyClassifier",
    "sklearn.ensemble": "AdaBoostClassifier BaggingClassifier ExtraTreesClassifier VotingClassifier "
    "GradientBoostingClassifier HistGradientBoostingClassifier RandomForestClassifier StackingClassifier",
    "sklearn.feature_selection": "RFE RFECV SelectFdr SelectFpr SelectFromModel SelectKBest SelectPercentile "
    "VarianceThreshold f_classif mutual_info_classif",
    "sklearn.gaussian_process": "GaussianProcessClassifier",
    "sklearn.gaussian_process.kernels": "ConstantKernel DotProduct Matern Product RBF Sum WhiteKernel",
    "sklearn.impute": "IterativeImputer KNNImputer SimpleImputer",
    "sklearn.kernel_approximation": "Nystroem RBFSampler",
    "sklearn.linear_model": "LogisticRegression LogisticRegressionCV Perceptron RidgeClassifier "
    "RidgeClassifierCV SGDClassifier",
    "sklearn.model_selection": "FixedThresholdClassifier GridSearchCV KFold RandomizedSearchCV "
    "StratifiedKFold TunedThresholdClassifierCV",
    "sklearn.naive_bayes": "BernoulliNB ComplementNB GaussianNB MultinomialNB",
    "sklearn.neighbors": "KNeighborsClassifier",
    "sklearn.neural_network": "MLPClassifier",
    "sklearn.pipeline": "FeatureUnion Pipeline",
    "sklearn.preprocessing": "Binarizer KBinsDiscretizer MaxAbsScaler MinMaxScaler Normalizer "
    "PolynomialFeatures PowerTransformer QuantileTransformer RobustScaler StandardScaler",
    "sklearn.svm": "LinearSVC NuSVC SVC",
    "sklearn.tree": "DecisionTreeClassifier ExtraTreeClassifier",
}
_ALLOWED = {f"{module}.{name}" for module, names in _NAMES.items() for name in names.split()}

# Boosters accept additional keywords, some of which name files and hosts. These are common and safe.
_BOOSTER_KEYWORDS = (
    "alpha bagging_fraction bagging_freq bagging_seed boost_from_average boosting colsample_bynode "
    "data_sample_strategy deterministic device device_type drop_rate drop_seed eta extra_trees "
    "feature_fraction feature_fraction_bynode feature_fraction_seed feature_pre_filter force_col_wise "
    "force_row_wise interaction_constraints is_unbalance lambda lambda_l1 lambda_l2 max_bin max_delta_step "
    "max_drop metric min_data min_data_in_bin min_data_in_leaf min_gain_to_split min_split_loss "
    "min_sum_hessian_in_leaf monotone_constraints monotone_constraints_method monotone_penalty "
    "neg_bagging_fraction normalize_type nthread num_iterations num_threads one_drop other_rate path_smooth "
    "pos_bagging_fraction rate_drop sample_type scale_pos_weight seed skip_drop top_rate uniform_drop "
    "use_label_encoder use_missing verbose verbosity xgboost_dart_mode"
)


def serialize_learner(estimator: Any) -> StateDict:
    """Return JSON-compatible data, or raise InputError with the reason if it cannot be stored safely."""
    try:
        state = _encode_value(estimator)
        _decode_learner(state)
    except ValueError as error:
        name = type(estimator).__name__
        raise InputError(f"The learner, {name}, cannot be stored safely: {error}.") from error
    return state


def deserialize_learner(state: StateDict) -> Any:
    """Raise InputError if a library is missing or incompatible, and ValueError if `state` is invalid."""
    try:
        return _decode_learner(state)
    except ValueError:
        raise
    except (*DESERIALIZATION_ERRORS, OverflowError) as error:
        raise ValueError(f"learner state is incomplete: {error!r}") from error


def _encode_value(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | range):
        return [_encode_value(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode_value(list(value))}
    if isinstance(value, dict):
        return {"dict": [_encode_value(list(pair)) for pair in value.items()]}
    if inspect.isfunction(value):
        return {"function": _get_public_name(value)}
    name, defaults = _get_public_name(type(value)), inspect.signature(type(value)).parameters
    parameters = value.get_params(deep=False) if hasattr(value, "get_params") else vars(value)
    # Defaults are omitted, so that a later version of the library may remove an unused parameter.
    changed = {
        key: _encode_value(item)
        for key, item in parameters.items()
        if repr(item) != repr(defaults[key].default if key in defaults else None)
    }
    return {"class": name, "parameters": changed}


def _get_public_name(class_or_function: Any) -> str:
    name = class_or_function.__name__
    for module, names in _NAMES.items():
        is_candidate = name in names.split() and f"{class_or_function.__module__}.".startswith(f"{module}.")
        if is_candidate and _import_name(f"{module}.{name}") is class_or_function:
            return f"{module}.{name}"
    raise ValueError(f"{name} is not among the types that can be loaded without trusting the file")


def _import_name(name: str) -> Any:
    if name not in _ALLOWED:
        raise ValueError(f"learner state contains {name}, which is not allowed")
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise InputError(f"The learner needs {name}, which cannot be imported: {error}") from error


def _decode_value(state: Any, known_keys: set[str]) -> Any:
    """Also add the names of all parameters and steps to `known_keys`."""
    match state:
        case None | str() | int() | float():
            return state
        case list():
            return [_decode_value(item, known_keys) for item in state]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(_decode_value(item, known_keys) for item in items)
        case {"dict": pairs}:
            return dict(_decode_value(pair, known_keys) for pair in pairs)
        case {"function": name} if inspect.isfunction(function := _import_name(name)):
            return function
        case {"class": name, "parameters": parameters} if inspect.isclass(cls := _import_name(name)):
            arguments = {key: _decode_value(item, known_keys) for key, item in parameters.items()}
            known_keys.update(_get_parameter_names(cls))
            known_keys.update(step for key in ("steps", "estimators") for step, _ in arguments.get(key, ()))
            try:
                return cls(**arguments)
            except TypeError as error:
                raise InputError(f"The installed {name} rejects the learner's parameters: {error}") from error
    raise ValueError(f"learner state contains an unrecognized value, {state!r:.80}")


def _get_parameter_names(cls: Any) -> Iterable[str]:
    """XGBoost's classes forward most parameters to a base class, so their signatures omit them."""
    return cls().get_params() if get_library_name(cls) == "xgboost" else inspect.signature(cls).parameters


def _iter_keys(state: Any) -> Iterator[str]:
    """Yield parameter names, and also dict keys, because a search sets the parameters that its grid names."""
    if isinstance(state, dict):
        yield from state.get("parameters", ())
        yield from (key for key, _ in state.get("dict", ()) if isinstance(key, str))
    if isinstance(state, dict | list):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _iter_keys(item)


def _decode_learner(state: StateDict) -> Any:
    known_keys = set(_BOOSTER_KEYWORDS.split())
    estimator = _decode_value(state, known_keys)
    known_keys -= {"memory", "kwargs"}  # a pipeline's `memory` is a directory of pickles
    if unsafe := {key.rpartition("__")[2] for key in _iter_keys(state)} - known_keys:
        raise ValueError(f"the parameter {min(unsafe)!r} is not among those known to be safe")
    if not hasattr(estimator, "fit"):
        raise ValueError(f"learner state must describe a classifier; got {type(estimator).__name__}")
    return estimator
