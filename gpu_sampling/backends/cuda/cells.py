"""Cell counts from keys, and the candidate filter of the weighted draw."""

import cupy
import numpy as np

from gpu_sampling.backends.array_utils import take_rows
from gpu_sampling.backends.cpu import to_host
from gpu_sampling.backends.cuda import launch
from gpu_sampling.backends.cuda.launch import ceil_div, ensure_contiguous, get_kernel, upload_array
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.hashing import LANES, ThresholdBounds, collect_occupied_slots
from gpu_sampling.backends.types import Array, CellCounts
from gpu_sampling.utils.randomness import RandomStream

_HASHED_SLOTS, _MAX_DOWNLOADED_BINS = 4096, 1 << 19
_LANES_PER_THREAD = 16

# An adaptive grid has at most a few thousand cells, so the load factor stays low.
_TABLE_BITS, _TABLE_THREADS = 16, 512

# If more rows pass the filter, it is launched again with a larger output buffer.
_INITIAL_CANDIDATE_CAPACITY = 1 << 16


def count_keys_by_sorting(keys: Array) -> CellCounts:
    sorted_keys = cupy.sort(keys)
    warps_per_block, step = tuning.threads // launch.WARP_SIZE, launch.WARP_SIZE * tuning.unroll
    n_blocks = launch.choose_grid_size(ceil_div(len(keys), warps_per_block * step))
    span = ceil_div(len(keys), n_blocks * warps_per_block * step) * step
    settings = {"Key": keys.dtype, "THREADS": tuning.threads, "UNROLL": tuning.unroll}
    warp_counts = cupy.empty(n_blocks * warps_per_block, np.int64)
    kernel = get_kernel("bucket_ends", WRITE=False, **settings)
    kernel.launch_grid(n_blocks, sorted_keys, len(keys), span, warp_counts, None, None)
    prefix_sums = warp_counts.cumsum()
    n_cells = int(prefix_sums[-1])
    cells, ends = cupy.empty(n_cells, keys.dtype), cupy.empty(n_cells, np.int64)
    kernel = get_kernel("bucket_ends", WRITE=True, **settings)
    kernel.launch_grid(n_blocks, sorted_keys, len(keys), span, prefix_sums, cells, ends)
    return CellCounts(cells.get(), np.diff(ends.get(), prepend=0))


def count_keys_by_histogram(keys: Array, key_space: int) -> CellCounts:
    threads, max_shared_bytes = tuning.histogram_threads, launch.get_max_shared_bytes()
    is_hashed = 4 * key_space > max_shared_bytes
    n_slots, shared_bytes = (_HASHED_SLOTS, 8 * _HASHED_SLOTS) if is_hashed else (key_space, 4 * key_space)
    # Every block merges its entire table into the bins, so the grid is limited to the resident blocks.
    resident_blocks = max(1, min(2048 // threads, max_shared_bytes // shared_bytes))
    max_blocks = resident_blocks * launch.get_multiprocessor_count()
    n_blocks = min(max_blocks, ceil_div(keys.nbytes, threads * tuning.unroll * launch.LOAD_BYTES))
    bins = cupy.zeros(key_space, np.uint32)
    kernel = get_kernel("histogram", Key=keys.dtype, HASHED=is_hashed, THREADS=threads, UNROLL=tuning.unroll)
    kernel.launch_grid(n_blocks, ensure_contiguous(keys), len(keys), n_slots, bins, shared_bytes=shared_bytes)
    if key_space <= _MAX_DOWNLOADED_BINS:
        bins = bins.get()  # one device synchronisation instead of three, and no CuPy kernel to compile
    (occupied,) = bins.nonzero()
    return CellCounts(to_host(occupied).astype(keys.dtype), to_host(bins[occupied]).astype(np.int64))


def count_keys_by_hashing(keys: Array) -> CellCounts:
    bits = min(_TABLE_BITS, (2 * len(keys)).bit_length())
    slot_keys, counts = cupy.zeros(1 << bits, np.uint64), cupy.zeros(1 << bits, np.uint32)
    is_full = cupy.zeros(1, np.uint32)
    n_blocks = launch.choose_grid_size(ceil_div(len(keys), 32 * _TABLE_THREADS))
    kernel = get_kernel("hash_counts", Key=keys.dtype, THREADS=_TABLE_THREADS)
    kernel.launch_grid(n_blocks, ensure_contiguous(keys), len(keys), bits, slot_keys, counts, is_full)
    if is_full.get()[0]:
        return count_keys_by_sorting(keys)
    return collect_occupied_slots(slot_keys.get().astype(keys.dtype), counts.get().astype(np.int64))


def filter_candidates(
    keys: Array, first_row: int, stream: RandomStream, cells: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    blocks_per_tile = LANES // (tuning.threads * _LANES_PER_THREAD)
    n_tiles = ceil_div(first_row % LANES + len(keys), LANES)
    n_blocks = max(1, launch.choose_grid_size(n_tiles * blocks_per_tile) // blocks_per_tile) * blocks_per_tile
    constants = {"THREADS": tuning.threads, "LANES_PER_THREAD": _LANES_PER_THREAD}
    kernel = get_kernel("draw_filter", Key=keys.dtype, **constants)
    bounds = ThresholdBounds(cells, thresholds, len(keys))
    row_inputs = ensure_contiguous(keys), len(keys), first_row, stream.lane, stream.tile
    bound_inputs = thresholds.max(), upload_array(bounds.table), bounds.multiplier, bounds.shift
    cell_inputs = upload_array(cells), len(cells), upload_array(thresholds)
    capacity = _INITIAL_CANDIDATE_CAPACITY
    while True:
        rows, counter = cupy.empty(capacity, np.int64), cupy.zeros(1, np.uint64)
        kernel.launch_grid(n_blocks, *row_inputs, *bound_inputs, *cell_inputs, rows, capacity, counter)
        n_selected = int(counter[0])
        if n_selected <= capacity:
            break
        capacity = n_selected
    selected = np.sort(rows[:n_selected].get())
    return selected, take_rows(keys, selected).get()
