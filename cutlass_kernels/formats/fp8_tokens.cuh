// A 4-bit format on the FP8 tensor cores: its weights are narrowed to e4m3 in registers, and multiply e4m3 tokens.
//
// Each weight row has a unit, a power of two that follows its largest scale, and each token has one scale. Both
// multiply the finished sums, so the loop over the depth only adds. A weight is e4m3(fp16(code * fp16(scale / unit))).
//
// A quantised token is its values, padded to 128 bytes, and then its scale. Each run of 32 values is in the order in
// which the format's words give their weights.
#pragma once

#include "formats/fp8.cuh"
#include "formats/int4.cuh"
#include "formats/nvfp4.cuh"

namespace moe {

// Two pairs of fp16 as four e4m3. None is too large.
MOE_DEVICE u32 to_e4m3(__half2 low, __half2 high) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  u32 bytes;
  asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %1; cvt.rn.satfinite.e4m3x2.f16x2 b, %2; mov.b32 %0, {a, b}; "
      "}"
      : "=r"(bytes)
      : "r"(bit_cast<u32>(low)), "r"(bit_cast<u32>(high)));
  return bytes;
#else
  const auto rounded = [](__half2 pair) {  // 256 times smaller, an fp16 has the e4m3's exponent
    const u32 bits = bit_cast<u32>(__hmul2(pair, __float2half2_rn(0x1p-8f)));
    return bits & 0x80008000 | (bits & 0x7fff7fff) + 0x003f003f + (bits >> 7 & 0x00010001) << 1;
  };
  return __byte_perm(rounded(low), rounded(high), 0x7531);
#endif
}

// What each format adds:
//   Stored, kGroup        an element of its plane of scales, and the depth that it covers
//   magnitude(stored)     of the largest scale in it, as bits that order as the scales do, and
//   as_float(magnitude)
//   kUnit                 a unit over the binade of the largest scale
//   narrow(...)           a word's weights, as the low and the high half of the depth of an MMA
//   channel(k)            the value of a run that is k-th in that depth
template <class Base>
struct Narrowing;

struct ByPairs {
  static constexpr float kUnit = 0.5f;
  static constexpr int channel(int k) { return k / 16 * 16 + k / 2 % 2 * 8 + k / 4 % 4 * 2 + k % 2; }
};

template <int kGroup_, bool kZeroPoints, class Scale>
struct Narrowing<Int4<kGroup_, kZeroPoints, Scale>> : ByPairs {
  using Stored = unsigned short;
  static constexpr int kGroup = kGroup_;
  static MOE_DEVICE u32 magnitude(u32 stored) { return stored & 0x7fff; }
  static MOE_DEVICE float as_float(u32 magnitude) { return float(bit_cast<Scale>(Stored(magnitude))); }

  // In fp16, the last place of 1024 is worth 1, and that of 64 a sixteenth.
  template <class Fetched>
  static MOE_DEVICE uint2 narrow(const Fetched& fetched, int m, float inverse) {
    const __half2 ratio = __float2half2_rn(float(fetched.scales[m]) * inverse);
    const auto pair = [&](int p) {
      const u32 place = 0x00010001 << p % 2 * 4, base = p % 2 ? 0x54005400 : 0x64006400;
      const u32 q = masked_xor(fetched.words[m] >> p / 2 * 8, 15 * place, base);
      return __hmul2(__hsub2(bit_cast<__half2>(q), bit_cast<__half2>(base + place * fetched.zeros[m])), ratio);
    };
    return {to_e4m3(pair(0), pair(1)), to_e4m3(pair(2), pair(3))};
  }
};

struct E2m1Pairs : ByPairs {
  // `ratios` are those of the first and the second 16 values, times 2^14, by which an e2m1 in fp16 is too small.
  static MOE_DEVICE uint2 narrow_word(u32 word, __half2 ratios) {
    const auto pair = [&](int p) {
      const u32 sign = (p < 3 ? word << 3 * p : word << 1) & 0x80008000;
      const u32 bits = p < 3 ? masked_or(word << 3 * p + 3, 0x0e000e00, sign)
                             : masked_or(word >> 2, 0x08000800, masked_or(word >> 1, 0x06000600, sign));
      return __hmul2(bit_cast<__half2>(bits), p < 2 ? __low2half2(ratios) : __high2half2(ratios));
    };
    return {to_e4m3(pair(0), pair(1)), to_e4m3(pair(2), pair(3))};
  }
  static MOE_DEVICE u32 masked_or(u32 word, u32 mask, u32 bits) { return masked_xor(word, mask, bits); }
};

template <>
struct Narrowing<Nvfp4> : E2m1Pairs {
  using Stored = unsigned short;
  static constexpr int kGroup = 32;
  static MOE_DEVICE u32 magnitude(u32 stored) { return max(stored & 0x7f, stored >> 8 & 0x7f); }
  static MOE_DEVICE float as_float(u32 magnitude) { return 256.0f * float(bit_cast<fp16>(Stored(magnitude << 7))); }

  static MOE_DEVICE uint2 narrow(const Nvfp4::Fetched& fetched, int m, float inverse) {
    u32 spread;  // each byte and its sign in a half
    asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(spread) : "r"(fetched.scales[m]));
    const float2 small = __half22float2(bit_cast<__half2>(spread << 7 & 0xbf80bf80));
    inverse *= 0x1p22f;
    return narrow_word(fetched.words[m], __floats2half2_rn(small.x * inverse, small.y * inverse));
  }
};

#ifdef X_PAIRS
template <>
struct Narrowing<Mxfp4> : E2m1Pairs {
  using Stored = unsigned char;
  static constexpr int kGroup = 32;
  static MOE_DEVICE u32 magnitude(u32 stored) { return stored; }
  static MOE_DEVICE float as_float(u32 magnitude) { return __uint_as_float(magnitude << 23); }
  static MOE_DEVICE uint2 narrow(const Mxfp4::Fetched& fetched, int m, float inverse) {
    return narrow_word(fetched.words[m], __float2half2_rn(Mxfp4::scale(fetched, m) * (inverse * 0x1p14f)));
  }
};
#else
// A scale only moves the exponent, so the eight magnitudes are a table, which one instruction reads four times. All are
// normal e4m3 for twelve scales. A scale below those counts as the least of them.
template <>
struct Narrowing<Mxfp4> {
  using Stored = unsigned char;
  static constexpr int kGroup = 32;
  static constexpr float kUnit = 0x1p-6f;
  static MOE_DEVICE u32 magnitude(u32 stored) { return stored; }
  static MOE_DEVICE float as_float(u32 magnitude) { return __uint_as_float(magnitude << 23); }
  static constexpr int channel(int k) { return (k % 4 == 3 ? 3 : 2 - k % 4) * 8 + k / 4 % 4 * 2 + k / 16; }

  static MOE_DEVICE uint2 narrow(const Mxfp4::Fetched& fetched, int m, float inverse) {
    const u32 word = fetched.words[m], step = max(int(fetched.scales[m] + (bit_cast<u32>(inverse) >> 23)) - 249, 0);
    const u32 low = 0x14100800 + step * 0x08080800, high = 0x24201c18 + step * 0x08080808;
    const u32 places = masked_xor(word << 2, 0x37003700, masked_xor(word << 1, 0x40704070, word & 0x00070007));
    const u32 signs = word & 0xd200d200;
    // One product takes a byte's four signs to the tops of four bytes; its carries stop short of those.
    const auto four = [&](u32 places, u32 signs) {
      u32 magnitudes;
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(magnitudes) : "r"(low), "r"(high), "r"(places));
      return masked_xor(signs * 0x02010840, 0x80808080, magnitudes);
    };
    return {four(places, __byte_perm(signs, 0, 0x4441)), four(places >> 16, signs >> 24)};
  }
};
#endif

template <class Base>
struct Fp8Tokens : Base, Narrowing<Base> {
  static constexpr bool kFp8Tokens = true;

  // The fragments of a slab's two MMAs. `inverses` are those of the units of this lane's two rows.
  static MOE_DEVICE void narrow_slab(u32 (&fragments)[2][4], const typename Base::Fetched& fetched,
                                     const float* inverses) {
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const uint2 halves = Narrowing<Base>::narrow(fetched, m, inverses[m % 2]);
      fragments[m / 2][m % 2] = halves.x, fragments[m / 2][2 + m % 2] = halves.y;
    }
  }

  static MOE_DEVICE float factor(float scale) { return Base::factor(scale) * 0x1p-8f; }  // NVFP4's, with no lift
  static MOE_DEVICE int scale_offset(int width) { return Fp8::scales_offset(width); }
};

}  // namespace moe
