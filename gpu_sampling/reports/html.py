"""The content of the report page, and the template environment that renders it with autoescaping."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

if TYPE_CHECKING:
    from gpu_sampling.detector.attribution import Attribution
    from gpu_sampling.evaluation.audit_planning import AuditPlan, Forecast
    from gpu_sampling.evaluation.estimates import Estimate
    from gpu_sampling.evaluation.review_status import ReviewStatus
    from gpu_sampling.evaluation.workload import Workload
    from gpu_sampling.job.state import Round
    from gpu_sampling.job.subclasses import KindReview
    from gpu_sampling.reports.pool_map import PoolProjection

Points = list[tuple[float, float]]

_Y_LIMIT_FACTOR = 1.5  # times the estimated positive count, whose upper bound may be 100 times larger
_MAX_TEXT_LENGTH = 60
_ROUND_GROUP_COUNT, _CURVE_POINTS = 10, 400
_MIN_LABELS_FOR_AUDIT = 100  # from this label count, an audit is more informative than another round
_TARGET_QUALITY = 0.7  # precision times recall
# An audit of at most this size is recommended if it narrows the recall interval by this much.
_MAX_RECOMMENDED_LABELS, _MIN_WIDTH_REDUCTION = 300, 0.15


class Chart(NamedTuple):
    """One metric's interval against the number of rows reviewed (logarithmic). Coordinates are in percent."""

    interval_outline: Points
    estimate_line: Points
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, float]]
    threshold_x: float | None  # the position of the current threshold
    is_clipped: bool  # whether the interval extends above the y axis


def build_chart(steps: Workload, metric: str) -> Chart:
    """`metric` is the name of an interval field of `WorkloadStep`."""
    log_rows = np.log10([step.rows for step in steps])
    intervals = [getattr(step, metric) for step in steps]
    value, low, high = np.array([(interval.value, interval.low, interval.high) for interval in intervals]).T
    y_ticks = [0, 0.5, 1]
    if metric == "caught":
        y_ticks = _choose_ticks(min(high.max(), _Y_LIMIT_FACTOR * np.fmax(value, low).max()))

    def scale_x(values: np.ndarray) -> list[float]:
        return (100 * (values - log_rows[0]) / (np.ptp(log_rows) or 1)).round(2).tolist()

    def scale_y(values: Sequence[float] | np.ndarray) -> list[float]:
        return (100 - 100 * np.minimum(np.divide(values, y_ticks[-1]), 10)).round(2).tolist()

    xs, powers = scale_x(log_rows), np.arange(math.ceil(log_rows[0]), math.floor(log_rows[-1]) + 1)
    return Chart(
        interval_outline=list(zip(xs + xs[::-1], scale_y(low) + scale_y(high)[::-1], strict=True)),
        estimate_line=[(x, y) for x, y in zip(xs, scale_y(value), strict=True) if not math.isnan(y)],
        x_ticks=list(zip(scale_x(powers), map(_format_power_of_ten, powers.tolist()), strict=True)),
        y_ticks=list(zip(scale_y(y_ticks), y_ticks, strict=True)),
        threshold_x=next((x for x, step in zip(xs, steps, strict=True) if step.current), None),
        is_clipped=bool(high.max() > y_ticks[-1]),
    )


def build_gain_chart(found_counts: np.ndarray) -> Chart:
    """The positives found against the rows read, on linear axes."""
    counts = np.append(0, found_counts)
    x_ticks, y_ticks = _choose_ticks(len(found_counts)), _choose_ticks(counts[-1])
    reads = np.linspace(0, len(found_counts), _CURVE_POINTS).round().astype(int)
    xs, ys = (100 * reads / x_ticks[-1]).round(2), (100 - 100 * counts[reads] / y_ticks[-1]).round(2)
    return Chart(
        interval_outline=[],
        estimate_line=list(zip(xs.tolist(), ys.tolist(), strict=True)),
        x_ticks=[(100 * tick / x_ticks[-1], f"{tick:,}") for tick in x_ticks],
        y_ticks=[(100 - 100 * tick / y_ticks[-1], tick) for tick in y_ticks],
        threshold_x=None,
        is_clipped=False,
    )


def _choose_ticks(maximum: float) -> list[float]:
    """Return ticks from 0 to at least `maximum`, in at most five integer steps."""
    steps = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    step = next(step for step in steps if 5 * step >= maximum)
    return [step * index for index in range(max(1, math.ceil(maximum / step)) + 1)]


def _format_power_of_ten(power: int) -> str:
    return f"{10 ** (power % 3)}{['', 'k', 'M', 'B', 'T'][power // 3]}"


class TopRow(NamedTuple):
    row: int
    score: float
    duplicate_count: int  # pool rows with the same features, including this one
    attributions: list[Attribution]
    probability: float
    identifiers: dict[str, str]  # cell text by ID column
    file: str


@dataclass(frozen=True)
class ReportPage:
    name: str
    class_names: tuple[str, str]  # (positive, negative)
    sources: list[str]
    n_rows: int
    column_description: str
    estimate: Estimate
    agreement: str  # empty if no row has two annotators
    has_positives: bool
    training_description: str
    device: str  # the device that scored the pool
    rounds: list[Round]
    n_labels: int
    unanswered_count: int
    projection: PoolProjection
    top_rows: list[TopRow]
    is_calibration_provisional: bool
    workload: Workload
    plan: AuditPlan
    parts: dict[int, Estimate]  # empty if the pool has one part
    drift: dict[int, list[str]]  # by added part: how it differed from the earlier parts
    subclass_review: KindReview
    row_ids: dict[int, str]  # for the rows in `subclass_review`: the value of the first ID column, or ""
    review: ReviewStatus | None
    found_counts: np.ndarray  # in a review: the positives found after each row read

    @property
    def last_training_round(self) -> Round:
        """Falls back to the last round if none trained the detector."""
        return max(self.rounds, key=lambda round_: (round_.trained_on > 0, round_.number))

    @property
    def round_groups(self) -> list[list[Round]]:
        """About `_ROUND_GROUP_COUNT` groups of rounds. Consecutive audit rounds form one group."""
        size = math.ceil(sum(round_.trained_on > 0 for round_ in self.rounds) / _ROUND_GROUP_COUNT)
        groups = []
        for is_training, consecutive in groupby(self.rounds, lambda round_: round_.trained_on > 0):
            run = list(consecutive)
            groups += [run[i : i + size] for i in range(0, len(run), size)] if is_training else [run]
        return groups

    @property
    def unaudited_part(self) -> int | None:
        indices = (index for index, part in self.parts.items() if not part.audited and part.positives.is_wide)
        return next(indices, None)

    @property
    def recommended_audit(self) -> Forecast | None:
        widths = [forecast.recall.high - forecast.recall.low for forecast in self.plan]
        for forecast, width in zip(self.plan, widths, strict=True):
            if width < widths[0] - _MIN_WIDTH_REDUCTION and forecast.labels <= _MAX_RECOMMENDED_LABELS:
                return forecast
        return None

    @property
    def next_step(self) -> str:
        """The key of the recommendation that the page shows."""
        estimate = self.estimate
        if estimate.positives.low == estimate.positives.high:
            return "review"
        if not self.has_positives:
            return "release" if estimate.confirmed else "search"
        if estimate.unanswered:
            return "finish"
        is_improving = self.last_training_round.more_labels_help
        if not estimate.audited or self.unaudited_part is not None:
            return "train" if is_improving and self.n_labels < _MIN_LABELS_FOR_AUDIT else "audit"
        quality = estimate.precision.value * estimate.recall.value
        if is_improving and not estimate.threshold and quality < _TARGET_QUALITY:
            return "train"
        return "narrow" if self.recommended_audit else "review"

    def apply_class_names(self, text: str) -> str:
        """Substitute the user's names in one of this package's sentences, which must hold no user text."""
        return re.sub(r"\b(rare|normal)\b", lambda match: self.class_names[match[0] == "normal"], text)

    @property
    def review_chart(self) -> Chart:
        return build_gain_chart(self.found_counts)

    def build_chart(self, metric: str) -> Chart:
        return build_chart(self.workload, metric)


def render_template(template: str, **values: Any) -> str:
    return get_template_environment().get_template(template).render(values)


@cache
def get_template_environment() -> Environment:
    """The labelling page adds its templates with `Environment.overlay`."""
    loader = PackageLoader("gpu_sampling.reports")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(integer="{:,.0f}".format, percent=_format_percent, shorten=_shorten_text)
    environment.filters["upper_first"] = lambda text: text[:1].upper() + text[1:]
    environment.tests["nan"] = math.isnan
    return environment


def _format_percent(fraction: float) -> str:
    """Only exactly 0 and 1 are shown as 0% and 100%."""
    if fraction in (0, 1) or 0.01 < fraction < 0.99:
        return f"{fraction:.0%}"
    return f"{min(max(fraction, 0.001), 0.999):.1%}"


def _shorten_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 1] + "…"
