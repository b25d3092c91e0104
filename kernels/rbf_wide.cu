// RBF scores (see rbf.cuh) for wide rows: a tiled matrix product, with the exponentials and sums fused in.
// A block scores THREADS rows, looping over the panels of support vectors.
//
//   x  (n_rows, D)      centre  (D,)
//   panels  (n_panels, padded D, PANEL): the weights
//   terms  (n_panels, PANEL)      coefficients  (n_panels, PANEL, WIDTHS), both padded with zeros
#include "rows.cuh"
#include "rbf.cuh"
#include "tile_product.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 3)
rbf_wide(const Value* __restrict__ x, i64 n_rows, const Real* __restrict__ centre,
         const Real* __restrict__ panels, const Real* __restrict__ terms,
         const Real* __restrict__ coefficients, int n_panels, const Real* __restrict__ ratios, Real gamma,
         Real intercept, Real* __restrict__ scores) {
  __shared__ SharedChunk chunk;
  const auto centre_value = [centre](Value value, int d) { return Real(value) - centre[d]; };
  Real sums[GROUP_SIZE] = {}, thread_row_term = 0;
  for (int p = 0; p < n_panels; ++p) {
    Real products[GROUP_SIZE][COLUMNS] = {};
    thread_row_term = gamma * accumulate_products(products, chunk, x, n_rows, centre_value,
                                                  panels + i64(p) * PANEL_SIZE, D);
#pragma unroll
    for (int r = 0; r < GROUP_SIZE; ++r) {
      const Real row_term = __shfl_sync(FULL_MASK, thread_row_term, get_tile_row(r) % WARP_SIZE);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        const int s = p * PANEL + get_panel_column(c);
        add_kernel_value(sums[r], products[r][c] + terms[s] - row_term, coefficients + s * WIDTHS, ratios);
      }
    }
  }
  const Real sum = reduce_row_sums(sums);
  const i64 row = get_global_thread_index();
  if (row < n_rows) scores[row] = compute_score(sum, intercept, thread_row_term);
}
