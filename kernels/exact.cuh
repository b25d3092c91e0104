// Arithmetic with NumPy's rounding, for results that determine a row's cell.
//
// The compiler would contract a product and a sum into an FMA, and CuPy compiles with float32 subnormals
// flushed to zero. A PTX instruction with an explicit rounding mode is never contracted, and without .ftz
// preserves subnormals.

__device__ __forceinline__ float exact_sub(float a, float b) {
  float result;
  asm("sub.rn.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float exact_mul(float a, float b) {
  float result;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ double exact_sub(double a, double b) { return __dsub_rn(a, b); }
__device__ __forceinline__ double exact_mul(double a, double b) { return __dmul_rn(a, b); }

// To must be at least as wide as From.
template <class To, class From>
__device__ __forceinline__ To exact_widen(From value) {
  if constexpr (sizeof(To) == sizeof(From)) {
    return value;
  } else {
    double result;
    asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
    return result;
  }
}
