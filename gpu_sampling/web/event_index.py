"""An index of the pool by entity and time, in the feature store. One scan builds it."""

from itertools import chain
from pathlib import Path

import numpy as np

from gpu_sampling.io.parallel import map_in_threads
from gpu_sampling.job.context import JobContext
from gpu_sampling.preprocessing.feature_store import PartitionedEntry, compute_key
from gpu_sampling.preprocessing.fitting import adapt_options
from gpu_sampling.preprocessing.history.events import EventReader, get_entity_keys
from gpu_sampling.preprocessing.history.spec import HistorySpec

_RECORD = np.dtype([("key", np.uint64), ("time", float)])  # key 0 marks a missing entity or time
_BLOCK_ROWS = 1 << 20  # each block is sorted on its own, which bounds the memory


class EventIndex:
    def __init__(self, context: JobContext, spec: HistorySpec) -> None:
        self._spec, self.entities = spec, spec.entity_columns or ("",)
        directory, table = context.get_directory_and_table()
        key = compute_key(spec.to_dict(), repr(context.config.parts))
        shape = len(self.entities), table.n_rows
        entry = PartitionedEntry(directory.feature_store, "event_index", key, context.sources, ".bin")
        self._blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, table.n_rows, _BLOCK_ROWS)]
        if entry.load_metadata() is None:
            directory.feature_store.reset_entries([entry])
            with entry.write_partition("records") as path, entry.write_partition("orders") as order_path:
                self._write_index(context, np.memmap(path, _RECORD, "w+", shape=shape), order_path)
            entry.commit_partitions(True, ["records", "orders"])
        self._records = np.memmap(entry.get_path("records"), _RECORD, "r", shape=shape)
        self._orders = np.memmap(entry.get_path("orders"), np.intp, "r", shape=shape)

    def _write_index(self, context: JobContext, records: np.ndarray, order_path: Path) -> None:
        for part, opened, rows in zip(context.config.parts, context.open_parts, context.parts, strict=True):
            assert opened.input.table and opened.input.columns
            table, options = opened.input.table, adapt_options(part.options, opened.input.columns)
            reader = EventReader(self._spec, table, options)
            for events in chain.from_iterable(map(reader.iter_events, table.spans)):
                for column, entity in zip(records[:, rows.start :], self.entities, strict=True):
                    column["key"][events["row"]] = get_entity_keys(events, self._spec, entity)
                    column["time"][events["row"]] = events["time"]
        with order_path.open("wb") as file:
            blocks = (column[block] for column in records for block in self._blocks)
            file.writelines(map_in_threads(lambda block: np.lexsort((block["time"], block["key"])), blocks))

    def find_events(self, entity_index: int, row: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `row` and up to `count` earlier rows of its entity, latest first, and the age of each."""
        records, candidates = self._records[entity_index], []
        key, time = records[row]
        for block in self._blocks:
            order = self._orders[entity_index, block]
            stop = records[block].searchsorted(records[row], sorter=order)
            candidates.append(block.start + order[max(stop - count, 0) : stop])
        rows = np.concatenate(candidates)
        rows = rows[(records["key"][rows] == key) & (key != 0)]
        rows = np.append(row, rows[records["time"][rows].argsort(kind="stable")[::-1][:count]])
        return rows, time - records["time"][rows]
