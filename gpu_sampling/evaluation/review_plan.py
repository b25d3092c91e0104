"""The cheapest way to certify a review: more ranked rows, or more random ones. See docs/method/review.md."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu_sampling.evaluation.recall_bound import SequentialSample

# An audit is small enough to meet about one of the m positives, so that the detector learns between audits.
_MIN_AUDIT_SIZE, _SMALL_AUDIT_SIZE, _MAX_AUDIT_SIZE, _MAX_AUDIT_FRACTION = 10, 100, 10_000, 0.1

# An unread positive adds about `_MISS_COST` × U / m² rows to the audits. Relevance sampling continues until
# that many picked rows in succession are negative. A shorter run suffices, unless the reads that remain are
# many, or the ranking has put many negatives before its last positive.
_MISS_COST, MIN_NEGATIVE_RUN, _SHORT_NEGATIVE_RUN = 2, 10, 50
_READS_FRACTION, _NEGATIVES_FRACTION = 0.03, 0.4

_MIN_EXPOSURE = 10  # times 1 / m; in a smaller sample, one early hit would imply a high rate


class ReviewPlan(NamedTuple):
    audit_size: int  # 0 if ranked rows come first
    expected_reads: int


def plan_review(
    sample: SequentialSample,
    miss_count: int,
    unread_count: int,
    depths: Sequence[int],
    picked_labels: np.ndarray,
) -> ReviewPlan:
    """`depths` ascends, and has the ranked rows to read for each hit of `sample` that reading can remove."""
    removed_counts, reads = np.arange(len(depths) + 1), np.minimum([0, *depths], unread_count)
    hit_rates = (sample.is_hit.sum() - removed_counts) / max(sample.exposure, _MIN_EXPOSURE / miss_count)
    costs = reads + (unread_count - reads) * sample.forecast_fraction(miss_count, removed_counts, hit_rates)
    removed_count = int(np.argmin(costs))
    expected_reads = math.ceil(costs[removed_count])
    draw_count = unread_count * sample.forecast_fraction(miss_count, removed_count)
    earlier_labels = np.trim_zeros(picked_labels, "b")
    negative_run, negative_count = len(picked_labels) - len(earlier_labels), (~earlier_labels).sum()
    max_run = max(_SHORT_NEGATIVE_RUN, _READS_FRACTION * expected_reads, _NEGATIVES_FRACTION * negative_count)
    is_productive = negative_run < np.clip(
        _MISS_COST * unread_count / miss_count**2, MIN_NEGATIVE_RUN, max_run
    )
    # The draws come before the ranked rows that remove hits, since they show how deep to read.
    if is_productive or (removed_count and not draw_count) or expected_reads >= unread_count:
        return ReviewPlan(0, expected_reads)
    max_size = unread_count * min(1 / miss_count, _MAX_AUDIT_FRACTION)
    size = min(draw_count, np.clip(max_size, _SMALL_AUDIT_SIZE, _MAX_AUDIT_SIZE))
    return ReviewPlan(min(max(math.ceil(size), _MIN_AUDIT_SIZE), unread_count), expected_reads)
