// Top-k and dispatch for up to 8 tokens, which each block of the strip kernel repeats for itself in shared memory.
//
// A group is an expert that some token chose. Groups are numbered in the order of their first slots. If a token names
// an expert twice, the first of those slots takes both weights, and the other is dead.
#pragma once

#include <cute/util/type_traits.hpp>

#include "routing/head_start.cuh"
#include "routing/rule.cuh"

namespace moe {

inline constexpr int kStripTokens = 8, kStripSlots = 128;

// Each token's slot for one expert, or -1.
union Choices {
  signed char slots[kStripTokens];
  u64 all;
};

struct Slots {
  Choices choices[kStripSlots];               // of each group
  short experts[kStripSlots];                 // of each group
  short ids[kStripSlots];                     // of each slot; -1 if it is dead
  float weights[kStripSlots + kStripTokens];  // of each slot, then each token's for the shared expert
};

struct RoutingArgs {
  HeadStart head_start;
  RuleArgs rule;              // without a rule, only `tokens` is read
  const void *ids, *weights;  // without a rule
  const float* gate;          // the shared expert's logits, or null
  Dtype ids_dtype, weights_dtype;
  int experts, top_k;
};

// R holds a rule's constants. It is void when the ids are given, and then a warp reads a token's, 32 at most.
template <class R, int kWarps>
struct StripRouting {
  static constexpr bool kRoutes = !cute::is_same_v<R, void>;
  struct Given {
    static constexpr int kExperts = 1, kTopK = 1, kLanes = 32;
  };
  using Constants = cute::conditional_t<kRoutes, R, Given>;
  struct FirstTwo : Constants {
    static constexpr int kTopK = Constants::kTopK < 2 ? 1 : 2;
  };
  using Router = Rule<Constants>;

  const RoutingArgs& args;
  Slots& slots;
  Choices* by_expert;  // needed only until `number` has run
  const int first_warp = kWarps - ceil_div(args.rule.tokens * Router::kLanes, 32);

  MOE_DEVICE bool has_token(int warp) const { return warp >= first_warp; }
  MOE_DEVICE int token() const { return (threadIdx.x - 32 * first_warp) / Router::kLanes; }

  // A lone token's slots are its groups, if a rule chose them.
  MOE_DEVICE bool is_numbered() const { return kRoutes && args.rule.tokens == 1; }

  // The block must synchronise after `clear`, `choose`, `number` and `weigh`.
  MOE_DEVICE void clear() const {
    for (int e = threadIdx.x; e < args.experts; e += 32 * kWarps) by_expert[e].all = ~0ull;
  }

  MOE_DEVICE void add(int slot, int expert) const {
    if (is_numbered()) {
      slots.experts[slot] = expert, slots.choices[slot].all = ~0xffull | slot;
    } else if (slots.ids[slot] = expert; expert >= 0) {
      by_expert[expert].slots[token()] = slot;
    }
  }

  // Calls `visit(i, slot)` for each of the slots that the rule leaves in this lane.
  template <class Visit>
  MOE_DEVICE void for_each_pick(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Router::kPicks; ++i) {
      if (token() < args.rule.tokens && Router::is_rank(i)) visit(i, token() * args.top_k + Router::index(i));
    }
  }

  MOE_DEVICE void read_given() const {
    const int lane = lane_index(), slot = token() * args.top_k + lane;
    const bool exists = lane < args.top_k;
    const float given = exists ? load_float(args.weights, slot, args.weights_dtype) : 0.0f;
    const int expert = exists ? load_index(args.ids, slot, args.ids_dtype, args.experts) : -1;
    if (expert >= 0) args.head_start.prefetch(slot, expert);
    const u32 same = __match_any_sync(kAllLanes, expert);
    float weight = given;
    if (__any_sync(kAllLanes, expert >= 0 && __popc(same) > 1)) {
      for (int j = 0; j < args.top_k; ++j) {
        const float other = __shfl_sync(kAllLanes, given, j);
        if (j > lane && same >> j & 1) weight += other;
      }
    }
    if (exists) slots.weights[slot] = weight, add(slot, __ffs(same) - 1 == lane ? expert : -1);
  }

  // In the warps that have a token.
  MOE_DEVICE void choose() const {
    if constexpr (kRoutes) {
      int ids[Router::kPicks];
      float picked[Router::kPicks];
      Router::top_k(args.rule, min(token(), args.rule.tokens - 1), ids, picked, [](int, int) {});
      for_each_pick([&](int i, int slot) { add(slot, ids[i]), slots.weights[slot] = picked[i]; });
    } else {
      read_given();
    }
  }

  // In the same warps, at any time before the down GEMM.
  MOE_DEVICE void weigh() const {
    if constexpr (kRoutes) {
      float picked[Router::kPicks] = {};
      for_each_pick([&](int i, int slot) { picked[i] = slots.weights[slot]; });
      Router::weigh(args.rule, picked, Router::is_rank);
      for_each_pick([&](int i, int slot) { slots.weights[slot] = picked[i]; });
    }
  }

  MOE_DEVICE void weigh_shared() const {
    const int token = lane_index();
    if (token < args.rule.tokens) slots.weights[kStripSlots + token] = args.gate ? sigmoid(args.gate[token]) : 1.0f;
  }

  // A prefetch holds up its warp. So another warp finds the first experts again, for the head start alone.
  MOE_DEVICE void scout() const {
    if constexpr (kRoutes) {
      int ids[Rule<FirstTwo>::kPicks];
      float unused[Rule<FirstTwo>::kPicks];
      Rule<FirstTwo>::top_k(args.rule, 0, ids, unused, [&](int rank, int expert) {
        if (lane_index() == 0) args.head_start.prefetch(rank, expert);
      });
    }
  }

  // In one whole warp. Returns the number of groups.
  MOE_DEVICE int number() const {
    const int all_slots = args.rule.tokens * args.top_k;
    int groups = 0;
#pragma unroll 1
    for (int first = 0; first < all_slots; first += 32) {
      const int slot = first + lane_index(), expert = slot < all_slots ? slots.ids[slot] : -1;
      const u64 all = by_expert[max(expert, 0)].all;
      const int earliest = __ffsll(~all & 0x8080808080808080) - 8;  // the lowest bit of the first token's byte
      const bool leads = expert >= 0 && (all >> (earliest & 63) & 0xff) == slot;
      const u32 leaders = __ballot_sync(kAllLanes, leads);
      const int group = groups + __popc(leaders & ((1u << lane_index()) - 1));
      if (leads) slots.experts[group] = expert, slots.choices[group].all = all;
      groups += __popc(leaders);
    }
    return groups;
  }
};

}  // namespace moe
