// Top-k and dispatch for up to 8 tokens, which each block of the strip kernel repeats for itself in shared memory.
//
// A group is an expert that some token chose. Groups are numbered in the order of their first slots. If a token names an
// expert twice, the first of those slots takes both weights, and the other is dead.
#pragma once

#include "routing/head_start.cuh"
#include "routing/rule.cuh"

namespace moe {

inline constexpr int kStripTokens = 8;

template <int kMaxSlots>
struct Slots {
  static_assert(kMaxSlots <= 128);
  struct alignas(8) Choices {
    signed char slots[kStripTokens];  // each token's slot for one expert, or -1
  };

  Choices choices[kMaxSlots];               // of each group
  short experts[kMaxSlots];                 // of each group
  short ids[kMaxSlots];                     // of each slot; -1 if it is dead
  float weights[kMaxSlots + kStripTokens];  // of each slot, then each token's for the shared expert

  // `by_expert` is needed only until `number` has run. The block must synchronise after `clear`, `add` and `number`.
  static MOE_DEVICE void clear(Choices* by_expert, int experts) {
    for (int e = threadIdx.x; e < experts; e += blockDim.x) reinterpret_cast<u64*>(by_expert)[e] = ~0ull;
  }

  MOE_DEVICE void add(Choices* by_expert, int slot, int token, int expert) {
    ids[slot] = expert;
    if (expert >= 0) by_expert[expert].slots[token] = slot;
  }

  MOE_DEVICE void add_alone(int slot, int expert) {
    experts[slot] = expert, reinterpret_cast<u64*>(choices)[slot] = ~0xffull | slot;
  }

  // In a whole warp, for ids and weights that a user gave.
  MOE_DEVICE void add_given(Choices* by_expert, int token, int top_k, int experts, const void* given_ids,
                            Dtype ids_dtype, const void* given_weights, Dtype weights_dtype, const HeadStart& start) {
    const int slot = token * top_k + lane_index();
    const bool exists = lane_index() < top_k;
    const float given = exists ? load_float(given_weights, slot, weights_dtype) : 0.0f;
    const int expert = exists ? load_index(given_ids, slot, ids_dtype, experts) : -1;
    if (expert >= 0) start.prefetch(slot, expert);
    const u32 same = __match_any_sync(kAllLanes, expert);
    float weight = given;
    if (__any_sync(kAllLanes, expert >= 0 && __popc(same) > 1)) {
      for (int j = 0; j < top_k; ++j) {
        const float other = __shfl_sync(kAllLanes, given, j);
        if (j > lane_index() && same >> j & 1) weight += other;
      }
    }
    if (!exists) return;
    weights[slot] = weight;
    add(by_expert, slot, token, __ffs(same) - 1 == lane_index() ? expert : -1);
  }

  // In one whole warp. Returns the number of groups.
  MOE_DEVICE int number(const Choices* by_expert, int slots) {
    int count = 0;
#pragma unroll 1
    for (int first = 0; first < slots; first += 32) {
      const int slot = first + lane_index(), expert = slot < slots ? ids[slot] : -1;
      const u64 all = reinterpret_cast<const u64*>(by_expert)[max(expert, 0)];
      const int earliest = __ffsll(~all & 0x8080808080808080) - 8;  // the lowest bit of the first token's byte
      const bool leads = expert >= 0 && (all >> (earliest & 63) & 0xff) == slot;
      const u32 leaders = __ballot_sync(kAllLanes, leads);
      const int group = count + __popc(leaders & ((1u << lane_index()) - 1));
      if (leads) experts[group] = expert, reinterpret_cast<u64*>(choices)[group] = all;
      count += __popc(leaders);
    }
    return count;
  }
};

}  // namespace moe
