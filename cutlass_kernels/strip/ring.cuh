// Each warp's own ring of stages in the strip kernel, and the product of a stage.
//
// Four warps' stages lie as one block of the other GEMM kernels does, so that the formats read them in the same way.
#pragma once

#include "common/mma.cuh"
#include "formats/dense.cuh"

namespace moe {

inline constexpr int kStripRows = 16;

template <class Format>
inline constexpr int kStepDepth = kSlabRowBytes * 8 / Format::kBits;

template <int kSize>
MOE_DEVICE void advance(int& index) {
  index = index == kSize - 1 ? 0 : index + 1;
}

template <class C>
struct Ring {
  using Element = typename C::Element;
  using Scales = typename C::Format::template Scales<kStepDepth<typename C::Format>>;
  static constexpr int kWarps = C::kThreads / 32;
  static constexpr int kPieces = C::kStages + 1;

  // What a piece's sums need at its end.
  struct alignas(16) RowValues {
    float scales[kStripRows];
    Element biases[kStripRows];
  };

  char weights[C::kStages][kWarps / 4][kBlockRows * kSlabRowBytes];
  RowValues values[kPieces][kWarps];
  Scales scales[C::kStages][kWarps / 4];
  float block_scales[C::kStages][kWarps][2];  // FP8's, of the top and the bottom rows

  // Adds the products over a stage's first kDepth to `sums`. `tokens` is this lane's row address for `load_matrices`.
  template <class Format, int kDepth = kStepDepth<Format>>
  MOE_DEVICE void multiply(float (&sums)[4], int stage, u32 tokens) const {
    const int block = threadIdx.x / 128;
    const u32 box = shared_address(weights[stage][block]);
    if constexpr (Format::kFp8Tokens) {
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        u32 a[2][4], b[4];
        load_matrices(b, tokens + 32 * k);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          load_fragment<kSlabRowBytes>(a[i], box, 32 * (k + i));
          mma_sync_e4m3(sums, a[i], b[2 * i], b[2 * i + 1]);
        }
      }
    } else {
      // With so few tokens, a group's scale is cheaper to apply to its sums than to its weights.
      constexpr bool kLate = Format::kExpands && !Format::kScalesSums;
      float unscaled[4];
#pragma unroll
      for (int slab = 0; slab < kDepth / kSlabDepth; ++slab) {
        const auto fetched = Format::template fetch<kSlabRowBytes, false>(box, scales[stage][block], slab);
        Fragments fragments;
        if constexpr (kLate) {
          Format::template expand<Element, false>(fragments, fetched);
        } else {
          Format::template expand<Element>(fragments, fetched);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int depth = slab * kSlabDepth + 32 * half;
          u32 b[4];
          load_matrices(b, tokens + 2 * depth);
          if (kLate && depth % C::kGroup == 0) unscaled[0] = unscaled[1] = unscaled[2] = unscaled[3] = 0.0f;
          mma_sync<Element>(kLate ? unscaled : sums, fragments[2 * half], b[0], b[1]);
          mma_sync<Element>(kLate ? unscaled : sums, fragments[2 * half + 1], b[2], b[3]);
          if constexpr (kLate) {
            if ((depth + 32) % C::kGroup > 0) continue;
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[i] = fmaf(unscaled[i], Format::scale(fetched, 2 * half + i / 2), sums[i]);
          }
        }
      }
    }
  }
};

}  // namespace moe
