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

// Starts copying 16 aligned bytes from global to shared memory, past the registers where the card
// can. They are there once the same thread has called `finish_copies`.
DEVICE void start_copy(uint4* to, const uint4* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(to))),
               "l"(from)
               : "memory");
#else
  *to = *global(from);
#endif
}

DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Sets a flag in global memory, after all writes that this thread has made or met at a barrier.
DEVICE void raise_flag(u32* flag) {
  asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag) : "memory");
}

// Waits for such a flag. Later reads see what was written before it.
DEVICE void await_flag(const u32* flag) {
  // An acquiring load empties the SM's cache, so it is not the one to poll with.
  while (!*static_cast<const volatile u32*>(flag)) __nanosleep(40);
  [[maybe_unused]] u32 raised;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
}
