"""Storing and restoring the user's classifier. No label or audit depends on it. See docs/learners.md.

scikit-learn is imported only if there is a classifier, because the import takes longer than a first round.
"""

import logging
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.evaluation.pool_scores import PoolScores
from gpu_sampling.models.forest import fit_surrogate
from gpu_sampling.models.learner import FallbackRequiredError, LabelledData, Learner
from gpu_sampling.models.sklearn_adapter.unfitted_serialization import deserialize_learner, serialize_learner
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import StateDict

_RANDOM_ROWS, _TOP_ROWS = 4096, 2048  # the training rows of a surrogate model
_TRIAL_ROWS = 256

log = logging.getLogger("gpu_sampling")


def make_learner(classifier: Any, seed: int, *, required: bool = True) -> Learner | None:
    """Adapt a scikit-learn classifier. The result is None for the default learner."""
    if classifier is None or (isinstance(classifier, str) and classifier == "default"):
        return None
    from gpu_sampling.models.sklearn_adapter.learner import SklearnLearner, iter_nested

    learner = SklearnLearner(classifier, seed, required=required)
    pairs = zip(iter_nested(classifier), iter_nested(learner.estimator), strict=False)
    if frozen := [item for item, clone in pairs if clone is item and hasattr(type(item), "fit")]:
        raise InputError(
            f"The learner cannot contain a {type(frozen[0]).__name__}, which is never refitted: a job "
            "encodes and scales the features, so an earlier fit does not apply. Pass an unfitted classifier."
        )
    return learner


def check_learner(classifier: Any, statistics: DatasetStatistics) -> None:
    """Fit synthetic rows, and warn of the problems that would otherwise appear only after labelling."""
    if (learner := make_learner(classifier, statistics.seed)) is None:
        return
    if getattr(classifier, "n_features_in_", 0):
        log.warning("The learner is already fitted. That fit is not used: the job refits it to its labels.")
    feature_count = len(statistics.variances[statistics.learner_features])
    features = np.random.default_rng(0).normal(size=(_TRIAL_ROWS, feature_count))
    examples = LabelledData(features, features[:, :3].sum(axis=1) > 0.5, np.ones(_TRIAL_ROWS))
    try:
        with warnings.catch_warnings(action="ignore"), suppress(FallbackRequiredError):
            learner.fit(examples).model.to_dict()
    except InputError as error:
        log.warning("Change the learner before labelling, or the detector cannot be saved. %s", error)


def dump_learner(classifier: Any) -> StateDict | None:
    """If the classifier cannot be serialised, store the reason, which is logged when the job is reopened."""
    if isinstance(classifier, str):
        return None
    try:
        return {"classifier": serialize_learner(classifier)}
    except ValueError as error:
        log.warning("%s Pass it again whenever you open this job.", error)
        return {"refusal": str(error)}


def restore_learner(stored: StateDict | None, seed: int) -> Learner | None:
    if stored is None:
        return None
    try:
        if "refusal" in stored:
            raise ValueError(stored["refusal"])
        return make_learner(deserialize_learner(stored["classifier"]), seed, required=False)
    except Exception as error:  # another version of its library may raise anything
        log.warning("The job's learner cannot be restored; using the default. No label is lost: %s", error)
        return None


def make_portable_scorer(scorer: Scorer, pool_scores: PoolScores, statistics: DatasetStatistics) -> Scorer:
    """The scorer that defines an audit's strata. Its scores must not depend on the installed libraries.

    Any fixed strata give unbiased estimates, so a surrogate model can only widen the intervals a little.
    """
    if scorer.model.is_array_only:
        return scorer
    pool = statistics.pool
    top_rows = pool_scores.find_top_rows(min(_TOP_ROWS, pool.n_rows), np.zeros(0, np.int64))
    batch = pool.take_rows(np.union1d(top_rows, statistics.uniform_sample[:_RANDOM_ROWS]))
    # A sparse model is already portable, so only the dense model needs a surrogate.
    dense_scorer = replace(scorer, sparse_model=None, threshold=0.0) if scorer.sparse_model else scorer
    scores = dense_scorer.score_on_host(batch)
    targets = scores + np.where(scores > 0, 1, -1)  # a margin, so that the trees separate the flagged rows
    model = fit_surrogate(scorer.scaling.transform(batch.dense, cpu), targets, statistics.seed)
    return replace(scorer, model=model, threshold=scorer.threshold if scorer.sparse_model else 0.0)
