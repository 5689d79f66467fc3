// Inline PTX and whatever else only NVIDIA's compiler understands. The emulator replaces this file
// with tests/emulator/ptx.cuh, so the two change together.
#pragma once
#include "base.cuh"

// The block's dynamic shared memory.
template <class T>
DEVICE T* dynamic_shared() {
  extern __shared__ __align__(16) u8 dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

// Tells the compiler that a pointer read from a table is to global memory. Otherwise it must assume
// that a store through it may change shared memory.
template <class T>
DEVICE T* global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Starts to load the cache line at `address`.
DEVICE void prefetch(const void* address) { asm volatile("prefetch.L1 [%0];" ::"l"(address)); }
