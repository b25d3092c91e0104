// score(x) = intercept + sum over s and w of coefficients[w] * 2^(ratios[w] * e), for each support vector s,
// with e = z . weights + term - gamma * |z|^2 and z = x - centre. The host has folded the smallest gamma and
// log2(e) into weights and term, so one dot product of a row and a support vector serves all WIDTHS kernel
// widths.
//
// A GPU's throughput of exponentials is an eighth of that of products. So if a second gamma is POWER times
// the first, its kernel value is computed by multiplication: the host folds the ratio of the two coefficients
// into term, and their sum is coefficients[0] * (2^e + (2^e)^POWER). WIDTHS is then 1.
//
//   ratios  (WIDTHS,), with ratios[0] = 1      scores  (n_rows,)

__device__ __forceinline__ float compute_exp2(float exponent) { return exp2f(exponent); }
__device__ __forceinline__ double compute_exp2(double exponent) { return exp2(exponent); }

template <int N>
__device__ __forceinline__ Real compute_power(Real base) {
  if constexpr (N == 1) {
    return base;
  } else if constexpr (N % 2) {
    return compute_power<N - 1>(base) * base;
  } else {
    const Real root = compute_power<N / 2>(base);
    return root * root;
  }
}

__device__ __forceinline__ void add_kernel_value(Real& sum, Real exponent, const Real* coefficients,
                                                 const Real* __restrict__ ratios) {
  const Real first = compute_exp2(exponent);
  sum += coefficients[0] * (POWER ? compute_power<max_of(POWER, 1)>(first) + first : first);
#pragma unroll
  for (int w = 1; w < WIDTHS; ++w) sum += coefficients[w] * compute_exp2(ratios[w] * exponent);
}

// 0 * row_term is NaN unless row_term is finite, so a row that cannot be scored gets NaN.
__device__ __forceinline__ Real compute_score(Real sum, Real intercept, Real row_term) {
  return sum + intercept + Real(0) * row_term;
}
