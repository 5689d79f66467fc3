// Stands in for src/device/include/ptx.cuh.
#pragma once
#include "base.cuh"

template <class T>
T* dynamic_shared() {
  return reinterpret_cast<T*>(emulator::runtime->dynamic_shared);
}

template <class T>
T* global(T* pointer) {
  return pointer;
}

inline void prefetch(const void* address) { *static_cast<const volatile u8*>(address); }

inline void start_copy(uint4* to, const uint4* from) { *to = *from; }
inline void finish_copies() {}

inline void raise_flag(u32* flag) { *flag = 1; }

// Blocks run one at a time, so a wait would never end.
inline void await_flag(const u32* flag) {
  if (!*flag) __builtin_trap();
}
