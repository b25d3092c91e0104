// Each row's log-likelihood from its log densities. If NORMALIZE, those are overwritten with its weighted
// responsibilities. A thread processes one row.
//
//   log_densities  (n_components, n_rows)      weights  (n_rows,) or null
//   log_likelihoods  (n_rows,), weighted
#include "common.cuh"
#include "responsibilities.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
responsibilities(Value* __restrict__ log_densities, i64 n_rows, int n_components,
                 const Value* __restrict__ weights, Value* __restrict__ log_likelihoods) {
  const i64 row = get_global_thread_index();
  if (row >= n_rows) return;
  const Value weight = weights ? weights[row] : Value(1);
  const LogSumExp sum(log_densities + row, n_rows, n_components);
  log_likelihoods[row] = weight * sum.get_log_sum();
  for (int k = 0; NORMALIZE && k < n_components; ++k)
    log_densities[k * n_rows + row] = weight * sum.get_responsibility(log_densities[k * n_rows + row]);
}
