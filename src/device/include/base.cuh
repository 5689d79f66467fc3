// What every kernel starts from: Rust's names for types, entry points and the error word.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using i128 = __int128;
using u128 = unsigned __int128;
using usize = u64;
using f32 = float;
using f64 = double;
template <class T>
using Ptr = T*;
template <class T, usize N>
using Array = T[N];

// Opens an entry point, given its block size and optionally the blocks that must fit on an SM. A
// kernel takes one struct, defined with `shared!`.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define DEVICE __device__ __forceinline__

template <class T>
DEVICE constexpr T div_ceil(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// Records a fault in an error word. The lowest item wins, so every run names the same one.
template <class Code>
DEVICE void report(u64* word, u32 item, Code code) {
  atomicMax(word, ~(u64(item) << 32 | u32(code)));
}

// The last index below `count` whose key is at most `value`, or 0. Keys ascend.
template <class Value, class Key>
DEVICE u32 last_at_most(u32 count, Value value, Key key) {
  u32 low = 0;
  while (count > 1) {
    u32 half = count / 2;
    if (key(low + half) <= value) low += half;
    count -= half;
  }
  return low;
}
