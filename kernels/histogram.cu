// bins[key] = the count of key.
//
// Atomics on one address serialise, and a pool often has nearly all its rows in one cell. So a thread counts
// its most frequent key in a register, and a block counts the others in shared memory. If the key space does
// not fit there (HASHED), a slot is assigned to the first key that hashes to it. Frequent keys tend to occur
// first, so mostly rare keys are counted in global memory.
//
//   keys  (n_keys,), fewer than 2^32      bins  (key space,), zeroed
//   shared memory: n_slots counts, then, if HASHED, n_slots keys
#include "common.cuh"

constexpr int PACK = 16 / sizeof(Key);
constexpr u32 EMPTY_KEY = 0xffffffffu;

struct Counter {
  u32 *counts, *slot_keys, *bins;
  u32 n_slots;

  __device__ __forceinline__ void add_count(u32 key, u32 count) const {
    if constexpr (HASHED) {
      const u32 slot = u64(key * 0x9E3779B1u) * n_slots >> 32;
      const u32 slot_key = atomicCAS(&slot_keys[slot], EMPTY_KEY, key);
      if (slot_key == key || slot_key == EMPTY_KEY) atomicAdd(&counts[slot], count);
      else atomicAdd(&bins[key], count);
    } else {
      atomicAdd(&counts[key], count);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
histogram(const Key* __restrict__ keys, i64 n_keys, u32 n_slots, u32* __restrict__ bins) {
  extern __shared__ u32 table[];
  const Counter counter{table, table + n_slots, bins, n_slots};
  for (u32 slot = threadIdx.x; slot < n_slots; slot += THREADS) {
    counter.counts[slot] = 0;
    if constexpr (HASHED) counter.slot_keys[slot] = EMPTY_KEY;
  }
  __syncthreads();

  const i64 step = i64(gridDim.x) * THREADS * PACK;
  i64 index = get_global_thread_index() * PACK;
  u32 hot_key = index < n_keys ? keys[index] : 0, hot_count = 0;
  for (; index + (UNROLL - 1) * step + PACK <= n_keys; index += UNROLL * step) {
    Pack<Key, PACK> packs[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) packs[u] = load_pack<PACK>(keys + index + u * step);
    u32 matches = 0;
#pragma unroll
    for (int i = 0; i < UNROLL * PACK; ++i) {
      const u32 key = packs[i / PACK].data[i % PACK];
      if (key == hot_key) ++matches;
      else counter.add_count(key, 1);
    }
    hot_count += matches;
    if (4 * matches < UNROLL * PACK) {
      if (hot_count) counter.add_count(hot_key, hot_count);
      hot_key = packs[UNROLL - 1].data[PACK - 1], hot_count = 0;
    }
  }
  for (; index < n_keys; index += step) {
    for (i64 i = index; i < min_of(index + PACK, n_keys); ++i) {
      if (keys[i] == hot_key) ++hot_count;
      else counter.add_count(keys[i], 1);
    }
  }
  if (hot_count) counter.add_count(hot_key, hot_count);
  __syncthreads();

  for (u32 slot = threadIdx.x; slot < n_slots; slot += THREADS)
    if (counter.counts[slot]) atomicAdd(&bins[HASHED ? counter.slot_keys[slot] : slot], counter.counts[slot]);
}
