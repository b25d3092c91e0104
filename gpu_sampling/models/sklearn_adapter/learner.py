"""Adapts any scikit-learn-style classifier to the `Learner` interface. See docs/learners.md."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from sklearn import clone, config_context
from sklearn.utils.validation import has_fit_parameter

from gpu_sampling.models.learner import FallbackRequiredError, FitError, FitResult, LabelledData, assign_folds
from gpu_sampling.models.odds import apply_softsign, compute_logit
from gpu_sampling.models.sklearn_adapter.conversion import convert_estimator, unwrap_estimator
from gpu_sampling.models.sklearn_adapter.host_model import HostModel
from gpu_sampling.models.sklearn_adapter.predictions import (
    SCORING_METHODS,
    compute_native_scores,
    generate_probe_rows,
    get_library_name,
)
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.randomness import make_generator

_FOLDS = 4
_SUFFICIENT_CLASS_SIZE = 100
_PROBE_COUNT = 256  # a conversion is checked on this many synthetic rows, and at most as many examples
_TIE_MARGIN = 1e-6  # above the rounding error of a float32 score


class SklearnLearner:
    """Fits clones of `estimator`, in which every unset `random_state` is derived from `seed`.

    Unless `required` is set, every failure to fit raises `FallbackRequiredError`.
    """

    def __init__(self, estimator: Any, seed: int, *, required: bool = True) -> None:
        _check_is_classifier(estimator)
        self.name, self.seed, self.required = type(estimator).__name__, seed, required
        try:
            self.estimator = clone(estimator, safe=False)
            _check_parameters(self.estimator)
        except Exception as error:
            raise InputError(f"The learner, {self.name}, cannot be used: {error}") from error

    def fit(self, examples: LabelledData) -> FitResult:
        try:
            estimator = self._fit_examples(examples)
        except Exception as error:  # user code may raise any exception
            raise self._diagnose_failure(examples, error) from error
        sample = examples.features[:: math.ceil(len(examples) / _PROBE_COUNT)]
        probes = np.concatenate([generate_probe_rows(examples.features, _PROBE_COUNT), sample])
        if not np.ptp(compute_native_scores(estimator, probes)):
            raise FallbackRequiredError(
                f"{self.name} gives every row the same score after a fit to {len(examples)} rows. It needs "
                "more labels, or other parameters, such as a smaller minimum leaf size."
            )
        model = convert_estimator(estimator, probes) or HostModel.from_estimator(estimator, probes)
        cross_validate = partial(self._cross_validate, examples)
        threshold = _find_threshold(estimator, probes)
        return FitResult(model, _describe_solver(estimator), cross_validate, threshold=threshold)

    @property
    def supports_weights(self) -> bool:
        return _find_weights_keyword(self.estimator) is not None

    def fit_clone(self, rows: Any, labels: np.ndarray, weights: np.ndarray) -> Any:
        """Fit a clone to `rows`, of any type that it accepts. `weights` are ignored if unsupported."""

        def fit_seeded_clone(**fit_parameters: np.ndarray) -> Any:
            estimator = _clone_with_seed(self.estimator, self.seed)
            estimator.fit(copy(rows), labels, **fit_parameters)  # a pipeline step may modify its input
            return estimator

        keyword = _find_weights_keyword(self.estimator) if (weights != 1).any() else None
        with config_context(enable_metadata_routing=False):
            if keyword:
                with suppress(TypeError):  # an ensemble accepts weights even if one of its members does not
                    return fit_seeded_clone(**{keyword: weights.astype(np.float64)})
            return fit_seeded_clone()

    def _fit_examples(self, examples: LabelledData) -> Any:
        features, labels = np.asarray(examples.features, np.float64), examples.positive.astype(np.int32)
        estimator = self.fit_clone(features, labels, examples.weights)
        compute_native_scores(estimator, features[:2])  # k-NN with too few rows fails only when it scores
        return estimator

    def _diagnose_failure(self, examples: LabelledData, error: Exception) -> FitError:
        """Libraries have no common error for too few rows, so retry on an oversampled, jittered copy."""
        classes = np.flatnonzero(examples.positive), np.flatnonzero(~examples.positive)
        indices = [np.resize(rows, max(len(rows), _SUFFICIENT_CLASS_SIZE)) for rows in classes]
        oversampled = examples[np.concatenate(indices)]
        jitter = make_generator(self.seed, "jitter").uniform(0.9, 1.1, oversampled.features.shape)
        try:
            with warnings.catch_warnings(action="ignore"):
                self._fit_examples(oversampled.scale_features(jitter))
        except Exception as retry_error:
            error_class = FitError if self.required else FallbackRequiredError
            return error_class(f"The learner, {self.name}, cannot be fitted: {str(retry_error).strip()}")
        counts = f"{len(classes[0])} rare and {len(classes[1])} normal rows"
        return FallbackRequiredError(f"{self.name} needs more labels than {counts}: {str(error).strip()}")

    def _cross_validate(self, examples: LabelledData) -> np.ndarray:
        """Return out-of-fold scores, and 0 for a row without which the fit fails, such as a sole positive."""
        folds = assign_folds(examples.positive, _FOLDS, make_generator(self.seed, "folds"))
        scores = np.zeros(len(examples))
        for test in (folds == fold for fold in np.unique(folds[folds >= 0])):
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                estimator = self._fit_examples(examples[~test])
                scores[test] = compute_native_scores(estimator, examples.features[test])
        return scores


def _check_is_classifier(estimator: Any) -> None:
    if isinstance(estimator, type):
        name = estimator.__name__
        raise InputError(Option("learner"), f" must be an instance: write {name}(), and not {name}.")
    estimator_type = getattr(estimator, "_estimator_type", None)
    with suppress(AttributeError):  # a user-defined class may have no tags
        estimator_type = estimator.__sklearn_tags__().estimator_type or estimator_type
    # A StackingClassifier has none of these methods until it is fitted.
    can_score = estimator_type == "classifier" or any(hasattr(estimator, name) for name in SCORING_METHODS)
    if estimator_type not in ("classifier", None) or not (hasattr(estimator, "fit") and can_score):
        suffix = f" ({estimator_type.replace('_', ' ')})" if estimator_type else ""
        raise InputError(
            Option("learner"),
            " must be a classifier, with `fit` and one of `decision_function`, `predict_proba` and "
            f"`predict`; got {type(estimator).__name__}{suffix}.",
        )


def _check_parameters(estimator: Any) -> None:
    """scikit-learn defers validation to `fit`, which runs only after a round has been labelled."""
    if get_library_name(type(estimator)) == "sklearn" and hasattr(estimator, "_parameter_constraints"):
        estimator._validate_params()
    for _, step in getattr(estimator, "steps", ()):
        _check_parameters(step)


def iter_nested(value: Any) -> Iterator[Any]:
    """Yield an estimator and, recursively, every value in its parameters."""
    yield value
    if hasattr(value, "get_params") and not isinstance(value, type):
        value = value.get_params(deep=False)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_nested(item)


def _clone_with_seed(estimator: Any, seed: int) -> Any:
    estimator, rng = clone(estimator, safe=False), make_generator(seed, "classifier")
    for nested in iter_nested(estimator):
        if getattr(nested, "random_state", 0) is None:
            nested.random_state = int(rng.integers(2**31 - 1))
        is_lightgbm = get_library_name(type(nested)) == "lightgbm"
        if is_lightgbm and {"verbose", "verbosity"}.isdisjoint(nested.get_params()):
            nested.set_params(verbose=-1)  # by default it prints a line per tree
    return estimator


def _find_weights_keyword(estimator: Any) -> str | None:
    if hasattr(estimator, "steps"):
        name, last_step = estimator.steps[-1]
        keyword = _find_weights_keyword(last_step)
        return f"{name}__{keyword}" if keyword else None
    if has_fit_parameter(estimator, "sample_weight") or hasattr(estimator, "voting"):
        return "sample_weight"
    inner = getattr(estimator, "estimator", None)  # searches and other wrappers forward their keywords
    return _find_weights_keyword(inner) if hasattr(inner, "fit") else None


def _find_threshold(estimator: Any, probes: np.ndarray) -> float | None:
    """Return the score at which a threshold classifier's `predict` changes. Its other methods ignore it."""
    inner = estimator
    while inner is not None and not hasattr(inner, "response_method"):
        inner = inner.steps[-1][1] if hasattr(inner, "steps") else unwrap_estimator(inner)
    threshold = getattr(inner, "best_threshold_", getattr(inner, "threshold", None))
    if threshold is None or threshold == "auto":
        return None
    sign = -1 if getattr(inner, "pos_label", None) == 0 else 1
    if inner.response_method == "decision_function" or not hasattr(inner, "predict_proba"):
        threshold = sign * threshold
    elif hasattr(inner, "decision_function"):
        # Log odds are an affine function of most decision functions. The weights favour the nearest probes.
        log_odds = compute_logit(estimator.predict_proba(probes.copy())[:, 1])
        offsets = log_odds - sign * compute_logit(threshold)
        scores = compute_native_scores(estimator, probes)
        threshold = np.polyfit(offsets, scores, 1, w=1 / (1e-3 + offsets**4))[1]
    else:
        threshold = apply_softsign(sign * compute_logit(threshold))
    return float(threshold - sign * _TIE_MARGIN * (1 + abs(threshold)))  # a tie is assigned to `pos_label`


def _describe_solver(estimator: Any) -> str:
    uses_gpu = any(map(_is_on_gpu, iter_nested(getattr(estimator, "best_estimator_", estimator))))
    names = {"sklearn": "scikit-learn", "cuml": "cuML", "lightgbm": "LightGBM", "xgboost": "XGBoost"}
    library = get_library_name(type(estimator))
    prefix = f"{names[library]}'s " if library in names else ""
    return f"{prefix}{type(estimator).__name__} on the {'GPU' if uses_gpu else 'CPU'}"


def _is_on_gpu(estimator: Any) -> bool:
    library = get_library_name(type(estimator))
    if library in ("lightgbm", "xgboost"):
        parameters = estimator.get_params()
        return str(parameters.get("device") or parameters.get("device_type")).startswith(("cuda", "gpu"))
    return "cuml" in (library, getattr(estimator, "solver_", None))
