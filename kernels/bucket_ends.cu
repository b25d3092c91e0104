// Run-length encoding of sorted keys, in order and without atomics. A bucket is a run of equal keys.
//
// A warp processes `span` consecutive keys. The kernel is launched twice: first to count each warp's buckets
// into `totals`, then (WRITE), with `totals` replaced by its prefix sums, to write the buckets.
//
//   sorted  (n_keys,)      totals  (warps,)
//   cells, ends  (buckets,): the key, and one past its last index
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
bucket_ends(const Key* __restrict__ sorted, i64 n_keys, i64 span, i64* __restrict__ totals,
            Key* __restrict__ cells, i64* __restrict__ ends) {
  const i64 warp = get_global_thread_index() / WARP_SIZE;
  const int lane = threadIdx.x % WARP_SIZE;
  i64 n_buckets = WRITE && warp > 0 ? totals[warp - 1] : 0;
  for (i64 start = warp * span; start < min_of((warp + 1) * span, n_keys); start += UNROLL * WARP_SIZE) {
    Key keys[UNROLL], next_keys[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      keys[u] = sorted[min_of(start + u * WARP_SIZE + lane, n_keys - 1)];
      next_keys[u] = sorted[min_of(start + u * WARP_SIZE + lane + 1, n_keys - 1)];
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const i64 end = start + u * WARP_SIZE + lane + 1;
      const bool is_last = keys[u] != next_keys[u] || end == n_keys;
      const u32 last_mask = __ballot_sync(FULL_MASK, is_last);
      if (WRITE && is_last) {
        const i64 bucket = n_buckets + __popc(last_mask & ((1u << lane) - 1));
        cells[bucket] = keys[u], ends[bucket] = end;
      }
      n_buckets += __popc(last_mask);
    }
  }
  if (!WRITE && lane == 0) totals[warp] = n_buckets;
}
