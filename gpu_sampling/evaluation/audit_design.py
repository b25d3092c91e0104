"""Drawing an audit: a stratified random sample by score, with a quota of labels for each stratum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_sampling.backends.types import Array, CellCounts
from gpu_sampling.detector.score_bins import BINS_PER_SIDE, N_BINS
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.evaluation.pool_scores import PoolScores
from gpu_sampling.evaluation.score_histogram import compute_score_histograms
from gpu_sampling.evaluation.score_store import ScoreStore
from gpu_sampling.evaluation.strata import Audit, Strata
from gpu_sampling.execution import Block
from gpu_sampling.sampling.draw import draw_two_stage_sample
from gpu_sampling.utils.randomness import make_generator, make_stream

_RANK_DECAY = 0.3
_ROWS_PER_STRATUM, _MAX_STRATA = 6, 24


def draw_audit(
    store: ScoreStore,
    parts: Sequence[range],
    scorer: Scorer,
    queried: np.ndarray,
    n: int,
    seed: int,
    part: int | None = None,
    target_metric: str = "flags",
) -> Audit:
    """Draw `n` rows outside `queried`, from `part` or from all parts. That many must exist."""
    scores = store.get_or_compute(scorer, parts if part is None else [parts[part]])
    ineligible, start, stop = np.sort(queried), scores.parts[0].start, scores.parts[-1].stop
    excluded = ineligible[(ineligible >= start) & (ineligible < stop)] - start
    (histogram,) = compute_score_histograms(scores, [], excluded)
    eligible_counts = histogram.counts - histogram.count_rows(np.ones(len(excluded), bool))
    edges, quotas = design_strata(eligible_counts, n, target_metric)
    strata = Strata(scorer, edges, part or 0)
    # The count drawn from each stratum is random, so oversample, and then fill the quotas from that sample.
    rule, stream = _StratifiedRule(strata, scores, quotas + 2), make_stream(seed, "audit", ineligible)
    sample = draw_two_stage_sample(scores.pool, rule, 4 * n + 100, stream, excluded)
    selected = fill_quotas(sample.keys, quotas, n)
    order = interleave_strata(sample.keys[selected], make_generator(seed, f"audit order {len(ineligible)}"))
    rows = sample.rows[selected[order]] + start
    return Audit(rows.tolist(), strata, ineligible.tolist(), scores.compute_mean())


@dataclass(frozen=True)
class _StratifiedRule:
    strata: Strata
    scores: PoolScores
    weights: np.ndarray  # per stratum

    @property
    def key_space(self) -> int:
        return len(self.weights)

    def compute_keys(self, block: Block) -> Array:
        part = self.strata.first_part + self.scores.find_part(block)
        return self.strata.assign_rows(self.scores.read_block(block), part, block.backend)

    def compute_weights(self, cells: CellCounts) -> np.ndarray:
        return self.weights[cells.keys]


class _LabelAllocation(NamedTuple):
    """Fractions of the labels. Only `uniform` can bound a subclass that the detector has missed."""

    flagged: float
    near_threshold: float  # unflagged rows, with a density that decays with the rank below the threshold
    uniform: float  # unflagged rows, uniformly


_ALLOCATION_BY_METRIC = {
    "flags": _LabelAllocation(0.3, 0.2, 0.5),
    "precision": _LabelAllocation(0.6, 0.15, 0.25),
    "recall": _LabelAllocation(0.2, 0.15, 0.65),
}


def design_strata(
    counts: np.ndarray, n: int, target_metric: str = "flags", threshold_bin: int = BINS_PER_SIDE
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first bin of every stratum but the lowest, and each stratum's quota of the `n` labels.

    `counts` has shape (parts, N_BINS), and the returned bins index its flattened form. A stratum is a range
    of bins, so tied rows stay together. None crosses `threshold_bin` or the boundary of a part.
    """
    pooled = counts.sum(axis=0)
    bin_weights = _compute_bin_weights(pooled, _ALLOCATION_BY_METRIC[target_metric], threshold_bin)
    quotas = _allocate_labels((bin_weights / np.maximum(pooled, 1) * counts).ravel(), counts.ravel(), n)
    stratum_quota = max(_ROWS_PER_STRATUM, n / _MAX_STRATA)
    starts = np.arange(len(counts)) * N_BINS
    edges = [starts[1:]]
    for start, part_counts, part_quotas in zip(starts, counts, quotas.reshape(counts.shape), strict=True):
        below, above = (_group_bins(side, stratum_quota) for side in np.split(part_quotas, [threshold_bin]))
        occupied = np.flatnonzero(part_counts)
        edges.append(start + occupied[1:][np.diff(np.append(below, above + N_BINS)[occupied]) > 0])
    sorted_edges = np.sort(np.concatenate(edges))
    return sorted_edges, np.add.reduceat(quotas, np.append(0, sorted_edges))


def _group_bins(quotas: np.ndarray, group_quota: float) -> np.ndarray:
    n_groups = max(1, round(quotas.sum() / group_quota))
    midpoints = (np.cumsum(quotas) - quotas / 2) / max(quotas.sum(), 1e-300)
    return np.floor(midpoints * n_groups).clip(0, n_groups - 1)


def _compute_bin_weights(counts: np.ndarray, allocation: _LabelAllocation, threshold_bin: int) -> np.ndarray:
    """Return each bin's fraction of the labels.

    Weights depend on rank, because the scale of the scores means little outside the margin. The density of
    false negatives decays over a few times the flagged count, whatever the size of the pool.
    """
    unflagged, flagged = counts[:threshold_bin], counts[threshold_bin:]
    ranks = np.append(np.cumsum(unflagged[::-1])[::-1], 0)
    decay = np.diff((1 + ranks / max(flagged.sum(), _ROWS_PER_STRATUM)) ** -_RANK_DECAY)
    below = allocation.near_threshold * _normalize_sum(decay) + allocation.uniform * _normalize_sum(unflagged)
    return np.append(below, allocation.flagged * _normalize_sum(flagged))


def _normalize_sum(values: np.ndarray) -> np.ndarray:
    return values / (values.sum() or 1)


def _allocate_labels(weights: np.ndarray, counts: np.ndarray, n: int) -> np.ndarray:
    """Divide `n` labels in proportion to `weights`, with at most `counts` for each bin."""
    capped = np.zeros(len(counts), bool)
    while True:
        quotas = np.where(capped, counts, _normalize_sum(weights * ~capped) * (n - counts[capped].sum()))
        if not (quotas > counts).any():
            return quotas
        capped |= quotas > counts


def fill_quotas(strata: np.ndarray, quotas: np.ndarray, n: int) -> np.ndarray:
    """Select `n` indices of `strata`: the first of each stratum, then by the Sainte-Laguë method."""
    ranks = rank_within_groups(strata)
    return np.lexsort(((ranks + 0.5) / quotas[strata], ranks > 0))[:n]


def interleave_strata(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation that spaces each stratum evenly, with every row equally likely at any position.

    A row's position then reveals nothing of its score, and any prefix is a smaller audit of the same design.
    """
    shuffled = rng.permutation(len(strata))
    strata = strata[shuffled]
    positions = (rank_within_groups(strata) + rng.random(len(strata))) / np.bincount(strata)[strata]
    return shuffled[np.argsort(positions)]


def rank_within_groups(keys: np.ndarray) -> np.ndarray:
    """Count the earlier rows with each row's key."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks
