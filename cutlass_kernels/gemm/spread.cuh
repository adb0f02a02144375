// The passes that let the down GEMM sum over a token's experts itself, which spares thin experts the combine.
//
// Tokens are sorted so that neighbours choose much the same experts, and cut into cohorts, each a tile wide. A cohort's
// members are the experts that any of its tokens chose. A token's spread row has a part for each member: its activation
// times its weight, rounded to Element, or zeros. The tile kernel's depth then runs over the members.
#pragma once

#include "formats/fp8.cuh"

namespace moe {

// ids [tokens, top_k] -> a key for each token: which eighths of the experts it chose, in the order of a Gray code.
template <class>
struct CohortKeys {
  struct Args {
    const void* ids;
    int* keys;
    Dtype ids_dtype;
    int tokens, top_k, experts;
  };

  static MOE_DEVICE void run(const Args& args) {
    follow_previous_kernel();
    const int token = blockIdx.x * blockDim.x + threadIdx.x;
    if (token >= args.tokens) return;
    u32 key = 0;
#pragma unroll 4
    for (int j = 0; j < args.top_k; ++j) {
      const int expert = load_index(args.ids, i64(token) * args.top_k + j, args.ids_dtype, args.experts);
      if (expert >= 0) key |= 1u << expert * 8 / args.experts;
    }
    key ^= key >> 1, key ^= key >> 2, key ^= key >> 4;
    args.keys[token] = key;
  }
};

// A warp takes a token, and a lane one of its slots. A block's tokens are of one cohort, whose members it finds for
// itself. With kFp8 the values stay as they are, and the weight multiplies their scales.
template <class C>
struct Spread {
  using Element = typename C::Element;

  struct Args {
    const char* activations;
    const void* ids;
    const void* weights;
    const int* rows;
    const int* order;  // the sorted tokens
    char* out;
    u32* members;  // out: each cohort's, as bits
    Dtype ids_dtype, weights_dtype;
    int tokens, top_k, experts, cohort_tokens;
    int in_bytes, in_stride;  // of an activation: its values, and all
    int part_bytes, out_stride;
  };

  static MOE_DEVICE uint4 weighted(uint4 vector, float weight) {
    if constexpr (!C::kFp8) {
      auto* values = reinterpret_cast<Element*>(&vector);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = Element(float(values[i]) * weight);
    }
    return vector;
  }

  static MOE_DEVICE u32 find_members(const Args& args, int cohort) {
    __shared__ u32 found[C::kThreads / 32];
    const int first = cohort * args.cohort_tokens, slots = min(args.cohort_tokens, args.tokens - first) * args.top_k;
    u32 members = 0;
    for (int i = threadIdx.x; i < slots; i += C::kThreads) {
      const i64 slot = i64(args.order[first + i / args.top_k]) * args.top_k + i % args.top_k;
      if (const int e = load_index(args.ids, slot, args.ids_dtype, args.experts); e >= 0) members |= 1u << e;
    }
    members = __reduce_or_sync(kAllLanes, members);
    if (lane_index() == 0) found[threadIdx.x / 32] = members;
    __syncthreads();
    return max(__reduce_or_sync(kAllLanes, found[lane_index() % (C::kThreads / 32)]), 1u);  // a tile needs a step
  }

  static MOE_DEVICE void run(const Args& args) {
    follow_previous_kernel();
    const int first = blockIdx.x * (C::kThreads / 32), place = first + threadIdx.x / 32, lane = lane_index();
    const bool live = place < args.tokens && lane < args.top_k;
    const i64 slot = live ? i64(args.order[place]) * args.top_k + lane : 0;
    const int expert = live ? load_index(args.ids, slot, args.ids_dtype, args.experts) : -1, row = args.rows[slot];
    const float given = load_float(args.weights, slot, args.weights_dtype);
    const u32 members = find_members(args, first / args.cohort_tokens);
    if (threadIdx.x == 0 && first % args.cohort_tokens == 0) args.members[first / args.cohort_tokens] = members;
    if (place >= args.tokens) return;

    // Lane p comes to hold what fills part p. An id may repeat.
    float weight = 0.0f;
    int source = -1;
    for (int j = 0; j < args.top_k; ++j) {
      const int e = __shfl_sync(kAllLanes, expert, j), its_row = __shfl_sync(kAllLanes, row, j);
      const float its_weight = __shfl_sync(kAllLanes, given, j);
      if (e >= 0 && __popc(members & (1u << e) - 1) == lane) weight += its_weight, source = its_row;
    }

    char* out = args.out + i64(place) * args.out_stride;
    const auto from = [&](int source) { return args.activations + i64(source) * args.in_stride; };
    const int bytes = __popc(members) * args.part_bytes;
    constexpr int kInFlight = 8;
    for (int start = 16 * lane; start < bytes + 16 * lane; start += kInFlight * 512) {
      uint4 loaded[kInFlight];
      float factors[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = start + i * 512, part = at / args.part_bytes, byte = at % args.part_bytes;
        const int its = __shfl_sync(kAllLanes, source, part);
        const bool exists = at < bytes && its >= 0 && byte < args.in_bytes;
        const float factor = __shfl_sync(kAllLanes, weight, part);
        loaded[i] = exists ? *reinterpret_cast<const uint4*>(from(its) + byte) : uint4{};
        factors[i] = exists ? factor : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (start + i * 512 < bytes) *reinterpret_cast<uint4*>(out + start + i * 512) = weighted(loaded[i], factors[i]);
      }
    }
    if constexpr (C::kFp8) {
      const int blocks = args.part_bytes / Fp8::kBlock, all = bytes / Fp8::kBlock;
      for (int block = lane; block < all + lane; block += 32) {
        const int its = __shfl_sync(kAllLanes, source, block / blocks);
        const float factor = __shfl_sync(kAllLanes, weight, block / blocks);
        const auto* scales = reinterpret_cast<const float*>(from(its) + args.part_bytes);
        reinterpret_cast<float*>(out + args.experts * args.part_bytes)[block] =
            block < all && its >= 0 ? scales[block % blocks] * factor : 0.0f;
      }
    }
  }
};

}  // namespace moe
