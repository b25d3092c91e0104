// Helpers for every kernel. The loader prepends a kernel's types and constants (Value, D, THREADS, ...), so
// each specialisation is compiled with known loop bounds.
//
// Every pointer argument is aligned to 16 bytes, and every matrix is row-major.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP_SIZE = 32;
[[maybe_unused]] constexpr u32 FULL_MASK = 0xffffffffu;
static_assert(THREADS % WARP_SIZE == 0, "shuffles and votes need whole warps");

template <class T>
__device__ constexpr T min_of(T a, T b) { return b < a ? b : a; }

template <class T>
__device__ constexpr T max_of(T a, T b) { return b > a ? b : a; }

template <class T>
__device__ constexpr T ceil_div(T a, int b) { return (a + b - 1) / b; }

// N contiguous values, for vectorised loads and stores.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T data[N];
};

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* source) {
  return *reinterpret_cast<const Pack<T, N>*>(source);
}

template <int N, class T>
__device__ __forceinline__ void store_pack(T* target, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(target) = pack;
}

// The largest pack size, up to 16 bytes, that keeps every row of `length` values aligned.
template <class T>
__device__ constexpr int choose_pack_size(int length) {
  int size = 16 / sizeof(T);
  while (length % size) size /= 2;
  return size;
}

// Block-wide copy of `count` records, each a multiple of 16 bytes, to shared memory. The caller synchronises.
template <class Record, class T>
__device__ __forceinline__ void copy_records(Record* target, const T* __restrict__ source, int count) {
  constexpr int N = 16 / sizeof(T);
#pragma unroll 1
  for (int i = threadIdx.x * N; i < count * int(sizeof(Record) / sizeof(T)); i += THREADS * N)
    store_pack(reinterpret_cast<T*>(target) + i, load_pack<N>(source + i));
}

// All-reduce: the sum over every STRIDE-th lane of each aligned group of GROUP_SIZE lanes.
template <int GROUP_SIZE, int STRIDE = 1, class T>
__device__ __forceinline__ T reduce_group_sum(T value) {
#pragma unroll
  for (int lane_mask = GROUP_SIZE / 2; lane_mask >= STRIDE; lane_mask /= 2)
    value += __shfl_xor_sync(FULL_MASK, value, lane_mask);
  return value;
}

__device__ __forceinline__ i64 get_global_thread_index() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

[[maybe_unused]] __device__ __forceinline__ int find_lowest_set_bit(u32 bits) {
  return __popc(~bits & (bits - 1));
}
