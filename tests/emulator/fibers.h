// Runs a kernel launch on the calling thread.
#pragma once
#include <cstddef>

#include "abi.h"

namespace emulator {

constexpr unsigned char POISON = 0xA5;

struct Launch {
  const char* name;
  const Entry* entry;
  unsigned blocks, threads, shared_bytes;
  const void* arguments;
};

// Not re-entrant: the driver's lock must be held.
void run(const Launch& launch);

// Memory that ends within `alignment` bytes of a page that faults, and starts after another.
unsigned char* map_guarded(size_t size, size_t alignment);
void unmap_guarded(void* start, size_t size);

[[noreturn]] void fail(const char* what);

}  // namespace emulator
