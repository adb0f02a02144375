// x [tokens, hidden] times the router's weight [experts, hidden] -> fp32 logits [tokens, experts], and likewise the one
// logit of the shared expert's gate.
//
// A block takes kTokens (8 or 16) tokens and up to 8 experts: one mma.sync tile, read straight from global memory. Its
// warps divide `hidden`, and their sums are added in warp order. So a logit's bits depend neither on the batch nor on
// the grid.
#pragma once

#include "common/grid.cuh"
#include "common/lanes.cuh"
#include "common/mma.cuh"

namespace moe {

template <class C>
struct Logits {
  using Element = typename C::Element;
  static constexpr int kWarps = C::kThreads / 32;
  static constexpr int kInFlight = 4;

  struct Args {
    const Element* x;
    const Element* weight;
    const Element* bias;  // may be null
    const Element* gate;  // may be null
    float* logits;
    float* gate_logits;
    i64 x_stride, weight_stride;
    Counters counters;
    u32 across;  // blocks for the same tokens, the gate's last
    int tokens, hidden, experts;
    int experts_per_block;
    int round;  // whether to round the logits to Element
  };

  static MOE_DEVICE void run(const Args& args) {
    __shared__ float sums[kWarps][C::kTokens][8];
    const int lane = lane_index(), warp = threadIdx.x / 32;
    // A decode call is spared the division's latency.
    const u32 token_block = args.tokens > C::kTokens ? blockIdx.x / args.across : 0;
    const int first_token = token_block * C::kTokens;
    const int first_expert = (blockIdx.x - token_block * args.across) * args.experts_per_block;
    const bool is_gate = first_expert >= args.experts;
    const int tokens = min(args.tokens - first_token, C::kTokens);
    const int experts = is_gate ? 1 : min(args.experts_per_block, args.experts - first_expert);
    const int row = lane / 4;
    const Element* x = args.x + (first_token + row) * args.x_stride;
    const Element* weight = is_gate ? args.gate : args.weight + (first_expert + row) * args.weight_stride;
    let_next_kernel_start();
    // A prefetch holds no data, so it need not wait.
    for (int k = (warp * 4 + lane % 4) * 64; row < experts && k < args.hidden; k += kWarps * 4 * 64) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(weight + k));
    }
    wait_for_previous_kernel();

    // A lane loads 8 adjacent values of each operand. That is not the MMA's order, but it is the same for both.
    float d[4] = {};
    for (int start = warp * 32; start < args.hidden; start += kInFlight * kWarps * 32) {
      uint4 low[kInFlight], high[kInFlight], w[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int k = start + i * kWarps * 32 + lane % 4 * 8;
        const auto load = [&](const Element* from, bool live) {
          return live && k < args.hidden ? *reinterpret_cast<const uint4*>(from + k) : uint4{};
        };
        w[i] = load(weight, row < experts);
        low[i] = load(x, row < tokens);
        high[i] = load(x + 8 * args.x_stride, C::kTokens > 8 && row + 8 < tokens);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        mma_sync<Element>(d, {low[i].x, high[i].x, low[i].y, high[i].y}, w[i].x, w[i].y);
        mma_sync<Element>(d, {low[i].z, high[i].z, low[i].w, high[i].w}, w[i].z, w[i].w);
      }
    }
#pragma unroll
    for (int i = 0; i < C::kTokens / 4; ++i) sums[warp][row + i / 2 * 8][lane % 4 * 2 + i % 2] = d[i];
    __syncthreads();

    if (const int token = threadIdx.x / 8, expert = threadIdx.x % 8; token < tokens && expert < experts) {
      float logit = 0.0f;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) logit += sums[w][token][expert];
      if (is_gate) {
        args.gate_logits[first_token + token] = logit;
      } else {
        if (args.bias) logit += float(args.bias[first_expert + expert]);
        args.logits[i64(first_token + token) * args.experts + first_expert + expert] =
            args.round ? float(Element(logit)) : logit;
      }
    }
    args.counters.clear();
  }
};

}  // namespace moe
