// Each raw row's cell in the adaptive grid; `Lattice` in types.py gives the formula. A thread scales, rounds
// and projects one row, a pack at a time, so no feature is stored.
//
// Sums of integer-valued floats are exact, so FMA cannot change them. Every other step has an explicit
// rounding mode.
//
//   x  (n_rows, D)      indicator_indices  (D,), gains  (features,): as in softsign_scaling.cu
//   basis  (features, AXES padded to a multiple of 4)      keys  (n_rows,)
//   axis_factors  (AXES,): inverse widths for the first CELL_AXES axes, then the residual weights
//   rare_codes  (features,): twice the feature's index in rare_columns, or NOT_RARE
#include "softsign_scaling.cuh"

constexpr u32 NOT_RARE = 0xfffffffeu;
constexpr int PADDED_AXES = ceil_div(AXES, 4) * 4;

struct Projection {
  float coordinates[PADDED_AXES] = {}, squares = 0;
  u32 rare_code = NOT_RARE;

  __device__ __forceinline__ void add_feature(float feature, const float* basis_row, u32 code,
                                              float rare_threshold) {
    const float q = rintf(feature);
    const auto directions = load_pack<PADDED_AXES>(basis_row);
#pragma unroll
    for (int j = 0; j < AXES; ++j) coordinates[j] += q * directions.data[j];
    squares += q * q;
    if (q != 0) rare_code = min_of(rare_code, code + (fabsf(q) > rare_threshold));
  }
};

__device__ __forceinline__ float cap_squares(float squares) { return min_of(squares, 16777216.0f); }

extern "C" __global__ void __launch_bounds__(THREADS, 2)
lattice_keys(const Value* __restrict__ x, i64 n_rows, const Compute* __restrict__ columns,
             const int* __restrict__ indicator_indices, const float* __restrict__ gains,
             const float* __restrict__ basis, const float* __restrict__ axis_factors,
             const u32* __restrict__ rare_codes, float basis_scale, float off_axis_weight,
             float residual_offset, float residual_scale, float rare_threshold, u64* __restrict__ keys) {
  const i64 row = get_global_thread_index();
  if (row >= n_rows) return;
  Projection projection;
#pragma unroll 1
  for (int first_column = 0; first_column < D; first_column += PACK) {
    const auto values = load_pack<PACK>(x + row * D + first_column);
#pragma unroll
    for (int j = 0; j < PACK; ++j) {
      const ScaledValue result =
          scale_value(values.data[j], columns, first_column + j, gains[first_column + j]);
      int feature = first_column + j;
      float value = result.feature;
      // A missing value's feature is 0, so its indicator is projected instead.
      if (result.indicator != 0 && indicator_indices[feature])
        feature = indicator_indices[feature], value = result.indicator * gains[feature];
      projection.add_feature(value, basis + feature * PADDED_AXES, rare_codes[feature], rare_threshold);
    }
  }

  constexpr int HALF = 1 << (AXIS_BITS - 1);
  u64 key = 0;
  float axis_squares = 0, residual_squares = 0;
#pragma unroll
  for (int j = 0; j < AXES; ++j) {
    const float v = rintf(projection.coordinates[j] * basis_scale);
    const float steps = rintf(__fmul_rn(v, axis_factors[j]));
    axis_squares += v * v;
    const int cell = int(min_of<float>(max_of<float>(steps, -HALF), HALF - 1)) + HALF;
    if (j < CELL_AXES) key += u64(cell) << (AXIS_BITS * min_of(j, CELL_AXES));
    else residual_squares += steps * steps;
  }
  const float off_axis_squares = max_of(cap_squares(projection.squares) - cap_squares(axis_squares), 0.0f);
  const float residual_norm =
      __fsqrt_rn(__fadd_rn(cap_squares(residual_squares), __fmul_rn(off_axis_squares, off_axis_weight)));
  const u32 residual_bin =
      __float2uint_rz(__fmul_rn(__fsub_rn(residual_norm, residual_offset), residual_scale));
  key += u64(min_of(residual_bin, 15u)) << (AXIS_BITS * CELL_AXES);
  keys[row] = projection.rare_code < NOT_RARE ? (u64(1) << RARE_SHIFT) + projection.rare_code : key;
}
