"""Finds likely label errors: labels that the row's out-of-fold score contradicts with confidence."""

import numpy as np

from gpu_sampling.job.context import JobContext

_MIN_VIOLATION = 0.5  # distance on the wrong side of the decision boundary, where the margin is 1
_MIN_LABELS_PER_CLASS = 5  # with fewer, most labels of the class would be reported


def find_label_issues(context: JobContext) -> list[int]:
    """Return the rows in descending order of violation, except those already labelled twice.

    Audit rows are excluded: rechecking only those that the detector contradicts would bias its estimates.
    """
    state = context.state
    rows, is_positive = state.get_training_labels()
    if np.bincount(is_positive, minlength=2).min() < _MIN_LABELS_PER_CLASS:
        return []
    violations = np.where(is_positive, -1, 1) * context.get_or_train_model(state).get_out_of_fold_scores()
    order = np.argsort(-violations, kind="stable")[: np.count_nonzero(violations > _MIN_VIOLATION)]
    audit_rows = {row for audit in state.audits for row in audit.rows}
    return [
        row
        for row in rows[order].tolist()
        if row not in audit_rows and sum(entry.label is not None for entry in state.active_entries[row]) < 2
    ]
