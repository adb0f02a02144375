// x [tokens, hidden] times the router's weight [experts, hidden] -> fp32 logits [tokens, experts], and likewise the one
// logit of the shared expert's gate.
//
// A block takes kTokens (8 or 16) tokens and up to as many experts, read straight from global memory. Its warps divide
// `hidden` in blocks of 128, and their sums are added in warp order. So a logit's bits depend neither on the batch nor
// on the grid. With kQuantizes, the blocks of the first experts also write their tokens as FP8 experts multiply them.
#pragma once

#include "common/mma.cuh"
#include "formats/fp8.cuh"

namespace moe {

template <class C>
struct Logits {
  using Element = typename C::Element;
  static constexpr int kWarps = C::kThreads / 32;
  static constexpr int kOctets = C::kTokens / 8;  // of tokens, and of experts

  struct Args {
    const Element* x;
    const Element* weight;
    const Element* bias;  // may be null
    const Element* gate;  // may be null
    float* logits;
    float* gate_logits;
    char* quantized;
    i64 x_stride, weight_stride;
    Counters counters;
    u32 across;  // blocks for the same tokens, the gate's last
    int tokens, hidden, experts;
    int experts_per_block;
    int round;  // whether to round the logits to Element
  };

  static MOE_DEVICE void run(const Args& args) {
    __shared__ float sums[kWarps][C::kTokens][C::kTokens];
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
      prefetch_to_l2(weight + k);
    }
    wait_for_previous_kernel();

    // A lane loads 8 adjacent values of each operand. That is not the MMA's order, but it is the same for both.
    float d[kOctets][4] = {};
    for (int start = warp * Fp8::kBlock; start < args.hidden; start += kWarps * Fp8::kBlock) {
      uint4 values[2][4] = {}, w[kOctets][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int k = start + i * 32 + lane % 4 * 8;
        const auto load = [&](const Element* from, bool live) {
          return live && k < args.hidden ? *reinterpret_cast<const uint4*>(from + k) : uint4{};
        };
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          w[octet][i] = load(weight + 8 * octet * args.weight_stride, row + 8 * octet < experts);
          values[octet][i] = load(x + 8 * octet * args.x_stride, row + 8 * octet < tokens);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const uint4 &low = values[0][i % 4], &high = values[1][i % 4], &b = w[i / 4][i % 4];
        mma_sync<Element>(d[i / 4], {low.x, high.x, low.y, high.y}, b.x, b.y);
        mma_sync<Element>(d[i / 4], {low.z, high.z, low.w, high.w}, b.z, b.w);
      }
      if (!C::kQuantizes || first_expert > 0) continue;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        char* token = args.quantized + i64(first_token + row + 8 * octet) * Fp8::token_bytes(args.hidden);
        Fp8::quantize<Element>(values[octet], token, start + lane % 4 * 8, args.hidden, row + 8 * octet < tokens);
      }
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) sums[warp][row + i / 2 * 8][8 * octet + lane % 4 * 2 + i % 2] = d[octet][i];
    }
    __syncthreads();

    const int token = threadIdx.x / C::kTokens, expert = threadIdx.x % C::kTokens;
    if (token < tokens && expert < experts) {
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
