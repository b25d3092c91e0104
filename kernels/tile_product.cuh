// A block's tile of (centred rows) x (a column panel of a matrix), kept in registers for the kernel to reduce.
//
// The tile has THREADS rows and PANEL columns. A group of 8 lanes computes 8 rows, and each lane COLUMNS of
// their columns, so 16 values loaded from shared memory supply 64 float32 multiply-adds.
//
//   panel  (D padded with zeros to a multiple of CHUNK, PANEL)

constexpr int GROUP_SIZE = 8;
constexpr int REALS_PER_LOAD = 16 / sizeof(Real);
constexpr int COLUMNS = PANEL / GROUP_SIZE;
constexpr int PANEL_SIZE = ceil_div(D, CHUNK) * CHUNK * PANEL;
static_assert(COLUMNS % REALS_PER_LOAD == 0 && CHUNK % PACK == 0,
              "tile sizes must be multiples of the load size");

// CHUNK features of the tile's rows, transposed, and of the panel. The padding avoids bank conflicts.
struct alignas(16) SharedChunk {
  Real rows[CHUNK][THREADS + REALS_PER_LOAD];
  Real panel[CHUNK][PANEL];
};

__device__ __forceinline__ int get_tile_row(int r) { return threadIdx.x / GROUP_SIZE * GROUP_SIZE + r; }

// A group's loads are contiguous, which avoids bank conflicts.
__device__ __forceinline__ int get_panel_column(int c) {
  return (c / REALS_PER_LOAD * GROUP_SIZE + threadIdx.x % GROUP_SIZE) * REALS_PER_LOAD + c % REALS_PER_LOAD;
}

template <class CentreFunction>
__device__ __forceinline__ void load_chunk(SharedChunk& chunk, const Value* __restrict__ x, i64 n_rows,
                                           CentreFunction centre_value, const Real* __restrict__ panel,
                                           int first_feature) {
  constexpr int LANES_PER_ROW = CHUNK / PACK;
  const int feature = threadIdx.x % LANES_PER_ROW * PACK, d = first_feature + feature;
#pragma unroll 4
  for (int step = 0; step < LANES_PER_ROW; ++step) {
    const int row = (step * THREADS + threadIdx.x) / LANES_PER_ROW;
    const int clamped_column = min_of(d, D - PACK);
    const auto pack =
        load_pack<PACK>(x + min_of(i64(blockIdx.x) * THREADS + row, n_rows - 1) * D + clamped_column);
#pragma unroll
    for (int j = 0; j < PACK; ++j)
      chunk.rows[feature + j][row] = d < D ? centre_value(pack.data[j], clamped_column + j) : Real(0);
  }
  for (int i = threadIdx.x * REALS_PER_LOAD; i < CHUNK * PANEL; i += THREADS * REALS_PER_LOAD)
    store_pack(&chunk.panel[i / PANEL][i % PANEL],
               load_pack<REALS_PER_LOAD>(panel + first_feature * PANEL + i));
}

// Accumulates the products over the first n_features. Returns the sum of their squares in row threadIdx.x.
template <class CentreFunction>
__device__ __forceinline__ Real accumulate_products(Real (&products)[GROUP_SIZE][COLUMNS], SharedChunk& chunk,
                                                    const Value* __restrict__ x, i64 n_rows,
                                                    CentreFunction centre_value,
                                                    const Real* __restrict__ panel, int n_features) {
  Real squares = 0;
#pragma unroll 1
  for (int first_feature = 0; first_feature < n_features; first_feature += CHUNK) {
    load_chunk(chunk, x, n_rows, centre_value, panel, first_feature);
    __syncthreads();
#pragma unroll 4
    for (int d = 0; d < CHUNK; ++d) {
      const auto left = load_pack<GROUP_SIZE>(&chunk.rows[d][get_tile_row(0)]);
#pragma unroll
      for (int c = 0; c < COLUMNS; c += REALS_PER_LOAD) {
        const auto right = load_pack<REALS_PER_LOAD>(&chunk.panel[d][get_panel_column(c)]);
#pragma unroll
        for (int i = 0; i < GROUP_SIZE * REALS_PER_LOAD; ++i)
          products[i % GROUP_SIZE][c + i / GROUP_SIZE] +=
              left.data[i % GROUP_SIZE] * right.data[i / GROUP_SIZE];
      }
      squares += chunk.rows[d][threadIdx.x] * chunk.rows[d][threadIdx.x];
    }
    __syncthreads();
  }
  return squares;
}

// Reduces each of a group's rows across its lanes, and returns the sum for row threadIdx.x.
__device__ __forceinline__ Real reduce_row_sums(const Real (&sums)[GROUP_SIZE]) {
  Real row_sum = 0;
#pragma unroll
  for (int r = 0; r < GROUP_SIZE; ++r) {
    const Real sum = reduce_group_sum<GROUP_SIZE>(sums[r]);
    if (threadIdx.x % GROUP_SIZE == r) row_sum = sum;
  }
  return row_sum;
}
