// log_densities[k, i] = log_scales[k] - |(x[i] - mean[k]) whitener[k]|^2 / 2,
// for wide rows and triangular whiteners: a tiled matrix product, with the sum of squares fused in.
// A block processes THREADS rows.
//
//   x  (n_rows, D)      means  (n_components, 2, D): rounded to Value, then the rounding error
//   panels  (n_components, N_PANELS, padded D, PANEL): the whiteners
//   log_densities  (n_components, n_rows)
//   whitened_rows  (n_components, n_rows, D), written only if KEEPS_WHITENED
#include "rows.cuh"

using Real = Value;

#include "tile_product.cuh"

constexpr int N_PANELS = ceil_div(D, PANEL);

// Storing float64 rows needs more registers than three resident blocks leave.
constexpr int MIN_BLOCKS = KEEPS_WHITENED && sizeof(Value) == 8 ? 2 : 3;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
densities_wide(const Value* __restrict__ x, i64 n_rows, const Value* __restrict__ means,
               const Value* __restrict__ panels, const Value* __restrict__ log_scales, int n_components,
               Value* __restrict__ log_densities, Value* __restrict__ whitened_rows) {
  __shared__ SharedChunk chunk;
  for (int k = 0; k < n_components; ++k) {
    const Value* mean = means + i64(k) * 2 * D;
    const auto centre_value = [mean](Value value, int d) { return value - mean[d] - mean[D + d]; };
    Value squares[GROUP_SIZE] = {};
#pragma unroll 1
    for (int p = 0; p < N_PANELS; ++p) {
      Value whitened[GROUP_SIZE][COLUMNS] = {};
      // An upper triangular matrix is zero below the row of the panel's last column.
      const int n_features = min_of(D, (p + 1) * PANEL);
      accumulate_products(whitened, chunk, x, n_rows, centre_value,
                          panels + (i64(k) * N_PANELS + p) * PANEL_SIZE, n_features);
#pragma unroll
      for (int i = 0; i < GROUP_SIZE * COLUMNS; ++i)
        squares[i % GROUP_SIZE] +=
            whitened[i % GROUP_SIZE][i / GROUP_SIZE] * whitened[i % GROUP_SIZE][i / GROUP_SIZE];
#pragma unroll
      for (int i = 0; i < GROUP_SIZE * COLUMNS; i += PACK) {
        const i64 row = i64(blockIdx.x) * THREADS + get_tile_row(i / COLUMNS);
        const int d = p * PANEL + get_panel_column(i % COLUMNS);
        Pack<Value, PACK> pack;
#pragma unroll
        for (int j = 0; j < PACK; ++j) pack.data[j] = whitened[i / COLUMNS][i % COLUMNS + j];
        if (KEEPS_WHITENED && row < n_rows && d < D)
          store_pack(whitened_rows + (k * n_rows + row) * D + d, pack);
      }
    }
    const Value distance = reduce_row_sums(squares);
    if (get_global_thread_index() < n_rows)
      log_densities[k * n_rows + get_global_thread_index()] = log_scales[k] - distance / 2;
  }
}
