"""Additional features: a row's log density under each of several Gaussian mixtures fitted to the pool."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.types import Array, ColumnErrors, Gaussians
from gpu_sampling.execution.arrays import to_device
from gpu_sampling.models.feature_weights import smooth_variances
from gpu_sampling.models.mixture.model import Mixture
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

# For each mixture: n_components, and the largest feature count for which its covariances are full.
_MIXTURE_SIZES = ((1, 128), (4, 40), (16, 40))
_MAX_ROWS, _ROWS_PER_COMPONENT = 4096, 30
_RIDGE = 0.03  # relative to a feature's variance; keeps a component on a single category from collapsing
_TOLERANCE = 0.003  # per feature; a tighter tolerance did not improve the features

# Per unit of magnitude. It is three times the largest error on the 19 benchmark tables, under emulation.
_FLOAT32_ERROR = 1e-6


@dataclass(frozen=True)
class DensityFeatures:
    """Each feature is asinh((median − log density) / scale), which limits the influence of outliers."""

    mixtures: tuple[Mixture, ...]
    medians: np.ndarray  # (M,) the pool's median log density under each mixture
    scales: np.ndarray  # (M,)

    @classmethod
    def fit(cls, sample: np.ndarray, variances: np.ndarray, seed: int, device: str) -> DensityFeatures:
        """`sample` is the features of a shuffled uniform sample of the pool."""
        from gpu_sampling.models.mixture.estimator import GaussianMixture

        deviations, sample = np.sqrt(smooth_variances(variances)), sample[:_MAX_ROWS]
        rows = np.resize(sample / deviations, (max(2, len(sample)), len(variances)))
        mixtures, device_rows = [], to_device(rows, device)
        for n_components, max_full_features in _MIXTURE_SIZES:
            estimator = GaussianMixture(
                min(n_components, 1 + len(rows) // _ROWS_PER_COMPONENT),
                covariance_type="full" if len(variances) <= max_full_features else "diag",
                reg_covar=_RIDGE,
                tol=_TOLERANCE * len(variances),
                max_iter=1000,
                init_params="k-means++",
                random_state=seed,
                device=device,
            )
            mixtures.append(estimator.fit(device_rows).mixture_)
        log_densities = np.array([mixture.compute_log_density(rows, cpu) for mixture in mixtures])
        low, medians, high = np.quantile(log_densities, [0.16, 0.5, 0.84], axis=1)
        return cls(tuple(mixtures), medians, np.maximum((high - low) / 2, 0.5)).rescale_features(deviations)

    def append_features(self, X: Array, backend: Backend) -> Array:
        """Return (m, F + M) float32, independent of the block's shape. `estimate_errors` has the accuracy."""
        xp, rows = backend.xp, X.astype(np.promote_types(X.dtype, backend.min_stable_dtype), copy=False)
        features = xp.empty((len(X), X.shape[1] + len(self.mixtures)), np.float32)
        features[:, : X.shape[1]] = X
        for index, gaussians in enumerate(self._centred_gaussians):
            log_ratios = backend.compute_logsumexp(backend.compute_log_densities(rows, gaussians).T)
            column = xp.arcsinh(log_ratios * (-1 / float(self.scales[index])))
            features[:, X.shape[1] + index : X.shape[1] + index + 1] = column[:, None]
        return features

    def build_onnx(self, X: Tensor) -> Tensor:
        """Add `append_features` to an ONNX graph. ONNX Runtime has no Asinh for float64."""
        first, *others = (mixture.build_onnx(X) for mixture in self.mixtures)
        z = first.append_columns(*others).apply_affine(np.diag(-1 / self.scales), self.medians / self.scales)
        return X.astype(np.float32).append_columns(np.log(z + np.sqrt(z * z + 1)).astype(np.float32))

    def estimate_errors(self, X: Array, backend: Backend) -> ColumnErrors | None:
        """Return how far `append_features` may be from its result in float64, or None if it uses float64."""
        if np.float64 in (X.dtype, backend.min_stable_dtype):
            return None
        magnitudes = np.array([abs(gaussians.log_scales).max() for gaussians in self._centred_gaussians])
        return ColumnErrors(X.shape[1], _FLOAT32_ERROR * (1 + float((magnitudes / self.scales).max())))

    @cached_property
    def _centred_gaussians(self) -> list[Gaussians]:
        """Each mixture divided by its median density, so that no rounded log density cancels against it."""
        pairs = zip((mixture.gaussians for mixture in self.mixtures), self.medians, strict=True)
        return [replace(gaussians, log_scales=gaussians.log_scales - median) for gaussians, median in pairs]

    def rescale_features(self, factors: np.ndarray) -> DensityFeatures:
        """Return the equivalent transform for rows that have been multiplied by `factors`."""
        mixtures = tuple(mixture.rescale_features(factors) for mixture in self.mixtures)
        return replace(self, mixtures=mixtures, medians=self.medians - np.log(factors).sum())

    def to_dict(self) -> StateDict:
        mixtures = [mixture.to_dict() for mixture in self.mixtures]
        return {"mixtures": mixtures, "typical": self.medians, "spreads": self.scales}

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int) -> DensityFeatures:
        mixtures = tuple(Mixture.from_dict(mixture, n_features) for mixture in state["mixtures"])
        medians = read_finite_array(state, "typical", (len(mixtures),))
        scales = read_finite_array(state, "spreads", (len(mixtures),))
        if (scales <= 0).any():
            raise ValueError(f"density feature 'spreads' must be positive; got {scales}")
        return cls(mixtures, medians, scales)
