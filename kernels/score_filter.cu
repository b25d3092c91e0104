// The rows whose distance is below `limit` or NaN, in order and without atomics. A distance is
// the larger of (score - target) * first_sign and (score - target) * second_sign.
//
// A warp processes `span` consecutive rows. The kernel is launched twice: first, with null `rows`, to count
// each warp's rows into offsets[warp + 1], then, with `offsets` replaced by its prefix sums, to write them.
//
//   scores  (n_rows,)      offsets  (warps + 1,)      rows, distances  (selected rows,)
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
score_filter(const Value* __restrict__ scores, i64 n_rows, int span, Value target, Value first_sign,
             Value second_sign, Value limit, i64* __restrict__ offsets, i64* __restrict__ rows,
             Value* __restrict__ distances) {
  const i64 warp = get_global_thread_index() / WARP_SIZE, first_row = warp * span;
  const int lane = threadIdx.x % WARP_SIZE, size = min_of<i64>(span, n_rows - first_row);
  if (rows && offsets[warp] == offsets[warp + 1]) return;
  int n_selected = 0;
  for (int start = 0; start < size; start += UNROLL * WARP_SIZE) {
    Value values[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u)
      values[u] = (scores + first_row)[min_of(start + u * WARP_SIZE + lane, size - 1)];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const int row = start + u * WARP_SIZE + lane;
      const Value difference = values[u] - target;
      const Value distance = max_of(difference * first_sign, difference * second_sign);
      const bool is_selected = row < size && !(distance >= limit);
      const u32 selected_mask = __ballot_sync(FULL_MASK, is_selected);
      if (rows && is_selected) {
        const i64 index = offsets[warp] + n_selected + __popc(selected_mask & ((1u << lane) - 1));
        rows[index] = first_row + row, distances[index] = distance;
      }
      n_selected += __popc(selected_mask);
    }
  }
  if (!rows && lane == 0) offsets[warp + 1] = n_selected;
}
