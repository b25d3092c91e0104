"""The RBF support vector classifier."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from gpu_sampling.backends import check_device, cpu, load_cuda_backend
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import Block, Pool
from gpu_sampling.execution.arguments import to_host_values
from gpu_sampling.models.odds import PlattScaling, compute_class_probabilities, fit_slope
from gpu_sampling.models.svm.kernel import RbfKernel, compute_squared_norms, is_sparse
from gpu_sampling.models.svm.rbf import RbfFunction
from gpu_sampling.models.svm.solvers import SvmProblem, SvmSolution, compute_row_keys, solve_svm
from gpu_sampling.models.validation import (
    SparsePool,
    check_choice,
    check_finite,
    check_integer,
    check_sample_weight,
    compute_accuracy,
    gather_rows,
    open_validated_pool,
    predict_classes,
    validate_sparse_input,
)
from gpu_sampling.utils.errors import InputError

_MAX_SLOPE_ROWS = 200  # per class
_MAX_DENSE_VALUES = 1 << 22  # sparse training data up to this size is densified
_DENSE_BLOCK_VALUES = 1 << 18  # the block size for scoring sparse rows

# The parameters that are only passed to a library's solver, and the value for which each is omitted.
_SOLVER_DEFAULTS = {"cache_size": None, "shrinking": True, "nochange_steps": None, "verbose": False}


class SVC(ClassifierMixin, BaseEstimator):
    """A binary SVM with the RBF kernel, which scores without storing a kernel matrix.

    Parameters
    ----------
    C : float
        The cost of a margin violation.
    loss : "hinge" or "squared_hinge"
        A row with slack s costs C × s, or C × s² / 2.
    gamma : "scale", "auto", float or sequence of floats
        As in scikit-learn: 1 / (D × X.var()), 1 / D, or the number itself. With several, the kernel
        is a sum of RBFs.
    amplitudes : sequence of floats or None
        The coefficient of each RBF; 1 if None.
    class_weight : "balanced", None or dict
        Unlike scikit-learn's, the default gives both classes the same total weight. Unweighted, the
        boundary lies inside the rare class for every C and gamma that we tested.
    tol : float
        The solver's stopping tolerance.
    max_iter : int
        The maximum number of solver iterations; −1 for no limit.
    probability : bool
        `predict_proba` is always available. True calibrates it in `fit` instead of on its first call.
    output_type : None, "input", "numpy" or "cupy"
        The array type of the results, as in cuML. By default, that of the input.
    kernel : "rbf"
        No other kernel is supported.
    cache_size, shrinking, nochange_steps, verbose
        Passed to scikit-learn's or cuML's solver, if it has that parameter. cuML's `cache_size` defaults to
        the size of the kernel matrix, up to 1,024 MiB.
    degree, coef0, decision_function_shape, break_ties, random_state
        As in those libraries, they have no effect on a binary RBF model.
    device : "auto", "cpu" or "cuda"

    Attributes
    ----------
    solver_, device_ : str
        "cuml" on "cuda"; or "scikit-learn" or, for the squared hinge, "newton" on "cpu".
    gamma_ : float or array
        The numeric value of `gamma`.
    function_
        The fitted decision function, as NumPy arrays.
    classes_, class_weight_, support_, support_vectors_, n_support_, dual_coef_, intercept_
        As in scikit-learn, on the host; so are `n_iter_`, `fit_status_` and `shape_fit_`.

    Examples
    --------
    >>> import gpu_sampling as gs
    >>> X, y = gs.paper_pool(2000)
    >>> model = gs.SVC().fit(X[:500], y[:500])
    >>> model.predict([[0.0, 0.0], [2.8, 0.0]]).tolist()
    [0, 1]
    >>> model.predict_proba(X).shape
    (2000, 2)
    """

    def __init__(
        self,
        *,
        C: float = 10.0,
        loss: str = "hinge",
        gamma: float | str | Sequence[float] = "scale",
        amplitudes: Sequence[float] | None = None,
        class_weight: dict | str | None = "balanced",
        tol: float = 1e-3,
        max_iter: int = -1,
        probability: bool = False,
        output_type: str | None = None,
        kernel: str = "rbf",
        cache_size: float | None = None,
        shrinking: bool = True,
        nochange_steps: int | None = None,
        verbose: int = False,
        degree: int = 3,
        coef0: float = 0.0,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.C = C
        self.loss = loss
        self.gamma = gamma
        self.amplitudes = amplitudes
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.probability = probability
        self.output_type = output_type
        self.kernel = kernel
        self.cache_size = cache_size
        self.shrinking = shrinking
        self.nochange_steps = nochange_steps
        self.verbose = verbose
        self.degree = degree
        self.coef0 = coef0
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> SVC:
        """Fit to labelled rows, and return this SVM.

        Parameters
        ----------
        X : (n, D) array, sparse matrix or data frame
        y : (n,) labels of two classes
        sample_weight : (n,) array or None
            A row of weight w counts as w copies of it.
        """
        self._check_parameters()
        X = self._validate_training_rows(X)
        self.shape_fit_, n_rows = X.shape, X.shape[0]
        classes, positive = _encode_labels(y, n_rows)
        weights = check_sample_weight(sample_weight, n_rows)
        indices, weights, self._inverse_indices = _merge_duplicates(X, positive, weights)
        unique_rows, positive = X[indices], positive[indices]
        _require_both_classes(classes, positive)
        self.class_weight_ = self._compute_class_weights(classes.tolist(), positive, weights)
        costs = _check_positive("C", self.C) * weights * self.class_weight_[positive.astype(np.intp)]
        kernel, tol = self._build_kernel(unique_rows, weights), _check_positive("tol", self.tol)
        options = {name: getattr(self, name) for name in _SOLVER_DEFAULTS}
        options = {name: value for name, value in options.items() if value != _SOLVER_DEFAULTS[name]}
        is_squared_hinge = self.loss == "squared_hinge"
        problem = SvmProblem(
            unique_rows, positive, costs, kernel, is_squared_hinge, tol, self.max_iter, self.device, options
        )
        self._solution = solution = solve_svm(problem)
        self.function_, self.solver_, self.device_ = solution.function, solution.solver, solution.device
        self.classes_, self.support_ = classes, indices[solution.support]
        self.support_vectors_, self.intercept_ = self.function_.support, np.array([solution.intercept])
        self.dual_coef_ = solution.coefficients[None, solution.support]
        self.gamma_ = kernel.gammas.item() if len(kernel.gammas) == 1 else kernel.gammas
        self.n_support_ = np.bincount(positive[solution.support], minlength=2)
        self.n_iter_, self.fit_status_ = np.array([solution.n_iter]), int(not solution.converged)
        self.odds_ = SvmCalibration(solution, weights)
        excluded = self._inverse_indices < 0
        self._zero_weight_scores = self.function_.score_rows(X[excluded], cpu) if excluded.any() else []
        if self.probability is True:
            _ = self.odds_.sigmoid
        return self

    def held_out_scores(self) -> np.ndarray:
        """Return each training row's score from a fit that excluded it and its duplicates.

        The squared hinge gives leave-one-out scores in closed form, and the hinge uses 5-fold
        cross-validation. Either is computed once, on the first call.
        """
        check_is_fitted(self, "function_")
        scores = self._solution.held_out_scores[self._inverse_indices]
        scores[self._inverse_indices < 0] = self._zero_weight_scores
        return scores

    def decision_function(self, X: Any) -> Array:
        """Return (n,) scores, positive for `classes_[1]`; float32 for float32 rows."""
        return self._convert_output(self._open_pool(X).map_rows(partial(_score_block, self.function_)))

    def predict(self, X: Any) -> Array:
        """Return each row's class, by the sign of its score."""
        labels = predict_classes(self._open_pool(X), self.classes_, partial(_score_block, self.function_))
        return self._convert_output(labels)

    def predict_proba(self, X: Any) -> Array:
        """Return (n, 2) probabilities for the training distribution, calibrated on held-out scores.

        Class weights move the boundary but not the probabilities, so with them `predict` may return
        the less probable class.
        """
        pool = self._open_pool(X)
        predict_block = partial(_predict_proba, self.function_, self.odds_.sigmoid, self.keeps_sign)
        return self._convert_output(pool.map_rows(predict_block))

    @property
    def keeps_sign(self) -> bool:
        """Whether `predict_proba` always favours the class that `predict` returns."""
        return bool(np.isclose(*self.class_weight_))

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy."""
        return compute_accuracy(y, self.predict(X), sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.sparse = True
        return tags

    def _check_parameters(self) -> None:
        if self.kernel != "rbf":
            raise InputError(
                f"gs.SVC has only kernel='rbf'; got {self.kernel!r}. scikit-learn's and cuML's have others."
            )
        check_choice(self, "loss", ("hinge", "squared_hinge"))
        check_choice(self, "output_type", (None, "input", "numpy", "cupy"))
        check_choice(self, "decision_function_shape", ("ovr", "ovo"))
        check_integer(self, "max_iter", -1)
        check_device(self.device)

    def _validate_training_rows(self, X: Any) -> Any:
        if (matrix := validate_sparse_input(self, X, reset=True)) is not None:
            if self.device == "cuda":
                load_cuda_backend()
            matrix = matrix.astype(np.float64)
            if math.prod(matrix.shape) <= _MAX_DENSE_VALUES:
                return matrix.toarray()
            matrix.sum_duplicates()
            matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
            return matrix
        X = gather_rows(open_validated_pool(self, X, reset=True)).astype(np.float64, copy=False)
        check_finite(X, cpu, "the SVM")
        return X

    def _open_pool(self, X: Any) -> Pool | SparsePool:
        check_is_fitted(self, "function_")
        if (matrix := validate_sparse_input(self, X, reset=False)) is None:
            return open_validated_pool(self, X, reset=False)
        width = len(self.support_) if is_sparse(self.function_.support) else matrix.shape[1]
        return SparsePool(matrix, 64 + _DENSE_BLOCK_VALUES // width)

    def _convert_output(self, values: Array) -> Array:
        if self.output_type == "cupy" and values.dtype.kind in "biuf":
            return load_cuda_backend().xp.asarray(values)
        return cpu.to_host(values) if self.output_type == "numpy" else values

    def _build_kernel(self, X: np.ndarray, weights: np.ndarray) -> RbfKernel:
        gammas: Any = self.gamma if np.ndim(self.gamma) else [self._resolve_gamma(X, weights)]
        gammas = [_check_positive("Each gamma", gamma) for gamma in gammas]
        amplitudes = [1] * len(gammas) if self.amplitudes is None else np.ravel(self.amplitudes).tolist()
        if not 0 < len(gammas) == len(amplitudes):
            raise InputError(f"amplitudes must have one number per gamma; got {amplitudes} for {gammas}.")
        amplitudes = [_check_positive("Each amplitude", amplitude) for amplitude in amplitudes]
        return RbfKernel(np.array(gammas), np.array(amplitudes))

    def _resolve_gamma(self, X: Any, weights: np.ndarray) -> float:
        if self.gamma == "auto":
            return 1 / X.shape[1]
        if self.gamma != "scale":
            return _check_positive("gamma, unless it is 'scale' or 'auto',", self.gamma)
        if X[0, 0] == X[-1, -1] and X.min() == X.max():
            return 1.0
        with np.errstate(all="ignore"):
            fractions = weights / weights.sum()
            mean = (fractions @ X).mean()
            if is_sparse(X):
                gamma = 1 / (fractions @ compute_squared_norms(X) - X.shape[1] * mean**2)
            else:
                gamma = 1 / (fractions @ compute_squared_norms(X - mean))
        if not 1e-300 < gamma < 1e300:
            raise InputError("The variance of X overflows or underflows float64. Rescale the features first.")
        return float(gamma)

    def _compute_class_weights(self, classes: list, positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.class_weight == "balanced":
            return weights.sum() / (2 * np.bincount(positive, weights))
        class_weight = {} if self.class_weight is None else self.class_weight
        if not isinstance(class_weight, dict) or not set(class_weight) <= set(classes):
            raise InputError(
                f"class_weight must be None, 'balanced' or a dict keyed by the classes {classes}; "
                f"got {class_weight!r}."
            )
        return np.array([_check_positive("A class weight", class_weight.get(label, 1)) for label in classes])


@dataclass(frozen=True)
class SvmCalibration:
    """Two mappings from an SVM's scores to log odds, each fitted lazily."""

    solution: SvmSolution
    weights: np.ndarray  # of the unique rows, without the class weights

    @cached_property
    def sigmoid(self) -> PlattScaling:
        """Calibrated to the training distribution."""
        return PlattScaling.fit(self.solution.held_out_scores, self.solution.problem.positive, self.weights)

    @cached_property
    def slope(self) -> float:
        """The slope of log odds that are 0 on the boundary. It needs only a subsample, and no SVM refit."""
        X, positive = self.solution.problem.X, self.solution.problem.positive
        classes = [np.flatnonzero(positive), np.flatnonzero(~positive)]
        strides = [math.ceil(len(rows) / _MAX_SLOPE_ROWS) for rows in classes]
        indices = np.concatenate([rows[::stride] for rows, stride in zip(classes, strides, strict=True)])
        weights = self.weights[indices] * np.where(positive[indices], *strides)
        return fit_slope(self.solution.function.score_rows(X[indices], cpu), positive[indices], weights)


def _score_block(function: RbfFunction, block: Block) -> Array:
    rows = block.values
    if is_sparse(rows) and not is_sparse(function.support):
        rows = rows.toarray()
    return function.score_rows(rows, block.backend)


def _predict_proba(function: RbfFunction, sigmoid: PlattScaling, keep_sign: bool, block: Block) -> Array:
    log_odds = sigmoid.compute_log_odds(_score_block(function, block), block.backend.xp, keep_sign)
    return compute_class_probabilities(log_odds, block.backend.xp)


def _check_positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number; got {value!r}.")
    return float(value)


def _encode_labels(y: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes, and a mask of the rows of the second."""
    if y is None:
        raise InputError("SVC requires y to be passed, but the target y is None.")
    if type(y) is not np.ndarray or y.shape != (n_rows,):
        y = column_or_1d(to_host_values(y), warn=True)
        check_consistent_length(range(n_rows), y)
    if y.dtype.kind not in "biu":
        check_classification_targets(check_array(y, ensure_2d=False, dtype=None, input_name="y"))
    classes = np.unique(y)
    if len(classes) > 2:
        raise InputError(f"Only binary classification is supported. y has {len(classes)} classes.")
    return classes, y != classes[0]


def _require_both_classes(classes: np.ndarray, positive: np.ndarray) -> None:
    if positive.all() or not positive.any():
        raise InputError(
            f"y contains only one class, {classes.tolist()[int(positive[0])]!r}, and an SVM needs both. "
            "Label more rows; gs.Job keeps exploring until it finds the other."
        )


def _merge_duplicates(X: Any, positive: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """Return the indices of the unique (row, label) pairs, their total weights, and the inverse indices.

    The inverse index of a row of weight 0 is −1. A solver stops at a tolerance, so its solution depends on
    the row order. A canonical form and order makes duplicates and weights exactly equivalent.
    """
    keys = compute_row_keys(X)
    order = np.lexsort((keys, positive))
    order = order if weights is None else order[weights[order] > 0]
    ties = np.flatnonzero((keys[order[1:]] == keys[order[:-1]]) & ~np.diff(positive[order]))
    is_first = np.ones(len(order), bool)
    is_first[ties + 1] = (X[order[ties]] != X[order[ties + 1]]).sum(axis=1) > 0
    if weights is None and is_first.all():
        return np.arange(len(keys)), np.ones(len(keys)), np.arange(len(keys))
    inverse = np.full(len(keys), -1)
    inverse[order] = np.cumsum(is_first) - 1
    totals = np.bincount(inverse[order], None if weights is None else weights[order])
    return order[is_first], totals.astype(np.float64), inverse
