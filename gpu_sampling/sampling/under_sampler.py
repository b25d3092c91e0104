"""Two-stage sampling as an under-sampler with imbalanced-learn's interface. See docs/sampling.md."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin
from sklearn.utils import _safe_indexing, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from gpu_sampling.execution.arguments import to_host_values
from gpu_sampling.sampling.samples import Grid
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.randomness import RandomState


class GridUnderSampler(OneToOneFeatureMixin, BaseEstimator):
    """Under-samples majority classes, most heavily in dense regions, which preserves their boundaries.

    Parameters
    ----------
    sampling_strategy : str, float, dict or callable
        As in imbalanced-learn. "auto" reduces every class to the minority class's size; "majority",
        "not minority", "not majority" and "all" select the classes to reduce. A float is the resulting ratio
        of minority to majority rows. A dict, or a function of y that returns one, gives row counts by class.
    method : "adaptive", "2rs" or "srs"
        As in `gs.sample`.
    random_state : int, generator or None
    device : "auto", "cpu" or "cuda"

    Attributes
    ----------
    sampling_strategy_ : dict
        The number of rows kept in each under-sampled class.
    sample_indices_ : array
        The kept rows' positions, ascending.

    Examples
    --------
    >>> X, y = gs.paper_pool(2000)
    >>> X_kept, y_kept = gs.GridUnderSampler(random_state=0).fit_resample(X, y)
    >>> np.bincount(y_kept).tolist()
    [78, 78]
    """

    def __init__(
        self,
        *,
        sampling_strategy: Any = "auto",
        method: str = "adaptive",
        random_state: RandomState = None,
        device: str = "auto",
    ) -> None:
        self.sampling_strategy = sampling_strategy
        self.method = method
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> GridUnderSampler:
        """Validate the input, compute `sampling_strategy_`, and return this sampler. No row is drawn.

        Parameters
        ----------
        X : (n, D) array or data frame
        y : (n,) classes, two or more
        """
        validate_data(self, X, skip_check_array=True)
        labels = column_or_1d(to_host_values(y))
        check_consistent_length(X, labels)
        check_classification_targets(labels)
        self.sampling_strategy_ = _compute_target_counts(self.sampling_strategy, labels)
        return self

    def fit_resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Draw the rows to keep.

        Parameters
        ----------
        X : (n, D) array or data frame
        y : (n,) classes, two or more

        Returns
        -------
        The kept rows of `X` and of `y`, in their original order and container types.
        """
        self.fit(X, y)
        labels, grid = column_or_1d(to_host_values(y)), Grid(X, self.method, device=self.device)
        kept = ~np.isin(labels, list(self.sampling_strategy_))
        for label, count in self.sampling_strategy_.items():
            other_classes = np.flatnonzero(labels != label)
            sample = grid.sample(count, random_state=self.random_state, exclude=other_classes)
            kept[to_host_values(sample.indices)] = True
        self.sample_indices_ = np.flatnonzero(kept)
        return _safe_indexing(X, self.sample_indices_), _safe_indexing(y, self.sample_indices_)


def _compute_target_counts(strategy: Any, labels: np.ndarray) -> dict[Any, int]:
    classes, counts = np.unique(labels, return_counts=True)
    class_counts: dict[Any, int] = dict(zip(classes.tolist(), counts.tolist(), strict=True))
    if len(classes) < 2:
        raise InputError(f"Under-sampling needs more than 1 class; y has {len(classes)}.")
    minority, majority = classes[[counts.argmin(), counts.argmax()]].tolist()
    non_minority = [label for label in class_counts if label != minority]
    presets = {"auto": non_minority, "not minority": non_minority, "majority": [majority]}
    presets["all"] = list(class_counts)
    presets["not majority"] = [label for label in class_counts if label != majority]
    if isinstance(strategy, str) and strategy in presets:
        strategy = dict.fromkeys(presets[strategy], class_counts[minority])
    if isinstance(strategy, Real) and len(classes) == 2 and 0 < float(strategy) <= 1:
        strategy = {non_minority[0]: int(class_counts[minority] / float(strategy))}
    target_counts = strategy(labels) if callable(strategy) else strategy
    if not isinstance(target_counts, Mapping):
        raise InputError(
            f"sampling_strategy must be one of {', '.join(map(repr, presets))}, a dict of rows to keep by "
            f"class or, for two classes, a number above 0 and at most 1; got {strategy!r}."
        )
    for label, count in target_counts.items():
        size = class_counts.get(label, 0)
        if not size or not isinstance(count, Integral) or not 0 <= int(count) <= size:
            raise InputError(f"sampling_strategy asks for {count!r} rows of class {label!r}; y has {size}.")
    return dict(target_counts)
