// One raw value to its bounded feature; `SoftsignScaling` in types.py gives the formula.
//
//   columns  (D, 12): centre, scale, the lower and upper sentinel limits, then the log transform's origin,
//   scale, slope and offset, 1 − its weight, and padding. SKEWED: some column has a log transform.
#include "exact.cuh"
#include "rows.cuh"

struct ScaledValue {
  float feature;
  float indicator;  // −1 for NaN, 1 for a sentinel value, otherwise 0
};

__device__ __forceinline__ float compute_signed_log(float t) {
  return copysignf(float(__float_as_int(__fadd_rn(fabsf(t), 1.0f)) - __float_as_int(1.0f)), t);
}

// After scaling, a subnormal is too small to change a row's cell, so ordinary float32 operations suffice.
// Features that determine no cell need not equal the CPU's, and use fast division (EXACT_DIVISION = false).
template <bool EXACT_DIVISION = true>
__device__ __forceinline__ ScaledValue scale_value(Value value, const Compute* __restrict__ columns, int d,
                                                   float gain, bool has_limits = true) {
  const auto column = load_pack<4>(columns + 12 * d);
  const Compute raw = exact_widen<Compute>(value);
  const float scaled = exact_mul(exact_sub(raw, column.data[0]), column.data[1]);
  float z = fminf(fmaxf(scaled, -float(LIMIT)), float(LIMIT));
  const bool is_sentinel = has_limits && (z < float(column.data[2]) || z > float(column.data[3]));
  if constexpr (SKEWED) {
    const auto log_parameters = load_pack<4>(columns + 12 * d + 4);
    const float t = exact_mul(exact_sub(raw, log_parameters.data[0]), log_parameters.data[1]);
    z = __fmul_rn(z, float(columns[12 * d + 8]));
    z = __fadd_rn(z, __fsub_rn(__fmul_rn(compute_signed_log(t), float(log_parameters.data[2])),
                               float(log_parameters.data[3])));
  }
  if (raw != raw || is_sentinel) z = 0;
  const float denominator = __fadd_rn(fabsf(z), 1.0f);
  const float bounded = EXACT_DIVISION ? __fdiv_rn(z, denominator) : __fdividef(z, denominator);
  return {__fmul_rn(bounded, gain), raw != raw ? -1.0f : is_sentinel ? 1.0f : 0.0f};
}
