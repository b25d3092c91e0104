// key = sum over d of min(floor((x[d] - low[d]) * scale[d]), last_cell) * multipliers[d], wrapping in Sum.
//
// A group of GROUP_SIZE adjacent lanes processes a row, so a warp's loads are coalesced at any D. A group has
// UNROLL rows in flight, and loads each column's constants once for all of them.
//
//   x  (n_rows, D)      low, scale, multipliers  (D,)      keys  (n_rows,)
//   prescale  (D,), by which x is multiplied first if PRESCALED
#include "exact.cuh"
#include "rows.cuh"

constexpr int GROUPS_PER_BLOCK = THREADS / GROUP_SIZE;

__device__ __forceinline__ u32 truncate_to_u32(float value) { return __float2uint_rz(value); }
__device__ __forceinline__ u32 truncate_to_u32(double value) { return __double2uint_rz(value); }

extern "C" __global__ void __launch_bounds__(THREADS)
box_keys(const Value* __restrict__ x, i64 n_rows, const Value* __restrict__ prescale,
         const Value* __restrict__ low, const Value* __restrict__ scale, const Sum* __restrict__ multipliers,
         u32 last_cell, Key* __restrict__ keys) {
  const int lane = threadIdx.x % GROUP_SIZE;
  const i64 first_row = i64(blockIdx.x) * GROUPS_PER_BLOCK * UNROLL + threadIdx.x / GROUP_SIZE;
  Sum sums[UNROLL] = {};
#pragma unroll(PACKS_PER_ROW / GROUP_SIZE < 8 ? 8 : 2)
  for (int start = 0; start < D; start += GROUP_SIZE * PACK) {
    const int d = start + lane * PACK;
    if (d >= D) break;
    Pack<Value, PACK> values[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u)
      values[u] = load_pack<PACK>(x + min_of(first_row + u * GROUPS_PER_BLOCK, n_rows - 1) * D + d);
    const auto lows = load_pack<PACK>(low + d), scales = load_pack<PACK>(scale + d);
    const auto factors = load_pack<PACK>(multipliers + d);
#pragma unroll
    for (int i = 0; i < UNROLL * PACK; ++i) {
      const int u = i / PACK, j = i % PACK;
      if constexpr (PRESCALED) values[u].data[j] = exact_mul(values[u].data[j], prescale[d + j]);
      const Value position = exact_mul(exact_sub(values[u].data[j], lows.data[j]), scales.data[j]);
      sums[u] += min_of(truncate_to_u32(position), last_cell) * factors.data[j];
    }
  }
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    const Sum key = reduce_group_sum<GROUP_SIZE>(sums[u]);
    if (lane == 0 && first_row + u * GROUPS_PER_BLOCK < n_rows)
      keys[first_row + u * GROUPS_PER_BLOCK] = Key(key);
  }
}
