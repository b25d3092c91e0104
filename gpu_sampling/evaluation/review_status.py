"""The result of `Job.get_review_status`."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gpu_sampling.evaluation.estimates import Interval
from gpu_sampling.evaluation.recall_bound import forecast_audit_fraction
from gpu_sampling.utils.formatting import format_count

_LARGE_FRACTION = 0.25  # of the pool; a review that is likely to read more is said to be costly

type ReviewStep = Literal["pick", "audit", "learn", "stop"]


@dataclass(frozen=True, eq=False)
class ReviewStatus:
    """How far a review has come, whether it can stop, and what to do next.

    Attributes
    ----------
    target_recall : float
    found_count : int
        The positives found, by any means. A table's row that equals one in every cell but the ID counts too.
    found_rows : (found_count,) positions in the pool
    read_count : int
        The rows that have a label.
    recall : Interval
        The fraction of the pool's positives found. `low` is a one-sided 95% bound. `value` is NaN until an
        audit of the review has been labelled.
    can_stop : bool
        Whether the target is certified. It is wrongly True in at most 5% of reviews.
    next_step : {"pick", "audit", "learn", "stop"}
        "learn" means that rows which were already queried need labels.
    audit_size : int
        The size of the next audit, or 0 if relevance sampling is the better step.
    expected_reads : int
        A forecast of the rows still to be read.
    unanswered_count : int
        Queried rows with no label. Each is allowed to be a positive that was not found.
    """

    target_recall: float
    found_count: int
    found_rows: np.ndarray = field(repr=False)
    read_count: int
    row_count: int
    recall: Interval
    can_stop: bool
    next_step: ReviewStep
    audit_size: int
    expected_reads: int
    unanswered_count: int

    def __str__(self) -> str:
        text = f"Found {format_count(self.found_count, 'positive')} in {self.read_count:,} rows read"
        if self.recall.low == 1:
            text += ": all of them"
        elif self.found_count:
            basis = "until random rows show more" if math.isnan(self.recall.value) else "with 95% confidence"
            text += f": at least {self.recall_bound_text} of all, {basis}"
        target = f"{100 * self.target_recall:g}% recall"
        if self.can_stop:
            return f"{text}. The review can stop: {target} is certified."
        lines = f"{text}. Do not stop: {target} is not certified.", self.next_step_text, self.cost_warning
        return "\n".join(filter(None, lines))

    @property
    def recall_bound_text(self) -> str:
        return f"{math.floor(1000 * self.recall.low + 1e-9) / 10:g}%"

    @property
    def next_step_text(self) -> str:
        unanswered = f"{format_count(self.unanswered_count, 'row')} with no label"
        text = {
            "learn": f"Next, answer the {unanswered}.",
            "audit": f"Next, read an audit of {format_count(self.audit_size, 'random row')}.",
        }.get(self.next_step, "Next, read the likeliest rows.")
        basis = "if nothing more is found" if self.next_step == "pick" else "or more if they hold positives"
        text += f" About {self.expected_reads:,} rows are left to read, {basis}."
        if self.unanswered_count and self.next_step != "learn":
            text += f" Answering the {unanswered} can shorten the review."
        return text

    @property
    def cost_warning(self) -> str:
        """The cost falls as more positives are found, so the text also gives the number that would help."""
        fraction, target = self.expected_reads / self.row_count, self.target_recall
        if fraction <= _LARGE_FRACTION:
            return ""
        count = bisect_left(
            range(self.row_count), True, key=lambda n: forecast_audit_fraction(n, target) < _LARGE_FRACTION
        )
        text = (
            f"If the pool holds few more than the {self.found_count:,} found, certifying {100 * target:g}% "
        )
        text += f"recall will take {fraction:.0%} of it, since only random rows can show that."
        if 1.5 * self.found_count < count < self.row_count:
            text += f" It takes under a quarter if the pool holds {count:,} or more."
        return f"{text} A lower target takes less."

    def to_json(self) -> dict[str, Any]:
        record = {name: value for name, value in vars(self).items() if name != "found_rows"}
        return record | {"recall": self.recall.to_json()}
