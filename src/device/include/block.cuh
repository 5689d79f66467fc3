// Operations of a whole block. All its threads must call each together.
#pragma once
#include "warp.cuh"

template <class T>
struct Prefix {
  T before;  // The sum over lower threads.
  T total;
};

template <class T>
DEVICE Prefix<T> block_prefix_sum(T value) {
  __shared__ T warp_totals[WARP];
  T through = warp_scan(value);
  if (lane() == WARP - 1) warp_totals[warp_in_block()] = through;
  __syncthreads();
  T own = lane() < blockDim.x / WARP ? warp_totals[lane()] : 0;
  __syncthreads();
  T warps = warp_scan(own);
  return {T(from_lane(warps - own, warp_in_block()) + through - value), from_lane(warps, WARP - 1)};
}
