// The GEMM kernels' loads and products on sm_80 and later: cp.async and mma.sync. They keep hopper.cuh's layouts in
// shared memory and in the accumulators, so everything else serves both.
#pragma once

#include "common/mma.cuh"
#include "gemm/accumulators.cuh"
#include "gemm/pipeline.cuh"

namespace moe {

MOE_DEVICE void prefetch_map(const TensorMap&) {}

template <class C>
MOE_DEVICE void divide_registers(bool) {}

template <class C, class Place>
MOE_DEVICE void load_weight_boxes(Pipeline<C>& pipe, int stage, int expert, u64, Place place) {
  using P = Pipeline<C>;
  static_assert(C::kCluster == 1 && C::kGather);
  constexpr int kChunks = P::kBoxBytes / 16, kRowsAtOnce = 32 / kChunks;
  const int byte = lane_index() % kChunks * 16, row = lane_index() / kChunks;
#pragma unroll 1
  for (int i = 0; i < P::kBlocks * P::kBoxes; ++i) {
    const Box box = place(i / P::kBoxes, i % P::kBoxes);
    const TensorMap::Plain& tensor = box.map->plain;
    const char* from = tensor.data + expert * tensor.expert_stride + box.byte + byte;
    const u32 to = shared_address(pipe.stages[stage].weights) + i * kBlockRows * P::kBoxBytes;
    const int rows = box.byte + byte < tensor.bytes ? tensor.rows : 0, stride = tensor.row_stride;
#pragma unroll
    for (int r = 0; r < kBlockRows; r += kRowsAtOnce) {
      const int at = box.row + r + row;
      copy_async(to + swizzled<P::kBoxBytes>(r + row, byte), indexed(from, at, stride), at < rows);
    }
  }
}

template <class Place>
MOE_DEVICE void store_transposed(u32 first, u32 second, Place place) {
#pragma unroll
  for (int m = 0; m < 2; ++m) {
    reinterpret_cast<u32*>(place(m, lane_index() / 4))[lane_index() % 4] = transposed(m ? second : first);
  }
}

template <class C, int kWidth>
struct Products {
  using Sums = Accumulators<C::kTokens>;

  // Half of the slab of eight tokens.
  static MOE_DEVICE void load_tokens(u32 (&to)[4], u32 tokens, int octet, int half) {
    const u32 mine = swizzled<kSlabRowBytes>(lane_index() % 8, half * 64 + lane_index() / 8 * 16);
    load_matrices(to, tokens + mine + octet * 8 * kSlabRowBytes);
  }

  template <class Fetch>
  static MOE_DEVICE void add_expanded(Sums& sums, u32 tokens, Fetch fetch) {
#pragma unroll 1
    for (int slab = 0; slab < C::kSlabs; ++slab, tokens += C::kTokens * kSlabRowBytes) {
      Fragments fragments[2];
      C::Format::template expand<typename C::Element>(fragments[0], fetch(slab, 0));
      C::Format::template expand<typename C::Element>(fragments[1], fetch(slab, 1));
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) {
        const int half = i / (kWidth / 8), octet = i % (kWidth / 8);
        u32 b[4];
        load_tokens(b, tokens, octet, half);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int k = j / 2, block = j % 2;
          mma_sync<typename C::Element>(sums.blocks[block] + 4 * octet, fragments[block][2 * half + k], b[2 * k],
                                        b[2 * k + 1]);
        }
      }
    }
  }

  template <int>
  static MOE_DEVICE void finish(Sums&) {}

  static MOE_DEVICE void add_narrowed(float* sums, Fragments& fragments, u32 tokens) {
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const int half = i / (kWidth / 8), octet = i % (kWidth / 8);
      u32 b[4];
      load_tokens(b, tokens, octet, half);
      mma_sync_e4m3(sums + 4 * octet, fragments[2 * half], b[0], b[1]);
      mma_sync_e4m3(sums + 4 * octet, fragments[2 * half + 1], b[2], b[3]);
    }
  }

  static constexpr float kFp8Scale = kE4m3Scale;
  template <class Meanwhile>
  static MOE_DEVICE void multiply_fp8(float (&product)[kWidth / 2], u32 weights, u32 tokens, Meanwhile meanwhile) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) product[i] = 0.0f;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      u32 words[2][4];
      load_fragment<kSlabRowBytes>(words[0], weights, 64 * half);
      load_fragment<kSlabRowBytes>(words[1], weights, 64 * half + 32);
#pragma unroll
      for (int octet = 0; octet < kWidth / 8; ++octet) {
        u32 b[4];
        load_tokens(b, tokens, octet, half);
        mma_sync_e4m3(product + 4 * octet, words[0], b[0], b[1]);
        mma_sync_e4m3(product + 4 * octet, words[1], b[2], b[3]);
      }
    }
    meanwhile();
  }
};

}  // namespace moe
