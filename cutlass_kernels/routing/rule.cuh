// A router's scoring and selection, in registers. Every kernel that routes is built from this file.
//
// A run of R::kLanes lanes shares a token: lane l holds experts l, l + kLanes, and so on. All arithmetic is fp32 with
// exact division. Scores are compared as ordered integers that hold all of their bits.
//
// R holds kExperts, kTopK, kLanes, kScore, kScoreAfterTopK, kRenormalize, kSelectionBias, kGroups, kTopGroups and
// kGroupScoreExperts.
#pragma once

#include "common/lanes.cuh"

namespace moe {

enum class Score { softmax, sigmoid, sqrt_softplus };

struct RuleArgs {
  const void* logits;  // [tokens, kExperts]
  i64 stride;
  const float* selection_bias;  // [kExperts]
  Dtype dtype;
  float scale;
  float epsilon;
  int tokens;
};

// Larger for a larger value, largest for NaN, the same for both zeros, and never kTaken.
MOE_DEVICE u32 to_key(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0.0f));  // the sum turns -0 to +0
  return isnan(value) ? ~0u : bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}

MOE_DEVICE float from_key(u32 key) { return __uint_as_float(key ^ (u32(int(~key) >> 31) | 0x80000000u)); }

inline constexpr u32 kTaken = 0;
inline constexpr float kSoftplusIsLinear = 20.0f;

template <class R>
struct Rule {
  static constexpr int kLanes = R::kLanes;
  static constexpr int kValues = ceil_div(R::kExperts, kLanes);  // experts a lane
  static constexpr int kPicks = ceil_div(R::kTopK, kLanes);      // results a lane: ranks l, l + kLanes, ...

  // The expert, or the rank, at a lane's position i.
  static MOE_DEVICE int index(int i) { return i * kLanes + threadIdx.x % kLanes; }
  static MOE_DEVICE bool is_expert(int i) { return (i + 1) * kLanes <= R::kExperts || index(i) < R::kExperts; }
  static MOE_DEVICE bool is_rank(int i) { return index(i) < R::kTopK; }

  static MOE_DEVICE void load(const void* data, i64 row_start, Dtype dtype, float (&values)[kValues]) {
    const auto load_as = [&](Dtype known) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] = is_expert(i) ? load_float(data, row_start + index(i), known) : 0.0f;
    };
    // One branch around all the loads keeps them in flight together.
    if (dtype == Dtype::kFloat32) {
      load_as(Dtype::kFloat32);
    } else if (dtype == Dtype::kBfloat16) {
      load_as(Dtype::kBfloat16);
    } else {
      load_as(Dtype::kFloat16);
    }
  }

  template <int N>
  static MOE_DEVICE float sum(const float (&values)[N]) {
    float total = values[0];
#pragma unroll
    for (int i = 1; i < N; ++i) total += values[i];
    return lanes_sum<kLanes>(total);
  }

  // Turns the logits at the `live` positions into scores, and the others into zeros.
  template <int N, class Live>
  static MOE_DEVICE void score(float (&values)[N], Live live) {
    float top = 0.0f;
    if constexpr (R::kScore == Score::softmax) {
      u32 key = kTaken;
#pragma unroll
      for (int i = 0; i < N; ++i) key = max(key, live(i) ? to_key(values[i]) : kTaken);
      top = from_key(lanes_max<kLanes>(key));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float x = values[i];
      if constexpr (R::kScore == Score::softmax) x = expf(x - top);
      if constexpr (R::kScore == Score::sigmoid) x = sigmoid(x);
      if constexpr (R::kScore == Score::sqrt_softplus) x = sqrtf(x > kSoftplusIsLinear ? x : log1pf(expf(x)));
      values[i] = live(i) ? x : 0.0f;
    }
    if constexpr (R::kScore == Score::softmax) {
      const float inverse = 1.0f / sum(values);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = live(i) ? values[i] * inverse : 0.0f;
    }
  }

  // Loads what a token's experts are chosen on: their scores, or with kScoreAfterTopK their logits.
  static MOE_DEVICE void candidates(const RuleArgs& args, int token, float (&values)[kValues]) {
    load(args.logits, token * args.stride, args.dtype, values);
    if constexpr (!R::kScoreAfterTopK) score(values, is_expert);
  }

  // Turns the candidates at the `kept` positions into weights, and the others into zeros.
  template <int N, class Kept>
  static MOE_DEVICE void weigh(const RuleArgs& args, float (&values)[N], Kept kept) {
    if constexpr (R::kScoreAfterTopK) score(values, kept);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = kept(i) ? values[i] : 0.0f;
    const float total = R::kRenormalize ? sum(values) + args.epsilon : 1.0f;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = kept(i) ? values[i] / total * args.scale : 0.0f;
  }

  struct Best {
    u32 key;
    int index;
  };

  // Takes the largest key out of `keys`; of equal ones, that with the lowest index.
  template <int N>
  static MOE_DEVICE Best take_best(u32 (&keys)[N]) {
    u32 key = keys[0];
#pragma unroll
    for (int i = 1; i < N; ++i) key = max(key, keys[i]);
    key = lanes_max<kLanes>(key);
    u32 best = ~0u;
#pragma unroll
    for (int i = 0; i < N; ++i) best = min(best, keys[i] == key ? u32(index(i)) : ~0u);
    best = lanes_min<kLanes>(best);
#pragma unroll
    for (int i = 0; i < N; ++i) keys[i] = index(i) == best ? kTaken : keys[i];
    return {key, int(best)};
  }

  static MOE_DEVICE void drop_groups(u32 (&keys)[kValues]) {
    constexpr int kSize = R::kExperts / R::kGroups;
    constexpr int kSummed = R::kGroupScoreExperts < kSize ? R::kGroupScoreExperts : kSize;
    constexpr int kHeld = ceil_div(R::kGroups, kLanes);
    constexpr int kUnroll = R::kGroups <= 16 ? R::kGroups : 1;
    u32 group_keys[kHeld] = {};
#pragma unroll kUnroll
    for (int group = 0; group < R::kGroups; ++group) {
      // Unrolled, the first two tests leave only the positions that can hold one of the group's experts.
      u32 members[kValues];
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const bool near = (i + 1) * kLanes > group * kSize && i * kLanes < (group + 1) * kSize;
        members[i] = near && index(i) / kSize == group ? keys[i] : kTaken;
      }
      float total = 0.0f;
      for (int n = 0; n < kSummed; ++n) total += from_key(take_best(members).key);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) group_keys[i] = index(i) == group ? to_key(total) : group_keys[i];
    }
    bool stays[kValues] = {};
    for (int n = 0; n < R::kTopGroups; ++n) {
      const int group = take_best(group_keys).index;
#pragma unroll
      for (int i = 0; i < kValues; ++i) stays[i] |= index(i) / kSize == group;
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) keys[i] = stays[i] ? keys[i] : kTaken;
  }

  // Calls `pick(rank, best)` in all lanes for each of the kTopK chosen experts, best first.
  template <class Pick>
  static MOE_DEVICE void choose(const float (&values)[kValues], const float (&bias)[kValues], Pick pick) {
    u32 keys[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      keys[i] = is_expert(i) ? to_key(R::kSelectionBias ? __fadd_rn(values[i], bias[i]) : values[i]) : kTaken;
    }
    if constexpr (R::kTopGroups < R::kGroups) drop_groups(keys);
#pragma unroll 1
    for (int rank = 0; rank < R::kTopK; ++rank) pick(rank, take_best(keys));
  }

  static MOE_DEVICE void load_bias(const RuleArgs& args, float (&bias)[kValues]) {
    if constexpr (R::kSelectionBias) load(args.selection_bias, 0, Dtype::kFloat32, bias);
  }

  // A token's experts, and the candidates that `weigh(args, picked, is_rank)` turns into their weights.
  // `found(rank, expert)` hears of each at once.
  template <class Found>
  static MOE_DEVICE void top_k(const RuleArgs& args, int token, int (&ids)[kPicks], float (&picked)[kPicks],
                               Found found) {
    float values[kValues], bias[kValues];
    load_bias(args, bias);
    candidates(args, token, values);
    choose(values, bias, [&](int rank, Best best) {
      found(rank, best.index);
      float value = from_key(best.key);
      if constexpr (R::kSelectionBias) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) value = index(i) == best.index ? values[i] : value;
        value = __shfl_sync(kAllLanes, value, best.index, kLanes);
      }
#pragma unroll
      for (int i = 0; i < kPicks; ++i) {
        if (index(i) == rank) ids[i] = best.index, picked[i] = value;
      }
    });
  }
};

// The token of this thread in a kernel that only routes. Threads past the end repeat the last token, so that warps
// stay whole, and must not write.
struct RoutedToken {
  int token;
  bool writes;

  MOE_DEVICE RoutedToken(int lanes, int tokens) {
    const u32 mine = blockIdx.x * (blockDim.x / lanes) + threadIdx.x / lanes;
    writes = mine < tokens;
    token = writes ? mine : tokens - 1;
  }
};

}  // namespace moe
