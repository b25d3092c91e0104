// RBF scores (see rbf.cuh) for rows narrow enough to fit in registers.
//
// A thread processes ROWS rows. If SCALE_INPUT they are raw, and it scales them to F features on load. Support
// vectors are staged in shared memory, BATCH at a time, and a thread loads each once for all its rows.
//
//   x  (n_rows, D)      columns, gains: as in softsign_scaling.cu      centre  (F,)
//   support  (n_support, RECORD): F weights, the term, WIDTHS coefficients, then padding to 16 bytes
//   Unless ADDS_TERMS, the host has multiplied the coefficients by 2^term, which saves an addition per pair
//   Bit d of INDICATOR_MASK is set if column d has a missing-value indicator among the features
#include "softsign_scaling.cuh"
#include "rbf.cuh"

constexpr int BATCH = 16384 / (RECORD * sizeof(Real));

// Two resident blocks per multiprocessor overlap computation with row loads. The log transform of more than 16
// features needs too many registers for that.
constexpr int RESIDENT_BLOCKS = sizeof(Real) == 4 && ROWS * F <= 64 && !(SKEWED && F > 16) ? 2 : 1;

struct alignas(16) SupportVector {
  Real weights[F], term, coefficients[WIDTHS];
};
static_assert(sizeof(SupportVector) == RECORD * sizeof(Real), "RECORD must equal the padded struct size");

__device__ __forceinline__ void load_features(const Value* __restrict__ row,
                                              const Compute* __restrict__ columns,
                                              const float* __restrict__ gains, Real (&features)[F]) {
  Value raw[D];
  load_row(row, raw);
  int indicator = D;
#pragma unroll
  for (int d = 0; d < D; ++d) {
    features[d] = raw[d];
    if (!SCALE_INPUT) continue;
    const ScaledValue result = scale_value<false>(raw[d], columns, d, gains[d], INDICATOR_MASK >> d & 1);
    features[d] = result.feature;
    if (INDICATOR_MASK >> d & 1) features[indicator] = result.indicator * gains[indicator], ++indicator;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
rbf_narrow(const Value* __restrict__ x, i64 n_rows, const Compute* __restrict__ columns,
           const float* __restrict__ gains, const Real* __restrict__ centre, const Real* __restrict__ support,
           int n_support, const Real* __restrict__ ratios, Real gamma, Real intercept,
           Real* __restrict__ scores) {
  __shared__ SupportVector batch[BATCH];
  const i64 first_row = i64(blockIdx.x) * THREADS * ROWS + threadIdx.x;
  Real z[ROWS][F], row_terms[ROWS] = {}, sums[ROWS] = {};
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    load_features(x + min_of(first_row + r * THREADS, n_rows - 1) * D, columns, gains, z[r]);
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
#pragma unroll
    for (int f = 0; f < F; ++f) {
      z[r][f] -= centre[f];
      row_terms[r] += z[r][f] * z[r][f];
    }
    row_terms[r] *= gamma;
  }

  for (int start = 0; start < n_support; start += BATCH) {
    const int size = min_of(BATCH, n_support - start);
    copy_records(batch, support + i64(start) * RECORD, size);
    __syncthreads();
#pragma unroll(F <= 16 ? 4 : 2)
    for (int s = 0; s < size; ++s) {
      const SupportVector vector = batch[s];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        Real exponent = ADDS_TERMS ? vector.term - row_terms[r] : -row_terms[r];
#pragma unroll
        for (int f = 0; f < F; ++f) exponent += z[r][f] * vector.weights[f];
        add_kernel_value(sums[r], exponent, vector.coefficients, ratios);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    if (first_row + r * THREADS < n_rows)
      scores[first_row + r * THREADS] = compute_score(sums[r], intercept, row_terms[r]);
}
