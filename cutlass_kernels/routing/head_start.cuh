// Routing and dispatch take a while. Meanwhile some weights of the first slots' experts come into L2.
#pragma once

#include "common/copies.cuh"

namespace moe {

struct HeadStart {
  const char* weights;
  i64 expert_stride;
  int slots, bytes;  // of each slot, in each block

  MOE_DEVICE void prefetch(int slot, int expert) const {
    if (slot < slots) prefetch_bytes(weights + expert * expert_stride + blockIdx.x * bytes, bytes);
  }
};

}  // namespace moe
