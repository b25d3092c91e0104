"""Serialization, with skops, of a fitted classifier that cannot be converted. See docs/learners.md.

By default skops trusts NumPy's functions and every scikit-learn estimator, including some, such as SVC, that
pass a file's arrays to compiled code unchecked. So a file's types are first checked against an allowlist.
"""

import copy
import inspect
import io
import json
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import skops.io
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.feature_selection import VarianceThreshold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils import all_estimators
from sklearn.utils.metaestimators import available_if

from gpu_sampling.backends import cpu
from gpu_sampling.models.learner import Model
from gpu_sampling.models.odds import PlattScaling
from gpu_sampling.models.sklearn_adapter.conversion import (
    convert_estimator,
    get_library_class,
    unwrap_estimator,
)
from gpu_sampling.models.sklearn_adapter.predictions import (
    SCORING_METHODS,
    generate_probe_rows,
    to_probabilities,
)
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import StateDict

# These classes score through bounds-checked NumPy or SciPy functions, and store no callable: a
# FunctionTransformer is accepted only as the identity. See also `_sanitize_estimator`.
_NAMES = (
    "BaggingClassifier BernoulliNB Binarizer CalibratedClassifierCV ColumnTransformer ComplementNB "
    "DummyClassifier FactorAnalysis FastICA FeatureUnion FunctionTransformer GaussianNB "
    "GaussianProcessClassifier IsotonicRegression KBinsDiscretizer KNeighborsClassifier KernelCenterer "
    "KernelPCA LabelBinarizer LabelEncoder LinearDiscriminantAnalysis MLPClassifier MaxAbsScaler "
    "MinMaxScaler MissingIndicator MultinomialNB Normalizer Nystroem OneHotEncoder PCA Pipeline "
    "PolynomialFeatures PowerTransformer QuadraticDiscriminantAnalysis QuantileTransformer RBFSampler "
    "RobustScaler SelectKBest SelectPercentile SimpleImputer StackingClassifier StandardScaler TruncatedSVD "
    "VarianceThreshold VotingClassifier"
)
_COMPONENTS = {
    "calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "gaussian_process._gpc": "_BinaryGaussianProcessClassifierLaplace",
    "gaussian_process.kernels": "ConstantKernel DotProduct Matern Product RBF Sum WhiteKernel",
}
_TRUSTED_TYPES = [f"{cls.__module__}.{name}" for name, cls in all_estimators() if name in _NAMES.split()]
_TRUSTED_TYPES += [f"sklearn.{path}.{name}" for path, names in _COMPONENTS.items() for name in names.split()]

# skops stores a type's module and name. `Member` is stored under this fixed pair, wherever it is defined.
_STORED_MEMBER_TYPE = ("gpu_sampling.models.foreign.fitted", "Member")
_SCALARS = [f"numpy.{name}" for name in ("bool", "float32", "float64", "int32", "int64", "str_")]

# The skops loaders that a file may use, and the types that each may construct.
_ALLOWED_TYPES = {
    "ObjectNode": [*_TRUSTED_TYPES, ".".join(_STORED_MEMBER_TYPE)],
    "JsonNode": ["builtins.str"],
    "DictNode": ["builtins.dict"],
    "ListNode": ["builtins.list"],
    "SliceNode": ["builtins.slice"],
    "TupleNode": ["builtins.tuple"],
    "NdArrayNode": ["numpy.ndarray", *_SCALARS],
    "DTypeNode": ["numpy.dtype"],
    "TypeNode": ["builtins.str", "builtins.int", *_SCALARS],  # of a dict's keys, or a `dtype` parameter
}
_MIN_PROTOCOL = 2  # skops reads older files with different loaders of the same names

# Attributes that scoring does not need, and that are stored as None.
_FIT_ONLY = {"_optimizer", "_random_state", "_tree", "cv", "memory", "n_jobs", "rng", "score_func"}

# The (slope, offset, keep_sign) of a `PlattScaling`, or None for a classifier without `predict_proba`.
type _Calibration = tuple[float, float, bool] | None
_IDENTITY_CALIBRATION = (1.0, 0.0, False)


class Member(ClassifierMixin, BaseEstimator):
    """A proxy, inside a pipeline or an ensemble, for a classifier that is stored separately as arrays."""

    model: Model  # stored outside the skops file
    n_features_in_: int
    has_decision_function: bool
    calibration: _Calibration

    classes_ = np.array([0, 1])

    def __getstate__(self) -> StateDict:
        state: StateDict = {"n_features_in_": self.n_features_in_}
        state |= {"decides": self.has_decision_function, "odds": self.calibration}
        if hasattr(self, "model"):  # a loaded member is pickled with its model, for Dask's workers
            state["model"] = self.model
        return state

    def __setstate__(self, state: StateDict) -> None:
        self.n_features_in_, self.has_decision_function = state["n_features_in_"], state["decides"]
        self.calibration = state.get("odds", _IDENTITY_CALIBRATION)
        if "model" in state:
            self.model = state["model"]

    def fit(self, X: Any, y: Any) -> None:
        raise NotImplementedError("A stored classifier only scores; scikit-learn requires this method.")

    @available_if(lambda self: self.has_decision_function)
    def decision_function(self, X: np.ndarray) -> np.ndarray:
        return self._score_rows(X)

    # An ensemble chooses the method to call by which ones the member has.
    @available_if(lambda self: self.calibration is not None)
    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        assert self.calibration is not None
        slope, offset, keep_sign = self.calibration
        log_odds = PlattScaling(slope, offset).compute_log_odds(self._score_rows(X), np, keep_sign)
        probabilities = to_probabilities(log_odds, invert_softsign=not self.has_decision_function)
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, X: np.ndarray) -> np.ndarray:
        return (self._score_rows(X) > 0).astype(np.int64)

    def _score_rows(self, X: Any) -> np.ndarray:
        rows = np.asarray(X.toarray() if hasattr(X, "toarray") else X, np.float64)
        return self.model.score_rows(rows.reshape(len(rows), self.n_features_in_), cpu)


_MEMBER_TYPE = (Member.__module__, Member.__name__)


def dump_estimator(estimator: Any) -> tuple[bytes, list[tuple[Model, int]]]:
    """Return the skops file, and each member's model and feature count."""
    copier = _EstimatorCopier(estimator)
    blob = skops.io.dumps((copier.copy_value(estimator), copier.members))
    return _replace_type(blob, _MEMBER_TYPE, _STORED_MEMBER_TYPE), copier.models


def load_estimator(blob: bytes, models: list[tuple[Model, int]]) -> Any:
    _check_types(blob)
    blob = _replace_type(blob, _STORED_MEMBER_TYPE, _MEMBER_TYPE)
    # The caller tests compatibility with another scikit-learn version by comparing scores.
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        trusted = [*_TRUSTED_TYPES, ".".join(_MEMBER_TYPE), "numpy.dtype"]
        estimator, members = skops.io.loads(blob, trusted=trusted)
    for member, (model, n_features) in zip(members, models, strict=True):
        member.model, member.n_features_in_ = model, n_features
    for nested in list(_iter_estimators(estimator, set())):
        _sanitize_estimator(nested)
    return estimator


class _EstimatorCopier:
    """Deep-copies a fitted classifier into allowed types, or raises InputError."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self.members: list[Member] = []
        self.models: list[tuple[Model, int]] = []  # each member's model and feature count
        self._copies: dict[int, Any] = {}
        self._delegates: list[Any] = []  # kept alive, so that no other object reuses their ids

    def copy_value(self, value: Any) -> Any:
        is_plain = isinstance(value, str | int | float | slice | np.generic | np.ndarray | np.dtype)
        if is_plain or value is None or value is np.float64:
            return value
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.copy_value, value))
        if isinstance(value, dict):
            return {key: self.copy_value(item) for key, item in value.items()}
        if id(value) not in self._copies:
            self._copies[id(value)] = self._copy_object(value)
        return self._copies[id(value)]

    def _copy_object(self, value: Any) -> Any:
        if isinstance(value, Member):
            return self._add_member(value, value.model, value.calibration)
        is_trusted = _get_type_name(value) in _TRUSTED_TYPES and getattr(value, "func", None) is None
        if n_features := getattr(value, "n_features_in_", 0):
            # A feature selector needs only its mask, unless it is the classifier, as RFE can be.
            if hasattr(value, "get_support") and get_library_class(value) and value is not self._root:
                return VarianceThreshold().fit(np.outer([0, 1], value.get_support()))
            if (delegate := unwrap_estimator(value)) is not None:
                self._delegates.append(delegate)
                return self.copy_value(delegate)
            probes = generate_probe_rows(np.eye(2, n_features), 64)
            if not is_trusted and (model := convert_estimator(value, probes)):
                return self._add_member(value, model, _get_calibration(value))
        if is_trusted:
            duplicate = copy.copy(value)
            for name, attribute in value.__getstate__().items():
                vars(duplicate)[name] = None if name in _FIT_ONLY else self.copy_value(attribute)
            return duplicate
        if isinstance(value, np.random.RandomState) or _is_unfitted_classifier(value):
            return None
        name = getattr(value, "__name__", type(value).__name__)
        raise InputError(f"{name} is not among the types that can be loaded without trusting the file")

    def _add_member(self, estimator: Any, model: Model, calibration: _Calibration) -> Member:
        member = Member()
        member.n_features_in_, member.calibration = int(estimator.n_features_in_), calibration
        member.has_decision_function = hasattr(estimator, "decision_function")
        self.members.append(member)
        self.models.append((model, member.n_features_in_))
        return member


def _get_calibration(estimator: Any) -> _Calibration:
    if get_library_class(estimator) == "gpu_sampling.SVC":
        return estimator.odds_.sigmoid.slope, estimator.odds_.sigmoid.offset, estimator.keeps_sign
    return _IDENTITY_CALIBRATION if hasattr(estimator, "predict_proba") else None


def _is_unfitted_classifier(value: Any) -> bool:
    """An ensemble keeps such a parameter beside its fitted clones."""
    excluded = ("transform", "classes_", "n_features_in_")
    return hasattr(value, "get_params") and not any(hasattr(value, name) for name in excluded)


def _get_type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _check_types(blob: bytes) -> None:
    def check_node(node: dict[str, Any]) -> dict[str, Any]:
        if "__loader__" in node:
            name = f"{node['__module__']}.{node['__class__']}"
            if name not in _ALLOWED_TYPES.get(node["__loader__"], ()):
                raise ValueError(f"the skops file contains {name}, which is not allowed")
        return node

    with zipfile.ZipFile(io.BytesIO(blob)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > len(blob):
            raise ValueError("the skops file is compressed; expected uncompressed entries")
        protocol = json.loads(archive.read("schema.json"), object_hook=check_node)["protocol"]
        if protocol < _MIN_PROTOCOL:
            raise ValueError(f"the skops protocol must be {_MIN_PROTOCOL} or later; got {protocol}")


def _replace_type(blob: bytes, old_type: tuple[str, str], new_type: tuple[str, str]) -> bytes:
    """Copy a skops file, with one (module, class name) pair of its schema replaced."""

    def replace_in_node(node: dict[str, Any]) -> dict[str, Any]:
        if (node.get("__module__"), node.get("__class__")) == old_type:
            node["__module__"], node["__class__"] = new_type
        return node

    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(blob)) as source, zipfile.ZipFile(output, "w") as target:
        contents = {name: source.read(name) for name in source.namelist()}
        schema = json.loads(contents["schema.json"], object_hook=replace_in_node)
        for name, content in (contents | {"schema.json": json.dumps(schema).encode()}).items():
            target.writestr(name, content)
    return output.getvalue()


def _iter_estimators(value: Any, visited: set[int]) -> Iterator[Any]:
    if id(value) in visited:
        return
    visited.add(id(value))
    if _get_type_name(value) in _TRUSTED_TYPES:
        yield value
        value = vars(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.flat)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_estimators(item, visited)


def _sanitize_estimator(estimator: Any) -> None:
    """Reset or reject the attributes through which an allowed type could do more than arithmetic."""
    state = vars(estimator)
    state.update(dict.fromkeys(state.keys() & _FIT_ONLY))  # `n_jobs` starts processes; `memory` unpickles
    if not set(state.get("stack_method_", ())) <= {*SCORING_METHODS, "drop"}:
        raise ValueError(f"stack_method_ must name scoring methods; got {state['stack_method_']!r}")
    if isinstance(estimator, KNeighborsClassifier) and "_fit_X" in state:
        # Its compiled search checks no bounds, so `fit` validates the arrays again.
        if state["metric_params"]:
            raise ValueError(f"metric_params must be empty; got {state['metric_params']!r}")
        parameters = {name: state[name] for name in inspect.signature(KNeighborsClassifier).parameters}
        refitted = KNeighborsClassifier(**parameters).fit(state["_fit_X"], state["classes_"][state["_y"]])
        estimator.__dict__ = vars(refitted)
