"""Whether rows that a user chose to label follow from an audit's errors. See docs/method/audits.md."""

import numpy as np

from gpu_sampling.job.state import JobState
from gpu_sampling.models.svm.kernel import compute_squared_distances
from gpu_sampling.training.dataset_statistics import DatasetStatistics

_SIGNIFICANCE = 1e-3
_SUSPECT_DEPTH = 200  # the default length of the suspects file
_MAX_ROWS, _CHUNK_ROWS = 2048, 256


def mask_low_ranked_rows(
    scores: np.ndarray, sample_scores: np.ndarray, label_count: int, n_rows: int
) -> np.ndarray:
    """Mask the rows that rank below any review of the suspects with `label_count` labels."""
    depth = (_SUSPECT_DEPTH + 2 * label_count) * len(sample_scores) // n_rows
    return scores < np.unique(sample_scores)[::-1][: 3 + depth][-1]


def follows_audit_errors(statistics: DatasetStatistics, state: JobState, parts: list[range]) -> bool:
    """Test the rows labelled without a query since the first audit, with the last audit's scorer.

    Rows that were chosen independently are misclassified no more often than audit rows, and lie next to a
    misclassified audit row no more often than random rows. Each side of the threshold is tested apart.
    """
    history = state.history
    unqueried = set(state.imported_rows).difference(*(audit.ineligible_rows for audit in history.audits[:1]))
    if not unqueried or not len(audited := history.audited_rows):
        return False
    from scipy.stats import hypergeom

    chosen = np.array([row for row in state.labels if row in unqueried][-_MAX_ROWS:], np.int64)
    groups = audited, chosen, statistics.uniform_sample[:_MAX_ROWS]
    rows = np.concatenate(groups)
    is_audited, is_chosen, is_random = np.repeat(np.eye(3, dtype=bool), list(map(len, groups)), axis=1)
    scores = history.audits[-1].strata.scorer.score_on_host(statistics.get_batch(rows))
    is_low_ranked = mask_low_ranked_rows(
        scores, scores[is_random], len(state.labels) - len(audited), statistics.pool.n_rows
    )
    is_error = is_low_ranked & (
        (scores > 0) != np.array([state.labels.get(row, False) for row in rows.tolist()])
    )
    features = statistics.get_features(rows)
    chunks = np.split(features, range(_CHUNK_ROWS, len(rows), _CHUNK_ROWS))
    nearest = np.concatenate([compute_squared_distances(c, features[is_audited]).argmin(1) for c in chunks])
    row_parts = np.searchsorted([part.stop for part in parts], rows, side="right")
    is_comparable = np.isin(row_parts, row_parts[is_audited])  # an unaudited part may have drifted
    for is_hit, is_reference in ((is_error & is_comparable, is_audited), (is_error[nearest], is_random)):
        for side in (is_low_ranked & (scores > 0), is_low_ranked & (scores <= 0)):
            tested, population = side & is_chosen, side & (is_chosen | is_reference)
            counts = population.sum(), is_hit[population].sum(), tested.sum()
            if hypergeom.sf(is_hit[tested].sum() - 1, *counts) < _SIGNIFICANCE:  # Fisher's exact test
                return True
    return False
