"""Koki Takamiya's gated self-training, as a scikit-learn classifier."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import Block, Pool, open_pool
from gpu_sampling.execution.arguments import to_host_values
from gpu_sampling.execution.dask.cluster import is_collection
from gpu_sampling.execution.threads import single_threaded_blas
from gpu_sampling.models.mixture.estimator import GaussianMixture
from gpu_sampling.models.mixture.model import Mixture
from gpu_sampling.models.odds import compute_class_probabilities
from gpu_sampling.models.self_training.class_mixture import ClassMixtureFitter
from gpu_sampling.models.self_training.gated_model import EstimatorInput, GatedModel, impute_missing
from gpu_sampling.models.self_training.gates import POSITIVE, Gates, compute_density_threshold
from gpu_sampling.models.self_training.loop import (
    MAX_RECORDED_ROWS,
    HostSample,
    SelfTrainingConfig,
    SelfTrainingProblem,
    SelfTrainingResult,
    fit_supervised,
    has_improved,
    run_self_training,
)
from gpu_sampling.models.self_training.partial_labels import (
    UNLABELLED,
    PartialLabels,
    Transduction,
    infer_class_labels,
    is_labelled,
    read_labels,
)
from gpu_sampling.models.sklearn_adapter.learner import SklearnLearner
from gpu_sampling.models.svm.estimator import SVC
from gpu_sampling.models.validation import (
    check_choice,
    check_integer,
    check_number,
    check_sample_weight,
    compute_accuracy,
    open_validated_pool,
    predict_classes,
)
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.randomness import RandomState, map_ranks_to_rows, resolve_seed, subsample_rows

# The size of the unlabelled sample that initializes the loop on a large pool and monitors convergence.
_MONITORED_ROWS = 8192
_MAX_DENSITY_ROWS = 1 << 16  # for fitting an unfitted `density`
_MAX_IMPUTATION_ROWS = 256


class GatedSelfTrainingClassifier(ClassifierMixin, BaseEstimator):
    """Binary self-training, in which a pseudo-label is used only if its row passes two gates.

    Parameters
    ----------
    estimator : classifier or None
        None is the paper's classifier, one Gaussian per class. With any other, that mixture is the
        density gate, unless `density` is given.
    density : GaussianMixture or None
        The density gate's model; requires `estimator`. If it is unfitted, a clone is fitted to X.
    density_gate, class_gate : bool
        Whether each gate is enabled.
    density_quantile : float
        The density gate rejects rows below this quantile of the labelled rows' densities; with
        `density`, of the unlabelled rows' densities.
    density_threshold : float or None
        An absolute density to use instead, as in the paper. It depends on the features' units.
    class_threshold : float
        The class gate rejects rows predicted as normal with a lower probability than this.
    class_quantile : float or None
        If set, the class gate instead rejects this top-scoring fraction of the unlabelled rows.
    gate_both_classes : bool
        Whether rows predicted as rare must reach `class_threshold` too.
    admit : "both" or "normal"
        With "normal", the class gate rejects every row predicted as rare.
    provisional_weight : float
        The weight of a pseudo-label, where a true label has weight 1. `guard` lowers it further.
    shrinkage : "auto" or float
        The shrinkage of each class's covariance toward the total covariance, from 0 to 1.
    clip : bool
        Whether the mixture clips each feature to the labelled classes' range before it classifies a row.
    guard : bool
        Whether to limit the pseudo-labels' weight, and to keep the supervised model unless
        held-out labels favour the self-trained one. False gives the paper's loop.
    max_iter : int
        The maximum number of rounds. 0 gives the supervised model.
    max_rows : int
        The maximum number of unlabelled rows passed to `estimator`. The default mixture uses all of them.
    random_state : int, generator or None
        Seeds the subsampling of a large pool.
    device : "auto", "cpu" or "cuda"

    Attributes
    ----------
    rounds_ : list
        For each round, the number of rows accepted as each class and the number rejected by each gate.
    fell_back_ : bool
        Whether the guard kept the supervised model.
    n_iter_, termination_condition_ : int, str
        The number of rounds run, and "no_change" or "max_iter".
    transduction_, transduction_weights_ : (n,) arrays
        Each training row's label and weight in the last fit; −1 and 0 for an unused row.
    labeled_iter_ : (n,) array
        The round since which a row has had that label; 0 for a true label, and −1 for none.
    mixture_, estimator_
        The density gate's mixture, and the fitted `estimator` or None.

    Examples
    --------
    >>> import numpy as np
    >>> import gpu_sampling as gs
    >>> rng = np.random.default_rng(0)
    >>> truth = (rng.random(2000) < 0.1).astype(int)
    >>> X = rng.normal(size=(2000, 4)) + 3 * truth[:, None]
    >>> y = np.where(np.arange(2000) < 100, truth, -1)
    >>> gs.GatedSelfTrainingClassifier().fit(X, y).score(X, truth) > 0.98
    True
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        density: Any = None,
        density_gate: bool = True,
        class_gate: bool = True,
        density_quantile: float = 0.02,
        density_threshold: float | None = None,
        class_threshold: float = 0.8,
        class_quantile: float | None = None,
        gate_both_classes: bool = False,
        admit: str = "both",
        provisional_weight: float = 1.0,
        shrinkage: float | str = "auto",
        clip: bool = True,
        guard: bool = True,
        max_iter: int = 20,
        max_rows: int = 2000,
        random_state: RandomState = 0,
        device: str = "auto",
    ) -> None:
        self.estimator = estimator
        self.density = density
        self.density_gate = density_gate
        self.class_gate = class_gate
        self.density_quantile = density_quantile
        self.density_threshold = density_threshold
        self.class_threshold = class_threshold
        self.class_quantile = class_quantile
        self.gate_both_classes = gate_both_classes
        self.admit = admit
        self.provisional_weight = provisional_weight
        self.shrinkage = shrinkage
        self.clip = clip
        self.guard = guard
        self.max_iter = max_iter
        self.max_rows = max_rows
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any, **params: Any) -> GatedSelfTrainingClassifier:
        """Fit to labelled and unlabelled rows, and return this classifier.

        Parameters
        ----------
        X : (n, D) array, data frame or Dask collection
        y : (n,) labels of two classes, and −1 for an unlabelled row
        **params
            `sample_weight`, one number per row, for an `estimator` that supports it.
        """
        self._check_parameters()
        pool, estimator_input = self._open_pool(X, reset=True)
        labels = read_labels(y, pool.n_rows)
        # BLAS threads busy-wait after each refit, and would take a core from the next scan.
        with single_threaded_blas if self.estimator is None else nullcontext():
            pool_problem = problem = self._build_problem(pool, estimator_input, labels, params)
            if problem.learner and len(problem.monitored):
                problem = problem.restrict_to_sample()
            config = self._build_config(problem)
            supervised = fit_supervised(problem, config)
            trained = run_self_training(problem, config, supervised)
        self.fell_back_ = False
        if self.guard and any(counts.passed_normal + counts.passed_rare for counts in trained.rounds):
            self.fell_back_ = not has_improved(problem, config, supervised, trained)
        result, class_labels = supervised if self.fell_back_ else trained, problem.sample.class_labels
        self.model_, self.classes_, self.rare_class_ = result.model, np.sort(class_labels), class_labels[1]
        self.mixture_ = result.model.density
        self.estimator_ = None if self.estimator is None else result.model.classifier
        self.rounds_, self.n_iter_ = trained.rounds, len(trained.rounds)
        self.termination_condition_ = "no_change" if trained.converged else "max_iter"
        is_recorded = problem.pool.n_rows <= MAX_RECORDED_ROWS
        self._transduction = _build_transduction(pool_problem, result) if is_recorded else None
        return self

    def decision_function(self, X: Any) -> Array:
        """Return the (n,) log odds of `classes_[1]`."""
        pool, model = self._bind_model(X)
        return pool.map_rows(partial(_score_block, model, self._sign))

    def predict(self, X: Any) -> Array:
        """Return each row's class."""
        pool, model = self._bind_model(X)
        return predict_classes(pool, self.classes_, partial(_score_block, model, self._sign))

    def predict_proba(self, X: Any) -> Array:
        """Return (n, 2) probabilities, in the order of `classes_`."""
        pool, model = self._bind_model(X)
        if isinstance(self.estimator_, SVC):
            return self.estimator_.predict_proba(X)
        return pool.map_rows(partial(_predict_probabilities, model, self._sign))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the labelled rows."""
        return compute_accuracy(y, self.predict(X), sample_weight, is_labelled)

    def score_samples(self, X: Any) -> Array:
        """Return each row's log density under the mixture."""
        return self._map_rows(GatedModel.compute_log_density, X)

    def in_range(self, X: Any) -> Array:
        """Return whether each row is in-distribution, even if `density_gate` was False in training."""
        return self._map_rows(GatedModel.is_in_distribution, X)

    def provisional_labels(self, X: Any, y: Any) -> np.ndarray:
        """Return a host copy of `y`, with a pseudo-label for each unlabelled row that passes the gates."""
        outcomes = np.asarray(to_host_values(self._map_rows(GatedModel.predict_outcomes, X)))
        outcomes[read_labels(y, len(outcomes)).indices] = UNLABELLED
        labels = np.array(to_host_values(y))
        for outcome, label in enumerate(self.classes_[:: self._sign]):
            labels[outcomes == outcome] = label
        return labels

    @property
    def transduction_(self) -> np.ndarray:
        return self._get_transduction().get_labels()

    @property
    def transduction_weights_(self) -> np.ndarray:
        return self._get_transduction().get_weights()

    @property
    def labeled_iter_(self) -> np.ndarray:
        return self._get_transduction().get_rounds()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        if hasattr(self.estimator, "__sklearn_tags__"):
            tags.input_tags.allow_nan = get_tags(self.estimator).input_tags.allow_nan
        return tags

    def _check_parameters(self) -> None:
        for name in ("density_gate", "class_gate", "gate_both_classes", "clip", "guard"):
            check_choice(self, name, (True, False))
        check_number(self, "density_quantile", upper_bound=1)
        check_number(self, "class_threshold", minimum=0.5, upper_bound=1)
        check_number(self, "provisional_weight")
        check_choice(self, "admit", ("both", "normal"))
        check_integer(self, "max_iter", 0)
        check_integer(self, "max_rows", 1)
        if self.class_quantile is not None:
            check_number(self, "class_quantile", upper_bound=1)
        if self.density_threshold is not None:
            check_number(self, "density_threshold")
        is_fraction = isinstance(self.shrinkage, int | float) and 0 <= self.shrinkage <= 1
        if self.shrinkage != "auto" and not is_fraction:
            raise InputError(f"shrinkage must be 'auto' or a number from 0 to 1; got {self.shrinkage!r}.")
        can_score = hasattr(self.estimator, "predict_proba") or hasattr(self.estimator, "decision_function")
        if self.estimator is not None and not can_score:
            raise InputError(
                "estimator must be a classifier with predict_proba or decision_function, which the class "
                f"gate needs; got {self.estimator!r}."
            )
        unfrozen = getattr(self.density, "estimator", self.density)
        if self.density is not None and not (isinstance(unfrozen, GaussianMixture | Mixture) and can_score):
            raise InputError(f"density must be a gs.GaussianMixture and needs estimator; got {unfrozen!r}.")

    def _build_config(self, problem: SelfTrainingProblem) -> SelfTrainingConfig:
        threshold = math.log(self.density_threshold) if self.density_threshold else -math.inf
        quantile = self.density_quantile if self.density_threshold is None else None
        if quantile is not None and isinstance(problem.density, Mixture):
            rows = problem.sample.values[-len(problem.monitored) :]  # every row, if none is unlabelled
            rows = impute_missing(rows, problem.sample.fill_values)
            threshold = compute_density_threshold(problem.density.compute_log_density(rows, cpu), quantile)
        margin = math.log(self.class_threshold / (1 - self.class_threshold)) if self.class_gate else 0.0
        gates = Gates(threshold, margin, self.gate_both_classes, self.admit == "both", self.density_gate)
        weight = float(self.provisional_weight)
        class_quantile = self.class_quantile if self.class_gate else None
        return SelfTrainingConfig(gates, quantile, class_quantile, self.guard, self.max_iter, weight)

    def _build_problem(
        self, pool: Pool, estimator_input: EstimatorInput, labels: PartialLabels, params: dict[str, Any]
    ) -> SelfTrainingProblem:
        class_labels = infer_class_labels(labels, pool.n_rows)
        seed = resolve_seed(self.random_state)
        learner = None if self.estimator is None else SklearnLearner(self.estimator, seed)
        weights = check_sample_weight(params.pop("sample_weight", None), pool.n_rows)
        if params:
            raise InputError(f"fit accepts only the keyword sample_weight; got {', '.join(params)}.")
        if weights is not None and not (learner and learner.supports_weights):
            raise InputError(f"sample_weight needs an estimator that supports it; got {self.estimator!r}.")
        size = _MONITORED_ROWS if learner is None else self.max_rows
        ranks = subsample_rows(pool.n_rows - len(labels.indices), size, seed, "self-training")
        monitored = map_ranks_to_rows(labels.indices, ranks)
        indices = np.concatenate([labels.indices, monitored])
        values, positive = pool.take_rows(indices).dense, labels.values == class_labels[1]
        weights = np.ones(len(indices)) if weights is None else weights[indices]
        if not np.bincount(positive, weights[: len(positive)]).all():
            raise InputError("sample_weight is 0 for every labelled row of one class, and both are needed.")
        medians = None if learner is None else _estimate_medians(values)
        sample_input = estimator_input.select_rows(indices)
        sample = HostSample(values, sample_input, weights, positive, class_labels, medians)
        density = self._build_density(pool, sample, seed)
        return SelfTrainingProblem(pool, labels.indices, monitored, sample, density, learner)

    def _build_density(self, pool: Pool, sample: HostSample, seed: int) -> ClassMixtureFitter | Mixture:
        density = self.density
        if density is None:
            rows = impute_missing(sample.values, sample.fill_values)
            labelled, unlabelled = np.split(rows, [len(sample.positive)])
            shrinkage = None if self.shrinkage == "auto" else float(self.shrinkage)
            return ClassMixtureFitter(labelled, sample.positive, unlabelled, shrinkage, self.clip)
        if isinstance(density, Mixture):
            return density
        if not hasattr(density, "mixture_"):
            density = clone(density)
            density.random_state = seed if density.random_state is None else density.random_state
            rows = pool.take_rows(subsample_rows(pool.n_rows, _MAX_DENSITY_ROWS, seed, "density")).dense
            density.fit(impute_missing(rows, sample.fill_values))
        if (n_features := density.n_features_in_) != pool.n_columns:
            raise InputError(f"density was fitted to {n_features} features, but X has {pool.n_columns}.")
        return density.mixture_

    def _open_pool(self, X: Any, reset: bool) -> tuple[Pool, EstimatorInput]:
        """The pool is the density's input: only the numeric columns, if `estimator` gets a data frame."""
        if reset:
            self._numeric_columns: list[int] | None = None
        if self.estimator is None or not hasattr(X, "columns") or is_collection(X) or hasattr(X, "to_cupy"):
            pool = open_validated_pool(self, X, reset=reset)
            names = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
            return pool, EstimatorInput(column_names=names)
        import narwhals as nw

        validate_data(self, X, reset=reset, skip_check_array=True)
        frame = nw.from_native(X, eager_only=True)
        if reset:
            dtypes = enumerate(frame.schema.dtypes())
            self._numeric_columns = [i for i, dtype in dtypes if dtype.is_numeric() or dtype == nw.Boolean]
        indices = range(frame.shape[1]) if self._numeric_columns is None else self._numeric_columns
        columns = [frame[:, index].cast(nw.Float64).to_numpy() for index in indices]
        return open_pool(np.column_stack(columns or [np.zeros(len(frame))]), self.device), EstimatorInput(X)

    def _bind_model(self, X: Any) -> tuple[Pool, GatedModel]:
        check_is_fitted(self, "model_")
        pool, estimator_input = self._open_pool(X, reset=False)
        return pool, self.model_.bind_input(estimator_input)

    def _map_rows(self, method: Callable[[GatedModel, Block], Array], X: Any) -> Array:
        pool, model = self._bind_model(X)
        return pool.map_rows(partial(method, model))

    def _get_transduction(self) -> Transduction:
        check_is_fitted(self, "model_")
        if self._transduction is None:
            raise AttributeError(
                f"Labels are not stored for over {MAX_RECORDED_ROWS:,} rows. Use provisional_labels(X, y)."
            )
        return self._transduction

    @property
    def _sign(self) -> int:
        return 1 if self.rare_class_ == self.classes_[1] else -1


def _estimate_medians(values: np.ndarray) -> np.ndarray:
    """Return each column's median in a strided subsample, or 0 if all its values there are missing."""
    ordered = np.sort(values[:: math.ceil(len(values) / _MAX_IMPUTATION_ROWS)], axis=0)  # NaN sorts last
    middle = np.count_nonzero(~np.isnan(ordered), axis=0) // 2
    return np.nan_to_num(ordered[middle, np.arange(len(middle))])


def _build_transduction(problem: SelfTrainingProblem, result: SelfTrainingResult) -> Transduction:
    """`problem` is over the whole pool. With a learner, `result` covers only the monitored rows."""
    sample, learner, n_labelled = problem.sample, problem.learner, len(problem.labelled)
    passed = np.flatnonzero(result.outcomes <= POSITIVE)
    classes = result.outcomes[passed]
    weights = result.weights[classes]
    if learner and learner.supports_weights:
        weights = weights * sample.weights[n_labelled + passed]
    elif learner:
        weights = np.ones(len(passed))
    return Transduction(
        problem.pool.n_rows,
        sample.class_labels,
        np.concatenate([problem.labelled, problem.monitored[passed] if learner else passed]),
        np.concatenate([sample.positive, classes]),
        np.concatenate([sample.weights[:n_labelled], weights]),
        np.concatenate([np.zeros(n_labelled, np.int8), result.labelled_round[passed]]),
    )


def _score_block(model: GatedModel, sign: int, block: Block) -> Array:
    return sign * model.score_block(block)


def _predict_probabilities(model: GatedModel, sign: int, block: Block) -> Array:
    return compute_class_probabilities(_score_block(model, sign, block), block.backend.xp)
