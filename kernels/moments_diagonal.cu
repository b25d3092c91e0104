// The sums of r, r z and r z^2 by component and column, with z = x - centre, at any D and K.
//
// For each component, n_groups groups of D adjacent threads stride over the rows, one thread per column.
// Adjacent blocks read the same rows for different components, so the cache serves all but the first.
// A thread sums FLUSH_ROWS rows as Value, and adds the result to its float64 totals.
//
//   x  (n_rows, D), or (n_components, n_rows, D) if component_stride, in values, is not 0
//   centres  (n_components, 2, D): rounded to Value, then the rounding error
//   responsibilities  (n_components, n_rows)      totals  (n_groups, 3, n_components, D)
#include "common.cuh"

constexpr int FLUSH_ROWS = 512;

extern "C" __global__ void __launch_bounds__(THREADS)
moments_diagonal(const Value* __restrict__ x, i64 component_stride, i64 n_rows,
                 const Value* __restrict__ responsibilities, const Value* __restrict__ centres, int n_components,
                 i64 n_groups, double* __restrict__ totals) {
  const i64 k = blockIdx.x % n_components, thread = i64(blockIdx.x / n_components) * THREADS + threadIdx.x;
  const i64 group = thread / D, d = thread % D;
  if (group >= n_groups) return;
  const Value centre = centres[2 * k * D + d], centre_error = centres[(2 * k + 1) * D + d];
  double thread_totals[3] = {};
  for (i64 row = group; row < n_rows;) {
    Value sums[3] = {};
    const i64 end = min_of(row + FLUSH_ROWS * n_groups, n_rows);
#pragma unroll 4
    for (; row < end; row += n_groups) {
      const Value responsibility = responsibilities[k * n_rows + row];
      const Value z = x[k * component_stride + row * D + d] - centre - centre_error;
      sums[0] += responsibility;
      sums[1] += responsibility * z;
      sums[2] += responsibility * z * z;
    }
#pragma unroll
    for (int power = 0; power < 3; ++power) thread_totals[power] += sums[power];
  }
#pragma unroll
  for (int power = 0; power < 3; ++power)
    totals[((group * 3 + power) * n_components + k) * D + d] = thread_totals[power];
}
