"""A candidate set, which replaces a large pool in uncertainty sampling. See docs/method/picking.md.

It is a two-stage sample whose cells are ranges of one model's first-stage score. So it has all the rows of
the sparse top cells, and enough rows near the boundary of a later model, whatever the prevalence.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpu_sampling.backends.types import Array, CellCounts
from gpu_sampling.detector.score_bins import N_BINS
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.evaluation.strata import Strata
from gpu_sampling.execution import Block
from gpu_sampling.sampling.draw import draw_two_stage_sample
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.utils.randomness import make_stream
from gpu_sampling.utils.serialization import StateDict

MIN_SIZE, MAX_SIZE = 1 << 13, 1 << 15
_MAX_VALUES = 1 << 22  # features, plus bytes of text
_BINS_PER_CELL = 64

# The set has few of the rows that are both below this score and outside this top fraction of the pool.
_MAX_LIMIT, _TOP_FRACTION = -0.5, 0.01
_SAMPLE_ROWS = 2048


def choose_candidate_count(statistics: DatasetStatistics) -> int:
    sample = statistics.get_batch(statistics.uniform_sample[:128])
    row_size = sample.shape[1] + sum(column.size for column in sample.sparse) // len(sample)
    return int(np.clip(_MAX_VALUES // row_size, MIN_SIZE, MAX_SIZE))


@dataclass(frozen=True)
class CandidateRule:
    """The `SamplingGrid` of a candidate set."""

    scorer: Scorer
    limit: float  # rows that score lower are too common for the set to include their neighbours

    key_space = N_BINS // _BINS_PER_CELL

    @classmethod
    def fit(cls, statistics: DatasetStatistics, scorer: Scorer) -> CandidateRule:
        scores = scorer.score_on_host(statistics.get_batch(statistics.uniform_sample[:_SAMPLE_ROWS]))
        return cls(scorer, min(float(np.quantile(scores, 1 - _TOP_FRACTION)), _MAX_LIMIT))

    def is_outside(self, statistics: DatasetStatistics, rows: np.ndarray) -> np.ndarray:
        return self.scorer.score_on_host(statistics.get_batch(rows)) < self.limit

    def draw_rows(self, statistics: DatasetStatistics) -> np.ndarray:
        """Return the set's rows, ascending. It scans the pool."""
        count, stream = choose_candidate_count(statistics), make_stream(statistics.seed, "candidates")
        sample = draw_two_stage_sample(statistics.pool, self, count, stream, np.zeros(0, np.int64))
        return np.sort(sample.rows)

    def compute_keys(self, block: Block) -> Array:
        cells = Strata(self.scorer, np.arange(1, self.key_space) * _BINS_PER_CELL)
        return cells.assign_rows(self.scorer.score_block(block), 0, block.backend)

    def compute_weights(self, cells: CellCounts) -> float:
        return 1.0

    def to_dict(self) -> StateDict:
        return {"scorer": self.scorer.to_dict(), "limit": self.limit}

    @classmethod
    def from_dict(cls, state: StateDict) -> CandidateRule:
        return cls(Scorer.from_dict(state["scorer"]), state["limit"])
