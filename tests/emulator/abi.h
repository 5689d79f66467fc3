// What a compiled module and the emulated driver know of each other.
#pragma once

namespace emulator {

struct Index {
  unsigned x, y, z;
};

// The running thread's view of the device.
struct Runtime {
  Index thread, block, block_size, grid_size;
  unsigned char* dynamic_shared;
  // Waits for the warp's other lanes, and returns all 32 values. Lanes must agree on `operation`.
  const unsigned long long* (*exchange)(const char* operation, unsigned mask,
                                        unsigned long long value);
  // Waits for the block's other threads, and returns how many of them voted yes.
  unsigned (*barrier)(bool vote);
};

// A module exports one of these for each kernel, as `NAME_entry`.
struct Entry {
  void (*run)(Runtime* runtime, const void* arguments);
  unsigned long argument_size;
  // The module's zero-initialised data, which is where `__shared__` variables live.
  char *shared_begin, *shared_end;
};

}  // namespace emulator
