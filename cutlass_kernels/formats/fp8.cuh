// e4m3 weights with an fp32 scale for each 128 x 128 block, or for each row, times e4m3 tokens.
//
// A quantised token is its values, padded to whole blocks of 128, and then each block's fp32 scale, padded to 128
// bytes. Zeros fill the scales to a multiple of four, since they are read four at a time.
#pragma once

#include <cuda_fp8.h>

#include "common/grid.cuh"
#include "formats/format.cuh"

namespace moe {

struct Fp8 : ScalesByRow {
  static constexpr int kBits = 8, kPlanes = 1;
  static constexpr bool kFp8Tokens = true, kExpands = false, kScalesSums = true;
  static constexpr int kBlock = 128;

  template <int kDepth>
  struct Scales {
    float values[kDepth / kBlock];
  };

  // With scales by row, `gemm.scales` is null, and the epilogue applies `gemm.sum_scales`.
  static MOE_DEVICE const float* block_scales(const Gemm& gemm, const BlockPlace& place, int column) {
    const int across = ceil_div(gemm.depth, kBlock), down = ceil_div(gemm.columns, kBlock);
    const int row = (place.expert * place.halves + place.half) * down + place.row / kBlock;
    return reinterpret_cast<const float*>(indexed(static_cast<const float*>(gemm.scales) + column, row, 4 * across));
  }

  template <int kDepth>
  static MOE_DEVICE void load_scales(Scales<kDepth>& to, const Gemm& gemm, const BlockPlace& place) {
    const int column = place.depth / kBlock + lane_index();
    if (lane_index() >= kDepth / kBlock) return;
    copy_async<4>(shared_address(to.values) + 4 * lane_index(), block_scales(gemm, place, column),
                  gemm.scales && column < ceil_div(gemm.depth, kBlock) && place.row < gemm.columns);
  }

  static MOE_DEVICE int scales_offset(int width) { return ceil_div(width, kBlock) * kBlock; }
  static MOE_DEVICE int token_bytes(int width) {
    return scales_offset(width) + scales_offset(4 * ceil_div(width, kBlock));
  }

  // The largest magnitude of eight 16-bit values, as bits, among which a NaN is largest.
  static MOE_DEVICE u32 largest(uint4 packed) {
    constexpr u32 kMagnitudes = 0x7fff7fff;
    const u32 top = __vmaxu2(__vmaxu2(packed.x & kMagnitudes, packed.y & kMagnitudes),
                             __vmaxu2(packed.z & kMagnitudes, packed.w & kMagnitudes));
    return max(top >> 16, top & 0xffff);
  }

  // The scale of values up to that, and its inverse. Each quotient is a guess and one correction. A division would
  // branch, and so keep two calls from overlapping.
  template <class Element>
  static MOE_DEVICE float2 scale_for(u32 top) {
    const float exact = float(bit_cast<Element>(static_cast<unsigned short>(top)));
    const float largest = exact < 1e-10f ? 1e-10f : exact;
    const float guess = largest * (1.0f / 448.0f), inverse = __fdividef(1.0f, guess);
    const float scale = fmaf(fmaf(-guess, 448.0f, largest), 1.0f / 448.0f, guess);
    return {scale, fmaf(fmaf(-inverse, scale, 1.0f), inverse, inverse)};
  }

  static MOE_DEVICE __nv_fp8x2_storage_t round_pair(float low, float high, float inverse) {
    return __nv_cvt_float2_to_fp8x2({low * inverse, high * inverse}, __NV_SATFINITE, __NV_E4M3);
  }

  // In at least four lanes: that of the block with `column`, and any zeros after it.
  static MOE_DEVICE void store_scale(float scale, char* token, u32 column, int width, u32 lane, bool wanted) {
    const u32 block = column / kBlock, last = u32(width - 1) / kBlock;
    const u32 count = block == last ? 4 - last % 4 : block < last;
    float* scales = reinterpret_cast<float*>(token + scales_offset(width));
    if (wanted & lane < count) scales[block + lane] = lane == 0 ? scale : 0.0f;
  }

  // Each run of 16 / kVectors lanes quantises one block of a token of `width`. A lane has the 8 values from `column`
  // on, and those at the same place in the block's other parts.
  template <class Element, int kVectors>
  static MOE_DEVICE void quantize(const uint4 (&packed)[kVectors], char* token, int column, int width, bool wanted) {
    constexpr int kLanes = 16 / kVectors;
    u32 top = 0;
#pragma unroll
    for (const uint4& vector : packed) top = max(top, largest(vector));
    const auto [scale, inverse] = scale_for<Element>(lanes_max<kLanes>(top));
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const auto* values = reinterpret_cast<const Element*>(packed + v);
      alignas(8) __nv_fp8x2_storage_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = round_pair(float(values[2 * i]), float(values[2 * i + 1]), inverse);
      const int at = column + v * kLanes * 8;
      if (wanted && at < width) *reinterpret_cast<uint2*>(token + at) = reinterpret_cast<const uint2&>(pairs);
    }
    store_scale(scale, token, column, width, threadIdx.x % kLanes, wanted);
  }
};

// x [tokens, width] -> quantised tokens. A thread takes kVectors vectors of 8 values.
template <class C>
struct QuantizeTokens {
  struct Args {
    const typename C::Element* x;
    char* out;
    const int* offsets;  // unless null, the rows are only those of its `experts`
    i64 stride;
    int width, experts;
    int spans;  // blocks a token
    int early;
  };

  static MOE_DEVICE void run(const Args& args) {
    const i64 token = blockIdx.x / args.spans;
    const auto column = [&](int v) {
      return int((blockIdx.x % args.spans * C::kVectors + v) * blockDim.x + threadIdx.x) * 8;
    };
    const Early early(args.early);
    if (args.offsets && (token < args.offsets[0] || token >= args.offsets[args.experts])) return early.end();
    uint4 loaded[C::kVectors];
#pragma unroll
    for (int v = 0; v < C::kVectors; ++v) {
      const auto* from = reinterpret_cast<const uint4*>(args.x + token * args.stride + column(v));
      loaded[v] = column(v) < args.width ? *from : uint4{};
    }
#pragma unroll
    for (int v = 0; v < C::kVectors; ++v) {
      char* out = args.out + token * Fp8::token_bytes(args.width);
      Fp8::quantize<typename C::Element, 1>({loaded[v]}, out, column(v), args.width, true);
    }
    early.end();
  }
};

}  // namespace moe
