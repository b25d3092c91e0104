// Raw rows to bounded features (see softsign_scaling.cuh), followed by the missing-value indicators.
// A thread processes one pack of a row.
//
//   x  (n_rows, D)      gains  (n_features,)      features  (n_rows, n_features)
//   indicator_indices  (D,): the feature index of the column's indicator, or 0 if it has none
#include "softsign_scaling.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2)
softsign_scaling(const Value* __restrict__ x, i64 n_rows, const Compute* __restrict__ columns,
                 const int* __restrict__ indicator_indices, const float* __restrict__ gains, int n_features,
                 float* __restrict__ features) {
  const i64 row = get_global_thread_index() / PACKS_PER_ROW;
  const int first_column = get_global_thread_index() % PACKS_PER_ROW * PACK;
  if (row >= n_rows) return;
  const auto values = load_pack<PACK>(x + row * D + first_column);
#pragma unroll
  for (int j = 0; j < PACK; ++j) {
    const int d = first_column + j, indicator = indicator_indices[d];
    const ScaledValue result = scale_value(values.data[j], columns, d, gains[d]);
    features[row * n_features + d] = result.feature;
    if (indicator) features[row * n_features + indicator] = result.indicator * gains[indicator];
  }
}
