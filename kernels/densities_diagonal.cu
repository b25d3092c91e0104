// log_densities[k, i] = log_scales[k] - |(x[i] - mean[k]) * whitener[k]|^2 / 2,
// for wide rows and diagonal whiteners.
//
// A group of GROUP_SIZE adjacent lanes processes UNROLL rows, which stay cached between components.
//
//   x  (n_rows, D)      means  (n_components, 2, D): rounded to Value, then the rounding error
//   whiteners  (n_components, D)      log_densities  (n_components, n_rows)
#include "rows.cuh"

constexpr int GROUPS_PER_BLOCK = THREADS / GROUP_SIZE;

extern "C" __global__ void __launch_bounds__(THREADS)
densities_diagonal(const Value* __restrict__ x, i64 n_rows, const Value* __restrict__ means,
                   const Value* __restrict__ whiteners, const Value* __restrict__ log_scales, int n_components,
                   Value* __restrict__ log_densities) {
  const int lane = threadIdx.x % GROUP_SIZE;
  const i64 first_row = i64(blockIdx.x) * GROUPS_PER_BLOCK * UNROLL + threadIdx.x / GROUP_SIZE;
  for (i64 k = 0; k < n_components; ++k) {
    Value squares[UNROLL] = {};
#pragma unroll 1
    for (int d = lane * PACK; d < D; d += GROUP_SIZE * PACK) {
      const auto mean = load_pack<PACK>(means + 2 * k * D + d);
      const auto mean_error = load_pack<PACK>(means + (2 * k + 1) * D + d);
      const auto whitener = load_pack<PACK>(whiteners + k * D + d);
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        const auto values = load_pack<PACK>(x + min_of(first_row + u * GROUPS_PER_BLOCK, n_rows - 1) * D + d);
#pragma unroll
        for (int j = 0; j < PACK; ++j) {
          const Value whitened = (values.data[j] - mean.data[j] - mean_error.data[j]) * whitener.data[j];
          squares[u] += whitened * whitened;
        }
      }
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const Value distance = reduce_group_sum<GROUP_SIZE>(squares[u]);
      const i64 row = first_row + u * GROUPS_PER_BLOCK;
      if (lane == 0 && row < n_rows) log_densities[k * n_rows + row] = log_scales[k] - distance / 2;
    }
  }
}
