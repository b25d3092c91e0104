"""Relevance sampling by the sparse model alone, so that text gets labels even when dense columns dominate."""

from gpu_sampling.query_strategies.query_batch import QueryBatch

# The fraction of a round, while there are too few positives to show which columns are predictive.
_FRACTION, _MAX_POSITIVES = 0.3, 8


def query_sparse_relevance(batch: QueryBatch, size: int) -> None:
    model, count = batch.model, round(_FRACTION * size)
    if not count or model.labels.positive.sum() >= _MAX_POSITIVES or model.dense_weight < 0.5:
        return
    if scorer := model.scorer.sparse_scorer:
        depth = 2 * count + len(batch.queried)
        rows = scorer.find_nearest_rows(batch.statistics.pool, None, depth, batch.excluded, distinct=True)
        batch.add_first_rows(rows, count)
