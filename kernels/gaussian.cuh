// One Gaussian, for rows narrow enough to fit in registers:
// log(weight * density(x)) = log_scale - |(x - mean) whitener|^2 / 2.
#include "rows.cuh"

struct alignas(16) Gaussian {
  Value mean[D];
  Value offset[D];                         // corrects for the error of rounding the mean to Value
  Value whitener[TRIANGULAR ? D * D : D];  // transposed, so lower triangular; or its diagonal
  Value log_scale;

  // Replaces rows by (x - mean) whitener and computes their log densities. Parameters are loaded once for all
  // rows.
  template <int ROWS>
  __device__ __forceinline__ void whiten(Value (&rows)[ROWS][D], Value (&log_densities)[ROWS]) const {
#pragma unroll
    for (int i = 0; i < D * ROWS; ++i) rows[i % ROWS][i / ROWS] -= mean[i / ROWS];
    Value squares[ROWS] = {};
#pragma unroll
    for (int i = D * ROWS - 1; i >= 0; --i) {
      const int e = i / ROWS, r = i % ROWS;
      rows[r][e] = rows[r][e] * whitener[TRIANGULAR ? e * D + e : e] + offset[e];
      if constexpr (TRIANGULAR) {
#pragma unroll
        for (int d = 0; d < e; ++d) rows[r][e] += rows[r][d] * whitener[e * D + d];
      }
      squares[r] += rows[r][e] * rows[r][e];
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) log_densities[r] = log_scale - squares[r] / 2;
  }
};
static_assert(sizeof(Gaussian) == RECORD * sizeof(Value), "RECORD must equal the padded struct size");
