"""The log tail: an append-only file with one line for each commit since job.json. See docs/formats.md."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, count, islice
from operator import is_not
from pathlib import Path
from typing import Any

from gpu_sampling.job.label_log import LabelEntry
from gpu_sampling.job.serialization import decode_batch, encode_batch
from gpu_sampling.job.state import JobState, Round
from gpu_sampling.utils.serialization import StateDict, dump_fields, load_fields


def encode_commit(old: JobState, new: JobState, offset: int, directory: Path) -> bytes | None:
    """The line at `offset` that turns `old` into `new`, or None if a line cannot express their difference."""
    first_batch, first_round = _count_shared(old.batches, new.batches), _count_shared(old.rounds, new.rounds)
    batches = list(map(encode_batch, new.batches[first_batch:]))
    for batch, old_batch in zip(batches, old.batches[first_batch:], strict=False):
        batch["rows"] = batch["rows"][len(old_batch.rows) :]
    n_identified = max(0, len(new.identities.rows) - len(old.identities.rows))
    record = {
        "log": new.log[len(old.log) :],
        "batches": [first_batch, batches],
        "rounds": [first_round, list(map(dump_fields, new.rounds[first_round:]))],
        "identities": list(islice(reversed(new.identities.rows.items()), n_identified))[::-1],
        "column_sums": new.identities.column_sums,
    }
    if _apply_records(old, [record], directory, index=new.index) != new:
        return None
    return _format_line(json.dumps(record).encode(), offset)


def apply_commits(state: JobState, tail: bytes, offset: int, directory: Path) -> tuple[JobState, int]:
    """Apply the lines of `tail` from `offset`. Also return their end, which excludes a torn last line."""
    records = []
    for line in tail[offset:].splitlines(keepends=True):
        if line == _format_line(body := line[9:-1], offset):
            records.append(json.loads(body))
            offset += len(line)
        elif offset + len(line) < len(tail):
            raise ValueError(f"CRC-32 mismatch in its log tail at byte {offset}")
    return _apply_records(state, records, directory) if records else state, offset


def _format_line(body: bytes, offset: int) -> bytes:
    """The checksum depends on `offset`, so it also reveals a deleted line."""
    return b"%08x %s\n" % (zlib.crc32(body, offset), body)


def _count_shared(old: Sequence[object], new: Sequence[object]) -> int:
    """The length of the longest prefix of identical objects."""
    return next(compress(count(), map(is_not, old, new)), min(len(old), len(new)))


def _apply_records(state: JobState, records: list[StateDict], directory: Path, **fields: Any) -> JobState:
    log, batches, rounds, rows = [*state.log], [*state.batches], [*state.rounds], state.identities.rows.copy()
    for record in records:
        log += map(LabelEntry._make, record["log"])
        for index, batch in enumerate(record["batches"][1], record["batches"][0]):
            batch_rows = batches[index].rows + batch["rows"] if index < len(batches) else batch["rows"]
            batches[index : index + 1] = [decode_batch(batch | {"rows": batch_rows}, directory)]
        rounds[record["rounds"][0] :] = [load_fields(Round, round_) for round_ in record["rounds"][1]]
        rows.update((row, tuple(identity)) for row, identity in record["identities"])
    identities = replace(state.identities, rows=rows, column_sums=records[-1]["column_sums"])
    return replace(state, log=log, batches=batches, rounds=rounds, identities=identities, **fields)
