"""Weighted subsamples of the labels, which bound the cost of a fit however many labels there are."""

from dataclasses import replace

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.models.learner import LabelledData, Model
from gpu_sampling.utils.randomness import make_generator


class PrioritySample:
    """At most `size` examples, drawn by priority sampling on `importance` and weighted by 1 / probability.

    The median weight is scaled to 1, because a subsample overfits at the population's regularisation.
    """

    def __init__(self, population: LabelledData, importance: np.ndarray, size: int, seed: int) -> None:
        self.examples, self.indices = population, np.arange(len(population))
        self._features = population.features
        self.is_complete = len(population) <= size
        if self.is_complete:
            return
        priorities = importance / (1 - make_generator(seed, "thinning").random(len(population)))
        for class_mask in (population.positive, ~population.positive):  # include both classes
            priorities[np.argmax(np.where(class_mask, priorities, 0))] = np.inf
        threshold = np.partition(priorities, -size - 1)[-size - 1]
        self.indices = np.flatnonzero(priorities > threshold)
        examples, factors = population[self.indices], np.maximum(1, threshold / importance[self.indices])
        self.examples = replace(examples, weights=examples.weights * factors / np.median(factors))

    def complete_scores(self, held_out_scores: np.ndarray, model: Model) -> np.ndarray:
        """The population's held-out scores under `model`, whose training set starts with `self.examples`."""
        scores = np.empty(len(self._features))
        if not self.is_complete:
            scores[:] = model.score_rows(self._features.astype(np.float32), cpu)
        scores[self.indices] = held_out_scores[: len(self.indices)]
        return scores


def balance_classes(importance: np.ndarray | float, positive: np.ndarray) -> np.ndarray:
    """Scale each example's `importance` so that it sums to 1 in each class."""
    return importance / np.where(positive, np.sum(importance * positive), np.sum(importance * ~positive))
