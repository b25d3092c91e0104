"""Inter-annotator agreement, on the rows that two named annotators labelled."""

from collections.abc import Sequence

import numpy as np

from gpu_sampling.job.label_log import LabelEntry
from gpu_sampling.job.state import JobState


def describe_agreement(state: JobState) -> str:
    """The row count, the raw agreement and Cohen's kappa, or "" if no row has two annotators."""
    pairs = np.array([pair for entries in state.active_entries.values() if (pair := _pair_labels(entries))])
    if not len(pairs):
        return ""
    agreed_count, rates = np.sum(pairs[:, 0] == pairs[:, 1]), pairs.mean(axis=0)
    observed, expected = agreed_count / len(pairs), rates.prod() + (1 - rates).prod()
    kappa = f"{(observed - expected) / (1 - expected):z.2f}" if expected < 1 else "undefined, with one class"
    return (
        f"Two labellers agreed on {agreed_count:,} of {len(pairs):,} rows ({observed:.1%}). "
        f"Cohen's kappa is {kappa}: 1 is full agreement, and 0 is no better than chance."
    )


def _pair_labels(entries: Sequence[LabelEntry]) -> list[bool]:
    """The labels at the second annotator's first answer, since later ones are not independent. By name."""
    labels: dict[str, bool] = {}
    for entry in entries if len(entries) > 1 else ():
        if entry.annotator and entry.label is not None and len(labels) < 2:
            labels[entry.annotator_key] = entry.label
    return [labels[name] for name in sorted(labels)] if len(labels) == 2 else []
