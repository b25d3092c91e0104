"""The exact error rate of a 95% interval under the worst stopping rule, for a simple random sample.

python bench/stopping.py

The rule knows the prevalence, and stops at the first interval that misses it. In a large pool, the draws of
`bootstrap_positives` are a mixture of two Beta distributions, so the error rate needs no simulation.
"""

import numpy as np
from scipy.stats import beta

from gpu_sampling.evaluation.confidence_intervals import SWAP_PROBABILITY
from gpu_sampling.evaluation.estimates import TAIL_PROBABILITY
from gpu_sampling.evaluation.strata import Audit

CASES = (100, 0.02), (100, 0.2), (300, 0.3), (1000, 0.05)  # (audit size, prevalence)


def compute_error_rate(size, prevalence, drawn_count):
    running = np.ones(1)  # by positive count, the probability that no interval has missed yet
    for n in range(1, size + 1):
        running = np.convolve(running, [1 - prevalence, prevalence])
        audit = Audit(list(range(n)), None, [], drawn_count=drawn_count)
        positives = np.arange(n + 1) / audit.compute_variance_factor({n - 1: False}) + 1e-9
        negatives = positives[::-1]
        upper = beta.cdf(prevalence, positives + 1, negatives)
        lower = beta.cdf(prevalence, positives, negatives + 1)
        swapped = SWAP_PROBABILITY * (lower - upper)
        running[(upper + swapped > 1 - TAIL_PROBABILITY) | (lower - swapped < TAIL_PROBABILITY)] = 0
    return 1 - running.sum()


if __name__ == "__main__":
    print("| N | prevalence | plain prefix | inflated |\n|---|---|---|---|")
    for size, prevalence in CASES:
        plain, inflated = (compute_error_rate(size, prevalence, count) for count in (None, size))
        print(f"| {size:,} | {prevalence:.0%} | {plain:.1%} | {inflated:.1%} |")
