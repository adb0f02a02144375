// weight = q * scale. With kGroup 0 a row has one scale, which is applied to its sums, so the weights are exact.
// Otherwise the scales go by groups along the depth, and each product is rounded once.
#pragma once

#include "formats/format.cuh"

namespace moe {

template <int kGroup, class Scale>
struct Int8 : ScalesByRow {
  static constexpr int kBits = 8, kPlanes = 1;
  static constexpr bool kFp8Tokens = false, kExpands = true, kScalesSums = kGroup == 0;

  template <int kDepth>
  using Scales = GroupValues<Scale, kGroup, kDepth>;

  template <int kDepth, class Place>
  static MOE_DEVICE void load_scales(Scales<kDepth>& to, const Gemm& gemm, const Place& place) {
    to.load(gemm.scales, gemm, place);
  }

  struct Fetched {
    u32 words[2][4];  // of each half of the slab
    Scale scales[4];
  };

  template <int kBoxBytes, bool, class S>
  static MOE_DEVICE Fetched fetch(u32 block, const S& groups, int slab) {
    const int byte = slab * kSlabDepth;
    const u32 box = block + byte / kBoxBytes * kBlockRows * kBoxBytes;
    Fetched fetched;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_fragment<kBoxBytes>(fetched.words[half], box, byte % kBoxBytes + 32 * half);
    if constexpr (kGroup > 0) {
#pragma unroll
      for (int m = 0; m < 4; ++m) fetched.scales[m] = groups.at(slab, m);
    }
    return fetched;
  }

  // Bytes 0 and 2 of a word, exactly.
  template <class Element>
  static MOE_DEVICE Pair<Element> widen(u32 word) {
    using Two = Pair<Element>;
    if constexpr (kIsBf16<Element>) {
      // From 128 to 256 a bf16's last place is worth 1. This is (128 + the low bits) - (128 or, if negative, 256).
      return __hsub2(bit_cast<Two>(masked_xor(word, 0x007f007f, 0x43004300)),
                     bit_cast<Two>(masked_xor(word, 0x00800080, 0x43004300)));
    } else {
      return __hsub2(bit_cast<Two>(masked_xor(word, 0x00ff00ff, 0x64806480)), bit_cast<Two>(0x64806480));  // 1152
    }
  }

  static MOE_DEVICE float scale(const Fetched& fetched, int m) { return float(fetched.scales[m]); }

  template <class Element, bool kScaled = true>
  static MOE_DEVICE void expand(Fragments& fragments, const Fetched& fetched) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int half = i / 8, m = i / 2 % 4, p = i % 2;
      Pair<Element> values = widen<Element>(fetched.words[half][m] >> 8 * p);
      if constexpr (kGroup > 0 && kScaled) values = __hmul2(values, both<Element>(fetched.scales[2 * half + m % 2]));
      fragments[2 * half + m / 2][2 * p + m % 2] = bit_cast<u32>(values);
    }
  }
};

}  // namespace moe
