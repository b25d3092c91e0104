// Log-sum-exp of a row's component log densities, which are `stride` values apart.

// The float32 intrinsics take a quarter of the instructions. Their error is a few ulps here, because the
// significant exponents are small and `total` is between 1 and n_components.
[[maybe_unused]] __device__ __forceinline__ float fast_exp(float x) { return exp2f(x * 1.44269504f); }
[[maybe_unused]] __device__ __forceinline__ float fast_log(float x) { return __logf(x); }
[[maybe_unused]] __device__ __forceinline__ float fast_divide(float a, float b) { return __fdividef(a, b); }
[[maybe_unused]] __device__ __forceinline__ double fast_exp(double x) { return exp(x); }
[[maybe_unused]] __device__ __forceinline__ double fast_log(double x) { return log(x); }
[[maybe_unused]] __device__ __forceinline__ double fast_divide(double a, double b) { return a / b; }

struct LogSumExp {
  Value maximum, total = 0;  // adding log(total) to maximum would cost the responsibilities precision

  __device__ __forceinline__ LogSumExp(const Value* log_densities, i64 stride, int n_components)
      : maximum(log_densities[0]) {
    for (int k = 1; k < n_components; ++k) maximum = max_of(maximum, log_densities[k * stride]);
    for (int k = 0; k < n_components; ++k) total += fast_exp(log_densities[k * stride] - maximum);
  }

  __device__ __forceinline__ Value get_log_sum() const { return maximum + fast_log(total); }
  __device__ __forceinline__ Value get_responsibility(Value log) const {
    return fast_divide(fast_exp(log - maximum), total);
  }
};
