// The GEMM kernels' loads and stores on sm_80 and later, by cp.async. They keep hopper.cuh's layouts in shared memory,
// and warp_mainloop.cuh keeps those of its accumulators, so everything else serves both.
#pragma once

#include "common/mma.cuh"
#include "gemm/accumulators.cuh"
#include "gemm/pipeline.cuh"

namespace moe {

inline constexpr float kFp8Scale = kE4m3Scale;

// Whether mma_sync_e4m3 widens its operands to fp16, as ptxas does from sm_90 to sm_110.
inline constexpr bool kWidensE4m3 = __CUDA_ARCH__ != 890 && __CUDA_ARCH__ < 1200;

MOE_DEVICE void prefetch_map(const TensorMap&) {}

template <class C>
MOE_DEVICE void divide_registers(bool) {}

// One thread's part in copying a box of weights, among kThreads.
template <int kBoxBytes, int kThreads>
struct BoxCopy {
  static constexpr int kChunks = kBoxBytes / 16, kRowsAtOnce = kThreads / kChunks, kPasses = kBlockRows / kRowsAtOnce;

  const char* from;
  u32 stride;
  int rows, bytes;  // that exist, from this thread's first on

  static MOE_DEVICE BoxCopy of(const Box& box, int expert, u32 thread) {
    const TensorMap::Plain& tensor = box.map->plain;
    const int byte = box.byte + thread % kChunks * 16, row = box.row + thread / kChunks;
    return {indexed(tensor.data + expert * tensor.expert_stride + byte, row, tensor.row_stride), u32(tensor.row_stride),
            tensor.rows - row, tensor.bytes - byte};
  }

  static MOE_DEVICE u32 offset(u32 thread) { return swizzled<kBoxBytes>(thread / kChunks, thread % kChunks * 16); }

  // The passes come in order. `to` is the box's address plus this thread's offset.
  MOE_DEVICE void start(u32 to, int pass) {
    const int row = pass * kRowsAtOnce;
    copy_async((to ^ swizzled<kBoxBytes>(row, 0) % kBoxBytes) + row * kBoxBytes, from, row < (bytes > 0 ? rows : 0));
    from = indexed(from, kRowsAtOnce, stride);
  }

  // To the box that follows in the depth.
  template <bool kTransposed>
  MOE_DEVICE void advance() {
    if constexpr (kTransposed) {
      from = indexed(from, kBlockRows, stride), rows -= kBlockRows;
    } else {
      from += kBoxBytes, bytes -= kBoxBytes;
    }
  }
};

template <class C, class Place>
MOE_DEVICE void load_weight_boxes(Pipeline<C>& pipe, int stage, int expert, u64, Place place) {
  using P = Pipeline<C>;
  static_assert(C::kCluster == 1 && C::kGather);
#pragma unroll
  for (int i = 0; i < P::kBlocks * P::kBoxes; ++i) {
    const u32 to = shared_address(pipe.stages[stage].weights) + i * kBlockRows * P::kBoxBytes;
    auto copy = BoxCopy<P::kBoxBytes, 32>::of(place(i / P::kBoxes, i % P::kBoxes), expert, lane_index());
#pragma unroll
    for (int pass = 0; pass < copy.kPasses; ++pass) copy.start(to + copy.offset(lane_index()), pass);
  }
}

template <class Place>
MOE_DEVICE void store_transposed(u32 first, u32 second, Place place) {
#pragma unroll
  for (int m = 0; m < 2; ++m) {
    reinterpret_cast<u32*>(place(m, lane_index() / 4))[lane_index() % 4] = transposed(m ? second : first);
  }
}

}  // namespace moe
