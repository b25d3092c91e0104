// Vectorised loads of the rows of an (n_rows, D) matrix of Value.
#include "common.cuh"

constexpr int PACK = choose_pack_size<Value>(D);
[[maybe_unused]] constexpr int PACKS_PER_ROW = D / PACK;

template <class T>
__device__ __forceinline__ void load_row(const Value* source, T (&row)[D]) {
#pragma unroll
  for (int d = 0; d < D; d += PACK) {
    const auto pack = load_pack<PACK>(source + d);
#pragma unroll
    for (int j = 0; j < PACK; ++j) row[d + j] = pack.data[j];
  }
}

template <class T>
__device__ __forceinline__ void store_row(T* target, const T (&row)[D]) {
#pragma unroll
  for (int d = 0; d < D; d += PACK) {
    Pack<T, PACK> pack;
#pragma unroll
    for (int j = 0; j < PACK; ++j) pack.data[j] = row[d + j];
    store_pack(target + d, pack);
  }
}
