"""The keys of job.json and sheets.json. See docs/formats.md.

Every stored key is explicit, here or in a `declare_field`, so renaming a field never changes a file.
`batches`, `rounds` and `log` are stored as one list per key, which is faster to write than an object each.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpu_sampling.io.job_layout import ARCHIVES_DIRECTORY
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.job.dataset.parts import PoolPart
from gpu_sampling.job.label_log import LabelEntry
from gpu_sampling.job.state import (
    Archive,
    Batch,
    JobConfig,
    JobState,
    LabelColumn,
    LabelingSettings,
    PendingSheet,
    Round,
    RowIdentities,
    SheetMetadata,
)
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.utils.serialization import JOB_FORMAT, StateDict, dump_fields, load_fields

_LOG_KEYS = ("row", "label", "kind", "by", "note", "action", "time", "round")  # in `LabelEntry`'s order
_OPTIONAL_KEYS = ("review", "status")  # of batches and rounds; omitted while unused


def encode_job(config: JobConfig, state: JobState, tail_name: str | None) -> bytes:
    """The content of job.json."""
    record = {
        **JOB_FORMAT.header,
        "id": state.job_id,
        "seed": state.seed,
        "parts": [dump_fields(part) | {"options": part.options.to_json()} for part in config.parts],
        "columns": config.columns.to_dict() if config.columns else None,
        "kept": config.kept_columns,
        "learner": config.learner,
        "threshold": state.threshold,
        "batches": _to_columns([encode_batch(batch) for batch in state.batches]),
        "rounds": _to_columns([dump_fields(round_) for round_ in state.rounds]),
        "log": dict(zip(_LOG_KEYS, zip(*state.log, strict=True), strict=False)),
    }
    if state.identities.id_column is not None:
        record["identities"] = _encode_identities(state.identities)
    if state.label_column:
        record["label_column"] = state.label_column
    if any(state.labeling):
        record["labeling"] = {"instructions": state.labeling.instructions, "overlap": state.labeling.overlap}
    if state.target_recall:
        record["review"] = {"target_recall": state.target_recall}
    if tail_name:
        record["log_tail"] = tail_name
    body = json.dumps(record).encode()
    return b'%s, "crc32": %d}' % (body[:-1], zlib.crc32(body))


def decode_job(record: StateDict, directory: Path) -> tuple[JobConfig, JobState]:
    """The caller has checked the record's format. An invalid record raises `DESERIALIZATION_ERRORS`."""
    verify_checksum(record)
    config = JobConfig(
        parts=[_decode_part(part) for part in record["parts"]],
        columns=TableEncoding.from_dict(record["columns"]) if record["columns"] else None,
        kept_columns=record["kept"],
        learner=record["learner"],
    )
    log_columns = (record["log"].get(key, ()) for key in _LOG_KEYS)
    state = JobState(
        job_id=record["id"],
        seed=record["seed"],
        batches=[decode_batch(batch, directory) for batch in _to_records(record["batches"])],
        rounds=[load_fields(Round, round_) for round_ in _to_records(record["rounds"])],
        log=list(map(LabelEntry._make, zip(*log_columns, strict=True))),
        threshold=record["threshold"],
        label_column=LabelColumn(*record["label_column"]) if "label_column" in record else None,
        labeling=LabelingSettings(**record.get("labeling", {})),
        target_recall=record["review"]["target_recall"] if "review" in record else None,
        identities=_decode_identities(record["identities"]) if "identities" in record else RowIdentities(),
    )
    return config, state


def verify_checksum(record: StateDict) -> None:
    body = json.dumps({key: value for key, value in record.items() if key != "crc32"})
    computed = zlib.crc32(body.encode())
    if record["crc32"] != computed:
        raise ValueError(f"CRC-32 mismatch: expected {record['crc32']}, computed {computed}")
    if not str.isalnum(record["id"]):
        raise ValueError(f"the job ID must be alphanumeric; got {record['id']!r}")


def encode_sheet_metadata(metadata: SheetMetadata) -> bytes:
    """The content of sheets.json."""
    pending = [metadata.pending.batch, metadata.pending.name] if metadata.pending else None
    former = {"former": metadata.former_labels} if metadata.former_labels else {}
    return json.dumps({"words": metadata.class_names, "pending": pending} | former).encode()


def decode_sheet_metadata(record: StateDict) -> SheetMetadata:
    names, pending = record["words"], record["pending"]
    return SheetMetadata(
        class_names=(str(names[0]), str(names[1])) if names else None,
        pending=PendingSheet(batch=abs(int(pending[0])), name=Path(pending[1]).name) if pending else None,
        former_labels=dict(record.get("former", {})),
    )


def _encode_identities(identities: RowIdentities) -> StateDict:
    return {
        "id_column": identities.id_column,
        "explicit": identities.is_explicit,
        "rows": list(identities.rows.items()),
        "column_sums": identities.column_sums,
        "former_rows": {job_id: list(rows.items()) for job_id, rows in identities.former_rows.items()},
    }


def _decode_identities(record: StateDict) -> RowIdentities:
    rows = {row: (row_id, row_hash) for row, (row_id, row_hash) in record["rows"]}
    former_rows = {job_id: dict(pairs) for job_id, pairs in record["former_rows"].items()}
    return RowIdentities(record["id_column"], record["explicit"], rows, record["column_sums"], former_rows)


def _decode_part(record: StateDict) -> PoolPart:
    return load_fields(PoolPart, record | {"options": ReadOptions.from_json(record["options"])})


def encode_batch(batch: Batch) -> StateDict:
    return dump_fields(batch) | {"audit": batch.audit.name if batch.audit else None}


def decode_batch(record: StateDict, directory: Path) -> Batch:
    name = record["audit"]
    archive = Archive(name, path=directory / ARCHIVES_DIRECTORY / Path(name).name) if name else None
    return load_fields(Batch, record | {"audit": archive})


def _to_columns(records: Sequence[StateDict]) -> StateDict:
    columns = {key: [record[key] for record in records] for key in (records[0] if records else ())}
    return {key: values for key, values in columns.items() if key not in _OPTIONAL_KEYS or any(values)}


def _to_records(columns: StateDict) -> Iterator[StateDict]:
    for values in zip(*columns.values(), strict=True):
        yield dict(zip(columns, values, strict=True))
