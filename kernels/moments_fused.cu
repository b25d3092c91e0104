// The E step and its sufficient statistics in one read of the rows, for mixtures whose sums fit in registers.
// With y the row whitened by a component and r its responsibility, the sums are those of r, r y and r y y^T
// (only its diagonal unless FULL), followed by the log-likelihood.
//
// A block loops over tiles of rows. A warp processes one component and one group of the tile, and a lane ROWS
// rows. Warps synchronise only to exchange log densities. Every TILES_PER_FLUSH tiles, the block adds its
// sums to its float64 totals, so there are no atomics and the result is deterministic.
//
// Accumulating a full triangle per lane would limit occupancy. So if FULL, two adjacent lanes exchange rows
// and accumulate half the sums each. With y split into halves p and q, swapped in the odd lane, a lane
// accumulates r, r p, and then r p[i] p[j] and r p[i] q[j] interleaved, for i <= j.
//
//   x  (n_rows, D)      gaussians  (K, RECORD)      totals  (blocks, GROUPS, K, LANES_PER_SUM, N_SUMS), zeroed
//   weights  (n_rows,) or null; if PRECOMPUTED, the responsibilities, (K, n_rows)
#include "gaussian.cuh"
#include "responsibilities.cuh"

constexpr int LANES_PER_SUM = FULL ? 2 : 1, SPLIT_SIZE = ceil_div(D, LANES_PER_SUM), ROWS = LANES_PER_SUM;
constexpr int GROUPS = THREADS / (K * WARP_SIZE), TILE = GROUPS * ROWS * WARP_SIZE;
constexpr int TILES_PER_FLUSH = 128 / ROWS;
constexpr int N_SUMS = 1 + SPLIT_SIZE + (FULL ? SPLIT_SIZE * (SPLIT_SIZE + 1) : D) + 1;
constexpr int BLOCK_SUMS = GROUPS * K * LANES_PER_SUM * N_SUMS;
constexpr int PITCH = (PACKS_PER_ROW | 1) * PACK;  // an odd number of packs avoids bank conflicts
constexpr int LOADS = ceil_div(TILE * PACKS_PER_ROW, THREADS);

// Buffers the next tile in registers while the current one is processed.
struct PrefetchBuffer {
  Pack<Value, PACK> packs[LOADS] = {};

  __device__ __forceinline__ void load_tile(const Value* __restrict__ x, i64 n_rows, i64 first_row) {
    const int n_packs = max_of<i64>(0, min_of<i64>(TILE, n_rows - first_row)) * PACKS_PER_ROW;
    const i64 thread_offset = first_row * D + threadIdx.x * PACK;
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if (i * THREADS + int(threadIdx.x) < n_packs)
        packs[i] = load_pack<PACK>(x + thread_offset + i * THREADS * PACK);
  }

  __device__ __forceinline__ void store_tile(Value* tile) const {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int index = i * THREADS + threadIdx.x;
      if (index < TILE * PACKS_PER_ROW)
        store_pack(tile + index * PACK + index / PACKS_PER_ROW * (PITCH - D), packs[i]);
    }
  }
};

__device__ __forceinline__ void accumulate_moments(Value (&sums)[N_SUMS], const Value* p, const Value* q,
                                                   Value responsibility) {
  sums[0] += responsibility;
  int next = 1 + SPLIT_SIZE;
#pragma unroll
  for (int i = 0; i < SPLIT_SIZE; ++i) {
    const Value weighted = responsibility * p[i];
    sums[1 + i] += weighted;
#pragma unroll
    for (int j = i; j < (FULL ? SPLIT_SIZE : i + 1); ++j) {
      sums[next++] += weighted * p[j];
      if (FULL) sums[next++] += weighted * q[j];
    }
  }
}

__device__ __forceinline__ void accumulate_row(Value (&sums)[N_SUMS], const Value (&whitened)[D],
                                               Value responsibility) {
  const bool is_odd = threadIdx.x % LANES_PER_SUM;
  Value p[SPLIT_SIZE], q[SPLIT_SIZE];
#pragma unroll
  for (int i = 0; i < SPLIT_SIZE; ++i) {
    const Value low = whitened[i], high = SPLIT_SIZE + i < D ? whitened[min_of(SPLIT_SIZE + i, D - 1)] : 0;
    p[i] = is_odd ? high : low, q[i] = is_odd ? low : high;
  }
  accumulate_moments(sums, p, q, responsibility);
  if constexpr (FULL) {
#pragma unroll
    for (int i = 0; i < SPLIT_SIZE; ++i)
      p[i] = __shfl_xor_sync(FULL_MASK, p[i], 1), q[i] = __shfl_xor_sync(FULL_MASK, q[i], 1);
    accumulate_moments(sums, q, p, __shfl_xor_sync(FULL_MASK, responsibility, 1));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
moments_fused(const Value* __restrict__ x, i64 n_rows, const Value* __restrict__ gaussians,
              const Value* __restrict__ weights, double* __restrict__ totals) {
  __shared__ Gaussian components[K];
  __shared__ Pack<Value, PACK> tile[TILE * PITCH / PACK];
  __shared__ Value log_densities[K * TILE];
  __shared__ Value warp_sums[BLOCK_SUMS];
  const int k = threadIdx.x / WARP_SIZE % K, lane = threadIdx.x % WARP_SIZE;
  const int thread_row = threadIdx.x / (K * WARP_SIZE) * ROWS * WARP_SIZE + lane;
  copy_records(components, gaussians, K);

  const int step = gridDim.x * TILE;
  i64 first_row = i64(blockIdx.x) * TILE;
  PrefetchBuffer next;
  next.load_tile(x, n_rows, first_row);
  while (first_row < n_rows) {
    Value sums[N_SUMS] = {};
#pragma unroll 1
    for (int tiles = 0; tiles < TILES_PER_FLUSH && first_row < n_rows; ++tiles, first_row += step) {
      next.store_tile(reinterpret_cast<Value*>(tile));
      __syncthreads();
      next.load_tile(x, n_rows, first_row + step);
      const int size = min_of<i64>(TILE, n_rows - first_row);
      Value whitened[ROWS][D], row_logs[ROWS], responsibilities[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const int row = thread_row + r * WARP_SIZE;
        // An out-of-range lane uses row 0 with responsibility 0, so it adds no NaN unless a valid row does.
        load_row(reinterpret_cast<const Value*>(tile) + (row < size ? row : 0) * PITCH, whitened[r]);
        responsibilities[r] = row < size;
        if (weights && row < size)
          responsibilities[r] = weights[(PRECOMPUTED ? k * n_rows : 0) + first_row + row];
      }
      components[k].whiten(whitened, row_logs);
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        if (!PRECOMPUTED) log_densities[k * TILE + thread_row + r * WARP_SIZE] = row_logs[r];
      __syncthreads();
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        if (!PRECOMPUTED) {
          const LogSumExp sum(log_densities + thread_row + r * WARP_SIZE, TILE, K);
          sums[N_SUMS - 1] += responsibilities[r] * sum.get_log_sum();
          responsibilities[r] *= sum.get_responsibility(row_logs[r]);
        }
        accumulate_row(sums, whitened[r], responsibilities[r]);
      }
    }
#pragma unroll
    for (int i = 0; i < N_SUMS; ++i) {
      const Value sum = reduce_group_sum<WARP_SIZE, LANES_PER_SUM>(sums[i]);
      if (lane < LANES_PER_SUM) warp_sums[(threadIdx.x / WARP_SIZE * LANES_PER_SUM + lane) * N_SUMS + i] = sum;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < BLOCK_SUMS; i += THREADS)
      totals[i64(blockIdx.x) * BLOCK_SUMS + i] += warp_sums[i];
  }
}
