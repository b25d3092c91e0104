"""Subclasses of the positive class: their estimated sizes, and whether undiscovered ones are likely."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from heapq import nsmallest
from typing import Any

import numpy as np

from gpu_sampling.detector.subclasses import SubclassModel, take_names
from gpu_sampling.evaluation.pool_scores import PoolScores
from gpu_sampling.execution import Block, Pool
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.job.state import JobState
from gpu_sampling.utils.formatting import quote_text

_EXAMPLE_COUNT = 3

# Discovery has stopped if this many recent labels added no subclass, and a new one is less likely than this.
_RECENT_LABELS, _NOVELTY_THRESHOLD = 10, 0.1


@dataclass(frozen=True)
class SubclassSummary:
    name: str
    labels: int
    examples: list[int]  # its first labelled rows
    likely: int  # the number of flagged, unlabelled rows whose most probable subclass is this one
    likely_rows: list[int]  # the top-scoring of those rows


@dataclass(frozen=True)
class KindReview:
    """The result of `Job.review_kinds`. It prints as a table.

    Attributes
    ----------
    kinds : list
        The subclasses, most frequent first. Each has a `name`, its number of `labels`, labelled `examples`,
        the number of flagged rows that are `likely` in it, and the top-scoring of those, `likely_rows`.
    unnamed : int
        The number of positive labels without a subclass.
    new_lately : int
        How many of the last ten labels with a subclass introduced a new one.
    """

    kinds: list[SubclassSummary]
    unnamed: int
    new_lately: int

    @property
    def new_chance(self) -> float:
        """The Good-Turing probability that the next picked positive is in a new subclass."""
        return self._singleton_count / max(1, self._label_count)

    @property
    def still_turning_up(self) -> bool:
        return bool(self.new_lately) or self.new_chance >= _NOVELTY_THRESHOLD

    @property
    def outlook(self) -> str:
        """The report shows this text, so it avoids technical terms."""
        if not self.kinds:
            return "No rare row has been given a kind."
        if self._label_count <= _RECENT_LABELS:
            return "Too few rare rows have a kind to tell whether new kinds are still turning up."
        recent = f"{self.new_lately or 'none'} of the last {_RECENT_LABELS} rare labels brought one"
        if not self.still_turning_up:
            return f"New kinds have stopped turning up: {recent}. One unlike any picked row could still hide."
        singletons = f"{self._singleton_count} of {len(self.kinds)} have one label"
        text = f"New kinds are still turning up: {recent}, and {singletons}."
        if self._singleton_count:
            text += f" About {self.new_chance:.0%} of the next rare rows picked should be of a new kind."
        return text

    @property
    def _label_count(self) -> int:
        return sum(subclass.labels for subclass in self.kinds)

    @property
    def _singleton_count(self) -> int:
        return sum(subclass.labels == 1 for subclass in self.kinds)

    def __str__(self) -> str:
        names = [quote_text(subclass.name) for subclass in self.kinds]
        width = max(map(len, ["kind", *names]))
        lines = [f"{'kind':{width}}  labels  likely  labelled rows; likely rows"] if names else []
        for name, subclass in zip(names, self.kinds, strict=True):
            groups = (", ".join(map(str, rows)) for rows in (subclass.examples, subclass.likely_rows) if rows)
            lines.append(f"{name:{width}}  {subclass.labels:6,}  {subclass.likely:6,}  {'; '.join(groups)}")
        return "\n".join([*lines, self.outlook])

    def to_json(self) -> dict[str, Any]:
        return {
            "kinds": [asdict(subclass) for subclass in self.kinds],  # the field names are public
            "unnamed": self.unnamed,
            "new_lately": self.new_lately,
            "new_chance": self.new_chance,
            "still_turning_up": self.still_turning_up,
        }


def predict_likely_subclasses(model: SubclassModel | None, batch: FeatureBatch) -> np.ndarray:
    """Like `Detector.predict_kind`, but "" for a row that is most like the positives without a subclass."""
    if model is None or not len(batch):
        return np.full(len(batch), "", object)
    return take_names([*model.names, ""], model.score_block(Block.from_host(batch)).argmax(axis=1))


def review_subclasses(
    pool: Pool, model: SubclassModel | None, get_scores: Callable[[], PoolScores], state: JobState
) -> KindReview:
    """It reads the flagged rows if any label has a subclass."""
    subclass_by_row, counts = state.subclass_by_row, state.subclass_counts
    unnamed_count = sum(state.labels.values()) - len(subclass_by_row)
    if not counts:
        return KindReview([], unnamed_count, 0)
    likely_counts, scores = Counter[str](), get_scores()
    top_rows: dict[str, list[tuple[float, int]]] = {name: [] for name in counts}  # (negated score, row)
    for flagged_rows in scores.iter_rows_above(0):
        rows = np.setdiff1d(flagged_rows, state.labelled_rows, assume_unique=True)
        subclasses, keys = predict_likely_subclasses(model, pool.take_rows(rows)), -scores.take_scores(rows)
        likely_counts.update(subclasses.tolist())
        for name in counts.keys() & set(subclasses):
            mask = subclasses == name
            candidates = zip(keys[mask].tolist(), rows[mask].tolist(), strict=True)
            top_rows[name] = nsmallest(_EXAMPLE_COUNT, [*top_rows[name], *candidates])
    summaries = []
    for name, count in counts.items():
        examples = [row for row, subclass in subclass_by_row.items() if subclass == name][:_EXAMPLE_COUNT]
        likely_rows = [row for _, row in top_rows[name]]
        summaries.append(SubclassSummary(name, count, examples, likely_counts[name], likely_rows))
    older_subclasses = list(subclass_by_row.values())[:-_RECENT_LABELS]
    return KindReview(summaries, unnamed_count, len(counts.keys() - older_subclasses))
