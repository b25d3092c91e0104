"""A sequential test that fewer than m positives are unread. See docs/method/review.md.

A random draw from U unread rows finds one of m given positives with probability m / U. So for any θ in (0, 1)
the product over the draws of θ^hit / (1 − (1 − θ) m / U) is a martingale with mean 1, and so is a mixture of
such products. By Ville's inequality it ever reaches 1 / α with probability at most α.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

SIGNIFICANCE = 0.05

# Each θ is optimal where the draws have that fraction of the hits that m implies. Most reviews have none.
_RATIOS = np.array([[0.01], [0.2], [0.6]])
_LOG_WEIGHTS = np.log([[0.85], [0.12], [0.03]])


def count_failing_misses(found_count: int, target_recall: float) -> int:
    """The smallest number of unread positives with which recall is below `target_recall`."""
    return math.floor(found_count / Fraction(str(target_recall))) - found_count + 1


@dataclass(frozen=True)
class SequentialSample:
    """Uniform draws from the unread rows, in order. Each array has one entry for each draw."""

    populations: np.ndarray  # the number of rows that could be drawn
    outside_counts: np.ndarray  # unread rows that could not be drawn, and may be positive
    is_hit: np.ndarray  # the drawn row may be one of the m lowest-ranked positives

    def select_prefix(self, count: int) -> SequentialSample:
        return SequentialSample(self.populations[:count], self.outside_counts[:count], self.is_hit[:count])

    @property
    def exposure(self) -> float:
        """The expected number of times that a given row was drawn, had it been replaced."""
        return float((1 / self.populations).sum())

    def excludes_misses(self, miss_count: int) -> bool:
        """Whether the test has rejected, after any draw, that `miss_count` or more positives are unread."""
        peaks = np.append(self.is_hit, True)  # the martingale falls only at a hit
        return bool(_mask_rejections(self._compute_log_products(miss_count)[:, peaks]).any())

    def bound_misses(self, unread_count: int) -> int:
        """The largest number of unread positives that the test has not rejected."""
        return bisect_left(range(1, unread_count + 1), True, key=self.excludes_misses)

    def forecast_fraction(self, miss_count: int, removed_hits: Any = 0, hit_rate: Any = 0.0) -> Any:
        """The fraction of the unread rows that must still be drawn for the test to reject `miss_count`.

        It assumes that `removed_hits` no longer count, and that hits come at `hit_rate` per unit of exposure.
        Those two may be arrays of one shape.
        """
        start = self._compute_log_products(miss_count)[:, -1:] - removed_hits * np.log(_RATIOS)
        slopes = (1 - _RATIOS) * miss_count + hit_rate * np.log(_RATIOS)
        exposures = np.append(0, np.geomspace(0.03 / miss_count, 10, 1000))
        is_rejected = _mask_rejections(start[..., None] + slopes[..., None] * exposures)
        return -np.expm1(-np.where(is_rejected, exposures, np.inf).min(axis=1)).squeeze()

    def _compute_log_products(self, miss_count: int) -> np.ndarray:
        """Each weighted martingale of the mixture, before the first draw and after each."""
        probabilities = ((miss_count - self.outside_counts) / self.populations).clip(0, 1)
        factors = self.is_hit * np.log(_RATIOS) - np.log1p((_RATIOS - 1) * probabilities)
        return np.hstack([_LOG_WEIGHTS, factors]).cumsum(axis=1)


def forecast_audit_fraction(found_count: int, target_recall: float) -> float:
    """The fraction of the unread rows that certifies the target, if none of them is positive."""
    no_draws = SequentialSample(*np.zeros((3, 0), bool))
    return float(no_draws.forecast_fraction(count_failing_misses(found_count, target_recall)))


def _mask_rejections(log_products: np.ndarray) -> np.ndarray:
    return np.exp(log_products.clip(max=-math.log(SIGNIFICANCE) + 1)).sum(axis=0) >= 1 / SIGNIFICANCE
