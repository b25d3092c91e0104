// The count of each key, for keys of any width with few distinct values.
//
// A block counts one span of the keys in a hash table in shared memory, then merges it into one in global
// memory. For each tile it first looks up the keys, and after a barrier inserts those that missed. Misses
// soon become rare, even for sorted keys, so a key costs one read and one increment.
//
//   keys  (n_keys,), fewer than 2^32
//   slot_keys, counts  (2^bits,), zeroed: each slot's key and its count
//   is_full  (1,), zeroed: set if an insertion failed, in which case the counts are invalid
#include "common.cuh"

constexpr int SHARED_BITS = 12, KEYS_PER_THREAD = 8, TILE = THREADS * KEYS_PER_THREAD;

template <int PROBES>
struct HashTable {
  u64* slot_keys;
  u32* counts;
  int bits;

  // Key 0 marks an empty slot, so slot 0 is reserved for that key.
  __device__ __forceinline__ u32 get_slot(u64 key, int probe) const {
    const u32 slot = (u32(key * 0x9E3779B97F4A7C15ull >> (64 - bits)) + probe) & ((1u << bits) - 1);
    return max_of<u32>(slot, key != 0);
  }

  __device__ __forceinline__ bool increment_if_present(u64 key) const {
#pragma unroll 1
    for (int probe = 0; probe < PROBES; ++probe) {
      const u32 slot = get_slot(key, probe);
      if (slot_keys[slot] == key) return atomicAdd(&counts[slot], 1u), true;
    }
    return false;
  }

  __device__ __forceinline__ bool insert(u64 key, u32 count) const {
#pragma unroll 1
    for (int probe = 0; probe < PROBES; ++probe) {
      const u32 slot = get_slot(key, probe);
      const u64 slot_key = atomicCAS(&slot_keys[slot], u64(0), key);
      if (slot_key == 0 || slot_key == key) return atomicAdd(&counts[slot], count), true;
    }
    return false;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
hash_counts(const Key* __restrict__ keys, i64 n_keys, int bits, u64* __restrict__ slot_keys,
            u32* __restrict__ counts, u32* __restrict__ is_full) {
  __shared__ u64 shared_keys[1 << SHARED_BITS];
  __shared__ u32 shared_counts[1 << SHARED_BITS];
  const HashTable<8> block_table{shared_keys, shared_counts, SHARED_BITS};
  const HashTable<64> global_table{slot_keys, counts, bits};
  for (int slot = threadIdx.x; slot < 1 << SHARED_BITS; slot += THREADS)
    shared_keys[slot] = 0, shared_counts[slot] = 0;
  __syncthreads();

  // A thread stops reading keys after a failed insertion, so the kernel exits early when the table is full.
  bool has_capacity = true;
  const i64 span = ceil_div(ceil_div(n_keys, TILE), gridDim.x) * TILE;
  for (i64 start = blockIdx.x * span; start < min_of((blockIdx.x + 1) * span, n_keys); start += TILE) {
    const Key* tile = keys + start + threadIdx.x;
    const int remaining = has_capacity ? min_of<i64>(TILE, n_keys - start) - threadIdx.x : 0;
    u64 tile_keys[KEYS_PER_THREAD];
#pragma unroll
    for (int j = 0; j < KEYS_PER_THREAD; ++j) tile_keys[j] = j * THREADS < remaining ? tile[j * THREADS] : 0;
    u32 miss_mask = 0;
#pragma unroll
    for (int j = 0; j < KEYS_PER_THREAD; ++j)
      if (j * THREADS < remaining && !block_table.increment_if_present(tile_keys[j])) miss_mask |= 1u << j;
    __syncthreads();
    for (; miss_mask && has_capacity; miss_mask &= miss_mask - 1) {
      const u64 key = tile[find_lowest_set_bit(miss_mask) * THREADS];
      has_capacity = block_table.insert(key, 1) || global_table.insert(key, 1);
    }
    __syncthreads();
  }

  for (int slot = threadIdx.x; slot < 1 << SHARED_BITS && has_capacity; slot += THREADS)
    if (shared_counts[slot]) has_capacity = global_table.insert(shared_keys[slot], shared_counts[slot]);
  if (!has_capacity) atomicMax(is_full, 1u);
}
