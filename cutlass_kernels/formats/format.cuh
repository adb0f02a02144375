// What a weight format tells the GEMM kernels. moe_layer/formats states the same four traits, and the layouts.
//
//   kBits                of a weight
//   kFp8Tokens           whether tokens are quantised to e4m3 too, and scales applied to the products
//   kExpands             whether weights become 16-bit values in registers; without WGMMA, dense ones pass there too
//   kPlanes              the tensors beside the data: scales, zero points, global scales
//   fetch<...>(...)      reads a lane's part of one slab of a block from shared memory, which
//   expand<Element>(...) turns into the MMA's A fragments
//   scale(...)           without kScalesSums, the scale that `expand<Element, false>` leaves out of a matrix
//   Scales<kDepth>       a block's part of the planes in a stage of kDepth, which
//   load_scales(...)     copies with cp.async, in a whole warp, for a BlockPlace or a StripPlace
//   sum_scale(...)       with kScalesSums, where the value lies whose
//   factor(...)          multiplies a weight row's sums in the epilogue
//
// fp8_tokens.cuh makes formats with both kFp8Tokens and kExpands out of the 4-bit ones.
#pragma once

#include "common/copies.cuh"
#include "gemm/problem.cuh"

namespace moe {

// The four MMAs of a slab, and the four registers of each one's A operand.
using Fragments = u32[4][4];

// Where a block of weight rows lies, in a stage that starts at `depth`.
struct BlockPlace {
  int expert;
  int halves, half;  // gate and up are two halves, each of gemm.columns rows
  int row;           // within the half
  int depth;
};

// The strip kernel's warps each load 16 rows of a block: a pair of lanes takes a group, and a lane eight rows.
struct StripPlace {
  i64 index;  // of this lane's values in a plane
  int rest;   // of the depth, from the stage's start
};

// The values of a block's rows in each of a stage's groups, from a plane [experts, depth / kGroup, rows].
template <class T, int kGroup, int kDepth>
struct alignas(16) GroupValues {
  static constexpr int kGroups = ceil_div(kDepth, kGroup);
  T values[kGroups][kBlockRows];

  MOE_DEVICE void load(const void* plane, const Gemm& gemm, const BlockPlace& place) {
    const int rows = place.halves * gemm.columns, groups = gemm.depth / kGroup, row = place.row + lane_index() % 8 * 8;
    const T* from = static_cast<const T*>(plane) + i64(place.expert) * groups * rows + place.half * gemm.columns + row;
#pragma unroll
    for (int first = 0; first < kGroups; first += 4) {
      const int mine = first + lane_index() / 8, group = place.depth / kGroup + mine;
      if (mine >= kGroups) continue;
      copy_async<8 * sizeof(T)>(shared_address(values) + (first * kBlockRows + lane_index() * 8) * sizeof(T),
                                indexed(from, group, rows * sizeof(T)), group < groups && row < gemm.columns);
    }
  }

  MOE_DEVICE void load(const void* plane, const Gemm&, const StripPlace& place) {
    const int group = lane_index() / 2, row = threadIdx.x / 32 % 4 * 16 + lane_index() % 2 * 8;
    if (group >= kGroups) return;
    copy_async<8 * sizeof(T)>(shared_address(&values[group][row]), static_cast<const T*>(plane) + place.index,
                              group * kGroup < place.rest);
  }

  // For matrix m of `load_fragment` in a slab of 4-bit values, or for half m / 2 of one of 8-bit values. Matrices of
  // one group name the same address, so that the compiler loads and converts it once.
  MOE_DEVICE T at(int slab, int m) const {
    const int group = kGroup < kSlabDepth ? 2 * slab + m / 2 : slab / (kGroup / kSlabDepth + (kGroup < kSlabDepth));
    return values[group][threadIdx.x / 32 % 4 * 16 + m % 2 * 8 + lane_index() / 4];
  }
};

template <class T, int kDepth>
struct GroupValues<T, 0, kDepth> {};

// For a format whose `gemm.sum_scales` are [experts, weight rows].
struct ScalesByRow {
  static MOE_DEVICE const float* sum_scale(const Gemm& gemm, const BlockPlace& place) {
    return gemm.sum_scales + i64(place.expert * place.halves + place.half) * gemm.columns + place.row;
  }
  static MOE_DEVICE float factor(float scale) { return scale; }
};

// A 4-bit value becomes a bf16 soonest as a subnormal. The factor that lifts it, times its scale, would overflow. So
// such weights stay 2^kHeadroom times too small, and their sums are multiplied by kSumFactor.
inline constexpr int kHeadroom = 48;
template <class Format, class Element>
inline constexpr float kSumFactor = 1.0f;

template <class Element>
struct PairOf {
  using Type = __half2;
};
template <>
struct PairOf<bf16> {
  using Type = __nv_bfloat162;
};
template <class Element>
using Pair = typename PairOf<Element>::Type;

template <class To, class From>
MOE_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return reinterpret_cast<const To&>(from);
}

MOE_DEVICE Pair<bf16> power_of_two(int exponent) { return bit_cast<Pair<bf16>>((127 + exponent) * 0x00800080); }

MOE_DEVICE float inverse_power(float power_of_two) { return bit_cast<float>(0x7f000000 - bit_cast<u32>(power_of_two)); }

// (word & mask) ^ bits. The compiler would make two instructions of it.
MOE_DEVICE u32 masked_xor(u32 word, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// A 16-bit scale in both halves of a pair.
template <class Element, class Scale>
MOE_DEVICE Pair<Element> both(Scale stored) {
  const Element scale = kIsBf16<Scale> == kIsBf16<Element> ? bit_cast<Element>(stored) : Element(float(stored));
  return Pair<Element>(scale, scale);
}

template <class Element>
MOE_DEVICE u32 from_bf16(Pair<bf16> pair) {
  const u32 bits = bit_cast<u32>(pair);
  return kIsBf16<Element> ? bits : pack<Element>(__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000));
}

// A word of a 4-bit format holds four pairs; pair p of matrix m is this register of the fragments.
MOE_DEVICE u32& fragment_of(Fragments& fragments, int m, int p) {
  return fragments[m / 2 * 2 + p / 2][p % 2 * 2 + m % 2];
}

}  // namespace moe
