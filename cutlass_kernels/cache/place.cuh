// Turns a call's expert ids into places: a cached expert's slot, and for the others, numbers that follow the slots.
//
// A decode call (`admits`) first brings in what it misses, by the policy of reference/cached.py. Every block routes and
// picks the victims for itself, and copies a part. No block waits for another: the last to have read the table rewrites
// it. In any other call the table stays as it is, and the blocks share the ids.
#pragma once

#include <cute/util/type_traits.hpp>

#include "cache/moves.cuh"
#include "common/grid.cuh"
#include "routing/rule.cuh"

namespace moe {

// C holds kMaxIds (of a decode call), kUse, kDecayShift and Router: a rule's constants, or void when the ids are given.
// With a Router, the block has lanes for all tokens at once.
template <class C>
struct Place {
  static constexpr int kMaxExperts = 4096;
  static constexpr int kStays = 1 << 30;  // in a score: the expert has no slot to give up

  struct Args {
    Planes planes;
    RuleArgs rule;    // without a Router, only `tokens` is read
    const void* ids;  // without a Router
    float* weights;   // out, with a Router
    int* places;      // out, for each id; it may be `ids`
    int* absent;      // out, unless null: the experts whose places follow the slots
    int* owners;      // out, unless null: the expert in each place
    int* table;       // each expert's slot or -1, then each one's score, then a zero
    Counts* counts;
    Counters counters;
    Dtype ids_dtype;
    int experts, slots, top_k, admits;
  };

  struct Shared {
    short places[kMaxExperts];
    int scores[kMaxExperts];
    bool used[kMaxExperts];
    short ids[C::kMaxIds];
    Move moves[C::kMaxIds];
    int warp_sums[2][32];
  };

  const Args& args;
  Shared& shared;
  // This thread's experts.
  const int each = ceil_div(args.experts, C::kThreads);
  const int first = threadIdx.x * each, end = min(first + each, args.experts);

  MOE_DEVICE void note(int at, int expert) const {
    shared.ids[at] = expert;
    if (expert >= 0) shared.used[expert] = true;
  }

  // The last warps begin, since the first ones are reading the table.
  MOE_DEVICE void find_experts() const {
    const int thread = C::kThreads - 32 - threadIdx.x / 32 * 32 + lane_index();
    if constexpr (cute::is_same_v<typename C::Router, void>) {
      for (int at = thread; at < args.rule.tokens * args.top_k; at += C::kThreads) {
        note(at, load_index(args.ids, at, args.ids_dtype, args.experts));
      }
    } else {
      using Router = Rule<typename C::Router>;
      if (thread / 32 * 32 >= args.rule.tokens * Router::kLanes) return;
      const int token = thread / Router::kLanes;
      int ids[Router::kPicks];
      float weights[Router::kPicks];
      Router::top_k(args.rule, min(token, args.rule.tokens - 1), ids, weights, [](int, int) {});
      Router::weigh(args.rule, weights, Router::is_rank);
#pragma unroll
      for (int i = 0; i < Router::kPicks; ++i) {
        if (token >= args.rule.tokens || !Router::is_rank(i)) continue;
        note(token * args.top_k + Router::index(i), ids[i]);
        if (blockIdx.x == 0) args.weights[token * args.top_k + Router::index(i)] = weights[i];
      }
    }
  }

  MOE_DEVICE bool is_miss(int e) const { return shared.used[e] && shared.places[e] < 0; }

  // The first `count` misses take the slots of the lowest scores. `before` are those of earlier threads.
  MOE_DEVICE void replace(int count, int before) const {
    for (int e = first; e < end; ++e) {
      if (is_miss(e) && before < count) shared.moves[before++].expert = e;
      const int score = shared.scores[e];
      if (score & kStays) continue;
      int rank = 0;
#pragma unroll 8
      for (int other = 0; other < args.experts; ++other) rank += shared.scores[other] < score + (other < e);
      if (rank < count) shared.moves[rank].slot = e;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += C::kThreads) {
      Move& move = shared.moves[i];
      const int victim = move.slot;
      shared.places[move.expert] = move.slot = shared.places[victim];
      shared.places[victim] = -1;
    }
    __syncthreads();
  }

  // Returns whether this is the one block that writes the results.
  MOE_DEVICE bool admit() const {
    int both = 0;
    for (int e = first; e < end; ++e) {
      const int score = shared.scores[e], stays = shared.used[e] || shared.places[e] < 0 ? kStays : 0;
      shared.scores[e] = score + (-score >> C::kDecayShift) + shared.used[e] * C::kUse + stays;
      both += is_miss(e) ? 1 << 16 : shared.used[e];
    }
    const auto [before, total] = block_prefix_sum(both, shared.warp_sums[0]);
    const int count = min(total >> 16, args.slots - (total & 0xffff));
    if (count > 0) {
      const int arrived = threadIdx.x == 0 ? atomicAdd(args.table + 2 * args.experts, 1) : 0;
      replace(count, before >> 16);
      args.planes.copy(shared.moves, count);
      if (!__syncthreads_or(threadIdx.x == 0 && arrived == gridDim.x - 1)) return false;
    } else if (blockIdx.x > 0) {
      return false;
    }
    // Without a move, a block that is still reading the table finds the same places, and has no use for the scores.
    for (int e = first; e < end; ++e) {
      args.table[e] = shared.places[e], args.table[args.experts + e] = shared.scores[e] & ~kStays;
    }
    if (threadIdx.x == 0) args.table[2 * args.experts] = 0, args.counts->add(total);
    return true;
  }

  MOE_DEVICE void number_absent(bool writes) const {
    int mine = 0;
    for (int e = first; e < end; ++e) mine += shared.places[e] < 0;
    int before = block_prefix_sum(mine, shared.warp_sums[1]).before;
    for (int e = first; e < end; ++e) {
      if (shared.places[e] >= 0) continue;
      if (writes) args.absent[before] = e;
      shared.places[e] = args.slots + before++;
    }
    __syncthreads();
  }

  static MOE_DEVICE void run(const Args& args) {
    __shared__ Shared shared;
    const Place kernel{args, shared};
    let_next_kernel_start();
    for (int e = kernel.first; e < kernel.end; ++e) shared.used[e] = false;
    __syncthreads();
    wait_for_previous_kernel();

    for (int e = kernel.first; e < kernel.end; ++e) {
      shared.places[e] = args.table[e], shared.scores[e] = args.table[args.experts + e];
    }
    if (args.admits) kernel.find_experts();
    args.counters.clear();
    __syncthreads();
    if (args.admits && !kernel.admit()) return;
    const bool writes = args.admits || blockIdx.x == 0;
    if (args.absent) kernel.number_absent(writes);
    for (int e = kernel.first; args.owners && writes && e < kernel.end; ++e) {
      if (shared.places[e] >= 0) args.owners[shared.places[e]] = e;
    }
    const i64 step = (args.admits ? 1 : gridDim.x) * C::kThreads, all = args.rule.tokens * args.top_k;
    for (i64 at = (args.admits ? 0 : blockIdx.x) * C::kThreads + threadIdx.x; at < all; at += step) {
      const int expert = args.admits ? shared.ids[at] : load_index(args.ids, at, args.ids_dtype, args.experts);
      args.places[at] = expert < 0 ? -1 : shared.places[expert];
    }
  }
};

}  // namespace moe
