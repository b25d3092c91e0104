// keys[i] = table[bin] + addends[i], where bin = ceil(s / (|s| + 1) * BINS_PER_SIDE) + BINS_PER_SIDE - 1, clipped
// to the table, for s = scores[i]. Each step rounds as NumPy does. A thread processes one row.
//
//   scores, keys  (n_rows,)      table  (2 * BINS_PER_SIDE,)      addends  (n_rows,) or null
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
score_bins(const Value* __restrict__ scores, i64 n_rows, const Key* __restrict__ table,
           const u16* __restrict__ addends, Key* __restrict__ keys) {
  const i64 row = get_global_thread_index();
  if (row >= n_rows) return;
  const Value score = scores[row];
  const int signed_bin = ceil(score / (fabs(score) + 1) * BINS_PER_SIDE);
  const int bin = min_of(max_of(signed_bin, 1 - BINS_PER_SIDE), BINS_PER_SIDE) + BINS_PER_SIDE - 1;
  keys[row] = table[bin] + (addends ? addends[row] : 0);
}
