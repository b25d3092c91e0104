// Selects the rows whose random word is at most their cell's threshold. The word is defined in hashing.py:
// (the lane's word xor the tile's mask) * the tile's odd factor, with 2^16 lanes per tile.
//
// A thread caches the words of LANES_PER_THREAD lanes and loops over tiles, so a row's word costs two integer
// operations. Its key is loaded only if the word is at most max_threshold, and the binary search for its cell
// runs only if the word is also at most the bound in the key's slot, which is rare.
//
//   keys        (n_rows,), fewer than 2^31, of the pool's rows starting at first_row
//   bounds      the table of ThresholdBounds in hash_table.py, with its multiplier and shift
//   cells, thresholds  (n_cells,), ascending by cell
//   rows        (capacity,), unordered. n_selected, zeroed, keeps counting past capacity.
#include "common.cuh"

constexpr int LANE_BITS = 16;
constexpr int BLOCKS_PER_TILE = (1 << LANE_BITS) / (THREADS * LANES_PER_THREAD);
static_assert(BLOCKS_PER_TILE * THREADS * LANES_PER_THREAD == 1 << LANE_BITS, "blocks must divide a tile");

__device__ __forceinline__ u64 compute_splitmix64(u64 salt, u64 counter) {
  u64 z = (counter + 1) * 0x9E3779B97F4A7C15ull + salt;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}

__device__ __forceinline__ u32 find_cell_index(Key key, const Key* __restrict__ cells, u32 n_cells) {
  u32 index = 0;
  for (u32 remaining = n_cells; remaining > 1; remaining -= remaining / 2)
    if (cells[index + remaining / 2] <= key) index += remaining / 2;
  return index;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
draw_filter(const Key* __restrict__ keys, int n_rows, i64 first_row, u64 lane_salt, u64 tile_salt,
            u32 max_threshold, const u32* __restrict__ bounds, u64 multiplier, int shift,
            const Key* __restrict__ cells, u32 n_cells, const u32* __restrict__ thresholds,
            i64* __restrict__ rows, u64 capacity, u64* __restrict__ n_selected) {
  const int first_lane = blockIdx.x % BLOCKS_PER_TILE * THREADS * LANES_PER_THREAD + threadIdx.x;
  // The identity shuffle is an optimisation barrier. Without it the compiler recomputes the hash for every
  // tile, to save a register.
  u32 lane_words[LANES_PER_THREAD];
#pragma unroll
  for (int j = 0; j < LANES_PER_THREAD; ++j)
    lane_words[j] = __shfl_sync(FULL_MASK, u32(compute_splitmix64(lane_salt, first_lane + j * THREADS) >> 32),
                                threadIdx.x);

  for (i64 tile = (first_row >> LANE_BITS) + blockIdx.x / BLOCKS_PER_TILE;
       (tile << LANE_BITS) < first_row + n_rows; tile += gridDim.x / BLOCKS_PER_TILE) {
    const u64 mixed = compute_splitmix64(tile_salt, tile);
    const u32 mask = u32(mixed), factor = u32(mixed >> 32) | 1;
    const i64 start = (tile << LANE_BITS) + first_lane - first_row;
    const auto is_in_range = [=](int j) { return u32(start) + j * THREADS < u32(n_rows); };
    // Separate loops, so that the loads of each are in flight concurrently.
    u32 words[LANES_PER_THREAD], candidates = 0;
    Key row_keys[LANES_PER_THREAD];
#pragma unroll
    for (int j = 0; j < LANES_PER_THREAD; ++j) {
      words[j] = (lane_words[j] ^ mask) * factor;
      row_keys[j] = words[j] <= max_threshold && is_in_range(j) ? keys[start + j * THREADS] : 0;
    }
#pragma unroll
    for (int j = 0; j < LANES_PER_THREAD; ++j) {
      const u32 slot = sizeof(Key) == 2 ? row_keys[j] : row_keys[j] * multiplier >> shift;
      if (words[j] <= bounds[slot]) candidates |= 1u << j;
    }
    for (; candidates; candidates &= candidates - 1) {
      const int j = find_lowest_set_bit(candidates);
      const u32 word = (u32(compute_splitmix64(lane_salt, first_lane + j * THREADS) >> 32) ^ mask) * factor;
      if (!is_in_range(j) || word > thresholds[find_cell_index(keys[start + j * THREADS], cells, n_cells)])
        continue;
      const u64 index = atomicAdd(n_selected, u64(1));
      if (index < capacity) rows[index] = start + j * THREADS;
    }
  }
}
