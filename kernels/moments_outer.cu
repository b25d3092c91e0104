// The sum of r z z^T for each component, with z = x - centre, at any D and K. The E step passes rows that are
// whitened for each component, which keeps nearly singular covariances positive definite in float32.
//
// A block computes one SIDE x SIDE tile on or above the diagonal, for one component and one span of rows.
// The rows are staged in shared memory, CHUNK at a time, and a thread accumulates 4 x 4 sums. Every FLUSH_ROWS
// rows, it adds them to its float64 totals.
//
//   x, component_stride, centres, responsibilities: as in moments_diagonal.cu
//   totals  (spans, n_components, D, D), zeroed; tiles below the diagonal are not written
#include "common.cuh"

constexpr int TILES = ceil_div(D, SIDE), THREADS_PER_SIDE = SIDE / 4, VALUES_PER_LOAD = 16 / sizeof(Value);
constexpr int FLUSH_ROWS = 128 * CHUNK;
static_assert(THREADS == THREADS_PER_SIDE * THREADS_PER_SIDE, "THREADS must equal (SIDE / 4)^2");

// A thread's i-th index along a side. Adjacent threads read adjacent 16 bytes.
__device__ __forceinline__ int get_tile_index(int thread, int i) {
  return (i / VALUES_PER_LOAD * THREADS_PER_SIDE + thread) * VALUES_PER_LOAD + i % VALUES_PER_LOAD;
}

__device__ __forceinline__ Pack<Value, 4> load_fragment(const Pack<Value, SIDE>& side, int thread) {
  Pack<Value, 4> fragment;
#pragma unroll
  for (int i = 0; i < 4; i += VALUES_PER_LOAD) {
    const auto pack = load_pack<VALUES_PER_LOAD>(&side.data[get_tile_index(thread, i)]);
#pragma unroll
    for (int j = 0; j < VALUES_PER_LOAD; ++j) fragment.data[i + j] = pack.data[j];
  }
  return fragment;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
moments_outer(const Value* __restrict__ x, i64 component_stride, i64 n_rows,
              const Value* __restrict__ responsibilities, const Value* __restrict__ centres, int n_components,
              i64 span, double* __restrict__ totals) {
  __shared__ Pack<Value, SIDE> weighted[CHUNK];
  __shared__ Pack<Value, SIDE> unweighted[CHUNK];
  const int top = blockIdx.x / TILES % TILES * SIDE, left = blockIdx.x % TILES * SIDE;
  if (left < top) return;
  const i64 matrix = blockIdx.x / (TILES * TILES), k = matrix % n_components;
  const i64 first_row = matrix / n_components * span, end = min_of(first_row + span, n_rows);
  const int thread_row = threadIdx.x / THREADS_PER_SIDE, thread_column = threadIdx.x % THREADS_PER_SIDE;
  // Out-of-range columns are clamped to D - 1, and their sums are not written.
  const int column = threadIdx.x % SIDE, d = min_of(top + column, D - 1), e = min_of(left + column, D - 1);
  const Value centre_d = centres[2 * k * D + d], error_d = centres[(2 * k + 1) * D + d];
  const Value centre_e = centres[2 * k * D + e], error_e = centres[(2 * k + 1) * D + e];

  for (i64 start = first_row; start < end; start += FLUSH_ROWS) {
    const Value* run = x + k * component_stride + start * D;
    const Value* run_responsibilities = responsibilities + k * n_rows + start;
    const int size = min_of<i64>(FLUSH_ROWS, end - start);
    Value sums[4][4] = {};
#pragma unroll 1
    for (int offset = 0; offset < size; offset += CHUNK) {
#pragma unroll 4
      for (int i = 0; i < CHUNK * SIDE / THREADS; ++i) {
        const int r = i * (THREADS / SIDE) + threadIdx.x / SIDE, row = min_of(offset + r, size - 1);
        const Value responsibility = offset + r < size ? run_responsibilities[row] : 0;
        weighted[r].data[column] = responsibility * (run[row * D + d] - centre_d - error_d);
        unweighted[r].data[column] = run[row * D + e] - centre_e - error_e;
      }
      __syncthreads();
#pragma unroll 4
      for (int r = 0; r < CHUNK; ++r) {
        const auto a = load_fragment(weighted[r], thread_row), b = load_fragment(unweighted[r], thread_column);
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += a.data[i / 4] * b.data[i % 4];
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = top + get_tile_index(thread_row, i / 4), col = left + get_tile_index(thread_column, i % 4);
      if (row < D && col < D) totals[(matrix * D + row) * D + col] += sums[i / 4][i % 4];
    }
  }
}
