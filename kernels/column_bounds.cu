// The minimum and maximum of each column.
//
// Floats are mapped to order-preserving integers (Bits). That is exact for subnormals, allows atomics, and
// orders NaNs beyond the infinities, where the host detects them.
//
// The matrix is read as a flat array of 16-byte packs at any D. A thread advances by `stride` packs, a
// multiple of the row length, so each of its accumulators covers one column.
//
//   x       (n_values / D, D), the floats' bits
//   bounds  (2, D): minima, then maxima; initialised to MAX_BITS and MIN_BITS
#include "common.cuh"

constexpr int PACK = 16 / sizeof(Bits);
constexpr Bits MAX_BITS = Bits(~u64(0) >> (65 - 8 * sizeof(Bits))), MIN_BITS = ~MAX_BITS;
constexpr int SLOTS = min_of(D, THREADS * PACK);

struct Range {
  Bits low = MAX_BITS, high = MIN_BITS;

  __device__ __forceinline__ void update(Bits bits) {
    const Bits ordered = bits ^ ((bits >> (8 * sizeof(Bits) - 1)) & MAX_BITS);
    low = min_of(low, ordered);
    high = max_of(high, ordered);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
column_bounds(const Bits* __restrict__ x, i64 n_values, i64 stride, Bits* __restrict__ bounds) {
  __shared__ Bits lows[SLOTS];
  __shared__ Bits highs[SLOTS];
  for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS) lows[slot] = MAX_BITS, highs[slot] = MIN_BITS;
  __syncthreads();

  Range ranges[PACK];
  const i64 step = stride * PACK;
  i64 index = get_global_thread_index() < stride ? get_global_thread_index() * PACK : n_values;
  for (; index + (UNROLL - 1) * step + PACK <= n_values; index += UNROLL * step) {
    Pack<Bits, PACK> packs[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) packs[u] = load_pack<PACK>(x + index + u * step);
#pragma unroll
    for (int i = 0; i < UNROLL * PACK; ++i) ranges[i % PACK].update(packs[i / PACK].data[i % PACK]);
  }
  for (; index < n_values; index += step) {
#pragma unroll
    for (int j = 0; j < PACK; ++j)
      if (index + j < n_values) ranges[j].update(x[index + j]);
  }

#pragma unroll
  for (int j = 0; j < PACK; ++j) {
    const int slot = (threadIdx.x * PACK + j) % D;
    atomicMin(&lows[slot], ranges[j].low);
    atomicMax(&highs[slot], ranges[j].high);
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS) {
    const int column = (i64(blockIdx.x) * THREADS * PACK + slot) % D;
    atomicMin(&bounds[column], lows[slot]);
    atomicMax(&bounds[D + column], highs[slot]);
  }
}
