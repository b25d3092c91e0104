// The subset of CUDA C++ that the kernels use, for g++. runtime.cpp runs the threads and checks each access.

#define __global__ __attribute__((noinline))
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, ...) __attribute__((used))
#define __shared__ static __attribute__((used, section("cuda_shared")))
#define UNCHECKED __attribute__((no_sanitize("thread")))

extern "C" {
// Constant for the lifetime of a thread.
__attribute__((const)) unsigned emulated_thread();
__attribute__((const)) unsigned emulated_block();
__attribute__((const)) unsigned emulated_grid();
__attribute__((const)) void* emulated_dynamic_shared();
void emulated_barrier(int line);
const unsigned long long* emulated_exchange(unsigned mask, unsigned long long value, int line);
void emulated_atomic(void* address, unsigned long size);

double exp(double);
double exp2(double);
double log(double);
float exp2f(float);
float fabsf(float);
float rintf(float);
}
inline float exp(float value) { return __builtin_expf(value); }
inline float log(float value) { return __builtin_logf(value); }

struct Index {
  unsigned x;
};
#define threadIdx (Index{emulated_thread()})
#define blockIdx (Index{emulated_block()})
#define gridDim (Index{emulated_grid()})

template <class T>
UNCHECKED T shuffle_value(unsigned mask, T value, int lane, int line) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulated_exchange(mask, bits, line)[lane % 32];
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

UNCHECKED inline unsigned compute_ballot(unsigned mask, bool predicate, int line) {
  const unsigned long long* votes = emulated_exchange(mask, predicate, line);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(votes[lane]) << lane;
  return ballot;
}

#define __syncthreads() emulated_barrier(__LINE__)
#define __shfl_sync(mask, value, lane) shuffle_value(mask, value, lane, __LINE__)
#define __shfl_xor_sync(mask, value, step) shuffle_value(mask, value, threadIdx.x ^ (step), __LINE__)
#define __ballot_sync(mask, predicate) compute_ballot(mask, predicate, __LINE__)

inline int __popc(unsigned bits) {
  int count = 0;
  for (; bits; bits &= bits - 1) ++count;
  return count;
}

#define ATOMIC(name, updated, ...)                          \
  template <class T>                                        \
  UNCHECKED T name(T* address, __VA_ARGS__) {               \
    emulated_atomic(address, sizeof(T));                    \
    const T old = *address;                                 \
    *address = updated;                                     \
    return old;                                             \
  }
ATOMIC(atomicAdd, old + value, T value)
ATOMIC(atomicMin, value < old ? value : old, T value)
ATOMIC(atomicMax, value > old ? value : old, T value)
ATOMIC(atomicCAS, old == expected ? value : old, T expected, T value)

// Conversions on a GPU saturate, and map NaN to 0.
inline unsigned __double2uint_rz(double value) {
  return value >= 4294967295.0 ? ~0u : value > 0 ? unsigned(value) : 0;
}
inline unsigned __float2uint_rz(float value) { return __double2uint_rz(value); }

inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float copysignf(float size, float sign) { return __builtin_copysignf(size, sign); }
inline float fminf(float a, float b) { return b < a || a != a ? b : a; }
inline float fmaxf(float a, float b) { return b > a || a != a ? b : a; }
template <class T>
T fmin(T a, T b) { return b < a || a != a ? b : a; }
template <class T>
T fabs(T a) { return a < 0 ? -a : a; }
inline float ceil(float value) { return __builtin_ceilf(value); }
inline double ceil(double value) { return __builtin_ceil(value); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline float nanf(const char*) { return __builtin_nanf(""); }
inline float __logf(float value) { return __builtin_logf(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return __builtin_sqrtf(a); }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }

// compiler.py rewrites inline PTX as calls to these functions.
inline double ptx_cvt(float a) { return a; }
inline unsigned ptx_set(float a, float b) { return a == b ? ~0u : 0; }
inline float ptx_sub(float a, float b) { return a - b; }
inline float ptx_mul(float a, float b) { return a * b; }

// A kernel parameter's NumPy type code, prefixed by "r" (const pointer), "w" (pointer) or "-" (scalar).
template <class T>
struct TypeCode {
  static constexpr char text[3] = {'-', T(0.5) != 0 ? 'f' : T(-1) < 0 ? 'i' : 'u', char('0' + sizeof(T))};
};
template <class T>
struct TypeCode<T*> {
  static constexpr char text[3] = {'w', TypeCode<T>::text[1], TypeCode<T>::text[2]};
};
template <class T>
struct TypeCode<const T*> {
  static constexpr char text[3] = {'r', TypeCode<T>::text[1], TypeCode<T>::text[2]};
};

template <class... Parameters>
UNCHECKED void write_signature(void (*)(Parameters...), char* out) {
  ((__builtin_memcpy(out, TypeCode<Parameters>::text, 3), out += 3), ...);
}

template <class... Parameters>
struct Caller {
  template <int... I>
  UNCHECKED static void call_kernel(void (*kernel)(Parameters...), unsigned long long* arguments) {
    kernel(*reinterpret_cast<Parameters*>(arguments + I)...);
  }
};

template <class... Parameters>
UNCHECKED void call_kernel(void (*kernel)(Parameters...), unsigned long long* arguments) {
  Caller<Parameters...>::template call_kernel<__integer_pack(int(sizeof...(Parameters)))...>(kernel, arguments);
}

#define EXPORT_KERNEL(name)                                                                          \
  __shared__ char emulated_anchor[0];                                                                \
  extern "C" __attribute__((visibility("hidden"))) char __start_cuda_shared[], __stop_cuda_shared[]; \
  extern "C" UNCHECKED void emulated_signature(char* out) { write_signature(name, out); }                      \
  extern "C" UNCHECKED void emulated_entry(unsigned long long* arguments) { call_kernel(name, arguments); } \
  extern "C" UNCHECKED char* emulated_shared_start() { return __start_cuda_shared; }                 \
  extern "C" UNCHECKED long emulated_shared_size() { return __stop_cuda_shared - __start_cuda_shared; }
