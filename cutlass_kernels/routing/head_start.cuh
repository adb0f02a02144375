// Routing and dispatch take some microseconds. Meanwhile the weights of the first few experts come into L2.
#pragma once

#include "common/copies.cuh"

namespace moe {

struct HeadStart {
  const char* weights;
  i64 expert_stride;
  int slots, bytes;  // how many experts, and how much of each in each block

  MOE_DEVICE void prefetch(int slot, int expert) const {
    if (slot < slots) prefetch_bytes(weights + expert * expert_stride + blockIdx.x * bytes, bytes);
  }
};

}  // namespace moe
