// Dispatch for up to 64 tokens, which each block of the stream kernel repeats for itself in shared memory.
//
// Each expert gets a mask of the tokens that chose it, and a row for each bit. So a token that names an expert twice
// has one row for both slots. A group is an expert with rows.
#pragma once

#include "common/lanes.cuh"

namespace moe {

template <int kMaxSlots, int kThreads>
struct BlockDispatch {
  // Needed only while `run` runs.
  struct Scratch {
    u32 masks[4096][2];
    short first_rows[4096];
    short ids[kMaxSlots];
    int warp_sums[32];
  };

  int groups;
  short experts[kMaxSlots];         // of each group
  short first_rows[kMaxSlots + 1];  // of each group, and the end of the last
  short tokens[kMaxSlots];          // of each row; with bytes, ptxas takes the consumers for divergent

  // The block must synchronise after `clear`, and after all calls of `add`.
  static MOE_DEVICE void clear(Scratch& scratch, int experts) {
    for (int e = threadIdx.x; e < experts; e += kThreads) scratch.masks[e][0] = scratch.masks[e][1] = 0;
  }

  static MOE_DEVICE void add(Scratch& scratch, int slot, int token, int expert) {
    scratch.ids[slot] = expert;
    if (expert >= 0) atomicOr(&scratch.masks[expert][token / 32], 1u << token % 32);
  }

  // Writes each slot's row, or -1, to `rows` unless that is null. The block must synchronise afterwards.
  MOE_DEVICE void run(Scratch& scratch, int num_experts, int slots, int top_k, int* rows) {
    const auto mask = [&](int expert) { return u64(scratch.masks[expert][1]) << 32 | scratch.masks[expert][0]; };
    // One scan counts groups in the high half of an int and rows in the low half.
    const auto size = [&](int expert) { return mask(expert) ? (1 << 16) + __popcll(mask(expert)) : 0; };
    const int each = ceil_div(num_experts, kThreads);
    const int first = threadIdx.x * each, end = min(first + each, num_experts);
    int mine = 0;
#pragma unroll 1
    for (int e = first; e < end; ++e) mine += size(e);
    auto [before, total] = block_prefix_sum(mine, scratch.warp_sums);
#pragma unroll 1
    for (int e = first; e < end; before += size(e++)) {
      if (!mask(e)) continue;
      experts[before >> 16] = e;
      first_rows[before >> 16] = scratch.first_rows[e] = before & 0xffff;
    }
    if (threadIdx.x == 0) groups = total >> 16, first_rows[total >> 16] = total & 0xffff;
    __syncthreads();
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slots; slot += kThreads) {
      const int expert = scratch.ids[slot], token = slot / top_k;
      const int row = expert < 0 ? -1 : scratch.first_rows[expert] + __popcll(mask(expert) & ((1ull << token) - 1));
      if (row >= 0) tokens[row] = token;
      if (rows) rows[slot] = row;
    }
  }
};

}  // namespace moe
