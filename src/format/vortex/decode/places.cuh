// From the host's tables to addresses and work.
#pragma once
#include "ptx.cuh"
#include "vortex_tables.cuh"

template <class T>
DEVICE T* address(u8* const* spaces, Place place) {
  return global(reinterpret_cast<T*>(spaces[u32(place.space)] + place.offset));
}

DEVICE bool exists(Place place) { return place.space != Space::Nowhere; }

// The task of a launch's warp or block.
template <class Task>
DEVICE const Task& task_of(const Task* tasks, u32 count, u32 worker) {
  return tasks[last_at_most(count, worker, [&](u32 i) { return tasks[i].rows.first_worker; })];
}
