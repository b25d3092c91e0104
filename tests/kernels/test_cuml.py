"""The calls to cuML, checked against the installed package. Opt in with -m cuml."""

import inspect
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import sklearn.svm

from gpu_sampling.backends import cpu, load_cuda_backend
from gpu_sampling.models.svm import solvers
from gpu_sampling.models.svm.kernel import RbfKernel
from gpu_sampling.models.svm.solvers import SvmProblem, solve_svm
from gpu_sampling.utils.errors import DeviceError

pytestmark = pytest.mark.cuml

X = np.random.default_rng(0).normal(size=(300, 4))
COSTS = np.linspace(1.5, 6, len(X))
KERNEL = RbfKernel(np.array([0.3]), np.ones(1))
PARAMETER_NAMES = ("C", "kernel", "gamma", "tol", "max_iter")


def assert_cuml_matches_cpu():
    for squared in (False, True):
        problem = SvmProblem(X, X[:, 0] > 1, COSTS, KERNEL, squared, tol=1e-5)
        cuml_solution, cpu_solution = solve_svm(replace(problem, device="cuda")), solve_svm(problem)
        assert (cuml_solution.solver, cpu_solution.device) == ("cuml", "cpu")
        assert cuml_solution.function.score_rows(X, cpu) == pytest.approx(
            cpu_solution.function.score_rows(X, cpu), abs=1e-2
        )


def test_calls_match_cuml_signatures(monkeypatch):
    """Requires no GPU: the real constructor runs, and scikit-learn replaces only the solver."""
    from cuml.svm import SVC

    signature = inspect.signature(SVC.fit)

    def fit_with_sklearn(*args, **kwargs):
        arguments = signature.bind(*args, **kwargs).arguments
        estimator = arguments.pop("self")
        assert estimator.output_type == "numpy"
        parameters = {name: estimator.get_params()[name] for name in PARAMETER_NAMES}
        solver = sklearn.svm.SVC(**parameters).fit(**arguments)
        attribute_names = ("support_", "dual_coef_", "intercept_")
        attributes = {name: getattr(solver, name) for name in attribute_names if name in dir(SVC)}
        return SimpleNamespace(**attributes, n_iter_=solver.n_iter_)

    monkeypatch.setattr(SVC, "fit", fit_with_sklearn)
    monkeypatch.setattr(solvers, "load_cuda_backend", lambda: Mock(xp=Mock(asarray=np.asarray)))
    monkeypatch.setattr(solvers, "import_cuml_svc", lambda: SVC)
    assert_cuml_matches_cpu()


def test_cuml_fits_on_gpu():
    try:
        load_cuda_backend()
    except DeviceError as error:
        pytest.skip(str(error))
    assert_cuml_matches_cpu()
