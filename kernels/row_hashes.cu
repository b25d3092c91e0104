// hashes[i] = sum over d of mix(mix(bits of x[i, d] as a float64)), where mix(b) = (b ^ b >> 32) * factors[d].
// The bits are canonical: -0 counts as 0, and every NaN as NumPy's. A group of GROUP_SIZE adjacent lanes
// processes UNROLL rows.
//
//   x  (n_rows, D)      factors  (D,)      hashes  (n_rows,)
#include "common.cuh"
#include "exact.cuh"

constexpr int GROUPS_PER_BLOCK = THREADS / GROUP_SIZE;

extern "C" __global__ void __launch_bounds__(THREADS)
row_hashes(const Value* __restrict__ x, i64 n_rows, const u64* __restrict__ factors, u64* __restrict__ hashes) {
  const int lane = threadIdx.x % GROUP_SIZE;
  const i64 first_row = i64(blockIdx.x) * GROUPS_PER_BLOCK * UNROLL + threadIdx.x / GROUP_SIZE;
  u64 sums[UNROLL] = {};
#pragma unroll 1
  for (int d = lane; d < D; d += GROUP_SIZE) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const Value value = x[min_of(first_row + u * GROUPS_PER_BLOCK, n_rows - 1) * D + d];
      u64 bits = __double_as_longlong(exact_widen<double>(value));
      bits = value != value ? 0x7ff8000000000000ull : bits << 1 ? bits : 0;
      for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 32) * factors[d];
      sums[u] += bits;
    }
  }
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    const u64 hash = reduce_group_sum<GROUP_SIZE>(sums[u]);
    const i64 row = first_row + u * GROUPS_PER_BLOCK;
    if (lane == 0 && row < n_rows) hashes[row] = hash;
  }
}
