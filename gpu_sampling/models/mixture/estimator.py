"""The Gaussian mixture, with scikit-learn's interface."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from gpu_sampling.backends import Backend
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import Block, Pool
from gpu_sampling.execution.arguments import to_host_values
from gpu_sampling.execution.threads import single_threaded_blas
from gpu_sampling.models.mixture.em import (
    INIT_PARAMS,
    check_initial_parameters,
    compute_log_likelihood,
    generate_initial_mixtures,
    run_em,
)
from gpu_sampling.models.mixture.model import COVARIANCE_TYPES, Mixture
from gpu_sampling.models.validation import (
    RowWeights,
    check_choice,
    check_integer,
    check_number,
    make_row_weights,
    open_validated_pool,
)
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.randomness import RandomState, make_generator, resolve_seed

type _MixtureMethod = Callable[[Mixture, Array, Backend], Array]


class GaussianMixture(DensityMixin, BaseEstimator):
    """A Gaussian mixture fitted by EM, in scans whose memory use is independent of the row count.

    Parameters
    ----------
    n_components : int
    covariance_type : "full", "tied", "diag" or "spherical"
    tol, max_iter : float, int
        EM stops when the mean log-likelihood changes by less than `tol`, or after `max_iter` iterations.
    reg_covar : float
        Added to each covariance's diagonal.
    n_init : int
        The number of initializations. The fit with the highest likelihood is kept.
    init_params : "kmeans", "k-means++", "random" or "random_from_data"
    weights_init, means_init, precisions_init, random_state, warm_start, verbose, verbose_interval
        As in `sklearn.mixture.GaussianMixture`.
    device : "auto", "cpu" or "cuda"

    Attributes
    ----------
    weights_, means_, covariances_, precisions_, precisions_cholesky_, converged_, n_iter_, lower_bound_
        As in scikit-learn. Arrays are float64 and on the host, for any input.
    mixture_
        The fitted parameters as one object.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(1000, 1)) + np.resize([0, 10], (1000, 1))
    >>> gs.GaussianMixture(2, random_state=0).fit(X).weights_.round(2).tolist()
    [0.5, 0.5]
    """

    mixture_: Mixture
    lower_bound_: float

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: RandomState = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        device: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> GaussianMixture:
        """Fit by EM, and return this mixture.

        Parameters
        ----------
        X : (n, D) array, data frame or Dask collection
        y : ignored
        sample_weight : (n,) array or None
            A row of weight w counts as w copies of it.
        """
        self._check_parameters()
        is_warm_start = self.warm_start and hasattr(self, "mixture_")
        pool = open_validated_pool(self, X, reset=not is_warm_start, min_rows=2)
        weights = make_row_weights(sample_weight, pool)
        options: dict[str, Any] = {"reg_covar": self.reg_covar, "max_iter": self.max_iter, "tol": self.tol}
        options |= {"weights": weights, "callback": self._print_progress}
        # BLAS threads busy-wait after each small product, and would take a core from the next scan.
        with single_threaded_blas:
            if is_warm_start:
                self._check_warm_start()
                best = run_em(pool, self.mixture_, lower_bound=self.lower_bound_, **options)
            else:
                mixtures = self._initialize_mixtures(pool, weights)
                results = (run_em(pool, mixture, **options) for mixture in mixtures)
                best = max(results, key=lambda result: result.lower_bound)
        self.mixture_, self.lower_bounds_, self.converged_ = best
        self.lower_bound_, self.n_iter_ = best.lower_bound, len(best.lower_bounds)
        if self.max_iter and not self.converged_:
            message = f"EM did not converge in max_iter={self.max_iter} iterations. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Call `fit`, and then `predict` on the same rows."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> Array:
        """Return each row's most probable component."""
        return self._map_rows(Mixture.predict_components, X)

    def predict_proba(self, X: Any) -> Array:
        """Return the (n, n_components) posterior probabilities of the components."""
        return self._map_rows(Mixture.compute_responsibilities, X)

    def score_samples(self, X: Any) -> Array:
        """Return each row's log density."""
        return self._map_rows(Mixture.compute_log_density, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean log density."""
        return self._compute_mean_log_density(X, sample_weight)[0]

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """Return the Bayesian information criterion on `X`. Lower is better."""
        mean, total_weight = self._compute_mean_log_density(X, sample_weight)
        return -2 * mean * total_weight + self.mixture_.n_parameters * math.log(total_weight)

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Return the Akaike information criterion on `X`. Lower is better."""
        mean, total_weight = self._compute_mean_log_density(X, sample_weight)
        return -2 * mean * total_weight + 2 * self.mixture_.n_parameters

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return random rows on the host, grouped by component, and each row's component."""
        check_is_fitted(self, "mixture_")
        if n_samples < 1:
            raise InputError(f"n_samples must be 1 or more; got {n_samples!r}.")
        rng = make_generator(resolve_seed(self.random_state), "mixture rows")
        return self.mixture_.sample_rows(n_samples, rng)

    @property
    def weights_(self) -> np.ndarray:
        return self.mixture_.weights

    @property
    def means_(self) -> np.ndarray:
        return self.mixture_.means

    @property
    def covariances_(self) -> np.ndarray:
        return self.mixture_.covariances

    @property
    def precisions_cholesky_(self) -> np.ndarray:
        return self.mixture_.precisions_cholesky

    @property
    def precisions_(self) -> np.ndarray:
        factors = self.precisions_cholesky_
        return factors**2 if self.mixture_.gaussians.diagonal else factors @ factors.mT

    def _check_parameters(self) -> None:
        for name, minimum in [("n_components", 1), ("max_iter", 0), ("n_init", 1), ("verbose_interval", 1)]:
            check_integer(self, name, minimum)
        check_number(self, "tol")
        check_number(self, "reg_covar")
        check_choice(self, "covariance_type", COVARIANCE_TYPES)
        check_choice(self, "init_params", INIT_PARAMS)

    def _check_warm_start(self) -> None:
        fitted = len(self.weights_), self.mixture_.covariance_type
        if (requested := (self.n_components, self.covariance_type)) != fitted:
            raise InputError(
                f"(n_components, covariance_type) changed from {fitted} to {requested}. Set warm_start=False."
            )

    def _initialize_mixtures(self, pool: Pool, weights: RowWeights | None) -> Iterator[Mixture]:
        inits = map(to_host_values, (self.weights_init, self.means_init, self.precisions_init))
        fields = check_initial_parameters(self.covariance_type, self.n_components, pool.n_columns, *inits)
        if len(fields) == 3:
            return iter([Mixture(**fields, covariance_type=self.covariance_type)])
        seed = resolve_seed(self.random_state)
        mixtures = generate_initial_mixtures(
            pool, self.n_components, self.covariance_type, self.reg_covar, self.init_params, seed, weights
        )
        return (replace(mixture, **fields) for mixture in islice(mixtures, self.n_init))

    def _print_progress(self, iteration: int, lower_bound: float) -> None:
        if self.verbose and iteration % self.verbose_interval == 0:
            print(f"EM iteration {iteration}: mean log-likelihood {lower_bound:.5f}", file=sys.stderr)

    def _open_pool(self, X: Any) -> Pool:
        check_is_fitted(self, "mixture_")
        return open_validated_pool(self, X, reset=False)

    def _map_rows(self, method: _MixtureMethod, X: Any) -> Array:
        return self._open_pool(X).map_rows(partial(_apply_to_block, method, self.mixture_))

    def _compute_mean_log_density(self, X: Any, sample_weight: Any) -> tuple[float, float]:
        """Return the weighted mean, and the total weight of the rows."""
        pool = self._open_pool(X)
        weights = make_row_weights(sample_weight, pool)
        mean = compute_log_likelihood(pool, self.mixture_, weights) / pool.n_rows
        return mean, pool.n_rows * (1 if weights is None else weights.mean)


def _apply_to_block(method: _MixtureMethod, mixture: Mixture, block: Block) -> Array:
    return method(mixture, block.values, block.backend)
