// CUDA C++'s built-ins for the host compiler. One thread runs at a time, so atomics are plain.
#pragma once
#include "abi.h"

#define __CUDA_ARCH__ 750
#define __global__
#define __device__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define threadIdx (emulator::runtime->thread)
#define blockIdx (emulator::runtime->block)
#define blockDim (emulator::runtime->block_size)
#define gridDim (emulator::runtime->grid_size)

extern "C" char __bss_start[], _end[];

namespace emulator {

// Not in .bss, which is poisoned before each block.
__attribute__((section(".data"))) static Runtime* runtime;

template <class Arguments>
Arguments arguments_of(void (*)(Arguments));

template <auto kernel>
constexpr Entry entry() {
  using Arguments = decltype(arguments_of(kernel));
  auto run = [](Runtime* given, const void* arguments) {
    runtime = given;
    kernel(*static_cast<const Arguments*>(arguments));
  };
  return {run, sizeof(Arguments), __bss_start, _end};
}

inline unsigned lane() { return threadIdx.x % 32; }

template <class T>
T shuffle(const char* operation, unsigned mask, T value, unsigned source) {
  static_assert(sizeof(T) <= 8);
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  __builtin_memcpy(&value, runtime->exchange(operation, mask, bits) + source, sizeof value);
  return value;
}

template <class T>
struct Same {
  using Type = T;
};

}  // namespace emulator

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) ulonglong2 {
  unsigned long long x, y;
};

inline void __syncthreads() { emulator::runtime->barrier(false); }
inline void __barrier_sync(unsigned) { __syncthreads(); }
inline int __syncthreads_count(int vote) { return emulator::runtime->barrier(vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::runtime->exchange("sync", mask, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}

inline unsigned __match_any_sync(unsigned mask, unsigned long long value) {
  const unsigned long long* values = emulator::runtime->exchange("match", mask, value);
  unsigned same = 0;
  for (unsigned lane = 0; lane < 32; lane++) same |= unsigned(values[lane] == value) << lane;
  return same;
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  const unsigned long long* votes = emulator::runtime->exchange("ballot", mask, vote != 0);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < 32; lane++) bits |= votes[lane] << lane;
  return bits;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned source, unsigned width = 32) {
  return emulator::shuffle("shuffle", mask, value, (emulator::lane() & -width) + source % width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step, unsigned width = 32) {
  unsigned lane = emulator::lane();
  return emulator::shuffle("shuffle up", mask, value, lane % width >= step ? lane - step : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned step, unsigned width = 32) {
  unsigned lane = emulator::lane();
  unsigned source = lane % width + step < width ? lane + step : lane;
  return emulator::shuffle("shuffle down", mask, value, source);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned flip) {
  return emulator::shuffle("shuffle xor", mask, value, (emulator::lane() ^ flip) % 32);
}

#define EMULATE_ATOMIC(name, result)                           \
  template <class T>                                           \
  T name(T* address, typename emulator::Same<T>::Type value) { \
    T old = *address;                                          \
    *address = result;                                         \
    return old;                                                \
  }
EMULATE_ATOMIC(atomicAdd, old + value)
EMULATE_ATOMIC(atomicOr, old | value)
EMULATE_ATOMIC(atomicAnd, old& value)
EMULATE_ATOMIC(atomicMin, old < value ? old : value)
EMULATE_ATOMIC(atomicMax, old > value ? old : value)
EMULATE_ATOMIC(atomicExch, value)

template <class T>
T atomicCAS(T* address, typename emulator::Same<T>::Type expected,
            typename emulator::Same<T>::Type value) {
  T old = *address;
  if (old == expected) *address = value;
  return old;
}

template <class A, class B>
constexpr auto min(A left, B right) -> decltype(left + right) {
  using Both = decltype(left + right);
  return Both(left) < Both(right) ? left : right;
}
template <class A, class B>
constexpr auto max(A left, B right) -> decltype(left + right) {
  using Both = decltype(left + right);
  return Both(left) > Both(right) ? left : right;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline double sqrt(double value) { return __builtin_sqrt(value); }
inline double floor(double value) { return __builtin_floor(value); }
inline double ceil(double value) { return __builtin_ceil(value); }
inline double trunc(double value) { return __builtin_trunc(value); }
inline double round(double value) { return __builtin_round(value); }
inline double fmod(double left, double right) { return __builtin_fmod(left, right); }
inline double scalbn(double value, int exponent) { return __builtin_scalbn(value, exponent); }

inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __popcll(unsigned long long value) { return __builtin_popcountll(value); }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline int __ffsll(unsigned long long value) { return __builtin_ffsll(value); }
inline int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
inline int __clzll(unsigned long long value) { return value ? __builtin_clzll(value) : 64; }
inline unsigned __umulhi(unsigned left, unsigned right) { return 1ull * left * right >> 32; }
inline unsigned long long __umul64hi(unsigned long long left, unsigned long long right) {
  return static_cast<unsigned __int128>(left) * right >> 64;
}
inline unsigned __brev(unsigned value) {
  unsigned reversed = 0;
  for (unsigned bit = 0; bit < 32; bit++) reversed |= (value >> bit & 1) << (31 - bit);
  return reversed;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) >> min(shift, 32u);
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift % 32);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift % 32);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned long long bytes = 1ull * high << 32 | low;
  unsigned picked = 0;
  for (unsigned i = 0; i < 4; i++) picked |= (bytes >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
  return picked;
}
