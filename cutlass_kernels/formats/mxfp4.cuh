// weight = e2m1 * 2^(scale - 127), in groups of 32. In bf16 the result is exact; see kHeadroom.
//
// A value's sign and its three other bits, put at bits 15 and 8..6 of a bf16, make it 2^-126 times too small; the
// subnormals line up. The stored order lets one shift do that for three of a word's four pairs.
#pragma once

#include "formats/format.cuh"

namespace moe {

// e2m1 values, with a `Scale` for each 32.
template <class Scale>
struct E2m1 {
  static constexpr int kBits = 4;
  static constexpr bool kFp8Tokens = false, kExpands = true;

  template <int kDepth>
  using Scales = GroupValues<Scale, 32, kDepth>;

  template <int kDepth, class Place>
  static MOE_DEVICE void load_scales(Scales<kDepth>& to, const Gemm& gemm, const Place& place) {
    to.load(gemm.scales, gemm, place);
  }

  static MOE_DEVICE Pair<bf16> pair(u32 word, int p) {
    const u32 last = (word << 1 & 0x80008000) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00c000c0);
    return bit_cast<Pair<bf16>>(p < 3 ? word << 3 * p & 0x81c081c0 : last);
  }

  struct Fetched {
    u32 words[4], scales[4];
  };

  template <int kBoxBytes, bool, class S>
  static MOE_DEVICE Fetched fetch(u32 block, const S& scales, int slab) {
    Fetched fetched;
    load_fragment<kBoxBytes>(fetched.words, block, 32 * slab);
#pragma unroll
    for (int m = 0; m < 4; ++m) fetched.scales[m] = scales.at(slab, m);
    return fetched;
  }
};

struct Mxfp4 : E2m1<unsigned char> {
  static constexpr int kPlanes = 1;
  static constexpr bool kScalesSums = false;

  static MOE_DEVICE float scale(const Fetched& fetched, int m) { return __uint_as_float(fetched.scales[m] << 23); }

  template <class Element, bool kScaled = true>
  static MOE_DEVICE void expand(Fragments& fragments, const Fetched& fetched) {
    using Two = Pair<bf16>;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const Two raw = pair(fetched.words[i / 4], i % 4), scale = bit_cast<Two>(fetched.scales[i / 4] * 0x00800080);
      Two value;
      if constexpr (kIsBf16<Element>) {
        const Two lift = power_of_two(126 - kHeadroom);
        value = __hmul2(raw, kScaled ? __hmul2(scale, lift) : lift);
      } else {
        value = __hmul2(raw, power_of_two(126));
        if constexpr (kScaled) value = __hmul2(value, scale);
      }
      fragment_of(fragments, i / 4, i % 4) = from_bf16<Element>(value);
    }
  }
};

template <>
inline constexpr float kSumFactor<Mxfp4, bf16> = float(1ull << kHeadroom);

}  // namespace moe
