// Operations of a whole warp. All 32 lanes must call each together.
#pragma once
#include "base.cuh"

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = ~0u;

DEVICE u32 lane() { return threadIdx.x % WARP; }
DEVICE u32 warp_in_block() { return threadIdx.x / WARP; }
DEVICE u32 warp_in_grid() { return blockIdx.x * (blockDim.x / WARP) + warp_in_block(); }
DEVICE u32 lanes_below() { return (1u << lane()) - 1; }

DEVICE u32 ballot(bool vote) { return __ballot_sync(ALL_LANES, vote); }

template <class T>
DEVICE T from_lane(T value, u32 source) {
  return __shfl_sync(ALL_LANES, value, source);
}

// The previous lane's value, and `first` in lane 0.
template <class T>
DEVICE T from_previous_lane(T value, T first) {
  value = __shfl_up_sync(ALL_LANES, value, 1);
  return lane() ? value : first;
}

struct Sum {
  template <class T>
  DEVICE T operator()(T left, T right) const {
    return left + right;
  }
};

struct Max {
  template <class T>
  DEVICE T operator()(T left, T right) const {
    return left > right ? left : right;
  }
};

struct Min {
  template <class T>
  DEVICE T operator()(T left, T right) const {
    return left < right ? left : right;
  }
};

// The inclusive scan over the lanes.
template <class T, class Combine = Sum>
DEVICE T warp_scan(T value, Combine combine = {}) {
#pragma unroll
  for (u32 step = 1; step < WARP; step *= 2) {
    T earlier = __shfl_up_sync(ALL_LANES, value, step);
    if (lane() >= step) value = combine(earlier, value);
  }
  return value;
}

// The reduction over the lanes, in every lane.
template <class T, class Combine = Sum>
DEVICE T warp_reduce(T value, Combine combine = {}) {
#pragma unroll
  for (u32 step = 1; step < WARP; step *= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
  }
  return value;
}
