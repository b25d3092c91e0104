// scores[i] = x[i] . coefficients, in a fixed order. A group of GROUP_SIZE adjacent lanes processes UNROLL rows.
//
//   x  (n_rows, D)      coefficients  (D,)      scores  (n_rows,)
#include "common.cuh"

constexpr int GROUPS_PER_BLOCK = THREADS / GROUP_SIZE;

extern "C" __global__ void __launch_bounds__(THREADS)
linear_scores(const Value* __restrict__ x, i64 n_rows, const Value* __restrict__ coefficients,
              Value* __restrict__ scores) {
  const int lane = threadIdx.x % GROUP_SIZE;
  const i64 first_row = i64(blockIdx.x) * GROUPS_PER_BLOCK * UNROLL + threadIdx.x / GROUP_SIZE;
  Value sums[UNROLL] = {};
#pragma unroll 1
  for (int d = lane; d < D; d += GROUP_SIZE) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u)
      sums[u] += x[min_of(first_row + u * GROUPS_PER_BLOCK, n_rows - 1) * D + d] * coefficients[d];
  }
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    const Value score = reduce_group_sum<GROUP_SIZE>(sums[u]);
    const i64 row = first_row + u * GROUPS_PER_BLOCK;
    if (lane == 0 && row < n_rows) scores[row] = score;
  }
}
