"""SVM solvers: cuML on a GPU, and scikit-learn's LIBSVM or Newton's method on the CPU."""

from __future__ import annotations

import importlib.util
import math
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack

from gpu_sampling.backends import cpu, import_cuml_svc, load_cuda_backend
from gpu_sampling.execution.threads import single_threaded_blas
from gpu_sampling.models.svm.kernel import RbfKernel, is_sparse
from gpu_sampling.models.svm.rbf import RbfFunction
from gpu_sampling.utils.errors import DeviceError, InputError

# With "auto", the CPU solves fewer training rows than this in less time than it takes to import cuML.
_GPU_SOLVER_ROWS = 10_000

# The libraries expand ‖x − s‖² into products. Above this gamma × ‖mean‖², that loses significant digits.
_MAX_UNCENTRED_NORM = 1e10

# For these shapes, the full kernel matrix from BLAS costs less than the columns that LIBSVM would compute.
_MAX_GRAM_ROWS, _MIN_GRAM_COLUMNS = 3000, 12

# Above `_MAX_DIRECT_ROWS`, a fit to 1 row in `_STRIDE` selects the working set, by `_WORKING_SET_MARGIN`.
_MAX_DIRECT_ROWS, _STRIDE, _WORKING_SET_MARGIN = 400, 3, 1.1
_MAX_WORKING_ROWS = 20_000  # their kernel matrix takes 3.2 GB

_LIBRARY_OPTIONS = {
    "cuml": ("cache_size", "verbose", "nochange_steps"),
    "scikit-learn": ("cache_size", "verbose", "shrinking"),
}

# cuML's default `cache_size`, and the multiple of kernel rows to which it rounds its cache down.
_MAX_CACHE_MIB, _CACHE_SET_ROWS = 1024, 32

_MAX_NEWTON_STEPS = 200
_FOLDS = 5


@dataclass(frozen=True)
class SvmProblem:
    """Minimise ‖f‖² / 2 + Σ costs × loss, where a row's loss is its slack, or half its slack's square."""

    X: Any  # (n, D) finite float64, as an array or in CSR
    positive: np.ndarray  # contains both classes
    costs: np.ndarray
    kernel: RbfKernel
    is_squared_hinge: bool = False
    tol: float = 1e-3
    max_iter: int = -1
    device: str = "cpu"
    solver_options: dict[str, Any] = field(default_factory=dict)  # filtered by `_LIBRARY_OPTIONS`

    def __len__(self) -> int:
        return len(self.positive)

    def __getitem__(self, rows: np.ndarray) -> SvmProblem:
        return replace(self, X=self.X[rows], positive=self.positive[rows], costs=self.costs[rows])

    @cached_property
    def signs(self) -> np.ndarray:
        return np.where(self.positive, 1.0, -1.0)

    @cached_property
    def ridge(self) -> np.ndarray:
        """The squared hinge's addition to the kernel diagonal. The floor keeps it positive definite."""
        return np.maximum(1 / self.costs, 1e-8 * self.kernel.amplitudes.sum())

    def assign_folds(self, n_folds: int) -> np.ndarray:
        """Return each row's stratified fold index, which is independent of the row order."""
        folds = np.empty(len(self), np.intp)
        folds[np.lexsort((compute_row_keys(self.X), self.positive))] = np.arange(len(folds)) % n_folds
        return folds


@dataclass(frozen=True)
class SvmSolution:
    problem: SvmProblem
    coefficients: np.ndarray  # one for each row; 0 unless it is a support vector
    intercept: float
    solver: str  # "cuml", "scikit-learn" or "newton"
    n_iter: int
    converged: bool

    @property
    def device(self) -> str:
        return "cuda" if self.solver == "cuml" else "cpu"

    @cached_property
    def support(self) -> np.ndarray:
        """The indices of the support vectors, negatives first, as in scikit-learn."""
        rows = np.flatnonzero(self.coefficients)
        return rows[np.argsort(self.problem.positive[rows], kind="stable")]

    @cached_property
    def function(self) -> RbfFunction:
        vectors, coefficients = self.problem.X[self.support], self.coefficients[self.support]
        return self.problem.kernel.make_function(vectors, coefficients, self.intercept)

    @cached_property
    def held_out_scores(self) -> np.ndarray:
        """Each row's score from a fit without it. Only a support vector's differs from its training score."""
        with single_threaded_blas:
            scores = self.function.score_rows(self.problem.X, cpu)
            if not self.problem.is_squared_hinge:
                return self._cross_validate(scores)
            scores[self.support] = self._compute_loo_scores()
            return scores

    def _compute_loo_scores(self) -> np.ndarray:
        """Score the support vectors in closed form, which is exact if no other row crosses the margin."""
        active = self.problem[self.support]
        gram = active.kernel.compute_gram_matrix(active.X)
        factor, ones_solution = _solve_ridge_system(gram, active.ridge, np.ones(len(active)))
        inverse = np.tril(lapack.dtrtri(factor, lower=True)[0])
        pivots = np.einsum("ij,ij->j", inverse, inverse) - ones_solution**2 / ones_solution.sum()
        return active.signs - self.coefficients[self.support] / pivots

    def _cross_validate(self, scores: np.ndarray) -> np.ndarray:
        """Overwrite `scores` in each fold that contains a support vector."""
        folds = self.problem.assign_folds(_FOLDS)
        for fold in np.unique(folds[self.support]):
            train, test = self.problem[folds != fold], folds == fold
            if train.positive.all() or not train.positive.any():
                scores[test] = train.signs[0]
            else:
                scores[test] = solve_svm(train).function.score_rows(self.problem.X[test], cpu)
        return scores


def compute_row_keys(X: Any) -> np.ndarray:
    """Return a sort key per row, which is equal for duplicates."""
    factors = np.sin(np.arange(1, X.shape[1] + 1))
    return X @ factors if is_sparse(X) else np.einsum("ij,j->i", np.ascontiguousarray(X), factors)


def solve_svm(problem: SvmProblem) -> SvmSolution:
    if not _should_use_cuml(problem):
        return _solve_with(problem, "newton" if problem.is_squared_hinge else "scikit-learn")
    try:
        return _solve_with(problem, "cuml")
    except InputError:
        raise
    except Exception as error:  # cuML, RMM and CuPy have no base class in common
        if problem.device == "cuda":
            raise DeviceError(f"cuML is installed but could not fit the SVM: {error}") from error
        warnings.warn(f"cuML could not fit the SVM; using the CPU: {error}", RuntimeWarning, stacklevel=3)
        return solve_svm(replace(problem, device="cpu"))


def _should_use_cuml(problem: SvmProblem) -> bool:
    if problem.device == "cpu" or (problem.device == "auto" and len(problem) < _GPU_SOLVER_ROWS):
        return False
    try:
        load_cuda_backend()
    except DeviceError:
        return False
    return importlib.util.find_spec("cuml") is not None


def _solve_with(problem: SvmProblem, solver: str) -> SvmSolution:
    X, kernel = problem.X, problem.kernel
    if problem.is_squared_hinge or len(kernel.gammas) > 1:
        with single_threaded_blas:
            return _solve_working_set(problem, solver)
    if solver != "cuml" and len(problem) <= _MAX_GRAM_ROWS and X.shape[1] >= _MIN_GRAM_COLUMNS:
        return _solve_precomputed(problem, solver)
    gamma, amplitude, mean = kernel.gammas.item(), kernel.amplitudes.item(), X.mean(axis=0)
    if not is_sparse(X) and gamma * (mean @ mean) > _MAX_UNCENTRED_NORM:
        X = X - mean
    # The libraries' kernel has no amplitude. Multiplying the costs by it gives the same function.
    solution = _fit_library_svc(problem, solver, X, problem.costs * amplitude, kernel="rbf", gamma=gamma)
    return replace(solution, coefficients=solution.coefficients / amplitude)


def _solve_working_set(problem: SvmProblem, solver: str) -> SvmSolution:
    """Solve for the rows near the margin, and add other rows that violate it until none does."""
    if len(problem) <= _MAX_DIRECT_ROWS:
        return _solve_precomputed(problem, solver)
    positive, signs = problem.positive, problem.signs
    strides = np.where(np.bincount(positive) > _MAX_DIRECT_ROWS // 4, _STRIDE, 1)[positive.astype(np.intp)]
    subsample = replace(problem, costs=problem.costs * strides)[problem.assign_folds(_STRIDE) % strides == 0]
    margins = signs * _solve_working_set(subsample, solver).function.score_rows(problem.X, cpu)
    working, n_iter = np.zeros(len(signs), bool), 0
    while True:
        working |= margins < _WORKING_SET_MARGIN
        if working.sum() > _MAX_WORKING_ROWS:
            raise InputError(
                f"{working.sum():,} rows lie near the margin, and the limit for the squared hinge or a sum "
                f"of kernels is {_MAX_WORKING_ROWS:,}. Fit fewer rows, or use loss='hinge' with one gamma."
            )
        solution = _solve_precomputed(problem[working], solver, margins[working] < 1)
        n_iter += solution.n_iter
        # The next iteration only tests margin < 1, which holds for the support vectors.
        margins[working] = solution.coefficients == 0
        if not working.all():
            margins[~working] = signs[~working] * solution.function.score_rows(problem.X[~working], cpu)
        if (margins[~working] >= 1).all() or not solution.converged:
            coefficients = np.zeros(len(signs))
            coefficients[working] = solution.coefficients
            return replace(solution, problem=problem, coefficients=coefficients, n_iter=n_iter)


def _solve_precomputed(problem: SvmProblem, solver: str, active: np.ndarray | None = None) -> SvmSolution:
    """`active` is a mask of the expected support vectors, with which Newton's method starts."""
    gram, costs = problem.kernel.compute_gram_matrix(problem.X), problem.costs
    if solver == "newton":
        return _solve_newton(problem, gram, np.ones(len(gram), bool) if active is None else active)
    if problem.is_squared_hinge:
        # This is a hard margin with a ridge on the diagonal. No coefficient can reach the sum of the costs.
        gram[np.diag_indices(len(gram))] += problem.ridge
        costs = np.full(len(gram), 2 * costs.sum())
    X = gram.T if solver == "cuml" else gram  # cuML requires Fortran order, and the matrix is symmetric
    return _fit_library_svc(problem, solver, X, costs, kernel="precomputed")


def _fit_library_svc(problem: SvmProblem, solver: str, X: Any, costs: Any, **options: Any) -> SvmSolution:
    from sklearn import config_context

    y = problem.positive.astype(np.int32)
    if solver == "cuml":
        SVC, xp = import_cuml_svc(), load_cuda_backend().xp
        options |= {"output_type": "numpy", "cache_size": _choose_cache_size(len(problem))}
        X, y, costs = X if is_sparse(X) else xp.asarray(X), xp.asarray(y), xp.asarray(costs)
        xp.cuda.get_current_stream().synchronize()  # cuML reads the arrays on another stream
        xp.get_default_memory_pool().free_all_blocks()  # cuML cannot allocate from CuPy's cached blocks
    else:
        from sklearn.svm import SVC  # type: ignore[no-redef]

        options["random_state"] = 0  # otherwise it draws an unused seed from NumPy's global generator
    options |= {
        key: value for key, value in problem.solver_options.items() if key in _LIBRARY_OPTIONS[solver]
    }
    if problem.max_iter > 0:
        options["max_iter"] = problem.max_iter
    estimator = SVC(C=1.0, tol=problem.tol, **options)
    with config_context(assume_finite=True, skip_parameter_validation=True):
        fitted = estimator.fit(X, y, sample_weight=costs)
    coefficients, intercept = np.zeros(len(problem)), cpu.to_host(fitted.intercept_).item()
    coefficients[cpu.to_host(fitted.support_)] = cpu.to_host(fitted.dual_coef_).ravel()
    n_iter = int(cpu.to_host(getattr(fitted, "n_iter_", 0)).item())  # older cuML versions have no n_iter_
    converged = not 0 < problem.max_iter <= n_iter
    return SvmSolution(problem, coefficients, intercept, solver, n_iter, converged)


def _choose_cache_size(n_rows: int) -> int:
    """Return the MiB that hold the whole float64 kernel matrix. cuML allocates all of them in every fit."""
    return min(math.ceil(8 * n_rows * (n_rows + _CACHE_SET_ROWS) / 2**20), _MAX_CACHE_MIB)


def _solve_newton(problem: SvmProblem, gram: np.ndarray, active: np.ndarray) -> SvmSolution:
    """Each step is the least-squares fit to the `active` rows, and is exact once that set stops changing."""
    signs, ridge = problem.signs, problem.ridge
    right_sides = np.column_stack([signs, np.ones(len(signs))])

    def compute_objective(coefficients: np.ndarray, kernel_sums: np.ndarray, intercept: np.ndarray) -> float:
        slack = np.maximum(1 - signs * (kernel_sums + intercept), 0)
        return coefficients @ kernel_sums + slack @ (slack / ridge)

    point: list[np.ndarray] = []  # the arguments of `compute_objective`
    for step in range(1, 1 + (problem.max_iter if problem.max_iter > 0 else _MAX_NEWTON_STEPS)):
        rows, coefficients = np.flatnonzero(active if active.any() else ~active), np.zeros(len(signs))
        system = gram.take(rows, 0).take(rows, 1), ridge[rows], right_sides[rows]
        signs_solution, ones_solution = _solve_ridge_system(*system)[1].T
        intercept = signs_solution.sum() / ones_solution.sum()  # so that the coefficients sum to 0
        coefficients[rows] = signs_solution - intercept * ones_solution
        candidate = [coefficients, gram @ coefficients, intercept]
        margins = signs * (candidate[1] + intercept)
        if (np.where(active, margins - 1, 1 - margins) < 1e-10).all():
            return SvmSolution(problem, coefficients, float(intercept), "newton", step, converged=True)
        for _ in range(30 if point else 0):  # backtrack, because full steps can cycle
            if compute_objective(*candidate) < compute_objective(*point):
                break
            candidate = [(new + old) / 2 for new, old in zip(candidate, point, strict=True)]
        point, active = candidate, signs * (candidate[1] + candidate[2]) < 1
    from sklearn.exceptions import ConvergenceWarning

    warnings.warn(f"The SVM had not converged after {step} steps.", ConvergenceWarning, stacklevel=2)
    return SvmSolution(problem, point[0], float(point[2]), "newton", step, converged=False)


def _solve_ridge_system(gram: np.ndarray, ridge: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the Cholesky factor of `gram` + diag(`ridge`), which overwrites `gram`, and the solution."""
    gram.flat[:: len(gram) + 1] += ridge
    factor, solution, info = lapack.dposv(gram.T, right, lower=True, overwrite_a=True)
    if info:
        raise np.linalg.LinAlgError(f"The kernel matrix is not positive definite: dposv returned {info}.")
    return factor, solution
