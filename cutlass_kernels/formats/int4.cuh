// weight = (q - zero) * scale, in groups along the depth. The difference is exact, and the product rounded once.
#pragma once

#include "formats/format.cuh"

namespace moe {

template <int kGroup, bool kZeroPoints, class Scale>
struct Int4 {
  static constexpr int kBits = 4, kPlanes = 1 + kZeroPoints;
  static constexpr bool kFp8Tokens = false, kExpands = true, kScalesSums = false;

  template <int kDepth>
  struct Scales {
    GroupValues<Scale, kGroup, kDepth> scales;
    GroupValues<unsigned char, kGroup, kZeroPoints ? kDepth : 1> zeros;
  };

  template <int kDepth, class Place>
  static MOE_DEVICE void load_scales(Scales<kDepth>& to, const Gemm& gemm, const Place& place) {
    to.scales.load(gemm.scales, gemm, place);
    if constexpr (kZeroPoints) to.zeros.load(gemm.zeros, gemm, place);
  }

  struct Fetched {
    u32 words[4], zeros[4];
    Scale scales[4];
  };

  template <int kBoxBytes, bool, class S>
  static MOE_DEVICE Fetched fetch(u32 block, const S& groups, int slab) {
    Fetched fetched;
    load_fragment<kBoxBytes>(fetched.words, block, 32 * slab);
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      fetched.scales[m] = groups.scales.at(slab, m);
      fetched.zeros[m] = kZeroPoints ? groups.zeros.at(slab, m) : 8;
    }
    return fetched;
  }

  static MOE_DEVICE float scale(const Fetched& fetched, int m) { return float(fetched.scales[m]); }

  // Either nibble of a bf16's low byte is a multiple of 2^-133 as it lies, and 8 * scale is exact. So a pair takes one
  // mask and one fused multiplication. See kHeadroom.
  template <bool kScaled>
  static MOE_DEVICE void expand_symmetric(Fragments& fragments, const Fetched& fetched) {
    using Two = Pair<bf16>;
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const auto scaled = [&](int exponent) {
        const Two power = power_of_two(exponent - kHeadroom);
        return kScaled ? __hmul2(both<bf16>(fetched.scales[m]), power) : power;
      };
      const Two lifts[2] = {scaled(133), scaled(129)}, offset = __hneg2(scaled(3));
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const u32 q = (fetched.words[m] >> p / 2 * 8) & (0x000f000f << p % 2 * 4);
        fragment_of(fragments, m, p) = bit_cast<u32>(__hfma2(bit_cast<Two>(q), lifts[p % 2], offset));
      }
    }
  }

  template <class Element, bool kScaled = true>
  static MOE_DEVICE void expand(Fragments& fragments, const Fetched& fetched) {
    if constexpr (kIsBf16<Element> && !kZeroPoints) return expand_symmetric<kScaled>(fragments, fetched);
    // 128 in bf16, or 1024 in fp16: the last place is worth 1, so a nibble in the low bits adds its value.
    constexpr u32 kBase = kIsBf16<Element> ? 0x43004300 : 0x64006400;
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const Pair<Element> scale = both<Element>(fetched.scales[m]);
      const u32 zero = kBase + 0x00010001 * fetched.zeros[m];
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const u32 q = masked_xor(fetched.words[m] >> 4 * p, 0x000f000f, kBase);
        const auto centred = __hsub2(bit_cast<Pair<Element>>(q), bit_cast<Pair<Element>>(zero));
        fragment_of(fragments, m, p) = bit_cast<u32>(kScaled ? __hmul2(centred, scale) : centred);
      }
    }
  }
};

template <int kGroup, class Scale>
inline constexpr float kSumFactor<Int4<kGroup, false, Scale>, bf16> = float(1ull << kHeadroom);

}  // namespace moe
