"""What the samples of every stored format record about their jobs and detectors."""

import json
import lzma
import shutil

import numpy as np

from gpu_sampling.job.job import get_context


def unpack_samples(sample_directory, output_directory):
    """Archives are stored compressed, because a text model is a megabyte of mostly equal values."""
    shutil.copytree(sample_directory, output_directory, copy_function=shutil.copyfile)
    for compressed in list(output_directory.rglob("*.xz")):
        compressed.with_suffix("").write_bytes(lzma.decompress(compressed.read_bytes()))
        compressed.unlink()
    return output_directory


def is_rare(rows):
    return np.asarray(rows) % 10 == 7


def compute_outputs(detector, X, history=None):
    scores = detector.decision_function(X, history=history)
    probabilities = detector.predict_proba(X, history=history)[:, 1]
    return np.column_stack([scores, probabilities, detector.in_range(X, history=history)])


def get_state_record(job):
    """The job's persistent state. The detector is omitted, because a later release may train another."""
    state = get_context(job).state
    record = {
        "labels": sorted(job.labels.items()),
        "kinds": job.kinds,
        "disputes": job.disputes,
        "rounds": [
            [round_.labelled, round_.found, round_.corrected, round_.audited] for round_ in job.rounds
        ],
        "log": [
            [
                entry.row,
                entry.label,
                entry.subclass,
                entry.annotator,
                entry.note,
                entry.action,
                entry.time,
                entry.round,
            ]
            for entry in state.log
        ],
        "batches": [
            [batch.rows, bool(batch.audit), batch.released, batch.part, batch.is_interactive]
            for batch in state.batches
        ],
        "parts": [len(part) for part in job.parts],
        "drift": get_context(job).part_drift,
        "threshold": state.threshold,
    }
    return json.loads(json.dumps(record))


def compute_features_and_strata(job):
    """Return the features of every fifth row, and each row's stratum in each audit."""
    batch = get_context(job).pool.take_rows(np.arange(get_context(job).pool.n_rows))
    designs = (audit.strata for audit in get_context(job).state.history.audits)
    strata = []
    for design in designs:
        scores, row_strata = design.scorer.score_on_host(batch), np.full(len(batch), len(design))
        for part in np.unique(design.parts):
            row_strata[job.parts[part]] = design.assign_rows(scores[job.parts[part]], part)
        strata.append(row_strata)
    return {"encoded": np.array(batch.dense[::5], np.float32), "strata": np.array(strata)}


def get_version_3_record(job):
    """`get_state_record`, with the state that format 3 added."""
    state = get_context(job).state
    record = {
        "id_column": job.id_column,
        "identities": sorted(state.identities.rows.items()),
        "former_rows": state.identities.former_rows,
        "label_column": state.label_column,
        "labeling": state.labeling,
        "target_recall": state.target_recall,
        "batch_status": [[batch.status, batch.is_review] for batch in state.batches],
    }
    if state.target_recall:
        status = job.get_review_status()
        record["review"] = [status.found_count, status.read_count, status.can_stop]
    return get_state_record(job) | json.loads(json.dumps(record))
