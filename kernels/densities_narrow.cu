// Log densities (see gaussian.cuh) for narrow rows. A thread loads one row and evaluates every component.
// The components are staged in shared memory, BATCH at a time.
//
//   x  (n_rows, D)      gaussians  (n_components, RECORD)      log_densities  (n_components, n_rows)
//   whitened_rows  (n_components, n_rows, D), written only if KEEPS_WHITENED
#include "gaussian.cuh"

constexpr int BATCH = 16384 / sizeof(Gaussian);

// Two resident blocks per multiprocessor overlap computation with row loads.
constexpr int RESIDENT_BLOCKS = D * sizeof(Value) <= 96 ? 2 : 1;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
densities_narrow(const Value* __restrict__ x, i64 n_rows, const Value* __restrict__ gaussians,
                 int n_components, Value* __restrict__ log_densities, Value* __restrict__ whitened_rows) {
  __shared__ Gaussian batch[BATCH];
  const i64 row = get_global_thread_index();
  Value values[D];
  load_row(x + min_of(row, n_rows - 1) * D, values);
  for (int start = 0; start < n_components; start += BATCH) {
    const int size = min_of(BATCH, n_components - start);
    copy_records(batch, gaussians + i64(start) * RECORD, size);
    __syncthreads();
#pragma unroll 1
    for (int k = 0; k < size; ++k) {
      Value whitened[1][D], log_density[1];
#pragma unroll
      for (int d = 0; d < D; ++d) whitened[0][d] = values[d];
      batch[k].whiten(whitened, log_density);
      if (row < n_rows) log_densities[(start + k) * n_rows + row] = log_density[0];
      if (KEEPS_WHITENED && row < n_rows)
        store_row(whitened_rows + ((start + k) * n_rows + row) * D, whitened[0]);
    }
    __syncthreads();
  }
}
