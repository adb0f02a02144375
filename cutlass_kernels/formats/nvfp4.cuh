// weight = e2m1 * e4m3 scale / global scale, in groups of 16. The first product is exact, and the sums are divided.
//
// The values become bf16 as in mxfp4.cuh, 2^126 times too small. A scale times 2^118 still fits a bf16, so one
// multiplication leaves a weight 2^8 times too small, which the epilogue makes good.
#pragma once

#include "formats/mxfp4.cuh"

namespace moe {

struct Nvfp4 : E2m1<unsigned short> {  // a run of 32 values has two scales
  static constexpr int kPlanes = 2;
  static constexpr bool kScalesSums = true;

  static MOE_DEVICE const float* sum_scale(const Gemm& gemm, const BlockPlace& place) {
    return gemm.sum_scales + place.expert * place.halves + place.half;
  }
  static MOE_DEVICE float factor(float global_scale) { return __fdividef(256.0f, global_scale); }

  // Each of two bytes, and its sign, fills a half.
  static MOE_DEVICE u32 spread(u32 bytes) {
    asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(bytes));
    return bytes;
  }

  template <class Element>
  static MOE_DEVICE void expand(Fragments& fragments, const Fetched& fetched) {
    using Two = Pair<bf16>;
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      // In a bf16's places, an e4m3's bits make it 2^120 times too small.
      const Two lift = power_of_two(119);
      const Two scales = __hmul2(__hmul2(bit_cast<Two>(spread(fetched.scales[m]) << 4 & 0x87f087f0), lift), lift);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const Two scale = p < 2 ? __low2bfloat162(scales) : __high2bfloat162(scales);
        fragment_of(fragments, m, p) = from_bf16<Element>(__hmul2(pair(fetched.words[m], p), scale));
      }
    }
  }
};

}  // namespace moe
