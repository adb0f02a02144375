// A consumer thread's share of a tile, in the tensor cores' layout.
#pragma once

#include "common/lanes.cuh"

namespace moe {

template <int kTokens>
struct Accumulators {
  static constexpr int kOctets = kTokens / 8;
  float blocks[2][kTokens / 2];

  // Row 16 * (warp % 4) + 8 * half + lane / 4 of the block, for token 8 * octet + 2 * (lane % 4) + i.
  MOE_DEVICE float& at(int block, int half, int octet, int i) { return blocks[block][4 * octet + 2 * half + i]; }
};

}  // namespace moe
